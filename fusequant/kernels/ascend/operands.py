"""Tensors as the kernels' arguments: flat bytes, and the numbers that say where things lie in them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels.ascend.compiler import Arguments
from fusequant.kernels.ascend.specs import (
    DMA_ALIGNMENT,
    E4M3_SCALES,
    E8M0_SCALES,
    EVERYTHING,
    FLAT_TILE,
    FP32_SCALES,
    Source,
    Tile,
    log2,
)
from fusequant.kernels.formats import Quantized, logical_shape
from fusequant.kernels.layouts import PACKED_DTYPES, packed_axis
from fusequant.kernels.options import SwiGLU
from fusequant.kernels.reference.fused import owned_rows

GROUP_WIDTHS = (16, 32, 64, 128)
Size = tuple[int, int]


def flat(tensor: Tensor) -> Tensor:
    """The bytes from the tensor's first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).view(torch.uint8)


def vector(tensor: Tensor) -> Tensor:
    return flat(tensor.contiguous())


def _has_lines(tensor: Tensor, along: int, across: int) -> bool:
    """Whether it is contiguous `along` one axis, in lines that don't overlap."""
    contiguous = tensor.shape[along] == 1 or tensor.stride(along) == 1
    return contiguous and (tensor.shape[across] == 1 or tensor.stride(across) >= tensor.shape[along])


def matrix(name: str, tensor: Tensor) -> Arguments:
    """Outputs always have contiguous rows, so only an input is ever copied."""
    tensor = tensor if _has_lines(tensor, 1, 0) else tensor.contiguous()
    stride = tensor.stride(0) if len(tensor) > 1 else tensor.shape[1]
    return {name: flat(tensor), f"{name}_stride": stride * tensor.itemsize}


def block_shifts(block: Size, size: Size) -> Size | None:
    """The log2 of a block's sides, or None if the kernels can't index such blocks."""
    height, width = (log2(side) if side.bit_count() == 1 else None for side in block)
    if packed_axis(block) == -2:
        return (height, 0) if height is not None and block[0] >= FLAT_TILE.rows else None
    if block[1] >= size[1] and block[1] not in GROUP_WIDTHS:
        width = EVERYTHING
    if height is None and block[0] >= size[0]:
        height = EVERYTHING
    return None if height is None or width is None or 1 << width < GROUP_WIDTHS[0] else (height, width)


def blocks(name: str, block: Size, size: Size, tile: Tile) -> Arguments:
    shifts = block_shifts(block, size)
    if shifts is None:
        raise ValueError(f"no kernel takes blocks of {block}")
    height, width = shifts
    return {f"{name}_height": height, f"{name}_width": width, f"{name}_pitch": max(log2(tile.columns) - width, 0)}


def window(name: str, sf: Tensor, block: Size, size: Size, tile: Tile) -> Arguments:
    """Describes the scales of a matrix, or of a stack of them, for `kernels.scales.Window`.

    In memory, the scale of block (r, c) is `(r >> row_pack) · row_stride + (c >> column_pack) · column_stride` bytes
    in, plus the bits that those shifts drop. On chip, a tile's scales fill slots of `1 << item` bytes, with
    `1 << burst_pitch` slots for each burst, and (r, c) has the slot `(r << row_shift) + (c >> column_pack <<
    column_shift)`, plus the bits dropped from c.
    """
    sf = sf if _has_lines(sf, -1, -2) or _has_lines(sf, -2, -1) else sf.contiguous()
    arguments, packed = blocks(name, block, size, tile), sf.dtype in PACKED_DTYPES
    item, pack = (0, log2(sf.itemsize)) if packed else (log2(sf.itemsize), 0)
    row_stride, column_stride = sf.stride(-2) * sf.itemsize, sf.stride(-1) * sf.itemsize
    row_pack = pack if packed_axis(block) == -2 else 0
    by_columns = row_pack > 0 or not _has_lines(sf, -1, -2)
    column_pack = pack if by_columns and not row_pack else 0
    least_pitch, everything = log2(DMA_ALIGNMENT) - item, (1 << EVERYTHING) - 1
    if by_columns:
        pitch = max(max(log2(tile.rows) - arguments[f"{name}_height"], 0) + column_pack, least_pitch)
        slots = column_pack, (1 << pitch - column_pack) - 1, pitch, everything
    else:
        pitch = max(arguments[f"{name}_pitch"], least_pitch)
        slots = pitch, everything, 0, (1 << pitch) - 1
    fields = dict(zip(("row_shift", "row_mask", "column_shift", "column_mask"), slots, strict=True)) | {
        "kind": E8M0_SCALES if packed else FP32_SCALES if sf.dtype == torch.float32 else E4M3_SCALES,
        "item": item,
        "row_pack": row_pack,
        "column_pack": column_pack,
        "by_columns": int(by_columns),
        "burst_pitch": pitch,
        "burst_stride": column_stride if by_columns else row_stride,
        "matrix_stride": sf.stride(0) * sf.itemsize if sf.ndim == 3 else 0,
        "row_stride": row_stride,
        "column_stride": column_stride if by_columns else 1 << item,
    }
    return arguments | {name: flat(sf)} | {f"{name}_{field}": value for field, value in fields.items()}


class Values(NamedTuple):
    """A matrix that a kernel reads or works out as it goes."""

    source: Source
    size: Size
    device: torch.device
    arguments: Arguments

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def _values(kind: str, x: Tensor, size: Size, arguments: Arguments) -> Values:
    source = Source(kind, x.dtype, kind != "normed" and "factors" in arguments)
    return Values(source, size, x.device, arguments | matrix("x", x) | {"height": size[0], "width": size[1]})


def plain(x: Tensor) -> Values:
    """Floating-point values, or codes with no scales."""
    return _values("plain", x, logical_shape(x), {})


def scaled(x: Quantized, tile: Tile = FLAT_TILE, width: int | None = None) -> Values:
    """`x` may be a stack of matrices, and its tensor scale is for each of them or for each row."""
    data, sf = x.data.flatten(0, -2), x.sf if x.sf.ndim == 2 else x.sf.flatten(0, -3)
    size = x.data.shape[-2], width or logical_shape(data)[1]
    arguments = window("x_sf", sf, x.format.block, size, tile)
    if x.tensor_scale is not None:
        factors = x.tensor_scale.reshape(-1, 1)
        arguments["factors"] = vector(factors.expand(-1, len(data) // len(factors)))
    return _values("scaled", data, size, arguments)


def normed(x: Tensor, factors: Tensor, weight: Tensor) -> Values:
    return _values("normed", x, logical_shape(x), {"factors": vector(factors), "weight": vector(weight)})


def activated(x: Tensor, options: SwiGLU, by_row: bool = False) -> Values:
    rows, width = len(x), x.shape[1] // 2
    limit = math.inf if options.clamp is None else options.clamp
    arguments = matrix("up", x[:, width:]) | {"limit": limit, "negative_limit": -limit}
    if by_row or options.row_weights is not None or options.expert_ends is not None:
        weights = options.row_weights
        factors = x.new_ones(rows, dtype=torch.float32) if weights is None else weights * options.weight_factor
        arguments |= {"factors": vector(factors), "owned": vector(owned_rows(x, options).int())}
    return _values("swiglu", x[:, :width], (rows, width), arguments)
