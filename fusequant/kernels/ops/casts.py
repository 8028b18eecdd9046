"""Casts to and from E4M3 and E2M1. docs/operators.md describes the flags and the layouts.

First come the custom ops, across whose boundary a format passes as its three fields. Then each public function follows
its planner, which checks the arguments.
"""

from __future__ import annotations  # torch.compile traces the planners, and can't evaluate these

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels import dispatch, settings
from fusequant.kernels.cuda.support import row_unsupported_reason
from fusequant.kernels.formats import FLOAT_DTYPES, Format, Quantized, logical_shape
from fusequant.kernels.layouts import data_spec, scales_spec
from fusequant.kernels.ops import checks
from fusequant.kernels.ops.checks import Block, Pair, PairSpec
from fusequant.kernels.ops.registration import Fill, OutputSpecs, operator
from fusequant.kernels.plans import QuantizedSpec, TensorSpec, plan_for, unit_stride

FORMAT = "str element, SymInt[] block, str scale"


def _stored(
    data: TensorSpec, sf: TensorSpec, block: Block
) -> tuple[QuantizedSpec, Callable[[Tensor, Tensor], Quantized]]:
    fmt, (data, as_rows) = Format("e2m1" if data.dtype == torch.int8 else "e4m3", block), unit_stride(data)
    return QuantizedSpec(data, sf, fmt), lambda data, sf: Quantized(as_rows(data), sf, fmt)


def quantized_outputs(x: TensorSpec, fmt: Format, width: int, column_major: bool) -> list[TensorSpec]:
    return [data_spec(x, fmt, x.shape[0], width), scales_spec(x, fmt, x.shape[0], width, column_major)]


def _cast_outputs(x: TensorSpec, *arguments: Any) -> OutputSpecs:
    *_, element, block, scale, column_major, with_data = arguments
    outputs = quantized_outputs(x, Format(element, block, scale), logical_shape(x)[1], column_major)
    return outputs if with_data else outputs[1:]


@operator(
    f"cast(Tensor x, Tensor? x_sf, Tensor? seed, SymInt[]? x_block, {FORMAT}, bool column_major, bool with_data)",
    _cast_outputs,
)
def _cast_op(
    outputs: OutputSpecs,
    x: TensorSpec,
    x_sf: TensorSpec | None,
    seed: TensorSpec | None,
    x_block: Block,
    element: str,
    block: Block,
    scale: str,
    column_major: bool,
    with_data: bool,
) -> Fill:
    fmt, floor = Format(element, block, scale), settings.get_amax_clamp_for_quant(element)
    plan_cast, data = (
        dispatch.select(x.device, row_unsupported_reason(block[1])).plan_cast,
        outputs[0] if with_data else None,
    )
    if x_sf is None:
        x, as_rows = unit_stride(x)
        cast = plan_cast(x, fmt, floor, data, outputs[-1], seed)
        return lambda out, x, _, seed: cast(as_rows(x), fmt, floor, out[0] if with_data else None, out[-1], seed)
    source, stored = _stored(x, x_sf, x_block)
    cast = plan_cast(source, fmt, floor, data, outputs[-1], seed)
    return lambda out, x, x_sf, seed: cast(stored(x, x_sf), fmt, floor, out[0] if with_data else None, out[-1], seed)


@operator(
    "cast_with_scales(Tensor x, Tensor sf, str element, SymInt[] block)",
    lambda x, sf, element, block: [data_spec(x, Format(element, block), *x.shape)],
)
def _cast_with_scales_op(outputs: OutputSpecs, x: TensorSpec, sf: TensorSpec, element: str, block: Block) -> Fill:
    fmt, (x, as_rows) = Format(element, block), unit_stride(x)
    cast = dispatch.select(x.device).plan_cast_with_scales(x, QuantizedSpec(outputs[0], sf, fmt))
    return lambda out, x, sf: cast(as_rows(x), Quantized(out[0], sf, fmt))


@operator(
    "cast_back(Tensor data, Tensor sf, SymInt[] block, ScalarType dtype)",
    lambda data, sf, block, dtype: [data.new(*logical_shape(data), dtype=dtype)],
)
def _cast_back_op(outputs: OutputSpecs, data: TensorSpec, sf: TensorSpec, block: Block, dtype: torch.dtype) -> Fill:
    source, stored = _stored(data, sf, block)
    decode = dispatch.select(data.device).plan_cast_back(source, outputs[0])
    return lambda out, data, sf: decode(stored(data, sf), out[0])


@operator(
    "unpack_e2m1(Tensor data, ScalarType dtype)", lambda data, dtype: [data.new(*logical_shape(data), dtype=dtype)]
)
def _unpack_op(outputs: OutputSpecs, data: TensorSpec, dtype: torch.dtype) -> Fill:
    data, as_rows = unit_stride(data)
    unpack = dispatch.select(data.device).plan_unpack_e2m1(data, outputs[0])
    return lambda out, data: unpack(as_rows(data), out[0])


@operator(f"cast_and_back(Tensor x, {FORMAT})", lambda x, *_: [x.new(*x.shape)])
def _cast_and_back_op(outputs: OutputSpecs, x: TensorSpec, element: str, block: Block, scale: str) -> Fill:
    fmt, floor = Format(element, block, scale), settings.get_amax_clamp_for_quant(element)
    round_trip = dispatch.select(x.device, row_unsupported_reason(block[1])).plan_cast_and_back(outputs[0], fmt, floor)
    return lambda out, x: round_trip(x if out[0] is x else out[0].copy_(x), fmt, floor)


@operator(
    "cast_lossless(Tensor data, Tensor sf, SymInt[] block, str scale, bool column_major)",
    lambda data, sf, block, scale, column_major: _cast_outputs(data, "e4m3", block, scale, column_major, True),
)
def _lossless_op(
    outputs: OutputSpecs, data: TensorSpec, sf: TensorSpec, block: Block, scale: str, column_major: bool
) -> Fill:
    fmt, (source, stored) = Format("e4m3", block, scale), _stored(data, sf, (1, 32))
    cast = dispatch.select(data.device).plan_cast_lossless(source, QuantizedSpec(outputs[0], outputs[1], fmt))
    return lambda out, data, sf: cast(stored(data, sf), Quantized(out[0], out[1], fmt))


class _Source(NamedTuple):
    """The argument `x`. `read` takes it apart into its data and any scales."""

    data: TensorSpec
    sf: TensorSpec | None
    block: Block | None
    read: Callable[[Any], tuple[Tensor, Tensor | None]]


def _plain(x: TensorSpec) -> _Source:
    return _Source(checks.matrix("x", x), None, None, lambda x: (x, None))


def _quantized(x: PairSpec, block_name: str, block: Block | None) -> _Source:
    data, sf, block = checks.quantized(x, block_name, block)
    if checks.pair("x", x)[0].dtype == torch.uint8:
        return _Source(data, sf, block, lambda x: (x[0].view(torch.int8), x[1]))
    return _Source(data, sf, block, tuple)


def _source(x: TensorSpec | PairSpec, block_name: str, block: Block | None) -> _Source:
    if not isinstance(x, TensorSpec) and isinstance(x, (tuple, list)):
        return _quantized(x, block_name, block)
    if block is not None:
        raise FuseQuantError(f"{block_name} describes a quantized x, but x is not a pair (data, sf)")
    return _plain(x)


def _token_format(x: TensorSpec, fmt: str, num_per_channels: int, round_sf: bool, packed: bool) -> Format:
    width = logical_shape(x)[1]
    return checks.target(fmt, checks.token_block(num_per_channels, width), width, round_sf, packed)


def _block_format(x: TensorSpec, fmt: str, block_size: Block, round_sf: bool, packed: bool) -> Format:
    block = checks.block_size("block_size", block_size)
    checks.one_of("block_size", block, ((32, 32), (32, 128), (128, 32), (128, 128)))
    return checks.target(fmt, block, x.shape[1], round_sf, packed)


_Cast = Callable[[Tensor | Pair, Pair | None], Quantized]
_Target = Callable[[TensorSpec, str, Any, bool, bool], Format]  # `_token_format` or `_block_format`


def _plan_cast(source: _Source, fmt: Format, column_major: bool, out: PairSpec | None, stochastic: bool) -> _Cast:
    x, read, outputs = source.data, source.read, None
    if out is not None:
        data, sf = checks.pair("out", out)
        outputs = [checks.out_data("out's data", data, fmt, x), checks.out_scales("out's sf", sf, fmt, x, column_major)]
    seed = x.new(2, dtype=torch.int64) if stochastic else None
    run = _cast_op.plan(x, source.sf, seed, source.block, *fmt, column_major, True, out=outputs)

    def cast(x: Tensor | Pair, out: Pair | None) -> Quantized:
        values, x_sf = read(x)
        data, sf = run(out, values, x_sf, torch.randint(2**32, (2,), device=values.device) if stochastic else None)
        return Quantized(data, sf, fmt)

    return cast


def _plan_scales_only(
    target: _Target,
    x: TensorSpec,
    element: str,
    block: int | Block,
    column_major: bool,
    round_sf: bool,
    packed: bool,
    out_sf: TensorSpec | None,
) -> Callable[[Tensor, Tensor | None], Tensor]:
    fmt = target(checks.matrix("x", x), element, block, round_sf, packed)
    out = None if out_sf is None else [checks.out_scales("out_sf", out_sf, fmt, x, column_major)]
    run = _cast_op.plan(x, None, None, None, *fmt, column_major, False, out=out)
    return lambda x, out_sf: run(None if out_sf is None else [out_sf], x, None, None)[0]


def _plan_data_only(
    target: _Target,
    x: TensorSpec,
    element: str,
    block: int | Block,
    sf: TensorSpec,
    round_sf: bool,
    packed: bool,
    out: TensorSpec | None,
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    fmt = target(checks.matrix("x", x), element, block, round_sf, packed)
    outputs = None if out is None else [checks.out_data("out", out, fmt, x)]
    run = _cast_with_scales_op.plan(x, checks.given_scales(sf, fmt, x), fmt.element, fmt.block, out=outputs)
    return lambda x, sf, out: run(None if out is None else [out], x, sf)[0]


def _plan_per_token_cast(
    x: TensorSpec | PairSpec,
    element: str,
    num_per_channels: int,
    x_block: Block | None,
    column_major: bool,
    round_sf: bool,
    packed: bool,
    stochastic: bool,
    out: PairSpec | None,
) -> _Cast:
    source = _source(x, "x_block_size", x_block)
    fmt = _token_format(source.data, element, num_per_channels, round_sf, packed)
    return _plan_cast(source, fmt, column_major, out, stochastic)


def per_token_cast(
    x: Tensor | Pair,
    fmt: str,
    num_per_channels: int,
    x_block_size: tuple[int, int] | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    stochastic_cast: bool = False,
    out: Pair | None = None,
) -> Quantized:
    """Cast with one scale for each `num_per_channels` values of a row. `x` may itself be quantized."""
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, stochastic_cast
    return plan_for(_plan_per_token_cast, x, fmt, num_per_channels, x_block_size, *flags, out)(x, out)


def per_token_cast_with_sf_only(
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out_sf: Tensor | None = None,
) -> Tensor:
    """The scales that `per_token_cast` would give."""
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    return plan_for(_plan_scales_only, _token_format, x, fmt, num_per_channels, *flags, out_sf)(x, out_sf)


def per_token_cast_with_precomputed_sf(
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The codes of `x` times the reciprocals of `sf`."""
    plan = plan_for(_plan_data_only, _token_format, x, fmt, num_per_channels, sf, round_sf, use_packed_ue8m0, out)
    return plan(x, sf, out)


def _plan_round_trip(x: TensorSpec, element: str, num_per_channels: int, round_sf: bool) -> Callable[..., object]:
    checks.writable("x", checks.matrix("x", x))
    return _cast_and_back_op.plan(x, *_token_format(x, element, num_per_channels, round_sf, False), out=[x])


def per_token_cast_and_cast_back(x: Tensor, fmt: str, num_per_channels: int, round_sf: bool = False) -> None:
    """Replace `x`, in place, with the values that its cast decodes to."""
    plan_for(_plan_round_trip, x, fmt, num_per_channels, round_sf)([x], x)


def _plan_per_block_cast(
    x: TensorSpec, element: str, block: Block, column_major: bool, round_sf: bool, packed: bool, out: PairSpec | None
) -> _Cast:
    source = _plain(x)
    return _plan_cast(source, _block_format(x, element, block, round_sf, packed), column_major, out, False)


def per_block_cast(
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out: Pair | None = None,
) -> Quantized:
    """Cast with one scale for each block of `block_size`, whose sides are 32 or 128."""
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    return plan_for(_plan_per_block_cast, x, fmt, block_size, *flags, out)(x, out)


def per_block_cast_with_sf_only(
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out_sf: Tensor | None = None,
) -> Tensor:
    """The scales that `per_block_cast` would give."""
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    return plan_for(_plan_scales_only, _block_format, x, fmt, block_size, *flags, out_sf)(x, out_sf)


def per_block_cast_with_precomputed_sf(
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The codes of `x` times the reciprocals of `sf`."""
    return plan_for(_plan_data_only, _block_format, x, fmt, block_size, sf, round_sf, use_packed_ue8m0, out)(x, sf, out)


def _plan_lossless(
    x: PairSpec, element: str, x_block: Block, out_block: Block, column_major: bool, round_sf: bool, packed: bool
) -> Callable[[Pair], Quantized]:
    source = _quantized(x, "x_block_size", x_block)
    checks.tensor("x's data", source.data, (torch.int8,))
    checks.one_of("fmt", element, ("e4m3",))
    checks.one_of("x_block_size", source.block, ((1, 32),))
    block = checks.block_size("out_block_size", out_block)
    checks.one_of("out_block_size", block, ((32, 32), (1, 128), (128, 128)))
    fmt, read = checks.target(element, block, 0, round_sf, packed), source.read
    run = _lossless_op.plan(source.data, source.sf, block, fmt.scale, column_major)

    def cast(x: Pair) -> Quantized:
        data, sf = run(None, *read(x))
        return Quantized(data, sf, fmt)

    return cast


def per_block_cast_lossless(
    x: Pair,
    fmt: str,
    x_block_size: tuple[int, int],
    out_block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> Quantized:
    """Re-encode E2M1 in (1, 32) blocks as E4M3 in larger ones, or raise if a value would change."""
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    return plan_for(_plan_lossless, x, fmt, x_block_size, out_block_size, *flags)(x)


def _plan_per_channel_cast(
    x: TensorSpec | PairSpec, element: str, height: int, round_sf: bool, x_width: int | None, packed: bool
) -> _Cast:
    source = _source(x, "num_per_channels", None if x_width is None else (1, x_width))
    checks.one_of("fmt", element, ("e4m3",))
    checks.one_of("num_per_tokens", height, (32, 128))
    return _plan_cast(source, checks.target(element, (height, 1), 0, round_sf, packed), False, None, False)


def per_channel_cast(
    x: Tensor | Pair,
    fmt: str,
    num_per_tokens: int,
    round_sf: bool = False,
    num_per_channels: int | None = None,
    use_packed_ue8m0: bool = False,
) -> Quantized:
    """Cast to E4M3 with one scale for each `num_per_tokens` rows of a column. `x` may be a per-token cast."""
    plan = plan_for(_plan_per_channel_cast, x, fmt, num_per_tokens, round_sf, num_per_channels, use_packed_ue8m0)
    return plan(x, None)


def _plan_cast_back(
    x: PairSpec, result: str, block_name: str, block: Block, special: str | None
) -> Callable[[Pair], Tensor]:
    checks.one_of("x_special_fmt", special, (None,))
    source = _quantized(x, block_name, block)
    run, read = _cast_back_op.plan(source.data, source.sf, source.block, checks.result_dtype(result)), source.read
    return lambda x: run(None, *read(x))[0]


def cast_back(x: Pair, fmt: str, x_block_size: tuple[int, int], x_special_fmt: str | None = None) -> Tensor:
    """Decode to "bf16" or "fp32". The scales' dtype and strides tell their layout."""
    return plan_for(_plan_cast_back, x, fmt, "x_block_size", x_block_size, x_special_fmt)(x)


def _plan_per_token_cast_back(x: PairSpec, result: str, width: int, special: str | None) -> Callable[[Pair], Tensor]:
    return _plan_cast_back(x, result, "num_per_channels", (1, width), special)


def per_token_cast_back(x: Pair, fmt: str, num_per_channels: int, x_special_fmt: str | None = None) -> Tensor:
    """`cast_back` for blocks of (1, `num_per_channels`)."""
    return plan_for(_plan_per_token_cast_back, x, fmt, num_per_channels, x_special_fmt)(x)


def _plan_unpack(x: TensorSpec, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    checks.tensor("x", x, (torch.int8, torch.uint8))
    checks.one_of("out_dtype", dtype, FLOAT_DTYPES)
    if x.ndim == 0:
        raise FuseQuantError("x must have at least one dimension")
    if x.ndim == 2:
        run, is_signed = _unpack_op.plan(checks.signed(x), dtype), x.dtype == torch.int8
        return lambda x: run(None, x if is_signed else x.view(torch.int8))[0]

    def unpack(x: Tensor) -> Tensor:
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1]).view(torch.int8)
        return _unpack_op(rows, dtype)[0].view(*x.shape[:-1], 2 * x.shape[-1])

    return unpack


def unpack_from_e2m1fn_x2(x: Tensor, out_dtype: torch.dtype = torch.float32) -> Tensor:
    """The unscaled values of packed E2M1 codes: [..., n] bytes give [..., 2n] values."""
    return plan_for(_plan_unpack, x, out_dtype)(x)
