"""On hardware that no kernel has run on, each is compared with the reference on a small input at first use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusequant.errors import FuseQuantError
from fusequant.kernels import forcing, npu, samples
from fusequant.kernels.capture import is_capturing
from fusequant.kernels.formats import Quantized, Weight, input_scale_of

Faults = dict[object, str | None]  # what a back end has checked, and what was wrong with each

TOLERANCE = 1e-2  # a few roundings to BF16 cost a third of this, and a wrong scale ten times as much
_NEIGHBOURING_CODES = 0.01  # the fraction of codes that an approximate exponential may change


def summary(faults: Faults) -> str | None:
    return "; ".join(dict.fromkeys(filter(None, faults.values()))) or None


def passes(faults: Faults, key: object, name: str, device: torch.device, agrees: Callable[[], bool]) -> bool:
    if (key, device) not in faults:
        if is_capturing(device):
            raise FuseQuantError(f"{name} must be checked before it is captured in a graph; call it once first")
        try:
            with torch.no_grad():
                fault = None if agrees() else "it disagrees with the reference"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            fault = f"it raised {error!r}"
        faults[key, device] = fault and f"{name} failed its first-use check: {fault}"
        if fault:
            forcing.say_once(
                f"is leaving out a kernel, since {faults[key, device]}. Please report `fusequant doctor`'s output."
            )
    return faults[key, device] is None


def is_close(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    """On the CPU, since an NPU has no FP64."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def _agree(actual: Tensor, expected: Tensor, exact: bool) -> bool:
    if expected.is_floating_point() and expected.itemsize > 1:
        return is_close(actual.nan_to_num(), expected.nan_to_num(), 0 if exact else TOLERANCE)
    different = actual.view(torch.uint8) != expected.view(torch.uint8) if expected.itemsize == 1 else actual != expected
    return bool(different.sum() <= (0 if exact else 1 + _NEIGHBOURING_CODES * different.numel()))


def tensors_in(arguments: tuple[Any, ...]) -> list[Tensor]:
    opened = [(*part, part.tensor_scale) if isinstance(part, Quantized) else part for part in arguments]
    return [leaf for leaf in tree_leaves(opened) if isinstance(leaf, Tensor)]


def copied(value: Any, device: torch.device | str) -> Any:
    """An argument, or a tuple or list of them, with every tensor copied to `device`."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, Quantized):
        data, sf, tensor_scale, input_scale = copied((*value, value.tensor_scale, input_scale_of(value)), device)
        if isinstance(value, Weight):
            return Weight.of(data, sf, tensor_scale, input_scale, value.format)
        return Quantized(data, sf, value.format, tensor_scale, value.swizzled)
    if not isinstance(value, tuple | list):
        return value
    return getattr(value, "_make", list if isinstance(value, list) else tuple)(copied(part, device) for part in value)


def operator_passes(
    faults: Faults, key: object, operator: Callable[..., None], twin: Callable[..., None], arguments: tuple[Any, ...]
) -> bool:
    """For an operator that writes to its arguments. If it doesn't pass, run its `twin` in the reference."""
    name, device = twin.__name__, (arguments[0] if isinstance(arguments[0], Tensor) else arguments[0].data).device

    def agrees() -> bool:
        ours = samples.arguments_like(arguments)
        theirs = copied(ours, "cpu" if npu.is_npu(device) else device)  # an NPU has no FP64
        twin(*theirs)
        operator(*ours)
        exact = "swiglu" not in name and all(getattr(part, "fused", None) != "swiglu" for part in arguments)
        return all(_agree(a.to(b.device), b, exact) for a, b in zip(tensors_in(ours), tensors_in(theirs), strict=True))

    if passes(faults, key, name, device, agrees):
        return True
    forcing.fall_back(f"{name} failed its first-use check")
    return False
