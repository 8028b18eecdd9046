"""Compiles and loads kernels. The only place that knows how TileLang compiles and caches.

A kernel is named by "module:function" and its arguments, so that TileLang is imported on first use and not before.
TileLang's own disk cache keeps the binaries: it publishes each one with an atomic rename, so processes can share it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fusequant.errors import FuseQuantError
from fusequant.kernels import forcing, plans
from fusequant.kernels.cuda import chips
from fusequant.kernels.cuda.jit import cute_compiler, packs
from fusequant.kernels.tilelang_jit import KernelId, missing_runtime, print_source, quiet_tilelang, trace

if TYPE_CHECKING:
    from tilelang import JITKernel
    from tvm.tirx import PrimFunc

Kernel = Callable[..., None]

ACT_AS = "FUSEQUANT_ACT_AS"

# The kernels place their own guards and barriers.
PASS_CONFIGS = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_buffer_init_check": True,
    "tl.disable_out_of_bound_warning": True,
    "tl.disable_loop_unswitching": True,
}

_kernels: dict[tuple[KernelId, str], Kernel] = {}  # by kernel and architecture
_listed: ContextVar[list[KernelId] | None] = ContextVar("listed", default=None)
_assumed: ContextVar[str] = ContextVar("assumed", default=chips.HOPPER)
_lock = threading.Lock()
_gpu_count = functools.cache(torch.cuda.device_count)


class CompileError(FuseQuantError, RuntimeError):
    """The compiler refused a kernel. A first-use check takes a RuntimeError for the kernel's own fault."""


@functools.cache
def missing_toolchain(arch: str = chips.HOPPER) -> str | None:
    """What keeps kernels from being compiled here for `arch`, with the remedy, or None."""
    if unsupported_reason := missing_runtime():
        return unsupported_reason
    from tilelang.contrib import nvcc

    with contextlib.suppress(RuntimeError):
        if os.path.isfile(path := nvcc.get_nvcc_compiler()):
            found = re.search(r"release (\d+)\.(\d+)", subprocess.getoutput(shlex.join([path, "--version"])))
            if not found or tuple(map(int, found.groups())) < (12, 0):  # the first with sm_90a and C++20
                fault = f"is {found[0]}, and the kernels need 12.0 or newer" if found else "doesn't tell its release"
            elif (
                chips.ptx_target(arch).rstrip("af")
                not in subprocess.getoutput(shlex.join([path, "--list-gpu-code"])).split()
            ):
                fault = f"is {found[0]}, which can't compile for {arch}"
            else:
                return None
            return f"{path} {fault}; set CUDA_HOME to a newer toolkit, such as `pip install 'tilelang[nvcc]'` brings"
    return "nvcc was not found; set CUDA_HOME, or run `pip install 'tilelang[nvcc]'`"


@functools.cache
def _gpu_architecture(device: torch.device) -> str:
    capability, acted = torch.cuda.get_device_capability(device), os.environ.get(ACT_AS)
    own, nearest = chips.own_target(*capability), chips.target_for(*capability)
    if acted and acted != own:
        if acted not in chips.CHIPS:
            raise FuseQuantError(f"{ACT_AS} must be one of {', '.join(chips.CHIPS)}; not {acted!r}")
        if own != chips.HOPPER:
            raise FuseQuantError(f"only a Hopper can act as another chip, and this GPU is {own}; unset {ACT_AS}")
        forcing.say_once(f"is running the kernels for {acted}, since {ACT_AS} is set")
        return chips.on_hopper(acted)
    if nearest not in (own, None) and not torch.version.hip:
        forcing.say_once(f"has no kernels of its own for {own}, and takes those for {nearest}")
    return nearest or own


def architecture(device: torch.device) -> str:
    return _gpu_architecture(device) if device.type == "cuda" else _assumed.get()


def pass_configs(function: PrimFunc) -> dict[str, bool]:
    """TileLang would let ours override a kernel's own."""
    own = function.attrs.get("tilelang_pass_configs", {})
    return PASS_CONFIGS | {str(name): bool(value) for name, value in own.items()}


def target(arch: str) -> dict[str, object]:
    ptx, code = chips.ptx_target(arch), chips.code_target(arch)
    return {"kind": "cuda", "arch": ptx} | ({} if ptx == code else {"code": [code.rstrip("a")]})


def traced(kernel_id: KernelId, arch: str) -> PrimFunc:
    from fusequant.kernels.cuda.jit.backport import backport

    chip = chips.chip_of(arch)
    return trace(kernel_id) if chip.tma else backport(trace(kernel_id), chip)


def build(kernel_ids: Sequence[KernelId], arch: str) -> list[JITKernel | Path]:
    """Compile in parallel, or fetch from the disk cache: TileLang's kernels, and the paths of CuTe's. Needs no GPU."""
    import tilelang

    functions = {each: traced(each, arch) for each in kernel_ids if not cute_compiler.is_cute(each)}

    def compile_one(kernel_id: KernelId) -> JITKernel | Path:
        try:
            if (function := functions.get(kernel_id)) is None:
                return cute_compiler.library(kernel_id, arch)
            options = {"target": target(arch), "execution_backend": "tvm_ffi", "pass_configs": pass_configs(function)}
            return tilelang.compile(function, **options)
        except FuseQuantError:
            raise
        except Exception as error:  # the two compilers' errors share no other class
            raise CompileError(
                f"compiling {kernel_id[0]} failed; check the CUDA toolkit, or set FUSEQUANT_BACKEND=reference:\n{error}"
            ) from error

    with quiet_tilelang(), ThreadPoolExecutor(os.cpu_count()) as pool:
        pending = {kernel_id: pool.submit(compile_one, kernel_id) for kernel_id in functions}
        libraries = {kernel_id: compile_one(kernel_id) for kernel_id in kernel_ids if kernel_id not in pending}
        return [libraries.get(kernel_id) or pending[kernel_id].result() for kernel_id in kernel_ids]


def export(compiled: JITKernel | Path, path: Path) -> None:
    """Write one of `build`'s results as a shared library."""
    if isinstance(compiled, Path):
        shutil.copy(compiled, path)
    else:
        compiled.export_library(str(path))


def _load(library: Path, kernel_id: KernelId) -> Kernel:
    import tilelang

    return tilelang.tvm.runtime.load_module(str(library))[packs.entry_point(kernel_id)]


def _load_from_pack(pack: packs.Pack, kernel_ids: Sequence[KernelId]) -> None:
    for kernel_id in kernel_ids:
        if kernel_id in pack:
            _kernels[kernel_id, pack.arch] = _load(pack.library(kernel_id), kernel_id)
        elif unsupported_reason := missing_toolchain(pack.arch) or (
            cute_compiler.is_cute(kernel_id) and cute_compiler.missing_dsl()
        ):
            raise FuseQuantError(
                f"the kernel pack {pack.folder} lacks a {packs.entry_point(kernel_id)} kernel that this call needs. "
                f"Run `fusequant build` for this model, recipe and dtype, or let it compile here: {unsupported_reason}"
            )


def _compile(kernel_ids: Sequence[KernelId], arch: str) -> None:
    for kernel_id, compiled in zip(kernel_ids, build(kernel_ids, arch), strict=True):
        if isinstance(compiled, Path):
            _kernels[kernel_id, arch] = _load(compiled, kernel_id)
            continue
        print_source(kernel_id, compiled)
        # The bare entry point skips TileLang's Python wrapper, which costs more than the launch.
        _kernels[kernel_id, arch] = compiled.adapter.get_exportable_executable()[packs.entry_point(kernel_id)]


def _not_ready(kernel_ids: Sequence[KernelId], arch: str) -> list[KernelId]:
    return [kernel_id for kernel_id in dict.fromkeys(kernel_ids) if (kernel_id, arch) not in _kernels]


def prepare(kernel_ids: Sequence[KernelId], arch: str) -> None:
    """Make these kernels ready to launch."""
    if (listed := _listed.get()) is not None:
        listed += kernel_ids
    elif _not_ready(kernel_ids, arch):
        with _lock:
            if pack := packs.chosen(arch):
                _load_from_pack(pack, _not_ready(kernel_ids, arch))
            if rest := _not_ready(kernel_ids, arch):
                _compile(rest, arch)


@contextlib.contextmanager
def listing(arch: str | None = None) -> Iterator[list[KernelId]]:
    """Collect the kernels that this thread asks for, and neither compile nor launch them.

    Meanwhile, tensors that are on no GPU count as being on one of `arch`.
    """
    kernel_ids: list[KernelId] = []
    tokens = _listed.set(kernel_ids), _assumed.set(arch or _assumed.get())
    try:
        with plans.uncached():
            yield kernel_ids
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


def kernel(kernel_id: KernelId, device: torch.device) -> Kernel:
    """For a plan to hold. The first argument of each launch is a tensor on `device`."""
    if (listed := _listed.get()) is not None:
        listed.append(kernel_id)
        return lambda *_: None
    key = kernel_id, architecture(device)
    if key not in _kernels:
        prepare([kernel_id], key[1])
    return _kernels[key] if _gpu_count() < 2 else functools.partial(_call_on_device, _kernels[key])


def launch(kernel_id: KernelId, *arguments: Any) -> None:
    kernel(kernel_id, arguments[0].device)(*arguments)
