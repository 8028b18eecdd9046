"""The steps of a decoder between its GEMMs. Each rounds where transformers' modules do, or less often."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.formats import Quantized
from fusequant.kernels.reference import casts, fused, layers
from fusequant.kernels.steps import PAGE_SIZE, Head, Pages, Projection, Rotary, Routing, Sinkhorn, Update, Varlen

_MOST_SCORES = 1 << 26
_MASKED = -1e30  # finite, so that a query that sees nothing stays finite


def total_of(update: Update) -> Tensor:
    terms = list(update.terms)
    if update.rows is not None and update.row_weights is not None:
        weights = update.row_weights[..., None]
        by_route = update.rows.unflatten(0, update.row_weights.shape).float().where(weights != 0, 0.0) * weights
        terms.insert(0, by_route.sum(1).to(update.rows.dtype))
    return sum(terms[1:], terms[0])


def total(rows: Tensor, row_weights: Tensor, terms: Sequence[Tensor]) -> Tensor:
    return total_of(Update(tuple(terms), rows, row_weights))


def add_norm(
    residual: Tensor, update: Update, multiplier: float, weight: Tensor, eps: float, router: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The new residual, its RMSNorm, and that norm's FP32 product with a `router`."""
    summed = residual + total_of(update) * multiplier if update.terms or update.rows is not None else residual
    normed = fused.rms_norm(summed, weight, eps)
    return summed, normed, None if router is None else F.linear(normed.float(), router.float())


def _best(scores: Tensor, count: int) -> Tensor:
    """Of equal scores, the first wins."""
    return scores.nan_to_num(-math.inf, math.inf, -math.inf).sort(dim=-1, descending=True, stable=True)[1][..., :count]


def scores_of(logits: Tensor, routing: Routing, dtype: torch.dtype) -> Tensor:
    logits = logits.to(dtype) if routing.rounded else logits
    if routing.scoring == "sqrtsoftplus":
        return F.softplus(logits).sqrt().float()
    return logits.float().softmax(-1) if routing.scoring == "softmax" else logits.float().sigmoid()


def route_weights(scores: Tensor, indices: Tensor, routing: Routing, dtype: torch.dtype) -> Tensor:
    weights = scores.gather(1, indices)
    weights = (weights / (weights.sum(-1, keepdim=True) + 1e-20) if routing.normalized else weights) * routing.factor
    return weights.to(dtype).float() if routing.rounded else weights


def route(logits: Tensor, bias: Tensor | None, routing: Routing, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each token's experts, best first, and their FP32 weights. `bias` counts only in the choice."""
    scores = scores_of(logits, routing, dtype)
    choice = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        grouped = choice.unflatten(1, (routing.groups, -1))
        best = _best(grouped.topk(routing.group_top).values.sum(-1), routing.top_groups)
        competes = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
        choice = grouped.where(competes[..., None], -math.inf).flatten(1)
    indices = _best(choice, routing.top_k)
    return indices, route_weights(scores, indices, routing, dtype)


def route_by_table(
    logits: Tensor, table: Tensor, input_ids: Tensor, routing: Routing, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Hash routing: a token's row of the `table` names its experts, and the scores only weigh them."""
    indices = table[input_ids].long()
    return indices, route_weights(scores_of(logits, routing, dtype), indices, routing, dtype)


def weigh_streams(logits: Tensor, bias: Tensor, scales: Tensor, sinkhorn: Sinkhorn) -> tuple[Tensor, Tensor, Tensor]:
    """Each stream's share of a block's input, its share of the block's result, and their [from, to] mix."""
    count, eps = sinkhorn.streams, sinkhorn.eps
    sizes = [count, count, count * count]
    merge, spread, mix = map(torch.addcmul, bias.split(sizes), logits.split(sizes, 1), scales)
    mix = mix.unflatten(1, (count, count)).softmax(2) + eps
    for side in [1] + [2, 1] * (sinkhorn.rounds - 1):
        mix = mix / (mix.sum(side, keepdim=True) + eps)
    return merge.sigmoid() + eps, 2 * spread.sigmoid(), mix


def _normed(rows: Tensor, head: Head, weight: Tensor | None, eps: float) -> Tensor:
    rows = rows.unflatten(1, (-1, head.width))
    if weight is None:
        return rows
    return torch.cat([fused.rms_norm(rows[..., : head.normed], weight, eps), rows[..., head.normed :]], -1)


def apply_rope(rows: Tensor, head: Head, rotary: Rotary, cos_sin: Tensor) -> Tensor:
    before, rotating, after = rows.tensor_split([head.rotated_from, head.rotated_from + rotary.rotated], -1)
    a, b = rotating.chunk(2, -1) if rotary.pairing == "halves" else (rotating[..., ::2], rotating[..., 1::2])
    cos, sin = cos_sin[:, None].chunk(2, -1)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if rotary.pairing == "pairs" else -2)
    return torch.cat([before, rotated.flatten(-2).to(rows.dtype), after], -1)


def rope_and_store(
    projected: Sequence[Tensor],
    norms: Sequence[Tensor | None],
    eps: float,
    input_scale: Tensor | None,
    rotary: Rotary,
    positions: Tensor,
    cos_sin_cache: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
) -> Tensor:
    """Write each token's keys and values to its slot of the cache, and return its queries [tokens, heads, width].

    `projected` holds queries, keys and any values. A row of `cos_sin_cache` has a position's cosines, then its sines.
    """
    queries, keys = (
        apply_rope(_normed(rows, head, weight, eps), head, rotary, cos_sin_cache[positions])
        for rows, head, weight in zip(projected, rotary[:2], norms, strict=False)
    )
    if rotary.latent:
        latent = keys[:, 0, : rotary.key.normed]
        latent.copy_(layers.as_activations(latent, rotary.cast, latent.dtype, input_scale))
    else:
        keys = torch.cat([keys, projected[2].reshape(keys.shape)], -1)
    cache[slot_mapping] = keys
    return queries


def prefill_attention(
    queries: Tensor,
    keys: Tensor,
    common: Tensor | None,
    values: Tensor,
    varlen: Varlen,
    scale: float,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """All are [tokens, heads, width], and each key ends with the one head of `common`.

    Returns the result and the logarithm of its softmax's sum, with which results over other keys merge. For a query
    that sees no key, the result is finite and the logarithm is -60,000 or less.
    """
    keys = keys if common is None else torch.cat([keys, common.expand(-1, keys.shape[1], -1)], -1)
    out = queries.new_empty((*queries.shape[:2], values.shape[2]))
    log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
    for first_query, count, first_key, key_count, offset in varlen.spans:
        k, v = (rows[first_key : first_key + key_count].float().transpose(0, 1)[:, None] for rows in (keys, values))
        step = max(1, _MOST_SCORES // (key_count * queries.shape[1]))
        for top in range(0, count, step):
            rows = slice(first_query + top, first_query + min(top + step, count))
            q = queries[rows].float().transpose(0, 1).unflatten(0, (len(k), -1))
            last = torch.arange(q.shape[2], device=q.device)[:, None] + (top + offset)
            distance = last - torch.arange(key_count, device=q.device)
            scores = (q @ k.mT * scale).where((distance >= 0) & (distance < (window or math.inf)), _MASKED)
            out[rows] = (scores.softmax(-1) @ v).flatten(0, 1).transpose(0, 1)
            log_sums[rows] = scores.logsumexp(-1).flatten(0, 1).T
    return out, log_sums


def by_head(weight: Tensor | Quantized, heads: int) -> Tensor:
    return (weight.float() if isinstance(weight, Tensor) else casts.dequantize(weight)).unflatten(0, (heads, -1))


def absorb_queries(queries: Tensor, weight: Tensor | Quantized, key_width: int) -> Tensor:
    """Take each head's first `key_width` values back through its key rows of `weight`, to meet the latents directly."""
    keys = by_head(weight, queries.shape[1])[:, :key_width]
    absorbed = torch.einsum("thk,hkc->thc", queries[..., :key_width].float(), keys)
    return torch.cat([absorbed.to(queries.dtype), queries[..., key_width:]], -1)


def decode_attention(
    queries: Tensor,
    cache: Tensor,
    pages: Pages,
    scale: float,
    width: int,
    window: int | None = None,
    weight: Tensor | Quantized | None = None,
) -> Tensor:
    """Each query over its own pages, to `width` values a head.

    With a `weight`, the cache holds latents, whose weighted sum then passes each head's last `width` rows of it.
    """
    (tokens, heads, key_width), rows = (
        queries.shape,
        cache.unflatten(0, (-1, PAGE_SIZE))[pages.block_table].flatten(1, 2),
    )
    distance = pages.seq_lens[:, None] - 1 - torch.arange(rows.shape[1], device=cache.device)
    seen = (distance >= 0) & (distance < (window or math.inf))
    rows = rows.where(seen[:, :, None, None], 0.0).float().transpose(1, 2)
    scores = queries.float().view(tokens, cache.shape[1], -1, key_width) @ rows[..., :key_width].mT * scale
    mixed = (scores.where(seen[:, None, None], -math.inf).softmax(-1) @ rows).flatten(1, 2)
    if weight is None:
        return mixed[..., key_width:].flatten(1).to(queries.dtype)
    values = by_head(weight, heads)[:, -width:]
    return torch.einsum("bhc,hvc->bhv", mixed[..., : values.shape[-1]], values).flatten(1).to(queries.dtype)


def project(
    projections: Sequence[Projection],
    dtype: torch.dtype,
    indices: Tensor | None = None,
    gated: bool = False,
    clamp: float | None = None,
    settled: bool = False,
) -> list[Tensor]:
    """Several products. `gated` weights hold gate and up, whose SwiGLU is returned in FP32."""
    results = []
    for x, weight, activations, bias, routed, _ in projections:
        if routed and indices is not None:
            experts, order = indices.flatten().sort(stable=True)
            rows = x.repeat_interleave(len(order) // len(x), 0)[order]
            product = layers.grouped_linear(rows, weight, experts, activations, dtype)[order.argsort()]
        else:
            values = layers.as_activations(x, activations, dtype, layers.given_scales(weight))
            product = layers.affine(values, weight, bias, dtype)
        results.append(fused.activate(product, clamp) if gated else product)
    return results


def norm_and_project(
    projections: Sequence[Projection], update: Update, multiplier: float, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, list[Tensor]]:
    summed, normed, _ = add_norm(projections[0].x, update, multiplier, weight, eps)
    return summed, normed, project([projection._replace(x=normed) for projection in projections], normed.dtype)


def routes_among(indices: Tensor, weights: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    is_here = (indices >= first) & (indices < first + count)
    return (indices - first).where(is_here, count), weights.where(is_here, 0.0)


def route_and_project(
    projections: Sequence[Projection],
    logits: Tensor,
    bias: Tensor | None,
    routing: Routing,
    clamp: float | None,
    first_expert: int,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    dtype, count = projections[0].x.dtype, len(projections[-1].weight.data)
    indices, weights = routes_among(*route(logits, bias, routing, dtype), first_expert, count)
    return indices, weights, project(projections, dtype, indices, True, clamp)


def project_plain(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """A token or two through up to five unquantized weights."""
    return [F.linear(x, weight) for weight in weights]
