"""Launchers for the CuTe DSL producer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels.cuda.jit.compiler import architecture, launch, prepare
from fusequant.kernels.cuda.moe import routes
from fusequant.kernels.cuda.quant.elementwise import rows_aligned
from fusequant.kernels.cuda.quant.producer_spec import TWO_WARPS, Producer
from fusequant.kernels.formats import Quantized, ceil_div
from fusequant.kernels.layouts import SWIZZLED_ROWS
from fusequant.kernels.options import Prologue

_PROGRAM = "cuda.quant.cute.producer:producer"
_CHUNK, _MANY_ROWS = 16, 2048


class Tables(NamedTuple):
    """What rows look up: their token, their tile of swizzled scales, and the input scales of their expert."""

    row_tokens: Tensor | None = None
    tiles: Tensor | None = None
    input_scales: Tensor | None = None
    row_experts: Tensor | None = None


def produce(
    spec: Producer,
    x: Tensor | Quantized,
    options: Prologue,
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    width: int,
    tables: Tables,
) -> None:
    """Fill the data, scales and row scales. The choices of `spec` that follow from the arguments are made here."""
    values, x_sf = (x, None) if isinstance(x, Tensor) else x
    data, sf, _ = outputs
    weight = None if options.norm_weight is None else options.norm_weight.view(1, -1)
    given_scale = options.tensor_scale
    chunks = ceil_div(width, 128) * 128 // _CHUNK
    whole_row = spec.source == "rms_norm" or (spec.writes_row_scales and given_scale is None)
    depth = 1 if chunks <= 256 else 2 if chunks <= 1024 or not whole_row else 8
    spec = spec._replace(
        aligned=rows_aligned(width, values, weight) and (spec.data_dtype == torch.int8 or rows_aligned(0, data)),
        depth=depth,
        given_scale=given_scale is not None,
        gathered=tables.row_tokens is not None,
        tiled=tables.tiles is not None,
        input_scales=None if tables.input_scales is None else "layer" if tables.row_experts is None else "expert",
    )
    if spec.least_blocks and spec.writes_row_scales and 4 * TWO_WARPS < chunks <= 7 * TWO_WARPS:
        # Its two reductions make this one short of issue slots, and fewer threads repeat less of them.
        deep = spec._replace(depth=ceil_div(chunks, TWO_WARPS))
        prepare([(_PROGRAM, spec), (_PROGRAM, deep)], architecture(data.device))
        spec = deep if len(data) >= _MANY_ROWS else spec
    segments = 1 if whole_row else ceil_div(chunks, 256 * spec.depth)
    threads = ceil_div(chunks, segments * spec.depth * 32) * 32
    rows = len(sf) if sf is not None and spec.target == "swizzled" else len(data)
    launch(
        (_PROGRAM, spec),
        values, x_sf, weight, *tables, *outputs,
        width, math.inf if options.clamp is None else options.clamp, options.eps, given_scale or 0.0,
        rows, segments, threads,
    )  # fmt: skip


def prologue(x: Tensor, options: Prologue, out: Quantized) -> None:
    width = x.shape[1] // 2 if options.fused == "swiglu" else x.shape[1]
    ends = options.expert_ends
    tiles = None if ends is None else routes.tiles_of(ends, len(x), SWIZZLED_ROWS)
    spec = Producer(x.dtype, options.fused or "plain", out.format, "swizzled" if out.swizzled else "linear")
    produce(spec, x, options, (out.data, out.sf, out.tensor_scale), width, Tables(tiles=tiles))
