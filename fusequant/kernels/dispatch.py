"""The one place that picks a back end: from the device, unless the user forced one."""

import functools
from typing import NamedTuple

import torch

from fusequant.kernels import forcing, npu
from fusequant.kernels.ascend import Ascend, ReferenceOnNpu
from fusequant.kernels.ascend import support as npu_support
from fusequant.kernels.backend import Backend
from fusequant.kernels.cuda.blackwell import Blackwell
from fusequant.kernels.cuda.hopper import Hopper
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.support import FAMILIES, device_obstacle
from fusequant.kernels.reference import Reference

CUDA_BACKENDS = {"hopper": Hopper(), "blackwell": Blackwell()}
BACKENDS: dict[str, Backend] = {"reference": Reference(), **CUDA_BACKENDS, "ascend": Ascend()}
_REFERENCE_ON_NPU = ReferenceOnNpu()


class Choice(NamedTuple):
    name: str
    fallback: str | None = None  # why a faster back end or kernel was passed over


@functools.cache
def _choose(wanted: str, device: torch.device, obstacle: str | None) -> Choice:
    if wanted == "ascend" or (wanted == "auto" and npu.is_npu(device)):
        obstacle = npu_support.device_obstacle(device)  # the CUDA kernels' limits don't apply
        if obstacle is None:
            return Choice("ascend")
    elif wanted == "reference" or (wanted == "auto" and device.type in ("cpu", "meta")):
        return Choice("reference")
    elif (obstacle := device_obstacle(device) or obstacle) is None:
        family = FAMILIES[compiler.architecture(device)]
        if wanted in ("auto", family):
            return Choice(family)
        obstacle = f"{device} is not a {wanted.capitalize()} GPU"
    forcing.fall_back(obstacle)
    return Choice("reference", obstacle)


def choose(device: torch.device, obstacle: str | None = None) -> Choice:
    """`obstacle` is what keeps the GPU kernels from this particular work, from `cuda.support`."""
    choice = _choose(forcing.wanted(), device, obstacle)
    return choice._replace(fallback=choice.fallback or BACKENDS[choice.name].failures())


def select(device: torch.device, obstacle: str | None = None) -> Backend:
    name = _choose(forcing.wanted(), device, obstacle).name
    return _REFERENCE_ON_NPU if name == "reference" and npu.is_npu(device) else BACKENDS[name]
