"""The one place that picks a back end: from the device, unless the user forced one."""

import functools
from typing import NamedTuple

import torch

from fusequant.kernels import forcing, npu
from fusequant.kernels.ascend import Ascend, ReferenceOnNpu
from fusequant.kernels.ascend import support as npu_support
from fusequant.kernels.backend import Backend
from fusequant.kernels.cpu import Cpu
from fusequant.kernels.cuda.ampere import Ampere
from fusequant.kernels.cuda.backend import ReferenceOnCuda
from fusequant.kernels.cuda.blackwell import Blackwell
from fusequant.kernels.cuda.chips import chip_of
from fusequant.kernels.cuda.hopper import Hopper
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.support import device_unsupported_reason
from fusequant.kernels.reference import Reference

CUDA_BACKENDS = {"ampere": Ampere(), "hopper": Hopper(), "blackwell": Blackwell()}
CPU = Cpu()
BACKENDS: dict[str, Backend] = {"reference": Reference(), "cpu": CPU, **CUDA_BACKENDS, "ascend": Ascend()}
REFERENCE_ON_CUDA = ReferenceOnCuda()  # the steps of a model that a CUDA back end has none for
_REFERENCE_ON_NPU = ReferenceOnNpu()


class Choice(NamedTuple):
    name: str
    fallback: str | None = None  # why a faster back end or kernel was passed over


@functools.cache
def _choose(wanted: str, device: torch.device, unsupported_reason: str | None) -> Choice:
    if wanted == "ascend" or (wanted == "auto" and npu.is_npu(device)):
        unsupported_reason = npu_support.device_unsupported_reason(device)  # the CUDA kernels' limits don't apply
        if unsupported_reason is None:
            return Choice("ascend")
    elif wanted == "reference" or (wanted in ("auto", "cpu") and device.type == "meta"):
        return Choice("reference")
    elif wanted == "cpu" or (wanted == "auto" and device.type == "cpu"):
        unsupported_reason = CPU.unsupported_reason if device.type == "cpu" else f"the tensors are on {device}"
        if unsupported_reason is None:
            return Choice("cpu")
    elif (unsupported_reason := device_unsupported_reason(device) or unsupported_reason) is None:
        family = chip_of(compiler.architecture(device)).backend
        if wanted in ("auto", family):
            return Choice(family)
        unsupported_reason = f"{device} is not {'an' if wanted == 'ampere' else 'a'} {wanted.capitalize()} GPU"
    forcing.fall_back(unsupported_reason)
    return Choice("reference", unsupported_reason)


def choose(device: torch.device, unsupported_reason: str | None = None) -> Choice:
    """`unsupported_reason` is what keeps the GPU kernels from this particular work, from `cuda.support`."""
    choice = _choose(forcing.wanted(), device, unsupported_reason)
    return choice._replace(fallback=choice.fallback or BACKENDS[choice.name].failures())


def select(device: torch.device, unsupported_reason: str | None = None) -> Backend:
    name = _choose(forcing.wanted(), device, unsupported_reason).name
    return _REFERENCE_ON_NPU if name == "reference" and npu.is_npu(device) else BACKENDS[name]
