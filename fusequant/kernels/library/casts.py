"""Custom ops for the casts. A format crosses the boundary as its three fields."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusequant.kernels import dispatch, settings
from fusequant.kernels.cuda.support import row_obstacle
from fusequant.kernels.formats import Format, Quantized, logical_shape
from fusequant.kernels.layouts import empty_data, empty_scales
from fusequant.kernels.library.registration import filling, unit_stride


def as_format(element: str, block: Sequence[int], scale: str = "fp32") -> Format:
    return Format(element, (block[0], block[1]), scale)


def _stored(data: Tensor, sf: Tensor, block: Sequence[int]) -> Quantized:
    return Quantized(unit_stride(data), sf, as_format("e2m1" if data.dtype == torch.int8 else "e4m3", block))


def _cast_outputs(
    x: Tensor,
    x_sf: Tensor | None,
    x_block: Sequence[int] | None,
    element: str,
    block: Sequence[int],
    scale: str,
    column_major: bool,
    with_data: bool,
    seed: Tensor | None,
) -> list[Tensor]:
    fmt = as_format(element, block, scale)
    rows, width = logical_shape(x)
    sf = empty_scales(x, fmt, rows, width, column_major)
    return [empty_data(x, fmt, rows, width), sf] if with_data else [sf]


@filling(_cast_outputs)
def cast(
    outputs: list[Tensor],
    x: Tensor,
    x_sf: Tensor | None,
    x_block: Sequence[int],
    element: str,
    block: Sequence[int],
    scale: str,
    column_major: bool,
    with_data: bool,
    seed: Tensor | None,
) -> None:
    source = unit_stride(x) if x_sf is None else _stored(x, x_sf, x_block)
    fmt, floor = as_format(element, block, scale), settings.get_amax_clamp_for_quant(element)
    backend = dispatch.select(x.device, row_obstacle(block[1]))
    backend.cast(source, fmt, floor, outputs[0] if with_data else None, outputs[-1], seed)


def _codes_output(x: Tensor, sf: Tensor, element: str, block: Sequence[int]) -> list[Tensor]:
    return [empty_data(x, as_format(element, block), *x.shape)]


@filling(_codes_output)
def cast_with_scales(outputs: list[Tensor], x: Tensor, sf: Tensor, element: str, block: Sequence[int]) -> None:
    dispatch.select(x.device).cast_with_scales(unit_stride(x), Quantized(outputs[0], sf, as_format(element, block)))


def _values_output(data: Tensor, sf: Tensor, block: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    return [data.new_empty(logical_shape(data), dtype=dtype)]


@filling(_values_output)
def cast_back(outputs: list[Tensor], data: Tensor, sf: Tensor, block: Sequence[int], dtype: torch.dtype) -> None:
    dispatch.select(data.device).cast_back(_stored(data, sf, block), outputs[0])


def _unpacked_output(data: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [data.new_empty((data.shape[0], 2 * data.shape[1]), dtype=dtype)]


@filling(_unpacked_output)
def unpack_e2m1(outputs: list[Tensor], data: Tensor, dtype: torch.dtype) -> None:
    dispatch.select(data.device).unpack_e2m1(unit_stride(data), outputs[0])


def _same_shape_output(x: Tensor, element: str, block: Sequence[int], scale: str) -> list[Tensor]:
    return [x.new_empty(x.shape)]


@filling(_same_shape_output)
def cast_and_back(outputs: list[Tensor], x: Tensor, element: str, block: Sequence[int], scale: str) -> None:
    values = x if outputs[0] is x else outputs[0].copy_(x)
    backend = dispatch.select(x.device, row_obstacle(block[1]))
    backend.cast_and_back(values, as_format(element, block, scale), settings.get_amax_clamp_for_quant(element))


def _lossless_outputs(data: Tensor, sf: Tensor, block: Sequence[int], scale: str, column_major: bool) -> list[Tensor]:
    return _cast_outputs(data, sf, None, "e4m3", block, scale, column_major, True, None)


@filling(_lossless_outputs)
def cast_lossless(
    outputs: list[Tensor], data: Tensor, sf: Tensor, block: Sequence[int], scale: str, column_major: bool
) -> None:
    out = Quantized(outputs[0], outputs[1], as_format("e4m3", block, scale))
    dispatch.select(data.device).cast_lossless(_stored(data, sf, (1, 32)), out)
