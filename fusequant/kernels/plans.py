"""Launch plans, which spare a call the checks and choices that take ten times as long as a small kernel.

A planner is a function from a key to a callable that allocates and launches. The key is the planner's arguments, with a
spec in place of each tensor, and the settings. A planner never sees a tensor, so it can't depend on what its key lacks.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels import settings
from fusequant.kernels.formats import Format, Quantized

_Plan = TypeVar("_Plan")
_Key = TypeVarTuple("_Key")
Converter = Callable[[Tensor], Tensor]

_MOST_PLANS = 4096
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN_VALUES = frozenset({int, float, bool, str, type(None), torch.dtype, Format, FunctionType})
_new = tuple.__new__  # a NamedTuple's own constructor takes three times as long
_plans: dict[Hashable, Any] = {}
_is_uncached: ContextVar[bool] = ContextVar("is_uncached", default=False)
# What torch.compile's own code allocates with. It takes a third of torch.empty's time, and always the current device.
_quick_empty: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


class TensorSpec(NamedTuple):
    """All of a tensor but its values. `offset` is its address modulo 16, or None if only torch's dispatcher knows."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int | None = 0
    requires_grad: bool = False

    def __bool__(self) -> bool:
        raise FuseQuantError("a flag must be True or False, not a tensor")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> TensorSpec:
        """A new, contiguous tensor on the same device."""
        strides = [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * max(size, 1))
        return TensorSpec(shape, tuple(strides), dtype or self.dtype, self.device)


class QuantizedSpec(NamedTuple):
    data: TensorSpec
    sf: TensorSpec
    format: Format
    tensor_scale: TensorSpec | None = None
    swizzled: bool = False


def spec_of(x: Tensor) -> TensorSpec:
    return _new(TensorSpec, (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.requires_grad))


def _traced_spec(x: Tensor) -> TensorSpec:
    return TensorSpec(x.shape, x.stride(), x.dtype, x.device, None, x.requires_grad)


def describe(value: Any, traced: bool = False) -> Any:
    """The same value, with a spec in place of each tensor in it."""
    kind = type(value)
    if kind is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:
        return value
    if kind is Quantized and not traced and value.tensor_scale is None and type(value[0]) is type(value[1]) is Tensor:
        return _new(QuantizedSpec, (spec_of(value[0]), spec_of(value[1]), value.format, None, value.swizzled))
    # The two above are only short cuts.
    if isinstance(value, Tensor):
        return _traced_spec(value) if traced or kind not in _PLAIN_TENSORS else spec_of(value)
    if not isinstance(value, (tuple, list)):
        return value
    parts = [describe(part, traced) for part in value]
    if isinstance(value, Quantized):
        return QuantizedSpec(parts[0], parts[1], value.format, describe(value.tensor_scale, traced), value.swizzled)
    if kind is not tuple and hasattr(value, "_fields"):
        return kind(*parts)
    # (1, 32.0) is no block size, but equals one. A list can't be hashed, so it finds no plan.
    return parts if float in [type(part) for part in parts] else tuple(parts)


def _build(planner: Callable[..., _Plan], specs: Sequence[object], key: tuple[object, ...]) -> _Plan:
    """Threads that miss the same key each build an equal plan, so there is no lock."""
    plan = planner(*specs)
    if len(_plans) >= _MOST_PLANS:
        clear()
    if not _is_uncached.get() and key[0] is settings.current():  # or else another thread changed one meanwhile
        with contextlib.suppress(TypeError):  # an argument that can't be hashed
            _plans[key] = plan
    return plan


def cached(planner: Callable[[*_Key], _Plan], *specs: *_Key) -> _Plan:
    """The plan for arguments that are checked, and that are specs already."""
    key = settings.current(), planner, specs
    return (not _is_uncached.get() and _plans.get(key)) or _build(planner, specs, key)


def plan_for(planner: Callable[..., _Plan], *arguments: object) -> _Plan:
    """The plan for live arguments, which may be a user's. Under torch.compile it is traced instead of cached."""
    if torch.compiler.is_compiling():
        return planner(*[describe(argument, True) for argument in arguments])
    kinds = tuple(map(type, arguments))  # since 32.0 equals 32
    specs = list(arguments)
    for i in _places_to_describe(kinds):
        specs[i] = spec_of(specs[i]) if kinds[i] is Tensor else describe(specs[i])  # type: ignore[arg-type]
    key = settings.current(), planner, torch.is_grad_enabled(), kinds, *specs
    try:
        plan = not _is_uncached.get() and _plans.get(key)
    except TypeError:
        plan = None
    return plan or _build(planner, specs, key)


@functools.lru_cache(_MOST_PLANS)
def _places_to_describe(kinds: tuple[type, ...]) -> list[int]:
    return [i for i, kind in enumerate(kinds) if kind not in _PLAIN_VALUES]


def run(planner: Callable[..., Callable[..., None]], *arguments: object) -> None:
    """For a back end's operators, whose plans take the arguments that their planners were described."""
    plan_for(planner, *arguments)(*arguments)


def clear() -> None:
    _plans.clear()


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """Meanwhile, this thread neither finds plans nor keeps them."""
    token = _is_uncached.set(True)
    try:
        yield
    finally:
        _is_uncached.reset(token)


def allocator(spec: TensorSpec) -> Callable[[], Tensor]:
    """Its tensors are uninitialized, unless they have padding, which no kernel writes.

    An uncached plan is a listing's, which launches nothing. Its tensors are zeros, since PyTorch may index by them.
    """
    shape, strides = tuple(map(int, spec.shape)), tuple(map(int, spec.strides))
    dtype, device = spec.dtype, spec.device
    size = max(map(int.__mul__, shape, strides))
    if 0 < spec.numel() < size or (spec.numel() and _is_uncached.get()):
        return lambda: torch.zeros(size, dtype=dtype, device=device).as_strided(shape, strides)
    if device.type != "cuda" or _quick_empty is None:
        return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    index, current_device = device.index, torch._C._cuda_getDevice

    def empty() -> Tensor:
        if current_device() == index:
            return _quick_empty(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return empty


def rows_aligned(width: int, *matrices: TensorSpec | None) -> bool:
    """Whether every chunk is whole and every row starts on 16 bytes, so that vector accesses are safe."""
    offsets = width
    for matrix in matrices:
        if matrix is not None:
            offsets |= (1 if matrix.offset is None else matrix.offset) | matrix.strides[0] * matrix.dtype.itemsize
    return offsets % 16 == 0


def _same(x: Tensor) -> Tensor:
    return x


_copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)


def unit_stride(x: TensorSpec) -> tuple[TensorSpec, Converter]:
    """What a kernel gets in place of x, and how. It takes any row stride that fits 32 bits, and contiguous rows."""
    return (x, _same) if x.strides[-1] == 1 and x.strides[0] < 2**31 else (x.new(*x.shape), _copy)


def aligned(x: TensorSpec) -> tuple[TensorSpec, Converter]:
    """Keeps an oddly placed input from needing the slow, ragged variant of a cast, which a kernel pack doesn't hold."""
    return (x, _same) if x.strides[1] == 1 and rows_aligned(0, x) else (x.new(*x.shape), _copy)


def realigned(x: Tensor) -> Tensor:
    return aligned(spec_of(x))[1](x)
