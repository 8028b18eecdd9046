"""Launchers with the signatures of `reference.steps`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels import settings
from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.gemm.backends.gemv import project as project
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.cuda.specs import MOST_SHARES, Operand
from fusequant.kernels.formats import Quantized, ceil_div
from fusequant.kernels.steps import Mixing, Place, Rotary, Routing, Update

_MOST_FUSED_LOGITS = 2048  # beyond these, repeating the norm costs more than a GEMM's launch


def add_norm(
    residual: Tensor, update: Update, multiplier: float, weight: Tensor, eps: float, router: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    (tokens, width), summed, normed = residual.shape, torch.empty_like(residual), torch.empty_like(residual)
    experts = 0 if router is None or tokens * len(router) > _MOST_FUSED_LOGITS else len(router)
    logits = residual.new_empty((tokens, experts or 1), dtype=torch.float32)
    # What is absent is never read, so any tensor of its type stands in for it.
    routes = (residual, logits) if update.row_weights is None else (update.rows, update.row_weights)
    gates = residual if router is None else router
    launch(
        ("cuda.residual.add_norm:add_norm", residual.dtype, gates.dtype, tilings.for_norm(width, 8)),
        residual, *routes, *(*update.terms, residual, residual)[:2], weight, gates, summed, normed, logits,
        0 if update.row_weights is None else update.row_weights.shape[1], len(update.terms), experts, multiplier, eps,
    )  # fmt: skip
    if router is None or experts:
        return summed, normed, logits if experts else None
    return summed, normed, F.linear(normed.float(), router.float())


def route(logits: Tensor, bias: Tensor | None, routing: Routing, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    indices, weights = (logits.new_empty((len(logits), routing.top_k), dtype=t) for t in (torch.int64, torch.float32))
    program = "cuda.moe.router:route", routing, logits.shape[1], bias is not None, dtype
    launch(program, logits, None if bias is None else bias.float(), indices, weights)
    return indices, weights


def weigh_streams(logits: Tensor, bias: Tensor, scales: Tensor, mixing: Mixing) -> tuple[Tensor, Tensor, Tensor]:
    out, count = torch.empty_like(logits), mixing.streams
    launch(("cuda.residual.hyper_connection:weigh_streams", mixing), logits, bias, scales, out)
    merge, spread, mix = out.split([count, count, count * count], 1)
    return merge, spread, mix.unflatten(1, (count, count))


def rotate_and_store(
    projected: Sequence[Tensor],
    norms: Sequence[Tensor | None],
    eps: float,
    input_scale: Tensor | None,
    rotary: Rotary,
    place: Place,
    cache: Tensor,
) -> tuple[Tensor, Tensor | None]:
    q = projected[0]
    queries, latents = q.new_empty(q.shape), q.new_empty((len(q), rotary.key.normed)) if rotary.latent else None
    launch(
        ("cuda.attention.rope:rotate_and_store", q.dtype, rotary, input_scale is not None),
        *(*projected, None)[:3], *norms, None if input_scale is None else input_scale.view(1), *place,
        cache.flatten(0, 2), queries, latents, cache.shape[2], len(q) // len(cache), eps,
    )  # fmt: skip
    return queries.view(len(q), -1, rotary.query.width), latents


def attend_to_prompt(
    queries: Tensor, keys: Tensor, common: Tensor | None, values: Tensor, starts: Tensor, scale: float
) -> Tensor:
    out, own = queries.new_empty((*queries.shape[:3], values.shape[3])), keys.shape[3]
    sizes = own, queries.shape[3] - own, values.shape[3]
    program = "cuda.attention.prefill:prompt_attention", out.dtype, *sizes, tilings.PROMPT
    launch(program, queries, keys, keys if common is None else common, values, starts, out, scale)
    return out


def _matrix(weight: Tensor | Quantized) -> tuple[Operand, tuple[Any, ...], int, int]:
    """Its operand, its arguments, and its shape in values."""
    if isinstance(weight, Tensor):
        return Operand(weight.dtype), (weight, None, None), *weight.shape  # type: ignore[return-value]
    (data, sf), outer = weight, None if weight.tensor_scale is None else weight.tensor_scale.view(1)
    rank = data.shape[1] * (2 if weight.format.element == "e2m1" else 1)
    return Operand(data.dtype, weight.format, sf.dtype), (data, sf, outer), len(data), rank


def absorb_queries(queries: Tensor, weight: Tensor | Quantized, key_width: int) -> Tensor:
    (tokens, heads, width), (operand, tensors, rows, rank) = queries.shape, _matrix(weight)
    out = queries.new_empty((tokens, heads, rank + width - key_width))
    program = "cuda.attention.absorb:absorb_queries", out.dtype, operand, key_width, width - key_width, rank
    launch(program, queries.flatten(1), *tensors, out.flatten(1), heads, rows // heads)
    return out


def attend(
    queries: Tensor, cache: Tensor, place: Place, scale: float, width: int, weight: Tensor | Quantized | None = None
) -> Tensor:
    (batch, heads, key_width), (_, key_heads, slots, row_width) = queries.shape, cache.shape
    operand, tensors, rows, mixed = (None, (), 0, width) if weight is None else _matrix(weight)
    blocks = batch * key_heads * ceil_div(heads // key_heads, 16)
    count = max(1, min(2 * settings.usable_multiprocessors(cache.device) // blocks, MOST_SHARES))
    shares, log_sums = (
        queries.new_empty(shape, dtype=torch.float32)
        for shape in ((batch * heads * count, mixed), (batch * heads, count))
    )
    sizes = row_width, key_width, key_width if weight is None else 0, mixed
    launch(
        ("cuda.attention.decode:attention_shares", queries.dtype, *sizes),
        queries.flatten(0, 1), cache.flatten(0, 2), place.length, place.starts, shares, log_sums,
        key_heads, heads // key_heads, slots, scale,
    )  # fmt: skip
    out = queries.new_empty((batch, heads * width))
    if weight is None:
        launch(("cuda.attention.absorb:merge", out.dtype, width), shares, log_sums, out.view(-1, width))
    else:
        program = "cuda.attention.absorb:merge_and_expand", out.dtype, operand, mixed, width
        launch(program, shares, log_sums, *tensors, out, heads, rows // heads)
    return out
