"""Pieces that move a thread's chunk of a row between memory and FP32 registers."""

from pathlib import Path
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.quant.activations import KINDS
from fusequant.kernels.cuda.specs import Tiling

HEADER = Path(__file__).with_name("registers.cuh").read_text(encoding="utf-8")
_GRID_HEIGHT = 65535  # CUDA's limit on a grid's second side


def matrix(name: str, dtype: torch.dtype, any_strides: bool = False) -> Any:
    """The type of a matrix argument of any size and row stride. An unused one may be passed as None."""
    rows, columns, row_stride, column_stride = (T.dynamic(f"{name}_{part}") for part in ("m", "n", "ld", "step"))
    return T.StridedTensor((rows, columns), (row_stride, column_stride if any_strides else 1), T.dtype(dtype))


def vector(name: str, dtype: torch.dtype) -> Any:
    return T.Tensor((T.dynamic(f"{name}_n"),), T.dtype(dtype))


def launch(tiling: Tiling, rows: Any, width: Any) -> Any:
    """The grid that covers a matrix, with row tiles folded over its last two sides."""
    if tiling.one_row:
        return T.Kernel(rows, 1, 1, threads=tiling.threads)
    row_tiles = T.ceildiv(rows, tiling.rows)
    layers = T.ceildiv(row_tiles, _GRID_HEIGHT)
    return T.Kernel(T.ceildiv(width, tiling.columns), T.ceildiv(row_tiles, layers), layers, threads=tiling.threads)


@T.macro
def position(tiling: Tiling, d: Any) -> tuple[Any, Any]:
    """The row and first column of this thread's chunk number `d`."""
    x, y, z = T.get_block_bindings()
    thread = T.get_thread_binding()
    if tiling.one_row:
        row, column = x, (d * tiling.threads + thread) * tiling.chunk
    else:
        first_row = (z * T.call_pure_extern("int32", "fq::grid_height") + y) * tiling.rows
        row = first_row + d * (tiling.threads // tiling.lanes) + thread // tiling.lanes
        column = x * tiling.columns + thread % tiling.lanes * tiling.chunk
    place = pinned(row), pinned(column)
    T.assume(place[0] >= 0 and place[1] >= 0)
    return place


@T.macro
def begin(wait_first: bool = False) -> None:
    """Let the next kernel start its launch, and wait for the previous one's results.

    Every kernel waits before it ends, so waiting for one is waiting for all before it.
    """
    T.import_source(HEADER)
    if not wait_first:
        T.pdl_trigger()
    T.pdl_sync()
    if wait_first:
        T.pdl_trigger()


@T.macro
def pinned(index: Any) -> Any:
    """Compute an index once, in 32 bits. TileLang would copy its expression into each address and widen all of it."""
    register = T.alloc_local((1,), T.int32)
    register[0] = index
    return register[0]


def max_nan(a: Any, b: Any) -> Any:
    return T.call_pure_extern("float32", "fq::max_nan", a, b)


def min_nan(a: Any, b: Any) -> Any:
    return T.call_pure_extern("float32", "fq::min_nan", a, b)


def extern(function: str, *arguments: Any) -> Any:
    return T.call_extern("handle", f"fq::{function}", *arguments)


def extern_value(dtype: str, function: str, *arguments: Any) -> Any:
    return T.call_extern(dtype, f"fq::{function}", *arguments)


def held(registers: Any, *index: Any) -> Any:
    """A pointer into a thread's registers, for `extern`. Use it in place: one that is given a name loses its type."""
    return T.access_ptr(registers[index] if index else registers, "rw")


class Chunks:
    """A thread's `count` chunks of `size` values of one dtype, packed as they are in memory.

    `aligned` promises that rows start on 16 bytes and hold whole chunks.
    """

    def __init__(self, dtype: torch.dtype, size: int, aligned: bool, count: int = 1) -> None:
        self.kind, self.bits = KINDS[dtype]
        self.size, self.aligned, self.count = size, aligned, count
        self.bytes = size * self.bits // 8
        self.words = -(-self.bytes // 4)
        self.registers = T.alloc_local((count, self.words), T.uint32)

    def _at(self, d: Any) -> Any:
        return T.access_ptr(self.registers[d, 0], "rw", self.words)

    def _address(self, tensor: Any, row: Any, column: Any) -> Any:
        index = column // 2 if self.bits == 4 else column
        return T.address_of(tensor[index] if row is None else tensor[row, index])

    def _move(self, verb: str, to: Any, source: Any, column: Any, end: Any) -> Any:
        if self.aligned:
            return extern(f"{verb}<{self.bytes}>", to, source)
        return extern(f"{verb}_ragged<{self.bytes}>", to, source, (T.min(end - column, self.size) * self.bits + 7) // 8)

    @T.inline
    def clear(self, d: Any) -> None:
        for word in T.unroll(self.words):
            self.registers[d, word] = T.uint32(0)

    @T.inline
    def load(self, d: Any, tensor: Any, row: Any, column: Any, end: Any, live: Any) -> None:
        """Columns from `end` on, and rows that aren't `live`, read as zeros."""
        self.clear(d)
        if live and column < end:
            T.evaluate(self._move("load", self._at(d), self._address(tensor, row, column), column, end))

    @T.inline
    def prefetch(self, tensor: Any, row: Any, column: Any, end: Any, live: Any) -> None:
        if live and column < end:
            extern("prefetch", self._address(tensor, row, column))

    @T.inline
    def store(self, d: Any, tensor: Any, row: Any, column: Any, end: Any, live: Any) -> None:
        if live and column < end:
            T.evaluate(self._move("store", self._address(tensor, row, column), self._at(d), column, end))

    @T.inline
    def unpack(self, d: Any, values: Any) -> None:
        extern(f"unpack<fq::{self.kind}, {self.size}>", T.access_ptr(values, "w"), self._at(d))

    @T.inline
    def pack(self, d: Any, values: Any) -> None:
        extern(f"pack<fq::{self.kind}, {self.size}>", self._at(d), T.access_ptr(values, "r"))

    @T.inline
    def keep_packed(self) -> None:
        extern(f"keep_packed<{self.count * self.words}>", T.access_ptr(self.registers, "rw"))
