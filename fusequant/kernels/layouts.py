"""Where scales lie in memory. docs/operators.md draws the layouts.

A scale tensor describes its own layout: integer dtypes hold one E8M0 byte for each byte of the dtype, and the strides
say whether it is row- or column-major. Bytes are packed along the row, or down the rows for one-column blocks.
"""

import torch

from fusequant.kernels import npu
from fusequant.kernels.formats import DATA_DTYPES, Format, ceil_div
from fusequant.kernels.plans import TensorSpec

PACKED_DTYPES = (torch.int32, torch.int16, torch.uint8)
COLUMN_ALIGNMENT = 4  # 16 bytes of 32-bit words, as TMA asks
SWIZZLED_ROWS = 128


def packed_axis(block: tuple[int, int]) -> int:
    return -2 if block[1] == 1 and block[0] > 1 else -1


def scale_shape(block: tuple[int, int], rows: int, width: int, dtype: torch.dtype) -> tuple[int, int]:
    down, across = ceil_div(rows, block[0]), ceil_div(width, block[1])
    if dtype not in PACKED_DTYPES:
        return down, across
    if packed_axis(block) == -2:
        return ceil_div(down, dtype.itemsize), across
    return down, ceil_div(across, dtype.itemsize)


def scale_dtype(fmt: Format, device: torch.device) -> torch.dtype:
    """The dtype in which the operators write scales."""
    if fmt.scale != "e8m0":
        return torch.float32
    return torch.int16 if npu.is_npu(device) else torch.int32


def data_spec(like: TensorSpec, fmt: Format, rows: int, width: int) -> TensorSpec:
    return like.new(rows, fmt.data_columns(width), dtype=DATA_DTYPES[fmt.element])


def scales_spec(like: TensorSpec, fmt: Format, rows: int, width: int, column_major: bool) -> TensorSpec:
    dtype = scale_dtype(fmt, like.device)
    down, across = scale_shape(fmt.block, rows, width, dtype)
    if not column_major:
        return like.new(down, across, dtype=dtype)
    padded = down if npu.is_npu(like.device) else ceil_div(down, COLUMN_ALIGNMENT) * COLUMN_ALIGNMENT
    return TensorSpec((down, across), (1, padded), dtype, like.device)


def most_tiles(rows: int, groups: int, tile_rows: int) -> int:
    """The most tiles that any split of the rows into groups can need."""
    return min(rows, (rows + min(rows, groups) * (tile_rows - 1)) // tile_rows)


def swizzled_tiles(rows: int, experts: int = 0) -> int:
    """With `experts`, each starts a new tile, and so do the rows that follow the last."""
    return most_tiles(rows, experts + 1, SWIZZLED_ROWS) if experts else ceil_div(rows, SWIZZLED_ROWS)


def swizzled_block(fmt: Format) -> int:
    """The values under one swizzled byte. Tensor cores want one for each 32, so a longer block's is repeated."""
    return min(fmt.block[1], 32)


def swizzled_shape(fmt: Format, row_tiles: int, width: int) -> tuple[int, int]:
    return row_tiles * SWIZZLED_ROWS, ceil_div(width, 4 * swizzled_block(fmt)) * 4


def swizzled_dtype(fmt: Format) -> torch.dtype:
    return torch.float8_e4m3fn if fmt.scale == "e4m3" else torch.uint8
