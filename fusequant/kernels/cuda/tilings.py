"""Which tiling each elementwise kernel runs with."""

import functools

import torch

from fusequant.kernels.cuda.specs import WHOLE_ROW, Operand, Tiling
from fusequant.kernels.formats import ceil_div

PER_TOKEN = Tiling(chunk=16, lanes=32, threads=128)
SWIGLU_CAST = Tiling(chunk=16, lanes=32, threads=128)
DISPATCH = Tiling(chunk=16, lanes=32, threads=128)
COMBINE = Tiling(chunk=8, lanes=128, threads=128)
EPILOGUE = Tiling(chunk=8, lanes=64, threads=128)


@functools.cache
def one_row(width: int, chunk: int = 8) -> Tiling:
    chunks = ceil_div(width, chunk)
    threads = min(256 if chunks <= 2048 else 1024, max(32, 1 << (chunks - 1).bit_length()))
    return Tiling(chunk, threads, threads, ceil_div(chunks, threads), one_row=True)


@functools.cache
def for_norm(width: int, chunk: int = 16) -> Tiling:
    """Whole warps, and as few idle threads as they allow."""
    chunks = ceil_div(width, chunk)
    depth = ceil_div(chunks, 512)
    threads = ceil_div(chunks, 32 * depth) * 32
    return Tiling(chunk, threads, threads, depth, one_row=True)


def for_cast(block: tuple[int, int], width: int, mode: str) -> Tiling:
    rows, columns = block
    if columns == WHOLE_ROW:
        return one_row(width)
    if rows == 1:
        # With nothing to write, small thread blocks end faster than the GPU can start them.
        return PER_TOKEN._replace(depth=2) if mode == "scales" else PER_TOKEN
    if columns == 1:
        return Tiling(8, 8, 128, 8) if rows == 128 else Tiling(8, 16, 128, 4)
    if rows == 128:
        return Tiling(8, 16, 256, 8) if mode == "scales" else Tiling(16, 8, 512, 2)
    return Tiling(8, 16, 128, 4)


def for_lossless(block: tuple[int, int]) -> Tiling:
    return {1: Tiling(16, 32, 128, 4), 32: Tiling(16, 32, 256, 4), 128: Tiling(16, 8, 256, 4)}[block[0]]


def for_rescale(source: Operand, target: Operand) -> Tiling:
    if target.format is not None:
        return PER_TOKEN
    return Tiling(16 // target.dtype.itemsize, 32, 128, 2)


def for_swiglu(dtype: torch.dtype, target: Operand) -> Tiling:
    return SWIGLU_CAST if target.format is not None else Tiling(16 // target.dtype.itemsize, 32, 128, 1)


def for_swiglu_backward(width: int, weighted: bool) -> Tiling:
    return one_row(width) if weighted else Tiling(8, 32, 128, 1)
