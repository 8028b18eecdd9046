"""Turns programs into callables. A program is "module:function" and its arguments."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from fusequant.errors import FuseQuantError
from fusequant.kernels import npu, settings
from fusequant.kernels.tilelang_jit import Program, print_source, quiet_tilelang, trace

Arguments = dict[str, Any]  # by parameter name; a kernel takes those that it has
Kernel = tuple[list[str], Callable[..., None]]

# The programs place their own flags and guards, and their buffers hold several stages.
PASS_CONFIGS = {
    "tl.enable_auto_schedule": False,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_buffer_init_check": True,
    "tl.disable_loop_unswitching": True,
}

_kernels: dict[Program, Kernel] = {}
_lock = threading.Lock()


def traced(program: Program) -> Any:
    return trace((f"ascend.programs.{program[0]}", *program[1:]))


def build(program: Program) -> Kernel:
    """Compile with CANN, or fetch from TileLang's disk cache."""
    import tilelang

    function = traced(program)
    try:
        with quiet_tilelang():
            kernel = tilelang.compile(function, target="ascend", execution_backend="tvm_ffi", pass_configs=PASS_CONFIGS)
    except RuntimeError as error:
        raise FuseQuantError(
            f"compiling {program[0]} failed; check the CANN toolkit, or set FUSEQUANT_BACKEND=reference:\n{error}"
        ) from error
    print_source(program, kernel)
    return [parameter.name for parameter in function.params], kernel


def launch(program: Program, device: torch.device, arguments: Arguments) -> None:
    if program not in _kernels:
        with _lock:
            _kernels[program] = _kernels.get(program) or build(program)
    names, kernel = _kernels[program]
    arguments = arguments | {"cores": settings.usable_vector_cores(device)}
    with npu.runtime().npu.device(device):  # the kernel would leave its tensors' device selected
        kernel(*(arguments[name] for name in names))
