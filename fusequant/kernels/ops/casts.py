"""Casts to and from E4M3 and E2M1. docs/operators.md describes the flags and the layouts."""

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels.formats import FLOAT_DTYPES, Format, Quantized, logical_shape
from fusequant.kernels.library import casts
from fusequant.kernels.ops import checks
from fusequant.kernels.ops.checks import Pair
from fusequant.kernels.replay import replayed

_Source = tuple[Tensor, Tensor | None, tuple[int, int] | None]


def _source(x: Tensor | Pair, block_name: str, block: tuple[int, int] | None) -> _Source:
    if isinstance(x, (tuple, list)):
        return checks.quantized(x, block_name, block)
    if block is not None:
        raise FuseQuantError(f"{block_name} describes a quantized x, but x is not a pair (data, sf)")
    return checks.matrix("x", x), None, None


def _token_format(x: Tensor, fmt: str, num_per_channels: int, round_sf: bool, packed: bool) -> Format:
    width = logical_shape(x)[1]
    return checks.target(fmt, checks.token_block(num_per_channels, width), width, round_sf, packed)


def _block_format(x: Tensor, fmt: str, block_size: tuple[int, int], round_sf: bool, packed: bool) -> Format:
    block = checks.block_size("block_size", block_size)
    checks.one_of("block_size", block, ((32, 32), (32, 128), (128, 32), (128, 128)))
    return checks.target(fmt, block, x.shape[1], round_sf, packed)


def _scales_only(x: Tensor, fmt: Format, column_major: bool, out_sf: Tensor | None) -> Tensor:
    out = None if out_sf is None else [checks.out_scales("out_sf", out_sf, fmt, x, column_major)]
    return casts.cast(x, None, None, *fmt, column_major, False, None, out=out)[0]


def _data_only(x: Tensor, fmt: Format, sf: Tensor, out: Tensor | None) -> Tensor:
    outputs = None if out is None else [checks.out_data("out", out, fmt, x)]
    return casts.cast_with_scales(x, checks.given_scales(sf, fmt, x), fmt.element, fmt.block, out=outputs)[0]


def _cast(source: _Source, fmt: Format, column_major: bool, out: Pair | None, stochastic: bool = False) -> Quantized:
    x, outputs = source[0], None
    if out is not None:
        data, sf = checks.pair("out", out)
        outputs = [checks.out_data("out's data", data, fmt, x), checks.out_scales("out's sf", sf, fmt, x, column_major)]
    seed = torch.randint(2**32, (2,), device=x.device) if stochastic else None
    data, sf = casts.cast(*source, *fmt, column_major, True, seed, out=outputs)
    return Quantized(data, sf, fmt)


@replayed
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
    source = _source(x, "x_block_size", x_block_size)
    target = _token_format(source[0], fmt, num_per_channels, round_sf, use_packed_ue8m0)
    return _cast(source, target, use_tma_aligned_col_major_sf, out, stochastic_cast)


@replayed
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
    x = checks.matrix("x", x)
    target = _token_format(x, fmt, num_per_channels, round_sf, use_packed_ue8m0)
    return _scales_only(x, target, use_tma_aligned_col_major_sf, out_sf)


@replayed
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
    x = checks.matrix("x", x)
    return _data_only(x, _token_format(x, fmt, num_per_channels, round_sf, use_packed_ue8m0), sf, out)


@replayed
def per_token_cast_and_cast_back(x: Tensor, fmt: str, num_per_channels: int, round_sf: bool = False) -> None:
    """Replace `x`, in place, with the values that its cast decodes to."""
    checks.matrix("x", x)
    checks.writable("x", x)
    casts.cast_and_back(x, *_token_format(x, fmt, num_per_channels, round_sf, False), out=[x])


@replayed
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
    x = checks.matrix("x", x)
    target = _block_format(x, fmt, block_size, round_sf, use_packed_ue8m0)
    return _cast((x, None, None), target, use_tma_aligned_col_major_sf, out)


@replayed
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
    x = checks.matrix("x", x)
    target = _block_format(x, fmt, block_size, round_sf, use_packed_ue8m0)
    return _scales_only(x, target, use_tma_aligned_col_major_sf, out_sf)


@replayed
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
    x = checks.matrix("x", x)
    return _data_only(x, _block_format(x, fmt, block_size, round_sf, use_packed_ue8m0), sf, out)


@replayed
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
    data, sf, x_block = checks.quantized(x, "x_block_size", x_block_size)
    checks.tensor("x's data", data, (torch.int8,))
    checks.one_of("fmt", fmt, ("e4m3",))
    checks.one_of("x_block_size", x_block, ((1, 32),))
    block = checks.block_size("out_block_size", out_block_size)
    checks.one_of("out_block_size", block, ((32, 32), (1, 128), (128, 128)))
    target = checks.target(fmt, block, 0, round_sf, use_packed_ue8m0)
    data, sf = casts.cast_lossless(data, sf, block, target.scale, use_tma_aligned_col_major_sf)
    return Quantized(data, sf, target)


@replayed
def per_channel_cast(
    x: Tensor | Pair,
    fmt: str,
    num_per_tokens: int,
    round_sf: bool = False,
    num_per_channels: int | None = None,
    use_packed_ue8m0: bool = False,
) -> Quantized:
    """Cast to E4M3 with one scale for each `num_per_tokens` rows of a column. `x` may be a per-token cast."""
    source = _source(x, "num_per_channels", None if num_per_channels is None else (1, num_per_channels))
    checks.one_of("fmt", fmt, ("e4m3",))
    checks.one_of("num_per_tokens", num_per_tokens, (32, 128))
    return _cast(source, checks.target(fmt, (num_per_tokens, 1), 0, round_sf, use_packed_ue8m0), False, None)


def _cast_back(x: Pair, fmt: str, block_name: str, block: tuple[int, int], x_special_fmt: str | None) -> Tensor:
    checks.one_of("x_special_fmt", x_special_fmt, (None,))
    return casts.cast_back(*checks.quantized(x, block_name, block), checks.result_dtype(fmt))[0]


@replayed
def cast_back(x: Pair, fmt: str, x_block_size: tuple[int, int], x_special_fmt: str | None = None) -> Tensor:
    """Decode to "bf16" or "fp32". The scales' dtype and strides tell their layout."""
    return _cast_back(x, fmt, "x_block_size", x_block_size, x_special_fmt)


@replayed
def per_token_cast_back(x: Pair, fmt: str, num_per_channels: int, x_special_fmt: str | None = None) -> Tensor:
    """`cast_back` for blocks of (1, `num_per_channels`)."""
    return _cast_back(x, fmt, "num_per_channels", (1, num_per_channels), x_special_fmt)


@replayed
def unpack_from_e2m1fn_x2(x: Tensor, out_dtype: torch.dtype = torch.float32) -> Tensor:
    """The unscaled values of packed E2M1 codes: [..., n] bytes give [..., 2n] values."""
    checks.tensor("x", x, (torch.int8, torch.uint8))
    checks.one_of("out_dtype", out_dtype, FLOAT_DTYPES)
    if x.ndim == 0:
        raise FuseQuantError("x must have at least one dimension")
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1]).view(torch.int8)
    return casts.unpack_e2m1(rows, out_dtype)[0].view(*x.shape[:-1], 2 * x.shape[-1])
