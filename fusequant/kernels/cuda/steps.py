"""Launchers with the signatures of `reference.steps`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.attention_steps import FEW_KEYS
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.cuda.specs import NormCast
from fusequant.kernels.steps import Limits, Routing, Sinkhorn, Update

MOST_FUSED_LOGITS = 2048  # beyond these, repeating the norm costs more than a GEMM's launch
LIMITS = Limits(
    (torch.bfloat16, torch.float16), multiple=8, widest_head=256, widest_latent=512, most_streams=8, few_keys=FEW_KEYS
)


def launch_add_norm(
    residual: Tensor,
    update: Update,
    multiplier: float,
    weight: Tensor,
    eps: float,
    router: Tensor | None,
    cast: NormCast | None = None,
    cast_tensors: tuple[Tensor | None, ...] = (None,) * 4,
) -> tuple[Tensor, Tensor, Tensor | None]:
    (tokens, width), summed, normed = residual.shape, torch.empty_like(residual), torch.empty_like(residual)
    experts = 0 if router is None or tokens * len(router) > MOST_FUSED_LOGITS else len(router)
    logits = residual.new_empty((tokens, experts or 1), dtype=torch.float32)
    # What is absent is never read, so any tensor of its type stands in for it.
    routes = (residual, logits) if update.row_weights is None else (update.rows, update.row_weights)
    gates = router if router is not None and experts else residual
    is_plain = not experts and update.row_weights is None and not cast
    choices = residual.dtype, None if is_plain else gates.dtype, tilings.for_norm(width, 8), *([cast] if cast else [])
    launch(
        ("cuda.residual.add_norm:add_norm", *choices),
        residual, *routes, *(*update.terms, residual, residual)[:2], weight, gates, summed, normed, logits,
        *cast_tensors,
        0 if update.row_weights is None else update.row_weights.shape[1], len(update.terms), experts, multiplier, eps,
    )  # fmt: skip
    if router is None or experts:
        return summed, normed, logits if experts else None
    if normed.is_cuda and router.dtype == normed.dtype:
        return summed, normed, torch.mm(normed, router.T, out_dtype=torch.float32)
    return summed, normed, F.linear(normed.float(), router.float())


def add_norm(
    residual: Tensor, update: Update, multiplier: float, weight: Tensor, eps: float, router: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return launch_add_norm(residual, update, multiplier, weight, eps, router)


def route(logits: Tensor, bias: Tensor | None, routing: Routing, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    indices, weights = (logits.new_empty((len(logits), routing.top_k), dtype=t) for t in (torch.int64, torch.float32))
    kernel_id = "cuda.moe.router:route", routing, logits.shape[1], bias is not None, dtype
    launch(kernel_id, logits, None if bias is None else bias.float(), indices, weights)
    return indices, weights


def weigh_streams(logits: Tensor, bias: Tensor, scales: Tensor, sinkhorn: Sinkhorn) -> tuple[Tensor, Tensor, Tensor]:
    out, count = torch.empty_like(logits), sinkhorn.streams
    launch(("cuda.residual.hyper_connection:weigh_streams", sinkhorn), logits, bias, scales, out)
    merge, spread, mix = out.split([count, count, count * count], 1)
    return merge, spread, mix.unflatten(1, (count, count))
