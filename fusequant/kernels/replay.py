"""Repeats an operator's launches without its Python, which takes ten times as long as a small kernel.

Checking the arguments and choosing the kernel depend only on shapes, strides, dtypes, alignment and flags. The first
call with a given set of those is watched. If its launches took only its arguments, its results and tensors marked
as `scratch`, later calls allocate those and make the same launches. Any other call takes the ordinary path every time.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from fusequant.kernels.formats import Quantized

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Forward = TypeVar("_Forward", bound=Callable[..., Any])
_Replay = Callable[[list[Tensor]], Any]

_MOST_REPLAYS = 4096
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN_VALUES = {int, float, bool, str, type(None), torch.dtype}
_replays: dict[Any, _Replay | None] = {}
# What torch.compile's own code allocates with. It takes a third of torch.empty's time, and always the current device.
_quick_empty = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


class _Recording(NamedTuple):
    launches: list[tuple[Callable[..., None], tuple[Any, ...]]]
    scratch: list[Tensor]


class _Watch(threading.local):
    recording: _Recording | None = None


_watch = _Watch()


class _Unrepeatable(Exception):
    pass


def forget() -> None:
    """Call this when a setting that operators read has changed."""
    _replays.clear()


def run(launch: Callable[..., None], *arguments: Any) -> None:
    """Back ends launch through this."""
    if _watch.recording is not None:
        _watch.recording.launches.append((launch, arguments))
    launch(*arguments)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For work that a call does once, and that its repeats must leave out."""
    recording, _watch.recording = _watch.recording, None
    try:
        yield
    finally:
        _watch.recording = recording


def scratch(empty: Tensor) -> Tensor:
    """Mark a new, uninitialized tensor that only launches will write."""
    if _watch.recording is not None:
        _watch.recording.scratch.append(empty)
    return empty


def _describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> None:
    for value in values:
        kind = type(value)
        if kind in _PLAIN_VALUES:
            key += kind, value
        elif kind in _PLAIN_TENSORS:
            tensors.append(value)
            key += value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % 16, value.requires_grad
        elif isinstance(value, (tuple, list)):
            key += len(value), value.format if isinstance(value, Quantized) else None
            _describe(value, key, tensors)
        else:
            raise _Unrepeatable


def _places(tensor: Tensor, tensors: list[Tensor]) -> list[int]:
    """A detached copy counts as the tensor itself."""
    wanted = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return [i for i, t in enumerate(tensors) if (t.data_ptr(), t.dtype, t.shape, t.stride()) == wanted]


def _place(tensor: Tensor, tensors: list[Tensor]) -> int:
    places = _places(tensor, tensors)
    if len(places) != 1:
        raise _Unrepeatable
    return places[0]


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    shape, strides, dtype, device = tuple(like.shape), like.stride(), like.dtype, like.device
    size = like.untyped_storage().nbytes() // like.itemsize
    if size != like.numel():
        return lambda: torch.zeros(size, dtype=dtype, device=device).as_strided(shape, strides)
    empty = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if not like.is_cuda or _quick_empty is None:
        return empty
    index, current_device = device.index, torch._C._cuda_getDevice
    return lambda: _quick_empty(shape, strides, dtype) if current_device() == index else empty()


def _reshaped(tensor: Tensor, tensors: list[Tensor]) -> list[int]:
    """Which of `tensors` this one is a reshaping of."""
    wanted = tensor.data_ptr(), tensor.dtype, tensor.numel()
    places = [i for i, t in enumerate(tensors) if (t.data_ptr(), t.dtype, t.numel()) == wanted and t.is_contiguous()]
    return places if tensor.is_contiguous() else []


def _results(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [] if result is None else [tensor for part in result for tensor in _results(part)]


def _assembler(result: Any, tensors: list[Tensor]) -> _Replay:
    """Builds a result like this one from a list like `tensors`."""
    if result is None:
        return lambda _: None
    if isinstance(result, Tensor):
        return itemgetter(_place(result, tensors))
    parts = [_assembler(part, tensors) for part in result]
    if isinstance(result, Quantized):
        (data, sf), fmt = parts, result.format
        return lambda live: Quantized(data(live), sf(live), fmt)
    return lambda live: tuple([part(live) for part in parts])


def _compose(recording: _Recording, tensors: list[Tensor], result: Any) -> _Replay:
    """A replay lengthens the list of its arguments by new tensors, then by views, then by the launches' constants."""
    given, results = len(tensors), _results(result)
    tensors += recording.scratch
    tensors += [tensor for tensor in results if not _places(tensor, tensors) and not _reshaped(tensor, tensors)]
    launched = [value for _, arguments in recording.launches for value in arguments if isinstance(value, Tensor)]
    if not launched or not all(_places(tensor, launched) for tensor in tensors[given:]):
        raise _Unrepeatable  # something other than a launch did part of the work
    if any(tensor.requires_grad for tensor in results):
        raise _Unrepeatable
    allocators, whole = [_allocator(tensor) for tensor in tensors[given:]], tensors.copy()
    views = []
    for tensor in launched + results:
        if not _places(tensor, tensors):
            if len(places := _reshaped(tensor, whole)) != 1:
                raise _Unrepeatable
            views.append((places[0], tuple(tensor.shape)))
            tensors.append(tensor)
    constants: list[Any] = []

    def slot(value: Any) -> int:
        if isinstance(value, Tensor):
            return _place(value, tensors)
        constants.append(value)
        return len(tensors) + len(constants) - 1

    steps = [(launch, itemgetter(*map(slot, arguments))) for launch, arguments in recording.launches]
    assemble = _assembler(result, tensors)

    def replay(live: list[Tensor]) -> Any:
        for allocate in allocators:
            live.append(allocate())
        for place, shape in views:
            live.append(live[place].view(*shape))
        live += constants
        for launch, pick in steps:
            launch(*pick(live))
        result = assemble(live)
        if not allocators:  # it wrote to its arguments, which autograd must learn
            torch.autograd.graph.increment_version(live[0] if result is None else result)
        return result

    return replay


def _record(key: Any, tensors: list[Tensor], call: Callable[[], _Result]) -> _Result:
    if key in _replays:
        return call()
    recording = _watch.recording = _Recording([], [])
    try:
        result = call()
    finally:
        _watch.recording = None
    if len(_replays) >= _MOST_REPLAYS:
        forget()
    try:
        _replays[key] = _compose(recording, tensors, result)
    except _Unrepeatable:
        _replays[key] = None
    return result


def replayed(operator: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(operator)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling():
            return operator(*args, **kwargs)
        parts: list[Any] = [operator, torch.is_grad_enabled(), *kwargs]
        tensors: list[Tensor] = []
        try:
            _describe((*args, *kwargs.values()), parts, tensors)
        except _Unrepeatable:
            return operator(*args, **kwargs)
        key = tuple(parts)
        if replay := _replays.get(key):
            return replay(tensors)
        return _record(key, tensors, functools.partial(operator, *args, **kwargs))

    return call


def replayed_forward(forward: _Forward) -> _Forward:
    """For a module whose `_signature` names its kind and sizes, and whose `_state()` gives its settings and tensors."""

    @functools.wraps(forward)
    def call(module: Any, *inputs: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or named:
            return forward(module, *inputs, **named)
        settings, state = module._state()
        key = [module._signature, settings]
        for x in inputs:
            if type(x) is not Tensor or x.requires_grad:
                return forward(module, *inputs)
            key += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16
        tensors = list(inputs)
        for tensor in state:
            if tensor is None:
                key.append(None)
            else:
                key += tensor.dtype, tensor.device
                tensors.append(tensor)
        if replay := _replays.get(frozen := tuple(key)):
            return replay(tensors)
        return _record(frozen, tensors, functools.partial(forward, module, *inputs))

    return call  # type: ignore[return-value]
