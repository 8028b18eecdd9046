"""Launchers with the signatures of `reference.steps`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.attention_steps import FEW_KEYS
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.cuda.specs import NormCast
from fusequant.kernels.formats import ceil_div
from fusequant.kernels.steps import Limits, Routing, Sinkhorn, Update

MOST_FUSED_LOGITS = 2048  # beyond these, repeating a norm of up to 4,096 values costs more than a GEMM's launch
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
    most_logits = MOST_FUSED_LOGITS // ceil_div(width, 4096)
    experts = 0 if router is None or tokens * len(router) > most_logits else len(router)
    logits = residual.new_empty((tokens, experts or 1), dtype=torch.float32)
    # What is absent is never read, so any tensor of its type stands in for it.
    routes = (residual, logits) if update.row_weights is None else (update.rows, update.row_weights)
    gates = router if router is not None and experts else residual
    parts = bool(cast) or update.row_weights is not None, gates.dtype if cast or experts else None
    choices = residual.dtype, *parts, tilings.for_norm(width, 8), *([cast] if cast else [])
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


def total(rows: Tensor, row_weights: Tensor, terms: Sequence[Tensor]) -> Tensor:
    out = rows.new_empty(len(row_weights), rows.shape[1])
    launch(("cuda.residual.add_norm:total", rows.dtype), rows, row_weights, *(*terms, rows, rows)[:2], out, len(terms))
    return out


def route_among(
    logits: Tensor, bias: Tensor | None, routing: Routing, dtype: torch.dtype, first: int, count: int
) -> tuple[Tensor, Tensor]:
    indices, weights = (logits.new_empty((len(logits), routing.top_k), dtype=t) for t in (torch.int64, torch.float32))
    kernel_id = "cuda.moe.router:route", routing, logits.shape[1], bias is not None, dtype
    launch(kernel_id, logits, None if bias is None else bias.float(), indices, weights, first, count)
    return indices, weights


def route(logits: Tensor, bias: Tensor | None, routing: Routing, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return route_among(logits, bias, routing, dtype, 0, logits.shape[1])


def weigh_streams(logits: Tensor, bias: Tensor, scales: Tensor, sinkhorn: Sinkhorn) -> tuple[Tensor, Tensor, Tensor]:
    out, count = torch.empty_like(logits), sinkhorn.streams
    launch(("cuda.residual.hyper_connection:weigh_streams", sinkhorn), logits, bias, scales, out)
    merge, spread, mix = out.split([count, count, count * count], 1)
    return merge, spread, mix.unflatten(1, (count, count))
