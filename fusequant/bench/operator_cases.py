"""What the operator benchmark runs. `call` takes `fusequant.ops` or `tile_kernels.quant`, which share their names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusequant import ops
from fusequant.bench import plain_torch as plain

_TOKEN, _BLOCK, _MX, _CHANNEL = (1, 128), (128, 128), (1, 32), (128, 1)
_PACKED = {"use_tma_aligned_col_major_sf": True, "round_sf": True, "use_packed_ue8m0": True}


class Case(NamedTuple):
    name: str
    call: Callable[..., Any]
    plain: Callable[..., Any]
    inputs: Callable[[Tensor], tuple[Any, ...]] = lambda x: (x,)
    few_rows: int = 16  # tile-kernels takes only multiples of 128 rows where blocks span rows
    exact: bool = True


def _round_trip(library: Any, x: Tensor) -> Tensor:
    library.per_token_cast_and_cast_back(x, "e4m3", 128)
    return x


def _norm(library: Any, x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Any, Tensor]:
    function = getattr(library, "rms_norm_and_per_token_cast", None) or library.norm_forward_and_per_token_cast
    cast, *_, summed = function(x, weight, 1e-6, "e4m3", 32, residual)
    return cast, summed


def _fp4(x: Tensor) -> tuple[Any, ...]:
    return (tuple(ops.per_token_cast(x, "e2m1", 32, round_sf=True)),)


def _fp8(x: Tensor) -> tuple[Any, ...]:
    return (tuple(ops.per_token_cast(x, "e4m3", 128)),)


CASES = (
    Case("per_token_cast e4m3", lambda q, x: q.per_token_cast(x, "e4m3", 128), lambda x: plain.cast(x, "e4m3", _TOKEN)),
    Case(
        "per_token_cast e4m3 packed",
        lambda q, x: q.per_token_cast(x, "e4m3", 32, **_PACKED),
        lambda x: plain.cast(x, "e4m3", _MX, True),
    ),
    Case(
        "per_token_cast e2m1",
        lambda q, x: q.per_token_cast(x, "e2m1", 32, round_sf=True),
        lambda x: plain.cast(x, "e2m1", _MX, True),
    ),
    Case(
        "per_token_cast_with_sf_only",
        lambda q, x: q.per_token_cast_with_sf_only(x, "e4m3", 128),
        lambda x: plain.scales(x, "e4m3", _TOKEN),
    ),
    Case(
        "per_token_cast_with_precomputed_sf",
        lambda q, x, sf: q.per_token_cast_with_precomputed_sf(x, "e4m3", 128, sf),
        lambda x, sf: plain.codes(x, "e4m3", _TOKEN, sf),
        lambda x: (x, ops.per_token_cast_with_sf_only(x, "e4m3", 128)),
    ),
    Case(
        "per_token_cast_and_cast_back",
        _round_trip,
        lambda x: x.copy_(plain.cast_back(plain.cast(x, "e4m3", _TOKEN), _TOKEN)),
    ),
    Case(
        "per_block_cast e4m3",
        lambda q, x: q.per_block_cast(x, "e4m3", _BLOCK),
        lambda x: plain.cast(x, "e4m3", _BLOCK),
        few_rows=128,
    ),
    Case(
        "per_block_cast e2m1",
        lambda q, x: q.per_block_cast(x, "e2m1", (32, 32), round_sf=True),
        lambda x: plain.cast(x, "e2m1", (32, 32), True),
        few_rows=128,
    ),
    Case(
        "per_block_cast_with_sf_only",
        lambda q, x: q.per_block_cast_with_sf_only(x, "e4m3", _BLOCK),
        lambda x: plain.scales(x, "e4m3", _BLOCK),
        few_rows=128,
    ),
    Case(
        "per_block_cast_with_precomputed_sf",
        lambda q, x, sf: q.per_block_cast_with_precomputed_sf(x, "e4m3", _BLOCK, sf),
        lambda x, sf: plain.codes(x, "e4m3", _BLOCK, sf),
        lambda x: (x, ops.per_block_cast_with_sf_only(x, "e4m3", _BLOCK)),
        few_rows=128,
    ),
    Case(
        "per_block_cast_lossless",
        lambda q, x: q.per_block_cast_lossless(x, "e4m3", _MX, _BLOCK, round_sf=True),
        lambda x: plain.lossless(x, _BLOCK),
        _fp4,
        few_rows=128,
    ),
    Case(
        "per_channel_cast",
        lambda q, x: q.per_channel_cast(x, "e4m3", 128),
        lambda x: plain.cast(x, "e4m3", _CHANNEL),
        few_rows=128,
    ),
    Case("cast_back e2m1", lambda q, x: q.cast_back(x, "bf16", _MX), lambda x: plain.cast_back(x, _MX), _fp4),
    Case(
        "per_token_cast_back e4m3",
        lambda q, x: q.per_token_cast_back(x, "bf16", 128),
        lambda x: plain.cast_back(x, _TOKEN),
        _fp8,
    ),
    Case("unpack_from_e2m1fn_x2", lambda q, x: q.unpack_from_e2m1fn_x2(x), plain.unpack, lambda x: _fp4(x)[0][:1]),
    Case("swiglu_forward", lambda q, x: q.swiglu_forward(x, "bf16"), lambda x: plain.swiglu(x).bfloat16(), exact=False),
    Case(
        "swiglu_forward_and_per_token_cast",
        lambda q, x: q.swiglu_forward_and_per_token_cast(x, "e4m3", 128),
        lambda x: plain.cast(plain.swiglu(x), "e4m3", _TOKEN),
        exact=False,
    ),
    Case(
        "swiglu_backward",
        lambda q, x, grad: q.swiglu_backward(x, grad, "bf16"),
        plain.swiglu_backward,
        lambda x: (x, torch.randn_like(x[:, : x.shape[1] // 2])),
        exact=False,
    ),
    Case(
        "rms_norm_and_per_token_cast",
        _norm,
        lambda x, weight, residual: plain.rms_norm_cast(x, weight, residual, _MX),
        lambda x: (x, torch.rand_like(x[0]), torch.randn_like(x)),
    ),
)
