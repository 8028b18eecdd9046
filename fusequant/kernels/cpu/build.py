"""Compiles `csrc` for one instruction set, once, with setuptools. It honours `CXX` and `CXXFLAGS`."""

import hashlib
import logging
import os
import sysconfig
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

from fusequant.errors import FuseQuantError
from fusequant.kernels.cache import CACHE_VARIABLE, cache_folder

SOURCES = Path(__file__).with_name("csrc")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = ("-DFQ_AVX512", *_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")))
INSTRUCTION_SETS = {
    "AMX": ("-DFQ_AMX", "-DFQ_TILES", "-DFQ_VNNI", *_AVX512, "-mavx512vnni", "-mavx512vbmi"),
    "AVX512": _AVX512,
    "AVX2": ("-DFQ_AVX2", *_AVX2),
    "portable": (),
}
# Casts must round as the reference does, so a product and a sum fuse only where the source says so.
FLAGS = ("-std=c++17", "-O3", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
_QUIET = "-w"  # Python's own flags have -Wall, under which GCC 12 prints pages about its AVX-512 headers


def _has_amx() -> bool:
    """Linux lends the tile registers only to a process that asks for them, as this does."""
    is_lowered = os.environ.get("ATEN_CPU_CAPABILITY") == "avx512"
    return not is_lowered and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def instruction_sets() -> list[str]:
    """This machine's, best first. PyTorch detects them, so `ATEN_CPU_CAPABILITY` can lower the choice."""
    names, best = list(INSTRUCTION_SETS), torch.backends.cpu.get_cpu_capability()
    best = "AMX" if best == "AVX512" and _has_amx() else best
    return names[names.index(best) if best in names else -1 :]


def _compile(flags: tuple[str, ...], path: Path) -> None:
    from setuptools import Distribution, Extension, errors

    sources = [str(SOURCES / "kernels.cpp")]
    extension = Extension("kernels", sources, extra_compile_args=[*flags], extra_link_args=["-fopenmp"], language="c++")
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        command.build_lib = command.build_temp = folder
        command.ensure_finalized()
        try:
            command.run()
        except (errors.BaseError, errors.CCompilerError) as error:
            raise FuseQuantError(
                f"its CPU kernels need a C++17 compiler with OpenMP, such as g++, and didn't compile ({error})"
            ) from error
        os.replace(command.get_ext_fullpath("kernels"), path)


def built(instruction_set: str) -> Path:
    flags = (*FLAGS, _QUIET, "-fopenmp", *INSTRUCTION_SETS[instruction_set])
    digest = hashlib.sha256(repr((flags, os.environ.get("CXXFLAGS"), sysconfig.get_platform())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    path = cache_folder() / f"cpu-{instruction_set}-{digest.hexdigest()[:16]}.so"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                logging.getLogger("fusequant").info("compiling the CPU kernels for %s, once", instruction_set)
                _compile(flags, path)
    except OSError as error:
        raise FuseQuantError(
            f"it can't write the kernel cache ({error}); set {CACHE_VARIABLE} to a writable folder"
        ) from error
    return path
