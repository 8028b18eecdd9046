"""Turns programs into callables. The only place that knows how TileLang compiles and caches.

A program is named by "module:function" and its arguments, so that TileLang is imported on first use and not before.
TileLang's own disk cache keeps the binaries: it publishes each one with an atomic rename, so processes can share it.
"""

import contextlib
import functools
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from fusequant.errors import FuseQuantError
from fusequant.kernels import plans
from fusequant.kernels.cuda.jit import cute_compiler, packs
from fusequant.kernels.tilelang_jit import Program, missing_runtime, print_source, quiet_tilelang, trace

Kernel = Callable[..., None]

# The programs place their own guards and barriers.
PASS_CONFIGS = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_buffer_init_check": True,
    "tl.disable_out_of_bound_warning": True,
    "tl.disable_loop_unswitching": True,
}

_kernels: dict[tuple[Program, str], Kernel] = {}  # by program and architecture
_listed: ContextVar[list[Program] | None] = ContextVar("listed", default=None)
_assumed: ContextVar[str] = ContextVar("assumed", default="sm_90a")
_lock = threading.Lock()
_gpu_count = functools.cache(torch.cuda.device_count)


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


@functools.cache
def _gpu_architecture(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def architecture(device: torch.device) -> str:
    return _gpu_architecture(device) if device.type == "cuda" else _assumed.get()


def pass_configs(function: Any) -> dict[str, Any]:
    """TileLang would let ours override a program's own."""
    own = function.attrs.get("tilelang_pass_configs", {})
    return PASS_CONFIGS | {str(name): bool(value) for name, value in own.items()}


def target(arch: str) -> dict[str, str]:
    return {"kind": "cuda", "arch": arch}


def build(programs: Sequence[Program], arch: str) -> list[Any]:
    """Compile in parallel, or fetch from the disk cache: TileLang's kernels, and the paths of CuTe's. Needs no GPU."""
    import tilelang

    def compile_one(function: Any) -> Any:
        options = {"target": target(arch), "execution_backend": "tvm_ffi", "pass_configs": pass_configs(function)}
        return tilelang.compile(function, **options)

    functions = {program: trace(program) for program in programs if not cute_compiler.is_cute(program)}
    try:
        with quiet_tilelang(), ThreadPoolExecutor(os.cpu_count()) as pool:
            pending = {program: pool.submit(compile_one, function) for program, function in functions.items()}
            libraries = {
                program: cute_compiler.library(program, arch) for program in programs if program not in pending
            }
            return [libraries.get(program) or pending[program].result() for program in programs]
    except RuntimeError as error:
        raise FuseQuantError(
            f"compiling {programs[0][0]} failed; check the CUDA toolkit, or set FUSEQUANT_BACKEND=reference:\n{error}"
        ) from error


def export(compiled: Any, path: Path) -> None:
    """Write one of `build`'s results as a shared library."""
    if isinstance(compiled, Path):
        shutil.copy(compiled, path)
    else:
        compiled.export_library(str(path))


def _load(library: Path, program: Program) -> Kernel:
    import tilelang

    return tilelang.tvm.runtime.load_module(str(library))[packs.entry_point(program)]


def _load_from_pack(pack: packs.Pack, programs: Sequence[Program]) -> None:
    for program in programs:
        if program in pack:
            _kernels[program, pack.arch] = _load(pack.library(program), program)
        elif obstacle := missing_toolchain() or (cute_compiler.is_cute(program) and cute_compiler.missing_dsl()):
            raise FuseQuantError(
                f"the kernel pack {pack.folder} lacks a {packs.entry_point(program)} kernel that this call needs. "
                f"Run `fusequant build` for this model, recipe and dtype, or let it compile here: {obstacle}"
            )


def _compile(programs: Sequence[Program], arch: str) -> None:
    for program, compiled in zip(programs, build(programs, arch), strict=True):
        if isinstance(compiled, Path):
            _kernels[program, arch] = _load(compiled, program)
            continue
        print_source(program, compiled)
        # The bare entry point skips TileLang's Python wrapper, which costs more than the launch.
        _kernels[program, arch] = compiled.adapter.get_exportable_executable()[packs.entry_point(program)]


def _not_ready(programs: Sequence[Program], arch: str) -> list[Program]:
    return [program for program in dict.fromkeys(programs) if (program, arch) not in _kernels]


def prepare(programs: Sequence[Program], arch: str) -> None:
    """Make these programs ready to launch."""
    if (listed := _listed.get()) is not None:
        listed += programs
    elif _not_ready(programs, arch):
        with _lock:
            if pack := packs.chosen(arch):
                _load_from_pack(pack, _not_ready(programs, arch))
            if rest := _not_ready(programs, arch):
                _compile(rest, arch)


@contextlib.contextmanager
def listing(arch: str | None = None) -> Iterator[list[Program]]:
    """Collect the programs that this thread asks for, and neither compile nor launch them.

    Meanwhile, tensors that are on no GPU count as being on one of `arch`.
    """
    programs: list[Program] = []
    tokens = _listed.set(programs), _assumed.set(arch or _assumed.get())
    try:
        with plans.uncached():
            yield programs
    finally:
        _listed.reset(tokens[0])
        _assumed.reset(tokens[1])


def is_listing() -> bool:
    return _listed.get() is not None


def _call_on_device(kernel: Kernel, first: torch.Tensor, *arguments: object) -> None:
    """The kernel takes its tensors' current stream, but would leave their device selected."""
    if _gpu_count() < 2 or first.get_device() in (-1, torch.cuda.current_device()):
        kernel(first, *arguments)
    else:
        with torch.cuda.device(first.device):
            kernel(first, *arguments)


def kernel(program: Program, device: torch.device) -> Kernel:
    """For a plan to hold. The first argument of each launch is a tensor on `device`."""
    if (listed := _listed.get()) is not None:
        listed.append(program)
        return lambda *_: None
    key = program, architecture(device)
    if key not in _kernels:
        prepare([program], key[1])
    return _kernels[key] if _gpu_count() < 2 else functools.partial(_call_on_device, _kernels[key])


def launch(program: Program, *arguments: Any) -> None:
    kernel(program, arguments[0].device)(*arguments)
