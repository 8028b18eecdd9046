"""The one place that picks a back end: from the device, unless the user forced one."""

import functools
import logging
import os
from types import ModuleType
from typing import NamedTuple

import torch

from fusequant.errors import FuseQuantError
from fusequant.kernels import hopper, reference, replay
from fusequant.kernels.hopper.support import device_obstacle

ENVIRONMENT_VARIABLE = "FUSEQUANT_BACKEND"
_BACKENDS = {"reference": reference, "hopper": hopper}
_forced: str | None = None
_log = logging.getLogger("fusequant")


class Choice(NamedTuple):
    name: str
    fallback: str | None = None  # why a faster back end was passed over


def _check_name(name: str, source: str) -> None:
    if name != "auto" and name not in _BACKENDS:
        raise FuseQuantError(f"{source} must be one of auto, {', '.join(_BACKENDS)}; not {name!r}")


@functools.cache
def _from_environment() -> str:
    name = os.environ.get(ENVIRONMENT_VARIABLE) or "auto"
    _check_name(name, ENVIRONMENT_VARIABLE)
    return name


class set_backend:
    """Force "reference" or "hopper" for the whole process, or go back to "auto". Also works as a `with` block.

    A forced back end runs or raises: it never falls back.
    """

    def __init__(self, name: str) -> None:
        global _forced
        _check_name(name, "the back end")
        self._previous, _forced = _forced, name
        replay.forget()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _forced
        _forced = self._previous
        replay.forget()


@functools.cache
def _say_once(fallback: str) -> None:
    _log.warning("fusequant is using its slow PyTorch back end: %s", fallback)


@functools.cache
def _choose(wanted: str, device: torch.device, obstacle: str | None) -> Choice:
    if wanted == "reference" or (wanted == "auto" and device.type in ("cpu", "meta")):
        return Choice("reference")
    obstacle = device_obstacle(device) or obstacle
    if obstacle is None:
        return Choice("hopper")
    if wanted == "hopper":
        raise FuseQuantError(f"the hopper back end was forced, but {obstacle}. Choose the back end 'auto'.")
    _say_once(obstacle)
    return Choice("reference", obstacle)


def choose(device: torch.device, obstacle: str | None = None) -> Choice:
    """`obstacle` is what keeps Hopper's kernels from this particular work, from `hopper.support`."""
    return _choose(_forced or _from_environment(), device, obstacle)


def select(device: torch.device, obstacle: str | None = None) -> ModuleType:
    return _BACKENDS[choose(device, obstacle).name]
