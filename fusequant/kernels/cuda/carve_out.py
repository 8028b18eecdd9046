"""Gives a graph's small launches one division of a multiprocessor's memory between shared memory and L1.

A multiprocessor can change that carve-out only while it is empty. Left to the driver, a GEMV and attention get
different ones, and then the later can't start beside the earlier to load its weights or keys. Neither TileLang nor
PyTorch can set the attribute, so this asks the driver.
"""

import ctypes
import functools
import math
from ctypes import byref, c_size_t, c_uint, c_void_p

import torch

from fusequant.kernels import settings
from fusequant.kernels.cuda import chips
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.formats import ceil_div

_SHARED_BYTES, _PERCENT = 100 << 10, 44  # the least of a Hopper's carve-outs that holds a thread block of attention
_RESERVED_BYTES, _MOST_THREADS = 1024, 2048  # for each thread block, and of a multiprocessor
_KERNEL_NODE, _PREFERRED_CARVE_OUT = 0, 14  # as in cuda.h


class _Launch(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v2`."""

    _fields_ = (
        ("function", c_void_p), ("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint),
        ("pointers", c_void_p * 4),
    )  # fmt: skip


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _succeeds(name: str, *arguments: object) -> bool:
    return getattr(_driver(), name)(*arguments) == 0


def _kernel_nodes(graph: c_void_p) -> list[c_void_p]:
    count, kind = c_size_t(), c_uint()
    if not _succeeds("cuGraphGetNodes", graph, None, byref(count)):
        return []
    if not _succeeds("cuGraphGetNodes", graph, nodes := (c_void_p * count.value)(), byref(count)):
        return []
    typed = (node for node in map(c_void_p, nodes) if _succeeds("cuGraphNodeGetType", node, byref(kind)))
    return [node for node in typed if kind.value == _KERNEL_NODE]


def fits(blocks: int, threads: int, shared_bytes: int, multiprocessors: int) -> bool:
    """Whether the carve-out holds all the thread blocks that a multiprocessor would run at once."""
    side_by_side = min(ceil_div(3 * blocks, 2 * multiprocessors), _MOST_THREADS // threads)  # clusters pack unevenly
    return side_by_side * (shared_bytes + _RESERVED_BYTES) <= _SHARED_BYTES


def unify(graph: torch.cuda.CUDAGraph, device: torch.device) -> int:
    """Of a kept graph, before it is instantiated. Counts the launches changed: an older driver refuses the hint."""
    if compiler.architecture(device) != chips.HOPPER:
        return 0
    launch, changed, multiprocessors = _Launch(), 0, settings.usable_multiprocessors(device)
    for node in _kernel_nodes(c_void_p(graph.raw_cuda_graph())):
        is_known = _succeeds("cuGraphKernelNodeGetParams_v2", node, byref(launch))
        if is_known and fits(math.prod(launch.grid), math.prod(launch.block), launch.shared_bytes, multiprocessors):
            changed += _succeeds("cuGraphKernelNodeSetAttribute", node, _PREFERRED_CARVE_OUT, (c_uint * 16)(_PERCENT))
    return changed
