"""SwiGLU and RMSNorm, alone and followed by a cast."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.formats import Quantized
from fusequant.kernels.options import Norm, SwiGLU
from fusequant.kernels.reference import casts, scales


def owned_rows(x: Tensor, options: SwiGLU) -> Tensor:
    """[rows, 1], false on the padding between experts."""
    if options.expert_ends is None:
        return x.new_ones((len(x), 1), dtype=torch.bool)
    ends = options.expert_ends.long()
    starts = (F.pad(ends, (1, 0)) + options.alignment - 1) // options.alignment * options.alignment
    rows = torch.arange(len(x), device=x.device)
    expert = torch.searchsorted(ends, rows, right=True)
    return ((expert < len(ends)) & (rows >= starts[expert]))[:, None]


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    width = x.shape[-1] // 2
    return x[..., :width].float(), x[..., width:].float()


def _clamped(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def _row_factor(options: SwiGLU) -> Tensor | float:
    return 1.0 if options.row_weights is None else (options.row_weights * options.weight_factor)[:, None]


def activate(x: Tensor, clamp: float | None = None) -> Tensor:
    """silu(gate) · up in FP32, for x = [gate, up]."""
    gate, up = _clamped(*_halves(x), clamp)
    return gate / (1 + torch.exp(-gate)) * up


def swiglu(x: Tensor, options: SwiGLU, out: Tensor | Quantized, floor: float = 0.0) -> None:
    owned = owned_rows(x, options)
    if options.clamp_counts is not None and options.clamp is not None:
        gate, up = _halves(x)
        events = (gate > options.clamp, up > options.clamp, up < -options.clamp, torch.ones_like(up, dtype=torch.bool))
        options.clamp_counts.add_(torch.stack([(event & owned).sum() for event in events]))
    values = (activate(x, options.clamp) * _row_factor(options)).where(owned, 0.0)
    if isinstance(out, Tensor):
        out.copy_(values)
    else:
        casts.cast(values, out.format, floor, out.data, out.sf)


def swiglu_backward(
    x: Tensor, grad: Tensor, options: SwiGLU, x_grad: Tensor, weight_grad: Tensor | None, forward: Tensor | None
) -> None:
    owned = owned_rows(x, options)
    raw_gate, raw_up = _halves(x)
    gate, up = _clamped(raw_gate, raw_up, options.clamp)
    sigmoid = 1 / (1 + torch.exp(-gate))
    shared = grad.float() * _row_factor(options) * sigmoid
    gate_grad, up_grad = shared * up * (gate * (1 - sigmoid) + 1), shared * gate
    if options.clamp is not None:
        gate_grad = gate_grad.masked_fill(raw_gate > options.clamp, 0.0)
        up_grad = up_grad.masked_fill(raw_up.abs() > options.clamp, 0.0)
    x_grad.copy_(torch.cat([gate_grad, up_grad], -1).where(owned, 0.0))
    values = activate(x, options.clamp)
    if weight_grad is not None:
        weight_grad.copy_((grad.float() * values).where(owned, 0.0).sum(-1) * options.weight_factor)
    if forward is not None:
        forward.copy_((values * _row_factor(options)).where(owned, 0.0))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """With the roundings of transformers' Llama and DeepSeek modules."""
    # In FP64 the order of the sum does not reach the FP32 mean, so back ends agree bit for bit.
    mean_square = scales.divide(x.double().square().sum(-1, keepdim=True), x.shape[-1]).float()
    root = (mean_square + eps).double().sqrt().float()  # a CPU's FP32 root can be an ulp off
    return (x.float() * scales.divide(1.0, root)).to(x.dtype) * weight


def rms_norm_cast(x: Tensor, norm: Norm, out: Quantized, floor: float) -> None:
    if norm.residual is not None and norm.summed is not None:
        x = norm.summed.copy_(x + norm.residual)
    casts.cast(rms_norm(x, norm.weight, norm.eps), out.format, floor, out.data, out.sf)
