"""Process-wide settings of the operators. Recipes fix their own arithmetic, so only the core count reaches modules."""

import functools
import os
import threading
from typing import Any, NamedTuple

import torch

from fusequant.errors import FuseQuantError
from fusequant.kernels import npu
from fusequant.kernels.formats import AMAX_FLOORS, LARGEST


class Settings(NamedTuple):
    """One value, since it is part of every launch plan's key."""

    backend: str | None = None  # see `forcing`
    token_alignment: int = 128
    e4m3_floor: float = AMAX_FLOORS["e4m3"]
    e2m1_floor: float = AMAX_FLOORS["e2m1"]
    cores: int | None = None


_current = Settings()
_lock = threading.Lock()


def current() -> Settings:
    return _current


def update(**changes: Any) -> Settings:
    """Returns the settings before."""
    global _current
    with _lock:
        previous, _current = _current, _current._replace(**changes)
    return previous


def reset_runtime_config() -> None:
    """Put every setting back to its default. A forced back end stays."""
    update(**{name: value for name, value in Settings._field_defaults.items() if name != "backend"})


def get_token_alignment() -> int:
    return _current.token_alignment


def set_token_alignment(token_alignment: int) -> None:
    """Set the multiple to which each expert's first row is rounded up in `psum_num_tokens_per_expert`."""
    if not isinstance(token_alignment, int) or not 0 < token_alignment < 2**30:
        raise FuseQuantError(f"token_alignment must be a positive integer, not {token_alignment!r}")
    update(token_alignment=token_alignment)


def _check_floor_key(fmt: str, use_e4m3_sf: bool) -> None:
    if fmt not in LARGEST:
        raise FuseQuantError(f"fmt must be 'e4m3' or 'e2m1', not {fmt!r}")
    if use_e4m3_sf is not False:
        raise FuseQuantError("use_e4m3_sf must be False: these operators write FP32 and E8M0 scales")


def get_amax_clamp_for_quant(fmt: str, use_e4m3_sf: bool = False) -> float:
    _check_floor_key(fmt, use_e4m3_sf)
    return _current.e4m3_floor if fmt == "e4m3" else _current.e2m1_floor


def set_amax_clamp_for_quant(fmt: str, use_e4m3_sf: bool = False, clamp_min_value: float | None = None) -> None:
    """Set the least block maximum that a cast to `fmt` assumes."""
    if clamp_min_value is None:
        raise FuseQuantError("clamp_min_value is missing: call set_amax_clamp_for_quant(fmt, clamp_min_value=...)")
    _check_floor_key(fmt, use_e4m3_sf)
    least = LARGEST[fmt] * 2.0**-126  # keeps every scale a normal FP32 number
    if not least <= clamp_min_value <= torch.finfo(torch.float32).max:
        raise FuseQuantError(f"clamp_min_value must be finite and at least {least:.3g}, not {clamp_min_value!r}")
    update(**{f"{fmt}_floor": float(clamp_min_value)})


@functools.cache
def _multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


def _device_cores() -> int:
    if torch.cuda.is_available():
        return _multiprocessors(torch.cuda.current_device())
    device = npu.current_device()
    return (os.cpu_count() or 1) if device is None else npu.properties(device).cube_core_num


def usable_vector_cores(device: torch.device) -> int:
    """Each of an NPU's AI cores is a cube core and its vector cores."""
    chip = npu.properties(device)
    return min(_current.cores or chip.cube_core_num, chip.cube_core_num) * chip.vector_core_num // chip.cube_core_num


def usable_multiprocessors(device: torch.device) -> int:
    available = 1 if device.type == "meta" else _multiprocessors(device.index)
    return min(_current.cores or available, available)


def get_num_ai_cores() -> int:
    return _current.cores or _device_cores()


def set_num_ai_cores(num_ai_cores: int) -> None:
    """Limit the multiprocessors or AI cores that persistent kernels occupy, say to leave some for communication."""
    if not isinstance(num_ai_cores, int) or not 0 < num_ai_cores <= _device_cores():
        raise FuseQuantError(f"num_ai_cores must be an integer from 1 to {_device_cores()}, not {num_ai_cores!r}")
    update(cores=num_ai_cores)
