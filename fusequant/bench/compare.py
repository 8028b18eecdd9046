"""Comparing a result with the reference's, for the benchmarks and the doctor."""

from typing import Any

from torch import Tensor

from fusequant.errors import FuseQuantError


def tensors_of(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for part in value for tensor in tensors_of(part)]


def check_close(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> float:
    """The relative error, which must be within `tolerance`. FP64 holds every bit of a word of packed scales."""
    actual, expected = actual.to(expected.device).double(), expected.double()
    error = ((actual - expected).norm() / expected.norm()).item()
    if not error <= tolerance:
        raise FuseQuantError(f"{name} is off by {error:.2g}, where {tolerance:g} is allowed")
    return error
