"""Turns CuTe DSL kernels into shared libraries, which are cached on disk and run without the DSL."""

import functools
import hashlib
import importlib
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from fusequant.errors import FuseQuantError
from fusequant.kernels.cache import CACHE_VARIABLE, cache_folder
from fusequant.kernels.cuda.chips import code_target
from fusequant.kernels.tilelang_jit import KernelId

_PREFIX = "cuda.quant.cute."


def is_cute(kernel_id: KernelId) -> bool:
    return str(kernel_id[0]).startswith(_PREFIX)


@functools.cache
def missing_dsl() -> str | None:
    if importlib.util.find_spec("cutlass") is None:
        return "the CuTe DSL is not installed; run `pip install nvidia-cutlass-dsl`"
    return None


@functools.cache
def _source_digest() -> str:
    kernels = Path(__file__).parents[2]
    sources = [
        *sorted((kernels / "cuda/quant/cute").glob("*.py")),
        kernels / "cuda/quant/activations.py",
        kernels / "cuda/chips.py",
        kernels / "formats.py",
        kernels / "layouts.py",
    ]
    return hashlib.sha256("".join(path.read_text(encoding="utf-8") for path in sources).encode()).hexdigest()


def _link(objects: Path, library: Path) -> None:
    import nvidia_cutlass_dsl
    from tilelang.contrib import nvcc
    from tvm_ffi import libinfo

    runtime = [path for root in nvidia_cutlass_dsl.__path__ for path in Path(root).glob("**/*runtime_static.a")]
    ffi = Path(libinfo.find_libtvm_ffi()).parent
    command = [nvcc.get_nvcc_compiler(), "-shared", "-cudart=static", "-Xlinker", "-s,--exclude-libs,ALL"]
    toolkit = Path(command[0]).resolve().parents[1]
    command += [objects.name, str(min(runtime)), f"-L{ffi}", f"-L{toolkit / 'lib'}", "-ltvm_ffi", "-o", library.name]
    linked = subprocess.run(command, cwd=library.parent, capture_output=True, text=True)
    if linked.returncode:
        raise FuseQuantError(f"linking a CuTe kernel failed; check the CUDA toolkit:\n{linked.stderr}")


def _compile(kernel_id: KernelId, arch: str) -> Any:
    import cutlass.cute as cute

    module, function = str(kernel_id[0]).split(":")
    launcher, arguments = getattr(importlib.import_module(f"fusequant.kernels.{module}"), function)(
        arch, *kernel_id[1:]
    )
    return cute.compile(launcher, *arguments, options=f"--gpu-arch {code_target(arch)} --enable-tvm-ffi")


def library(kernel_id: KernelId, arch: str) -> Path:
    """Needs no GPU. A library is published by an atomic rename, so processes can share the cache."""
    function = str(kernel_id[0]).split(":")[1]
    key = hashlib.sha256(repr((_source_digest(), kernel_id, arch, os.uname().machine)).encode()).hexdigest()[:32]
    path = cache_folder() / f"{function}-{key}.so"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            objects, linked = Path(folder, "kernel.o"), Path(folder, "kernel.so")
            # Any x86-64 may load it, not only this machine's kind.
            host = {"host_cpu": "x86-64"} if os.uname().machine == "x86_64" else {}
            compiled = _compile(kernel_id, arch)
            compiled.export_to_c(str(objects), function_name=function, export_only_tvm_ffi_symbols=True, **host)
            _link(objects, linked)
            linked.replace(path)
    except OSError as error:
        raise FuseQuantError(
            f"can't write the kernel cache ({error}); set {CACHE_VARIABLE} to a writable folder"
        ) from error
    return path
