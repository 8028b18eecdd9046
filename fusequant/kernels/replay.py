"""Repeats an operator's launch without its Python, which takes ten times as long as a small kernel.

Checking the arguments and choosing the kernel depend only on shapes, strides, dtypes, alignment and flags. The first
call with a given set of those is watched. If it made one launch, over nothing but its arguments and its results, later
calls allocate the results and make that launch. Any other call takes the ordinary path every time.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fusequant.kernels.formats import Quantized

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Replay = Callable[[list[Tensor]], Any]

_MOST_REPLAYS = 4096
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN_VALUES = {int, float, bool, str, type(None), torch.dtype}
_replays: dict[Any, _Replay | None] = {}


class _Watch(threading.local):
    launches: list[tuple[Callable[..., None], tuple[Any, ...]]] | None = None


_watch = _Watch()


class _Unrepeatable(Exception):
    pass


def forget() -> None:
    """Call this when a setting that operators read has changed."""
    _replays.clear()


def run(launch: Callable[..., None], *arguments: Any) -> None:
    """Back ends launch through this."""
    if _watch.launches is not None:
        _watch.launches.append((launch, arguments))
    launch(*arguments)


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
    if size == like.numel():
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    return lambda: torch.zeros(size, dtype=dtype, device=device).as_strided(shape, strides)


def _assembler(result: Any, tensors: list[Tensor]) -> _Replay:
    """Builds a result like this one from a list like `tensors`, to which the result's new tensors are added."""
    if result is None:
        return lambda _: None
    if isinstance(result, Tensor):
        if result.requires_grad:
            raise _Unrepeatable
        if not _places(result, tensors):
            tensors.append(result)
        place = _place(result, tensors)
        return lambda live: live[place]
    parts = [_assembler(part, tensors) for part in result]
    if isinstance(result, Quantized):
        (data, sf), fmt = parts, result.format
        return lambda live: Quantized(data(live), sf(live), fmt)
    return lambda live: tuple([part(live) for part in parts])


def _compose(launch: Callable[..., None], arguments: tuple[Any, ...], tensors: list[Tensor], result: Any) -> _Replay:
    given = len(tensors)
    assemble = _assembler(result, tensors)
    allocators = [_allocator(tensor) for tensor in tensors[given:]]
    slots = [(i, _place(value, tensors)) for i, value in enumerate(arguments) if isinstance(value, Tensor)]
    constants = [None if isinstance(value, Tensor) else value for value in arguments]

    def replay(live: list[Tensor]) -> Any:
        for allocate in allocators:
            live.append(allocate())
        filled = constants.copy()
        for slot, place in slots:
            filled[slot] = live[place]
        launch(*filled)
        result = assemble(live)
        if not allocators:  # it wrote to its arguments, which autograd must learn
            torch.autograd.graph.increment_version(live[0] if result is None else result)
        return result

    return replay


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
        if key in _replays:
            return operator(*args, **kwargs)

        launches = _watch.launches = []
        try:
            result = operator(*args, **kwargs)
        finally:
            _watch.launches = None
        if len(_replays) >= _MOST_REPLAYS:
            forget()
        try:
            _replays[key] = _compose(*launches[0], tensors, result) if len(launches) == 1 else None
        except _Unrepeatable:
            _replays[key] = None
        return result

    return call
