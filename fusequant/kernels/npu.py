"""The only way in to torch_npu, which can't be imported without CANN."""

import functools
import importlib
from typing import Any

import torch

DEVICE_TYPE = "npu"


def is_npu(device: torch.device) -> bool:
    return device.type == DEVICE_TYPE


def runtime() -> Any:
    return importlib.import_module("torch_npu")


def current_device() -> torch.device | None:
    try:
        driver = runtime().npu
    except (ImportError, OSError, RuntimeError):
        return None
    return torch.device(DEVICE_TYPE, driver.current_device()) if driver.is_available() else None


@functools.cache
def properties(device: torch.device) -> Any:
    return runtime().npu.get_device_properties(device)
