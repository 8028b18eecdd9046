"""The compile-time choices of the elementwise programs. Sizes and strides are never among them."""

from typing import NamedTuple

import torch

from fusequant.kernels.formats import Format

WHOLE_ROW = 0  # as a block's width: one scale for a row of any length
MAX_EXPERTS = 1024  # routes are sorted by one thread block, with a thread for each expert


class Tiling(NamedTuple):
    """How a thread block covers a matrix.

    Each thread holds `depth` chunks of `chunk` consecutive values. `lanes` threads lie side by side and the rest
    lie below them. A thread's chunks are stacked down the rows, or, with `one_row`, laid along the block's only row.
    """

    chunk: int
    lanes: int
    threads: int
    depth: int = 1
    one_row: bool = False

    @property
    def rows(self) -> int:
        return 1 if self.one_row else self.threads // self.lanes * self.depth

    @property
    def columns(self) -> int:
        return self.lanes * self.chunk * (self.depth if self.one_row else 1)


class Operand(NamedTuple):
    """A matrix argument: plain values, or codes with their format and the dtype of their scales."""

    dtype: torch.dtype
    format: Format | None = None
    sf_dtype: torch.dtype = torch.float32


class SwiGLUParts(NamedTuple):
    clamp: bool = False
    weighted: bool = False
    padded: bool = False
    counted: bool = False
