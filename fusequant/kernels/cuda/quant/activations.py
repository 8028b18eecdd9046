"""The activation quantizer's compile-time choices and plans. Its kernel is in `cute`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels.backend import ProloguePlan
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.moe import routes
from fusequant.kernels.formats import DATA_DTYPES, SCALE_DTYPES, Format, Quantized, ceil_div
from fusequant.kernels.layouts import SWIZZLED_ROWS, swizzled_dtype
from fusequant.kernels.options import Prologue
from fusequant.kernels.plans import QuantizedSpec, TensorSpec, rows_aligned

_KERNEL = "cuda.quant.cute.quantizer:quantizer"
_CHUNK, _MANY_ROWS = 16, 2048
TWO_WARPS = 64
# Each dtype's name in the kernels, and its bits.
KINDS = {
    torch.float32: ("f32", 32),
    torch.bfloat16: ("bf16", 16),
    torch.float16: ("f16", 16),
    torch.float8_e4m3fn: ("e4m3", 8),
    torch.int8: ("e2m1", 4),
}


def _scale_dtype(fmt: Format | None, layout: str) -> torch.dtype:
    if fmt is None:
        return torch.float32
    return swizzled_dtype(fmt) if layout == "swizzled" else SCALE_DTYPES[fmt.scale]


class Quantizer(NamedTuple):
    """`source` is read: "plain" values, their "swiglu" or "rms_norm", or codes with "linear" or "swizzled" scales.

    `target` is written: codes with "linear" or "swizzled" scales, or "interleaved_codes" with linear ones, or values as
    `operand` in "plain" or "interleaved" order. Without a `format`, values are only rounded to `operand`.
    """

    dtype: torch.dtype
    source: str
    format: Format | None
    target: str
    operand: torch.dtype = torch.bfloat16
    aligned: bool = True
    depth: int = 1
    given_scale: bool = False  # NVFP4's tensor scale is an argument, and not found from the row
    gathered: bool = False  # each row is read from the token that a table names
    tiled: bool = False  # each expert's swizzled scales start on a multiple of 128 rows
    input_scales: str | None = None  # the "layer" or each "expert" has a tensor scale, which serves unless it is zero

    @property
    def most_threads(self) -> int:
        return 512 if self.depth <= 2 else TWO_WARPS if self.depth < 8 else 1024

    @property
    def least_blocks(self) -> int:
        """Of `most_threads` on a multiprocessor. A norm waits at barriers, so it needs many rows going."""
        if self.most_threads == TWO_WARPS:
            return 10
        return 3 if self.source == "rms_norm" and self.aligned and self.depth * self.dtype.itemsize <= 4 else 0

    @property
    def writes_codes(self) -> bool:
        return self.target not in ("plain", "interleaved")

    @property
    def writes_row_scales(self) -> bool:
        return self.format is not None and self.format.scale == "e4m3" and self.source not in ("linear", "swizzled")

    @property
    def data_dtype(self) -> torch.dtype:
        return DATA_DTYPES[self.format.element] if self.format and self.writes_codes else self.operand

    @property
    def scale_dtype(self) -> torch.dtype:
        return _scale_dtype(self.format, self.target)

    @property
    def source_scale_dtype(self) -> torch.dtype:
        return _scale_dtype(self.format, self.source)


def plan_quantizer(
    spec: Quantizer, x: TensorSpec, options: Prologue[TensorSpec], data: TensorSpec, sf: TensorSpec | None, width: int
) -> Callable[..., None]:
    """The choices of `spec` that follow from the arguments are made here.

    The plan takes x, its scales and the norm's weight; the tables of tokens, tiles, input scales and experts that
    rows look up; and the data, scales and row scales to fill.
    """
    given_scale, weight = options.tensor_scale, options.norm_weight
    chunks = ceil_div(width, 128) * 128 // _CHUNK
    whole_row = spec.source == "rms_norm" or (spec.writes_row_scales and given_scale is None)
    reads_aligned = rows_aligned(width, x) and (weight is None or weight.offset == 0)
    spec = spec._replace(
        aligned=reads_aligned and (spec.data_dtype == torch.int8 or rows_aligned(0, data)),
        depth=1 if chunks <= 256 else 2 if chunks <= 1024 or not whole_row else 8,
        given_scale=given_scale is not None,
    )
    if spec.least_blocks and spec.writes_row_scales and 4 * TWO_WARPS < chunks <= 7 * TWO_WARPS:
        # Its two reductions make this one short of issue slots, and fewer threads repeat less of them.
        deep = spec._replace(depth=ceil_div(chunks, TWO_WARPS))
        compiler.prepare([(_KERNEL, spec), (_KERNEL, deep)], compiler.architecture(x.device))
        spec = deep if data.shape[0] >= _MANY_ROWS else spec
    segments = 1 if whole_row else ceil_div(chunks, 256 * spec.depth)
    threads = ceil_div(chunks, segments * spec.depth * 32) * 32
    rows = (sf if sf is not None and spec.target == "swizzled" else data).shape[0]
    limit, kernel = math.inf if options.clamp is None else options.clamp, compiler.kernel((_KERNEL, spec), x.device)
    numbers = width, limit, options.eps, given_scale or 0.0, rows, segments, threads
    return lambda *tensors: kernel(*tensors, *numbers)


def plan_prologue(x: TensorSpec, options: Prologue[TensorSpec], out: QuantizedSpec) -> ProloguePlan:
    rows, width, ends = x.shape[0], x.shape[1] // (2 if options.fused == "swiglu" else 1), options.expert_ends
    cut = None if ends is None else routes.plan_tiles(ends, rows, SWIZZLED_ROWS)
    target = "swizzled" if out.swizzled else "linear"
    spec = Quantizer(x.dtype, options.fused or "plain", out.format, target, tiled=ends is not None)
    if isinstance(options.tensor_scale, TensorSpec):  # the kernel reads it as it does a layer's input scale
        spec, options = spec._replace(input_scales="layer"), options._replace(tensor_scale=None)
    quantize = plan_quantizer(spec, x, options, out.data, out.sf, width)

    def prologue(x: Tensor, options: Prologue[Tensor], out: Quantized) -> None:
        weight = None if options.norm_weight is None else options.norm_weight.view(1, -1)
        tiles = None if cut is None or options.expert_ends is None else cut(options.expert_ends)
        given = options.tensor_scale if spec.input_scales else None
        quantize(x, None, weight, None, tiles, given, None, *out, out.tensor_scale)

    return prologue
