"""The steps of a decoder between its GEMMs. Each rounds where transformers' modules do, or less often."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.formats import Quantized
from fusequant.kernels.reference import casts, fused, layers
from fusequant.kernels.steps import Head, Mixing, Place, Projection, Rotary, Routing, Update


def add_norm(
    residual: Tensor, update: Update, multiplier: float, weight: Tensor, eps: float, router: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The new residual, its RMSNorm, and that norm's FP32 product with a `router`."""
    terms = list(update.terms)
    if update.rows is not None and update.row_weights is not None:
        by_route = update.rows.unflatten(0, update.row_weights.shape).float() * update.row_weights[..., None]
        terms.insert(0, by_route.sum(1).to(residual.dtype))
    summed = residual + sum(terms[1:], terms[0]) * multiplier if terms else residual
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


def weigh_streams(logits: Tensor, bias: Tensor, scales: Tensor, mixing: Mixing) -> tuple[Tensor, Tensor, Tensor]:
    """Each stream's share of a block's input, its share of the block's result, and their [from, to] mix."""
    count, eps = mixing.streams, mixing.eps
    sizes = [count, count, count * count]
    merge, spread, mix = map(torch.addcmul, bias.split(sizes), logits.split(sizes, 1), scales)
    mix = mix.unflatten(1, (count, count)).softmax(2) + eps
    for side in [1] + [2, 1] * (mixing.rounds - 1):
        mix = mix / (mix.sum(side, keepdim=True) + eps)
    return merge.sigmoid() + eps, 2 * spread.sigmoid(), mix


def _normed(rows: Tensor, head: Head, weight: Tensor | None, eps: float) -> Tensor:
    rows = rows.unflatten(1, (-1, head.width))
    if weight is None:
        return rows
    return torch.cat([fused.rms_norm(rows[..., : head.normed], weight, eps), rows[..., head.normed :]], -1)


def _rotated(rows: Tensor, head: Head, rotary: Rotary, angles: Tensor) -> Tensor:
    before, turning, after = rows.tensor_split([head.rotated_from, head.rotated_from + rotary.rotated], -1)
    a, b = turning.chunk(2, -1) if rotary.pairing == "halves" else (turning[..., ::2], turning[..., 1::2])
    cos, sin = angles[:, None].chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if rotary.pairing == "pairs" else -2)
    return torch.cat([before, turned.flatten(-2).to(rows.dtype), after], -1)


def rotate_and_store(
    projected: Sequence[Tensor],
    norms: Sequence[Tensor | None],
    eps: float,
    input_scale: Tensor | None,
    rotary: Rotary,
    place: Place,
    cache: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Write keys and values to the cache [batch, heads, slots, width]. Returns queries, and any latent before its cast.

    `projected` holds queries, keys and any values, a row for each token of each of the batch's sequences.
    """
    slots = place.length + torch.arange(len(projected[0]) // len(cache), device=cache.device)
    angles = place.angles[(slots - place.starts[:, None]).clamp(min=0).flatten()]
    queries, keys = (
        _rotated(_normed(rows, head, weight, eps), head, rotary, angles)
        for rows, head, weight in zip(projected, rotary[:2], norms, strict=False)
    )
    if rotary.latent:
        latent = keys[:, 0, : rotary.key.normed].clone()
        keys[:, 0, : rotary.key.normed] = layers.as_activations(latent, rotary.cast, latent.dtype, input_scale)
    else:
        latent, keys = None, torch.cat([keys, projected[2].reshape(keys.shape)], -1)
    cache[:, :, slots] = keys.unflatten(0, (len(cache), -1)).transpose(1, 2)
    return queries, latent


def attend_to_prompt(
    queries: Tensor, keys: Tensor, common: Tensor | None, values: Tensor, starts: Tensor, scale: float
) -> Tensor:
    """All are [batch, tokens, heads, width]. Each key ends with the one head of `common`.

    What the rows of padding get is finite, and means nothing.
    """
    keys = keys if common is None else torch.cat([keys, common.expand(-1, -1, keys.shape[2], -1)], -1)
    slots = torch.arange(queries.shape[1], device=queries.device)
    seen = (slots <= slots[:, None]) & (slots >= starts[:, None, None]) | (slots == slots[:, None])
    q, k, v = (rows.transpose(1, 2).float() for rows in (queries, keys, values))
    mixed = F.scaled_dot_product_attention(q, k, v, seen[:, None], scale=scale, enable_gqa=True)
    return mixed.transpose(1, 2).to(queries.dtype)


def _by_head(weight: Tensor | Quantized, heads: int) -> Tensor:
    return (weight.float() if isinstance(weight, Tensor) else casts.dequantize(weight)).unflatten(0, (heads, -1))


def absorb_queries(queries: Tensor, weight: Tensor | Quantized, key_width: int) -> Tensor:
    """Take each head's first `key_width` values back through its key rows of `weight`, to meet the latents directly."""
    keys = _by_head(weight, queries.shape[1])[:, :key_width]
    absorbed = torch.einsum("thk,hkc->thc", queries[..., :key_width].float(), keys)
    return torch.cat([absorbed.to(queries.dtype), queries[..., key_width:]], -1)


def attend(
    queries: Tensor, cache: Tensor, place: Place, scale: float, width: int, weight: Tensor | Quantized | None = None
) -> Tensor:
    """One query a sequence, over its slots up to and with this call's, to `width` values a head.

    With a `weight`, the cache holds latents, whose weighted sum then passes each head's last `width` rows of it.
    """
    (batch, heads, key_width), slots = queries.shape, torch.arange(cache.shape[2], device=cache.device)
    seen = (slots >= place.starts[:, None]) & (slots <= place.length)
    rows = cache.float().where(seen[:, None, :, None], 0.0)
    scores = queries.float().view(batch, cache.shape[1], -1, key_width) @ rows[..., :key_width].mT * scale
    mixed = (scores.where(seen[:, None, None], -math.inf).softmax(-1) @ rows).flatten(1, 2)
    if weight is None:
        return mixed[..., key_width:].flatten(1).to(queries.dtype)
    values = _by_head(weight, heads)[:, -width:]
    return torch.einsum("bhc,hvc->bhv", mixed[..., : values.shape[-1]], values).flatten(1).to(queries.dtype)


def project(
    projections: Sequence[Projection],
    dtype: torch.dtype,
    indices: Tensor | None = None,
    gated: bool = False,
    clamp: float | None = None,
) -> list[Tensor]:
    """Several products. `gated` weights hold gate and up, whose SwiGLU is returned in FP32."""
    results = []
    for x, weight, activations, bias, routed in projections:
        if routed and indices is not None:
            experts, order = indices.flatten().sort(stable=True)
            rows = x.repeat_interleave(len(order) // len(x), 0)[order]
            product = layers.grouped_linear(rows, weight, experts, activations, dtype)[order.argsort()]
        else:
            product = layers.affine(layers.as_activations(x, activations, dtype), weight, bias, dtype)
        results.append(fused.activate(product, clamp) if gated else product)
    return results
