"""The compile-time choices of the kernels. Sizes, strides, block widths and scale layouts are never among them."""

from typing import NamedTuple

import torch

LANES = 64  # FP32 values in a 256-byte register
DMA_ALIGNMENT = 32  # bytes; each burst starts on such a boundary of the unified buffer
EVERYTHING = 30  # as the log2 of a block's side: the block spans the matrix
FP32_SCALES, E8M0_SCALES, E4M3_SCALES = range(3)


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


class Tile(NamedTuple):
    """What a vector core holds at a time. Both sides are powers of two, and columns come in pairs of registers."""

    rows: int
    columns: int


FLAT_TILE = Tile(16, 512)
_TILES = {1: FLAT_TILE, 32: Tile(32, 256), 128: Tile(128, 128)}


class Source(NamedTuple):
    """Where a kernel's values come from.

    `kind` is "plain" (values or bare codes), "scaled" (codes and block scales), "swiglu" or "normed". With `by_row`,
    each row also has a factor, and a row of "swiglu" may be padding.
    """

    kind: str
    dtype: torch.dtype
    by_row: bool = False


class Cast(NamedTuple):
    """A cast to `element`, in blocks of `height` rows.

    `rule` finds the scales: "blocks" (16 to 128 wide), "channels" (one wide), "rows", "nvfp4", "lossless" or "given".
    `output` is "nearest" or "stochastic" for codes and scales, "scales" for those alone, or "round_trip".
    """

    element: str
    height: int
    rule: str
    output: str = "nearest"

    @property
    def tile(self) -> Tile:
        """A tile that finds scales holds whole blocks."""
        return _TILES[self.height]
