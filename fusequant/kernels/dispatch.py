"""The one place that picks a back end: from the device, unless the user forced one."""

import functools
from types import ModuleType
from typing import NamedTuple

import torch

from fusequant.kernels import ascend, forcing, npu, reference
from fusequant.kernels.ascend import fallback as npu_reference
from fusequant.kernels.ascend import support as npu_support
from fusequant.kernels.ascend.first_use import failures as ascend_failures
from fusequant.kernels.cuda import blackwell, hopper
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.support import FAMILIES, device_obstacle

BACKENDS = {"reference": reference, "hopper": hopper, "blackwell": blackwell, "ascend": ascend}
_FAILURES = {"blackwell": blackwell.first_use.failures, "ascend": ascend_failures}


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
    return choice._replace(fallback=_FAILURES[choice.name]()) if choice.name in _FAILURES else choice


def select(device: torch.device, obstacle: str | None = None) -> ModuleType:
    name = _choose(forcing.wanted(), device, obstacle).name
    return npu_reference if name == "reference" and npu.is_npu(device) else BACKENDS[name]
