"""A pack is a folder of compiled kernels, which run where there is no CUDA compiler.

It holds one shared library for each kernel, and a manifest that says what they were built from and for.
"""

import functools
import hashlib
import json
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import fusequant
from fusequant.errors import FuseQuantError
from fusequant.kernels.tilelang_jit import KernelId

_Compiled = TypeVar("_Compiled")

ENVIRONMENT_VARIABLE = "FUSEQUANT_KERNEL_PACK"
MANIFEST = "fusequant-pack.json"


@functools.cache
def _source_digest() -> str:
    """Two checkouts can share a version number and differ in their kernels."""
    root = Path(__file__).parents[2]
    sources = sorted(path for path in root.rglob("*") if path.suffix in (".py", ".cuh"))
    return hashlib.sha256("".join(path.read_text(encoding="utf-8") for path in sources).encode()).hexdigest()[:16]


def _identity(arch: str) -> dict[str, str]:
    return {
        "architecture": arch,
        "fusequant": fusequant.__version__,
        "kernel sources": _source_digest(),
        "tilelang": next((found.version for found in metadata.distributions(name="tilelang")), "none"),
        "platform": sysconfig.get_platform(),
    }


def entry_point(kernel_id: KernelId) -> str:
    return str(kernel_id[0]).split(":")[1]


def _file_name(kernel_id: KernelId) -> str:
    return f"{entry_point(kernel_id)}-{hashlib.sha256(repr(kernel_id).encode()).hexdigest()[:16]}.so"


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@dataclass(frozen=True)
class Pack:
    folder: Path
    arch: str
    digests: Mapping[str, str]  # by file name

    def __contains__(self, kernel_id: KernelId) -> bool:
        return _file_name(kernel_id) in self.digests

    def library(self, kernel_id: KernelId) -> Path:
        """Checked first, because loading a library that was cut off kills the process."""
        path = self.folder / _file_name(kernel_id)
        if not path.is_file() or _digest(path) != self.digests[path.name]:
            raise FuseQuantError(f"{path} is missing or damaged; copy the pack again, or rebuild it")
        return path

    def add(self, compiled: Mapping[KernelId, _Compiled], export: Callable[[_Compiled, Path], None]) -> "Pack":
        """The manifest changes last, so an interruption leaves the pack as usable as it was."""
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            # The linker gets a plain path, and the pack's own file system makes the renames atomic.
            with tempfile.TemporaryDirectory() as linked, tempfile.TemporaryDirectory(dir=self.folder.parent) as beside:
                digests = dict(self.digests)
                for kernel_id, kernel in compiled.items():
                    library = Path(linked, _file_name(kernel_id))
                    export(kernel, library)
                    digests[library.name] = _digest(Path(shutil.move(library, beside)))
                manifest = json.dumps({"built for": _identity(self.arch), "sha256": digests}, indent=1)
                Path(beside, MANIFEST).write_text(manifest, encoding="utf-8")
                self.folder.mkdir(exist_ok=True)
                for name in (*map(_file_name, compiled), MANIFEST):
                    shutil.move(Path(beside, name), self.folder / name)
        except OSError as error:
            raise FuseQuantError(f"can't write the kernel pack {self.folder}: {error}") from error
        return Pack(self.folder, self.arch, digests)


def read(folder: Path, arch: str) -> Pack:
    """The pack in `folder`, which must have been built for `arch` by this very fusequant."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        built_for, digests = dict(manifest["built for"]), dict(manifest["sha256"])
    except OSError as error:
        raise FuseQuantError(f"{folder} is no kernel pack ({error}); make one with `fusequant build`") from error
    except (ValueError, TypeError, KeyError) as error:
        raise FuseQuantError(f"{path} is damaged ({error!r}); copy the pack again, or rebuild it") from error
    for name, needed in _identity(arch).items():
        if built_for.get(name) != needed:
            raise FuseQuantError(
                f"the kernel pack {folder} is for {name} {built_for.get(name)}, not {needed}; "
                "run `fusequant build` into a new folder"
            )
    return Pack(folder, arch, digests)


def open_for_writing(folder: Path, arch: str) -> Pack:
    """An empty pack, or the one that is there already. Any other content is refused."""
    folder = folder.expanduser().absolute()
    try:
        if (folder / MANIFEST).exists():
            return read(folder, arch)
        if folder.exists() and any(folder.iterdir()):
            raise FuseQuantError(f"{folder} holds other files; name a new or empty folder")
    except OSError as error:
        raise FuseQuantError(f"can't write the kernel pack {folder}: {error}") from error
    return Pack(folder, arch, {})


def is_named() -> bool:
    return bool(os.environ.get(ENVIRONMENT_VARIABLE))


def chosen(arch: str) -> Pack | None:
    """The pack that the environment names."""
    folder = os.environ.get(ENVIRONMENT_VARIABLE)
    return read(Path(folder).expanduser().absolute(), arch) if folder else None
