"""Custom ops for SwiGLU, its gradient, and RMSNorm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels import dispatch, settings
from fusequant.kernels.cuda.support import row_obstacle
from fusequant.kernels.formats import Quantized
from fusequant.kernels.layouts import empty_data, empty_scales
from fusequant.kernels.library.casts import as_format
from fusequant.kernels.library.registration import filling, unit_stride
from fusequant.kernels.options import Norm, SwiGLU


def _options(
    clamp: float | None, weights: Tensor | None, factor: float, ends: Tensor | None, alignment: int, *counts: Tensor
) -> SwiGLU:
    weights, ends = (None if vector is None else unit_stride(vector) for vector in (weights, ends))
    return SwiGLU(clamp, weights, factor, ends, alignment, *counts)


def _counts(x: Tensor, counted: bool) -> list[Tensor]:
    return [x.new_zeros(4, dtype=torch.int64)] if counted else []


def _swiglu_outputs(
    x: Tensor,
    clamp: float | None,
    weights: Tensor | None,
    factor: float,
    ends: Tensor | None,
    alignment: int,
    counted: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    return [x.new_empty((x.shape[0], x.shape[1] // 2), dtype=dtype), *_counts(x, counted)]


@filling(_swiglu_outputs)
def swiglu(outputs: list[Tensor], x: Tensor, *arguments: Any) -> None:
    dispatch.select(x.device).swiglu(unit_stride(x), _options(*arguments[:5], *outputs[1:]), outputs[0])


def _swiglu_cast_outputs(
    x: Tensor,
    clamp: float | None,
    weights: Tensor | None,
    factor: float,
    ends: Tensor | None,
    alignment: int,
    counted: bool,
    element: str,
    block: Sequence[int],
    scale: str,
    column_major: bool,
) -> list[Tensor]:
    fmt, rows, width = as_format(element, block, scale), x.shape[0], x.shape[1] // 2
    return [empty_data(x, fmt, rows, width), empty_scales(x, fmt, rows, width, column_major), *_counts(x, counted)]


@filling(_swiglu_cast_outputs)
def swiglu_cast(outputs: list[Tensor], x: Tensor, *arguments: Any) -> None:
    out = Quantized(outputs[0], outputs[1], as_format(*arguments[6:9]))
    floor = settings.get_amax_clamp_for_quant(out.format.element)
    dispatch.select(x.device).swiglu(unit_stride(x), _options(*arguments[:5], *outputs[2:]), out, floor)


def _backward_outputs(
    x: Tensor,
    clamp: float | None,
    weights: Tensor | None,
    factor: float,
    ends: Tensor | None,
    alignment: int,
    grad: Tensor,
    dtype: torch.dtype,
    recompute: bool,
) -> list[Tensor]:
    outputs = [x.new_empty(x.shape, dtype=dtype)]
    if weights is not None:
        outputs.append(weights.new_empty(weights.shape))
    if recompute:
        outputs.append(x.new_empty(grad.shape, dtype=dtype))
    return outputs


@filling(_backward_outputs)
def swiglu_backward(outputs: list[Tensor], x: Tensor, *arguments: Any) -> None:
    options, (grad, _, recompute) = _options(*arguments[:5]), arguments[5:]
    weight_grad = None if options.row_weights is None else outputs[1]
    dispatch.select(x.device).swiglu_backward(
        unit_stride(x), unit_stride(grad), options, outputs[0], weight_grad, outputs[-1] if recompute else None
    )


def _remember_swiglu(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, ctx.clamp, weights, ctx.factor, ends, ctx.alignment, *_ = inputs
    ctx.save_for_backward(x, weights, ends)


def _differentiate_swiglu(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    x, weights, ends = ctx.saved_tensors
    results = swiglu_backward(x, ctx.clamp, weights, ctx.factor, ends, ctx.alignment, grads[0], x.dtype, False)
    return results[0], None, None if weights is None else results[1], *[None] * 5


swiglu.op.register_autograd(_differentiate_swiglu, setup_context=_remember_swiglu)


def _norm_outputs(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    element: str,
    block: Sequence[int],
    scale: str,
    column_major: bool,
) -> list[Tensor]:
    fmt, (rows, width) = as_format(element, block, scale), x.shape
    outputs = [empty_data(x, fmt, rows, width), empty_scales(x, fmt, rows, width, column_major)]
    return outputs if residual is None else [*outputs, x.new_empty((rows, width))]


@filling(_norm_outputs)
def rms_norm_cast(
    outputs: list[Tensor], x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, *target: Any
) -> None:
    out = Quantized(outputs[0], outputs[1], as_format(*target[:3]))
    norm = Norm(unit_stride(weight), eps, None if residual is None else unit_stride(residual), *outputs[2:])
    backend = dispatch.select(x.device, row_obstacle(x.shape[1]))
    backend.rms_norm_cast(unit_stride(x), norm, out, settings.get_amax_clamp_for_quant(out.format.element))
