"""SwiGLU and RMSNorm, alone and fused with a per-token cast."""

import math
from typing import Any

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels import settings
from fusequant.kernels.formats import FLOAT_DTYPES, Format, Quantized
from fusequant.kernels.library import fused
from fusequant.kernels.ops import checks
from fusequant.kernels.replay import replayed


def _gate_and_up(x: Tensor) -> Tensor:
    x = checks.matrix("x", x)
    if x.shape[1] % 2:
        raise FuseQuantError(f"x holds a gate half and an up half, so its width must be even, not {x.shape[1]}")
    return x


def _options(
    x: Tensor, ends: Tensor | None, weights: Tensor | None, factor: float | None, clamp: float | None
) -> tuple[Any, ...]:
    if ends is not None:
        checks.tensor("psum_num_tokens_per_expert", ends, (torch.int32,), beside=x)
        if ends.ndim != 1 or ends.numel() == 0:
            raise FuseQuantError(f"psum_num_tokens_per_expert needs one entry an expert, not shape {tuple(ends.shape)}")
    if weights is not None:
        checks.tensor("topk_weights", weights, (torch.float32,), x.shape[:1], x)
        weights = checks.detached(weights)
    if factor is not None:
        checks.number("routed_scaling_factor", factor, -math.inf)
        if weights is None:
            raise FuseQuantError("routed_scaling_factor multiplies topk_weights, which is missing")
    if clamp is not None:
        clamp = checks.number("clamp_value", clamp, 0)
    return clamp, weights, 1.0 if factor is None else float(factor), ends, settings.get_token_alignment()


def _is_counted(x: Tensor, clamp_value: float | None, clamped_count: Tensor | None) -> bool:
    if clamped_count is None:
        return False
    checks.tensor("clamped_count", clamped_count, (torch.int64,), (4,), x)
    if clamp_value is None:
        raise FuseQuantError("clamped_count counts the values beyond clamp_value, which is missing")
    return True


def _group_format(fmt: str, num_per_channels: int, width: int, round_sf: bool, packed: bool) -> Format:
    checks.one_of("num_per_channels", num_per_channels, checks.GROUP_WIDTHS)
    return checks.target(fmt, (1, num_per_channels), width, round_sf, packed)


@replayed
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
    _gate_and_up(x)
    clamp, _, *rest = _options(x, psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value)
    counted, dtype = _is_counted(x, clamp_value, clamped_count), checks.result_dtype(fmt)
    weights_need_grad = topk_weights is not None and topk_weights.requires_grad
    outputs = fused.swiglu(x, clamp, topk_weights, *rest, counted, dtype, differentiable=weights_need_grad)
    if clamped_count is not None:
        clamped_count.add_(outputs[1])
    return outputs[0]


@replayed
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
    x = _gate_and_up(x)
    options = _options(x, psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value)
    target = _group_format(fmt, num_per_channels, x.shape[1] // 2, round_sf, use_packed_ue8m0)
    counted = _is_counted(x, clamp_value, clamped_count)
    outputs = fused.swiglu_cast(x, *options, counted, *target, use_tma_aligned_col_major_sf)
    if clamped_count is not None:
        clamped_count.add_(outputs[2])
    return Quantized(outputs[0], outputs[1], target)


@replayed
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
    x = _gate_and_up(x)
    checks.tensor("act_x_grad", act_x_grad, FLOAT_DTYPES, (x.shape[0], x.shape[1] // 2), x)
    options = _options(x, psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value)
    grad = checks.detached(act_x_grad)
    return tuple(fused.swiglu_backward(x, *options, grad, checks.result_dtype(fmt), do_recompute))


@replayed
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
    x = checks.matrix("x", x)
    checks.tensor("weight", weight, (x.dtype,), x.shape[1:], x)
    if residual is not None:
        checks.tensor("residual", residual, (x.dtype,), x.shape, x)
        residual = checks.detached(residual)
    target = _group_format(fmt, num_per_channels, x.shape[1], round_sf, use_packed_ue8m0)
    weight, eps = checks.detached(weight), checks.number("eps", eps, 0)
    outputs = fused.rms_norm_cast(x, weight, eps, residual, *target, use_tma_aligned_col_major_sf)
    return Quantized(outputs[0], outputs[1], target), x if residual is None else outputs[2]
