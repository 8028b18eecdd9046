"""The only way in to torch_npu, which can't be imported without CANN."""

import functools
import importlib
from types import ModuleType
from typing import Protocol

import torch

DEVICE_TYPE = "npu"


class Chip(Protocol):
    name: str
    cube_core_num: int
    vector_core_num: int
    total_memory: int


def is_npu(device: torch.device) -> bool:
    return device.type == DEVICE_TYPE


def runtime() -> ModuleType:
    return importlib.import_module("torch_npu")


def current_device() -> torch.device | None:
    try:
        driver = runtime().npu
    except (ImportError, OSError, RuntimeError):
        return None
    return torch.device(DEVICE_TYPE, driver.current_device()) if driver.is_available() else None


@functools.cache
def properties(device: torch.device) -> Chip:
    return runtime().npu.get_device_properties(device)
