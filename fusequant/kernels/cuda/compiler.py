"""Turns TileLang programs into callables. The only place that knows how TileLang compiles and caches.

A program is named by "module:function" and its arguments, so that TileLang is imported on first use and not before.
TileLang's own disk cache keeps the binaries: it publishes each one with an atomic rename, so processes can share it.
"""

import contextlib
import functools
import importlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch

from fusequant.errors import FuseQuantError
from fusequant.kernels import replay
from fusequant.kernels.cuda import packs

Program = tuple[Hashable, ...]  # its name, then the arguments of the function that builds it
Kernel = Callable[..., None]

PRINT_SOURCE = "FUSEQUANT_PRINT_KERNELS"
# The programs place their own guards and barriers.
PASS_CONFIGS = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_buffer_init_check": True,
    "tl.disable_out_of_bound_warning": True,
    "tl.disable_loop_unswitching": True,
}

ARCH = "sm_90a"
_kernels: dict[Program, Kernel] = {}
_listed: ContextVar[list[Program] | None] = ContextVar("listed", default=None)
_lock = threading.Lock()
_gpu_count = functools.cache(torch.cuda.device_count)


@functools.cache
def missing_runtime() -> str | None:
    """What keeps compiled kernels from being loaded here, with the remedy, or None."""
    try:
        importlib.import_module("tilelang")
    except (ImportError, OSError) as error:
        return f"TileLang can't be imported ({error}); install it with `pip install tilelang==0.1.16`"
    return None


@functools.cache
def missing_toolchain() -> str | None:
    """What keeps kernels from being compiled here, with the remedy, or None."""
    if obstacle := missing_runtime():
        return obstacle
    from tilelang.contrib import nvcc

    with contextlib.suppress(RuntimeError):
        if os.path.isfile(nvcc.get_nvcc_compiler()):
            return None
    return "nvcc was not found; set CUDA_HOME, or run `pip install 'tilelang[nvcc]'`"


def trace(program: Program) -> Any:
    name, *arguments = program
    module, function = str(name).split(":")
    return getattr(importlib.import_module(f"fusequant.kernels.{module}"), function)(*arguments)


def target(arch: str) -> dict[str, str]:
    return {"kind": "cuda", "arch": arch}


@contextlib.contextmanager
def quiet_tilelang() -> Iterator[None]:
    """TileLang logs each compilation to standard output, where results go."""
    levels = {handler: handler.level for handler in logging.getLogger("tilelang").handlers}
    for handler in levels:
        handler.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)


def build(programs: Sequence[Program], arch: str = ARCH) -> list[Any]:
    """Compile in parallel, or fetch from the disk cache. Needs no GPU."""
    import tilelang

    def compile_one(function: Any) -> Any:
        return tilelang.compile(function, target=target(arch), execution_backend="tvm_ffi", pass_configs=PASS_CONFIGS)

    functions = [trace(program) for program in programs]
    try:
        with quiet_tilelang(), ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(compile_one, functions))
    except RuntimeError as error:
        raise FuseQuantError(
            f"compiling {programs[0][0]} failed; check the CUDA toolkit, or set FUSEQUANT_BACKEND=reference:\n{error}"
        ) from error


def _load_from_pack(pack: packs.Pack, programs: Sequence[Program]) -> None:
    import tilelang

    for program in programs:
        if program in pack:
            library = tilelang.tvm.runtime.load_module(str(pack.library(program)))
            _kernels[program] = library[packs.entry_point(program)]
        elif obstacle := missing_toolchain():
            raise FuseQuantError(
                f"the kernel pack {pack.folder} lacks a {packs.entry_point(program)} kernel that this call needs. "
                f"Run `fusequant build` for this model, recipe and dtype, or let it compile here: {obstacle}"
            )


def _compile(programs: Sequence[Program]) -> None:
    for program, compiled in zip(programs, build(programs), strict=True):
        if os.environ.get(PRINT_SOURCE, "0") not in ("", "0"):
            print(f"// {program}\n{compiled.get_kernel_source()}", file=sys.stderr)
        # The bare entry point skips TileLang's Python wrapper, which costs more than the launch.
        _kernels[program] = compiled.adapter.get_exportable_executable()[packs.entry_point(program)]


def _not_ready(programs: Sequence[Program]) -> list[Program]:
    return [program for program in dict.fromkeys(programs) if program not in _kernels]


def prepare(programs: Sequence[Program]) -> None:
    """Make these programs ready to launch."""
    if (listed := _listed.get()) is not None:
        listed += programs
    elif _not_ready(programs):
        with _lock:
            if pack := packs.chosen(ARCH):
                _load_from_pack(pack, _not_ready(programs))
            if rest := _not_ready(programs):
                _compile(rest)


@contextlib.contextmanager
def listing() -> Iterator[list[Program]]:
    """Collect the programs that this thread asks for, and neither compile nor launch them."""
    programs: list[Program] = []
    token = _listed.set(programs)
    try:
        yield programs
    finally:
        _listed.reset(token)


def kernel_for(program: Program) -> Kernel:
    kernel = _kernels.get(program)
    if kernel is None:
        prepare([program])
        kernel = _kernels[program]
    return kernel


def call_on_device(kernel: Kernel, first: torch.Tensor, *arguments: Any) -> None:
    """The kernel takes its tensors' current stream, but would leave their device selected."""
    if _gpu_count() < 2 or first.get_device() in (-1, torch.cuda.current_device()):
        kernel(first, *arguments)
    else:
        with torch.cuda.device(first.device):
            kernel(first, *arguments)


def launch(program: Program, *arguments: Any) -> None:
    if (listed := _listed.get()) is not None:
        listed.append(program)
    else:
        replay.run(call_on_device, kernel_for(program), *arguments)
