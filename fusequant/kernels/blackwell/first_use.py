"""No kernel has run on a Blackwell before, so each is compared with the reference on a small input at first use."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusequant.errors import FuseQuantError
from fusequant.kernels import forcing, reference, replay
from fusequant.kernels.cuda import compiler, samples
from fusequant.kernels.cuda.engines.base import Engine, Problem
from fusequant.kernels.formats import Quantized

_TOLERANCE = 1e-2  # a few roundings to BF16 cost a third of this, and a wrong scale ten times as much
_NEIGHBOURING_CODES = 0.01  # the share of codes that an approximate exponential may change

_faults: dict[Any, str | None] = {}


def failures() -> str | None:
    return "; ".join(dict.fromkeys(filter(None, _faults.values()))) or None


def _passes(key: Any, name: str, device: torch.device, agrees: Callable[[], bool]) -> bool:
    if key not in _faults:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise FuseQuantError(f"{name} must be checked before it is captured in a CUDA graph; call it once first")
        try:
            with replay.unwatched(), torch.no_grad():
                fault = None if agrees() else "it disagrees with the reference"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            fault = f"it raised {error!r}"
        _faults[key] = fault and f"{name} failed its first-use check: {fault}"
        if fault:
            forcing.say_once(
                f"is leaving out a kernel, since {_faults[key]}. Please report `fusequant doctor`'s output."
            )
    return _faults[key] is None


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((actual.double() - expected.double()).norm() <= tolerance * expected.double().norm())


def engine_is_sound(engine: Engine, problems: tuple[Problem, ...], device: torch.device) -> bool:
    def agrees() -> bool:
        return all(_is_close(*pair, _TOLERANCE) for pair in samples.results_of(engine, problems, device))

    name = f"{type(engine).__name__} for {problems[0].weights}"
    return _passes((engine, problems, device), name, device, agrees)


def _agree(actual: Tensor, expected: Tensor, exact: bool) -> bool:
    if expected.is_floating_point() and expected.itemsize > 1:
        return _is_close(actual.nan_to_num(), expected.nan_to_num(), 0 if exact else _TOLERANCE)
    different = actual.view(torch.uint8) != expected.view(torch.uint8) if expected.itemsize == 1 else actual != expected
    return bool(different.sum() <= (0 if exact else 1 + _NEIGHBOURING_CODES * different.numel()))


def _tensors(arguments: tuple[Any, ...]) -> list[Tensor]:
    opened = [(*part, part.tensor_scale) if isinstance(part, Quantized) else part for part in arguments]
    return [leaf for leaf in tree_leaves(opened) if isinstance(leaf, Tensor)]


def checked(operator: Callable[..., None]) -> Callable[..., None]:
    """An operator that writes to its arguments, or its twin in `reference` if one of its kernels is faulty."""
    name, twin = operator.__name__, getattr(reference, operator.__name__)

    @functools.wraps(operator)
    def call(*arguments: Any) -> None:
        def agrees() -> bool:
            ours, theirs = samples.arguments_like(arguments), samples.arguments_like(arguments)
            twin(*theirs)
            operator(*ours)
            exact = "swiglu" not in name and all(getattr(part, "fused", None) != "swiglu" for part in arguments)
            return all(_agree(*pair, exact) for pair in zip(_tensors(ours), _tensors(theirs), strict=True))

        if compiler.is_listing():
            return operator(*arguments)
        with replay.unwatched(), compiler.listing() as programs:
            operator(*arguments)
        device = _tensors(arguments)[0].device
        if _passes((*programs, device), name, device, agrees):
            return operator(*arguments)
        forcing.fall_back(f"{name} failed its first-use check")
        return twin(*arguments)

    return call
