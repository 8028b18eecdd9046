"""SwiGLU and RMSNorm, alone and fused with a per-token cast: the custom ops, and then the public functions."""

from __future__ import annotations  # torch.compile traces the planners, and can't evaluate these

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels import dispatch, settings
from fusequant.kernels.cuda.support import row_unsupported_reason
from fusequant.kernels.formats import FLOAT_DTYPES, Format, Quantized
from fusequant.kernels.ops import checks
from fusequant.kernels.ops.casts import FORMAT, quantized_outputs
from fusequant.kernels.ops.checks import Block
from fusequant.kernels.ops.registration import Fill, Outputs, OutputSpecs, operator
from fusequant.kernels.options import Norm, SwiGLU
from fusequant.kernels.plans import QuantizedSpec, TensorSpec, plan_for, unit_stride

_SWIGLU = "Tensor x, Tensor? weights, Tensor? ends, float? clamp, float factor, SymInt alignment"
_PSUM = "psum_num_tokens_per_expert"
_Options = tuple[TensorSpec | None, TensorSpec | None, float | None, float, int]  # the rest of `_SWIGLU`


def _plan_options(
    x: TensorSpec, arguments: tuple[Any, ...], counts: TensorSpec | None = None
) -> tuple[SwiGLU[TensorSpec], Callable[[Tensor | None, Tensor | None, Tensor | None], SwiGLU[Tensor]]]:
    weights, ends, clamp, factor, alignment = arguments[:5]
    rows, plain = x.shape[0], SwiGLU[Tensor](clamp, None, factor, None, alignment)
    if weights is None and ends is None and counts is None:
        return SwiGLU(clamp, None, factor, None, alignment), lambda *_: plain
    weights, as_weights = (None, Tensor.contiguous) if weights is None else unit_stride(weights)
    ends, as_ends = (None, Tensor.contiguous) if ends is None else unit_stride(ends)

    def options(weights: Tensor | None, ends: Tensor | None, counts: Tensor | None) -> SwiGLU[Tensor]:
        weights = None if weights is None else as_weights(weights)
        ends = None if ends is None else as_ends(checks.expert_ends(_PSUM, ends, rows, alignment))
        return SwiGLU(clamp, weights, factor, ends, alignment, None if counts is None else counts.zero_())

    return SwiGLU(clamp, weights, factor, ends, alignment, counts), options


def _counts(x: TensorSpec, counted: bool) -> list[TensorSpec]:
    return [x.new(4, dtype=torch.int64)] if counted else []


def _swiglu_outputs(x: TensorSpec, *arguments: Any) -> OutputSpecs:
    counted, dtype = arguments[5:]
    return [x.new(x.shape[0], x.shape[1] // 2, dtype=dtype), *_counts(x, counted)]


@operator(f"swiglu({_SWIGLU}, bool counted, ScalarType dtype)", _swiglu_outputs)
def _swiglu_op(outputs: OutputSpecs, x: TensorSpec, *arguments: Any) -> Fill:
    (x, as_rows), (spec, options), counted = unit_stride(x), _plan_options(x, arguments, *outputs[1:]), arguments[5]
    swiglu = dispatch.select(x.device).plan_swiglu(x, spec, outputs[0], 0.0)

    def fill(out: Outputs, x: Tensor, weights: Tensor | None, ends: Tensor | None) -> None:
        swiglu(as_rows(x), options(weights, ends, out[1] if counted else None), out[0], 0.0)

    return fill


def _swiglu_cast_outputs(x: TensorSpec, *arguments: Any) -> OutputSpecs:
    counted, *fmt, column_major = arguments[5:]
    return [*quantized_outputs(x, Format(*fmt), x.shape[1] // 2, column_major), *_counts(x, counted)]


@operator(f"swiglu_cast({_SWIGLU}, bool counted, {FORMAT}, bool column_major)", _swiglu_cast_outputs)
def _swiglu_cast_op(outputs: OutputSpecs, x: TensorSpec, *arguments: Any) -> Fill:
    (x, as_rows), (spec, options), counted = unit_stride(x), _plan_options(x, arguments, *outputs[2:]), arguments[5]
    fmt = Format(*arguments[6:9])
    floor = settings.get_amax_clamp_for_quant(fmt.element)
    swiglu = dispatch.select(x.device).plan_swiglu(x, spec, QuantizedSpec(outputs[0], outputs[1], fmt), floor)

    def fill(out: Outputs, x: Tensor, weights: Tensor | None, ends: Tensor | None) -> None:
        swiglu(as_rows(x), options(weights, ends, out[2] if counted else None), Quantized(out[0], out[1], fmt), floor)

    return fill


def _backward_outputs(grad: TensorSpec, x: TensorSpec, weights: TensorSpec | None, *arguments: Any) -> OutputSpecs:
    dtype, recompute = arguments[4:]
    outputs = [x.new(*x.shape, dtype=dtype)]
    if weights is not None:
        outputs.append(weights.new(*weights.shape))
    if recompute:
        outputs.append(x.new(*grad.shape, dtype=dtype))
    return outputs


@operator(f"swiglu_backward(Tensor grad, {_SWIGLU}, ScalarType dtype, bool recompute)", _backward_outputs)
def _backward_op(outputs: OutputSpecs, grad: TensorSpec, x: TensorSpec, *arguments: Any) -> Fill:
    (x, as_rows), (grad, as_grad), (spec, options) = unit_stride(x), unit_stride(grad), _plan_options(x, arguments)
    weighted, recompute = spec.row_weights is not None, arguments[-1]
    backward = dispatch.select(x.device).plan_swiglu_backward(
        x, grad, spec, outputs[0], outputs[1] if weighted else None, outputs[-1] if recompute else None
    )

    def fill(out: Outputs, grad: Tensor, x: Tensor, weights: Tensor | None, ends: Tensor | None) -> None:
        weight_grad, forward = out[1] if weighted else None, out[-1] if recompute else None
        backward(as_rows(x), as_grad(grad), options(weights, ends, None), out[0], weight_grad, forward)

    return fill


def _remember_swiglu(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.constants = inputs[3:6]


def _differentiate_swiglu(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    x, weights, ends = ctx.saved_tensors
    results = _backward_op(grads[0], x, weights, ends, *ctx.constants, x.dtype, False)
    return results[0], None if weights is None else results[1], *[None] * 6


_swiglu_op.op.register_autograd(_differentiate_swiglu, setup_context=_remember_swiglu)


def _norm_outputs(x: TensorSpec, weight: TensorSpec, residual: TensorSpec | None, *arguments: Any) -> OutputSpecs:
    _, *fmt, column_major = arguments
    outputs = quantized_outputs(x, Format(*fmt), x.shape[1], column_major)
    return outputs if residual is None else [*outputs, x.new(*x.shape)]


@operator(
    f"rms_norm_cast(Tensor x, Tensor weight, Tensor? residual, float eps, {FORMAT}, bool column_major)", _norm_outputs
)
def _norm_op(
    outputs: OutputSpecs,
    x: TensorSpec,
    weight: TensorSpec,
    residual: TensorSpec | None,
    eps: float,
    element: str,
    block: Block,
    scale: str,
    column_major: bool,
) -> Fill:
    fmt, floor = Format(element, block, scale), settings.get_amax_clamp_for_quant(element)
    (x, as_rows), (weight, as_weight) = unit_stride(x), unit_stride(weight)
    residual, as_residual = (None, as_rows) if residual is None else unit_stride(residual)
    cast = dispatch.select(x.device, row_unsupported_reason(x.shape[1])).plan_rms_norm_cast(
        x, Norm(weight, eps, residual, *outputs[2:]), QuantizedSpec(outputs[0], outputs[1], fmt), floor
    )

    def fill(out: Outputs, x: Tensor, weight: Tensor, residual: Tensor | None) -> None:
        norm = Norm(as_weight(weight), eps, None if residual is None else as_residual(residual), *out[2:])
        cast(as_rows(x), norm, Quantized(out[0], out[1], fmt), floor)

    return fill


def _checked_options(
    x: TensorSpec, ends: TensorSpec | None, weights: TensorSpec | None, factor: float | None, clamp: float | None
) -> _Options:
    if checks.matrix("x", x).shape[1] % 2:
        raise FuseQuantError(f"x holds a gate half and an up half, so its width must be even, not {x.shape[1]}")
    if ends is not None:
        checks.tensor(_PSUM, ends, (torch.int32,), beside=x)
        if ends.ndim != 1 or ends.shape[0] == 0:
            raise FuseQuantError(f"{_PSUM} needs one entry an expert, not shape {tuple(ends.shape)}")
    if weights is not None:
        checks.tensor("topk_weights", weights, (torch.float32,), x.shape[:1], x)
    if factor is not None:
        checks.number("routed_scaling_factor", factor, -math.inf)
        if weights is None:
            raise FuseQuantError("routed_scaling_factor multiplies topk_weights, which is missing")
    if clamp is not None:
        clamp = checks.number("clamp_value", clamp, 0)
    return weights, ends, clamp, 1.0 if factor is None else float(factor), settings.get_token_alignment()


def _is_counted(x: TensorSpec, clamp_value: float | None, clamped_count: TensorSpec | None) -> bool:
    if clamped_count is None:
        return False
    checks.tensor("clamped_count", clamped_count, (torch.int64,), (4,), x)
    if clamp_value is None:
        raise FuseQuantError("clamped_count counts the values beyond clamp_value, which is missing")
    return True


def _group_format(fmt: str, num_per_channels: int, width: int, round_sf: bool, packed: bool) -> Format:
    checks.one_of("num_per_channels", num_per_channels, checks.GROUP_WIDTHS)
    return checks.target(fmt, (1, num_per_channels), width, round_sf, packed)


def _plan_swiglu(
    x: TensorSpec,
    result: str,
    ends: TensorSpec | None,
    weights: TensorSpec | None,
    factor: float | None,
    clamp: float | None,
    counts: TensorSpec | None,
) -> Callable[..., Outputs]:
    options = _checked_options(x, ends, weights, factor, clamp)
    return _swiglu_op.plan(x, *options, _is_counted(x, clamp, counts), checks.result_dtype(result), differentiable=True)


def swiglu_forward(
    x: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None = None,
    topk_weights: Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    clamped_count: Tensor | None = None,
) -> Tensor:
    """silu(gate) · up in "bf16" or "fp32", for x = [gate, up]. Differentiable in `x` and `topk_weights`."""
    ends = psum_num_tokens_per_expert
    plan = plan_for(_plan_swiglu, x, fmt, ends, topk_weights, routed_scaling_factor, clamp_value, clamped_count)
    outputs = plan(None, x, topk_weights, ends)
    if clamped_count is not None:
        clamped_count.add_(outputs[1])
    return outputs[0]


def _plan_swiglu_cast(
    x: TensorSpec,
    element: str,
    num_per_channels: int,
    ends: TensorSpec | None,
    weights: TensorSpec | None,
    factor: float | None,
    column_major: bool,
    round_sf: bool,
    packed: bool,
    clamp: float | None,
    counts: TensorSpec | None,
) -> tuple[Callable[..., Outputs], Format]:
    options = _checked_options(x, ends, weights, factor, clamp)
    fmt = _group_format(element, num_per_channels, x.shape[1] // 2, round_sf, packed)
    return _swiglu_cast_op.plan(x, *options, _is_counted(x, clamp, counts), *fmt, column_major), fmt


def swiglu_forward_and_per_token_cast(
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    psum_num_tokens_per_expert: Tensor | None = None,
    topk_weights: Tensor | None = None,
    routed_scaling_factor: float | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    clamp_value: float | None = None,
    clamped_count: Tensor | None = None,
) -> Quantized:
    """`per_token_cast` of the FP32 `swiglu_forward`, in one pass over memory."""
    moe = psum_num_tokens_per_expert, topk_weights, routed_scaling_factor
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    plan, target = plan_for(_plan_swiglu_cast, x, fmt, num_per_channels, *moe, *flags, clamp_value, clamped_count)
    outputs = plan(None, x, topk_weights, psum_num_tokens_per_expert)
    if clamped_count is not None:
        clamped_count.add_(outputs[2])
    return Quantized(outputs[0], outputs[1], target)


def _plan_backward(
    x: TensorSpec,
    grad: TensorSpec,
    result: str,
    ends: TensorSpec | None,
    weights: TensorSpec | None,
    factor: float | None,
    clamp: float | None,
    recompute: bool,
) -> Callable[..., Outputs]:
    options = _checked_options(x, ends, weights, factor, clamp)
    checks.tensor("act_x_grad", grad, FLOAT_DTYPES, (x.shape[0], x.shape[1] // 2), x)
    return _backward_op.plan(grad, x, *options, checks.result_dtype(result), recompute)


def swiglu_backward(
    x: Tensor,
    act_x_grad: Tensor,
    fmt: str,
    psum_num_tokens_per_expert: Tensor | None = None,
    topk_weights: Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    do_recompute: bool = False,
) -> tuple[Tensor, ...]:
    """The gradient of `x`, then that of `topk_weights` if given, then the forward result if asked for."""
    moe = psum_num_tokens_per_expert, topk_weights, routed_scaling_factor
    plan = plan_for(_plan_backward, x, act_x_grad, fmt, *moe, clamp_value, do_recompute)
    return tuple(plan(None, act_x_grad, x, topk_weights, psum_num_tokens_per_expert))


def _plan_norm(
    x: TensorSpec,
    weight: TensorSpec,
    eps: float,
    element: str,
    num_per_channels: int,
    residual: TensorSpec | None,
    column_major: bool,
    round_sf: bool,
    packed: bool,
) -> tuple[Callable[..., Outputs], Format]:
    checks.matrix("x", x)
    checks.tensor("weight", weight, (x.dtype,), x.shape[1:], x)
    if residual is not None:
        checks.tensor("residual", residual, (x.dtype,), x.shape, x)
    fmt = _group_format(element, num_per_channels, x.shape[1], round_sf, packed)
    return _norm_op.plan(x, weight, residual, checks.number("eps", eps, 0), *fmt, column_major), fmt


def rms_norm_and_per_token_cast(
    x: Tensor,
    weight: Tensor,
    eps: float,
    fmt: str,
    num_per_channels: int,
    residual: Tensor | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> tuple[Quantized, Tensor]:
    """The per-token cast of RMSNorm(x + residual), and that sum, which is `x` itself without a residual."""
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    plan, target = plan_for(_plan_norm, x, weight, eps, fmt, num_per_channels, residual, *flags)
    outputs = plan(None, x, weight, residual)
    return Quantized(outputs[0], outputs[1], target), checks.detached(x) if residual is None else outputs[2]
