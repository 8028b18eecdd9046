"""The custom op that casts activations with a recipe's fixed arithmetic."""

from typing import Any

import torch
from torch import Tensor

from fusequant.kernels import dispatch, layouts
from fusequant.kernels.cuda.moe.routes import most_tiles
from fusequant.kernels.cuda.support import producer_obstacle
from fusequant.kernels.formats import AMAX_FLOORS, SCALE_DTYPES, Quantized, ceil_div, parse_format
from fusequant.kernels.layouts import SWIZZLED_ROWS
from fusequant.kernels.library.registration import filling, unit_stride
from fusequant.kernels.options import Prologue, SwiGLU


def _outputs(
    x: Tensor,
    format_name: str,
    swizzled: bool,
    fused: str | None,
    clamp: float | None,
    norm_weight: Tensor | None,
    eps: float,
    tensor_scale: float | None,
    expert_ends: Tensor | None,
) -> list[Tensor]:
    """Data, scales, and for NVFP4 each row's tensor scale."""
    fmt, rows, width = parse_format(format_name), x.shape[0], x.shape[1] // (2 if fused == "swiglu" else 1)
    if not swizzled:
        sf = x.new_empty(fmt.grid(rows, width), dtype=SCALE_DTYPES[fmt.scale])
    else:
        groups = 1 if expert_ends is None else expert_ends.shape[0] + 1
        tiles = ceil_div(rows, SWIZZLED_ROWS) if groups == 1 else most_tiles(rows, groups, SWIZZLED_ROWS)
        sf = x.new_empty(layouts.swizzled_shape(fmt, tiles, width), dtype=layouts.swizzled_dtype(fmt))
    outputs = [layouts.empty_data(x, fmt, rows, width), sf]
    return [*outputs, x.new_empty((rows, 1), dtype=torch.float32)] if fmt.scale == "e4m3" else outputs


@filling(_outputs)
def prologue(outputs: list[Tensor], x: Tensor, format_name: str, swizzled: bool, *arguments: Any) -> None:
    fmt, options = parse_format(format_name), Prologue(*arguments)
    out = Quantized(outputs[0], outputs[1], fmt, outputs[2] if fmt.scale == "e4m3" else None, swizzled)
    if options.fused == "swiglu" and fmt.element == "e4m3" and fmt.scale != "e8m0" and not swizzled:
        dispatch.select(x.device).swiglu(unit_stride(x), SwiGLU(options.clamp), out, AMAX_FLOORS[fmt.element])
    else:
        width = x.shape[1] // (2 if options.fused == "swiglu" else 1)
        dispatch.select(x.device, producer_obstacle(fmt, width)).prologue(unit_stride(x), options, out)
