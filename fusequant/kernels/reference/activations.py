"""The fixed arithmetic of a recipe's activations, alone or after SwiGLU or RMSNorm, and the swizzled scale layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels import layouts
from fusequant.kernels.formats import SCALE_DTYPES, Format, Quantized, ceil_div, logical_shape
from fusequant.kernels.layouts import SWIZZLED_ROWS
from fusequant.kernels.options import Prologue
from fusequant.kernels.reference import casts, fused, scales


def _held(ends: Tensor, rows: int) -> Tensor:
    """Each between the one before and the last row, since under graph capture nothing has checked them."""
    return ends.long().clamp(0, rows).cummax(0).values


def expert_of_rows(ends: Tensor, rows: int) -> Tensor:
    """Rows past the last end get the number of experts."""
    return torch.searchsorted(_held(ends, rows), torch.arange(rows, device=ends.device), right=True)


def _scale_rows(rows: int, ends: Tensor | None, device: torch.device) -> Tensor:
    """Each row's place among the swizzled ones, where every expert starts on a multiple of 128."""
    row = torch.arange(rows, device=device)
    if ends is None:
        return row
    ends = _held(ends, rows)
    padding = F.pad((-ends.diff(prepend=ends.new_zeros(1)) % SWIZZLED_ROWS).cumsum(0), (1, 0))
    return row + padding[torch.searchsorted(ends, row, right=True)]


def _offsets(scale_rows: Tensor, count: int, padded_count: int) -> Tensor:
    row, column = scale_rows[:, None], torch.arange(count, device=scale_rows.device)
    return row // 128 * 128 * padded_count + column // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def swizzle(sf: Tensor, fmt: Format, width: int, out: Tensor, ends: Tensor | None = None) -> None:
    columns = layouts.swizzled_block(fmt)
    stored = scales.stored(sf, fmt.block, torch.uint8) if fmt.scale == "pow2" else sf.view(torch.uint8)
    stored = stored.repeat_interleave(fmt.block[1] // columns, 1)[:, : ceil_div(width, columns)]
    offsets = _offsets(_scale_rows(len(sf), ends, sf.device), stored.shape[1], out.shape[1])
    out.view(torch.uint8).view(-1).zero_()[offsets] = stored


def unswizzled(x: Quantized) -> Quantized:
    """Its blocks are the swizzled ones, so a longer block becomes several."""
    if not x.swizzled:
        return x
    rows, width = logical_shape(x)
    fmt = x.format._replace(block=(1, layouts.swizzled_block(x.format)))
    offsets = _offsets(_scale_rows(rows, x.expert_ends, x.sf.device), fmt.grid(rows, width)[1], x.sf.shape[1])
    return Quantized(x.data, x.sf.view(torch.uint8).flatten()[offsets].view(x.sf.dtype), fmt, x.tensor_scale)


def with_linear_scales(x: Quantized) -> Quantized:
    """What the same cast would have given without swizzling."""
    if not x.swizzled:
        return x
    fmt = x.format
    sf = unswizzled(x).sf[:, :: fmt.block[1] // layouts.swizzled_block(fmt)]
    if sf.dtype != SCALE_DTYPES[fmt.scale]:
        sf = scales.read(sf, fmt.block, (sf.shape[0], sf.shape[1]))
    return Quantized(x.data, sf.contiguous(), fmt, x.tensor_scale)


def take_rows(x: Quantized, index: Tensor) -> Quantized:
    """For linear scales."""

    def take(part: Tensor) -> Tensor:
        plain = part.view(torch.uint8) if part.itemsize == 1 else part  # not every device can index FP8
        return plain.index_select(0, index).view(part.dtype)

    return Quantized(take(x.data), take(x.sf), x.format, None if x.tensor_scale is None else take(x.tensor_scale))


def values_of(x: Tensor, options: Prologue) -> Tensor:
    if options.fused == "swiglu":
        return fused.activate(x, options.clamp)
    return x if options.norm_weight is None else fused.rms_norm(x, options.norm_weight, options.eps)


def prologue(x: Tensor, options: Prologue, out: Quantized) -> None:
    values, given = values_of(x, options), options.tensor_scale
    if given is not None and not isinstance(given, Tensor):
        given = x.new_full((), given, dtype=torch.float32)
    result = casts.quantize(values, out.format, given)
    out.data.copy_(result.data)
    if out.swizzled:
        swizzle(result.sf, out.format, values.shape[1], out.sf, options.expert_ends)
    else:
        out.sf.copy_(result.sf)
    if out.tensor_scale is not None and result.tensor_scale is not None:
        out.tensor_scale.copy_(result.tensor_scale)
