"""The one place that picks a back end: from the device, unless the user forced one."""

import functools
from types import ModuleType
from typing import NamedTuple

import torch

from fusequant.kernels import blackwell, forcing, hopper, reference
from fusequant.kernels.cuda import compiler
from fusequant.kernels.cuda.support import FAMILIES, device_obstacle

BACKENDS = {"reference": reference, "hopper": hopper, "blackwell": blackwell}


class Choice(NamedTuple):
    name: str
    fallback: str | None = None  # why a faster back end or kernel was passed over


@functools.cache
def _choose(wanted: str, device: torch.device, obstacle: str | None) -> Choice:
    if wanted == "reference" or (wanted == "auto" and device.type in ("cpu", "meta")):
        return Choice("reference")
    obstacle = device_obstacle(device) or obstacle
    if obstacle is None:
        family = FAMILIES[compiler.architecture(device)]
        if wanted in ("auto", family):
            return Choice(family)
        obstacle = f"{device} is not a {wanted.capitalize()} GPU"
    forcing.fall_back(obstacle)
    return Choice("reference", obstacle)


def choose(device: torch.device, obstacle: str | None = None) -> Choice:
    """`obstacle` is what keeps the GPU kernels from this particular work, from `cuda.support`."""
    choice = _choose(forcing.wanted(), device, obstacle)
    return choice._replace(fallback=blackwell.first_use.failures()) if choice.name == "blackwell" else choice


def select(device: torch.device, obstacle: str | None = None) -> ModuleType:
    return BACKENDS[_choose(forcing.wanted(), device, obstacle).name]
