"""What the back ends that are written in TileLang share. It is imported on first use, and not before."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import sys
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilelang import JITKernel
    from tvm.tirx import PrimFunc

KernelId = tuple[Hashable, ...]  # a kernel's "module:function", then the arguments of that function, which builds it

PRINT_SOURCE = "FUSEQUANT_PRINT_KERNELS"


def print_source(kernel_id: KernelId, compiled: JITKernel) -> None:
    if os.environ.get(PRINT_SOURCE, "0") not in ("", "0"):
        print(f"// {kernel_id}\n{compiled.get_kernel_source()}", file=sys.stderr)


@functools.cache
def missing_runtime() -> str | None:
    """What keeps compiled kernels from being loaded here, with the remedy, or None."""
    try:
        importlib.import_module("tilelang")
    except (ImportError, OSError) as error:
        return f"TileLang can't be imported ({error}); install it with `pip install tilelang==0.1.16`"
    return None


def trace(kernel_id: KernelId) -> PrimFunc:
    name, *arguments = kernel_id
    module, function = str(name).split(":")
    return getattr(importlib.import_module(f"fusequant.kernels.{module}"), function)(*arguments)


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
