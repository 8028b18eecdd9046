"""Grouped and latent attention, over a cache of [batch, heads, slots, width].

The back end's kernels read the cache in place. Only a prompt with unusual heads or an indexer's mask goes to PyTorch.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusequant.kernels.steps import PROMPT_WIDTHS, Place, Rotary, Update
from fusequant.runtime.decoder import indexer as indexing
from fusequant.runtime.decoder.moe import Projector
from fusequant.runtime.modules.linear import QuantLinear

Cache = tuple[Tensor, ...]  # a layer's; each grows along its last dimension but one


class Norm(NamedTuple):
    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Call:
    """What every layer of one forward pass shares."""

    tokens: Tensor
    projector: Projector
    place: Place
    is_prompt: bool
    is_padded: bool = False

    @functools.cached_property
    def slots(self) -> Tensor:
        return self.place.length + torch.arange(self.tokens.shape[1], device=self.tokens.device)

    @functools.cached_property
    def positions(self) -> Tensor:
        """Negative for padding."""
        return self.slots - self.place.starts[:, None]

    def allowed(self, keys: int, part: slice = slice(None)) -> Tensor:
        """[batch, some tokens, keys]. Padding sees itself, so that it stays finite."""
        slots, own = torch.arange(keys, device=self.tokens.device), self.slots[part, None]
        return (slots <= own) & (slots >= self.place.starts[:, None, None]) | (slots == own)

    @functools.cached_property
    def mask(self) -> Tensor | None:
        return self.allowed(self.tokens.shape[1]) if self.is_padded else None


def _attend_to_prompt(
    call: Call, parts: tuple[Tensor, Tensor, Tensor | None, Tensor], scale: float, mask: Tensor | None = None
) -> Tensor:
    """`parts` are those of `steps.attend_to_prompt`. The result has a row for each token."""
    queries, keys, common, values = parts
    if mask is None and (keys.shape[3], queries.shape[3], values.shape[3]) in PROMPT_WIDTHS:
        return call.projector.steps.attend_to_prompt(*parts, call.place.starts, scale).flatten(0, 1).flatten(1)
    mask, group, width = call.mask if mask is None else mask, queries.shape[2] // keys.shape[2], values.shape[3]
    keys = keys if common is None else torch.cat([keys, common.expand(-1, -1, keys.shape[2], -1)], -1)
    if mask is None:  # flash attention wants values as wide as keys
        values = F.pad(values, (0, max(0, keys.shape[3] - width)))
    elif group > 1:
        keys, values, group = keys.repeat_interleave(group, 2), values.repeat_interleave(group, 2), 1
    options: Any = {"is_causal": True} if mask is None else {"attn_mask": mask[:, None]}
    q, k, v = (rows.transpose(1, 2) for rows in (queries, keys, values))
    mixed = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=group > 1, **options)
    return mixed[..., :width].transpose(1, 2).flatten(0, 1).flatten(1)


class GroupedAttention(NamedTuple):
    """A row of the cache holds a key, and then its value."""

    projections: tuple[nn.Module, nn.Module, nn.Module]
    output: nn.Module
    norms: tuple[Norm, Norm] | None
    rotary: Rotary
    key_heads: int
    scale: float

    def empty_cache(self, like: Tensor, batch: int, slots: int) -> Cache:
        return (like.new_empty(batch, self.key_heads, slots, 2 * self.key_width),)

    @property
    def key_width(self) -> int:
        return self.rotary.key.width

    def __call__(self, x: Tensor, caches: Cache, call: Call) -> Tensor:
        (cache,), steps, projected = caches, call.projector.steps, call.projector.linears(x, *self.projections)
        weights, eps = ([norm.weight for norm in self.norms], self.norms[0].eps) if self.norms else ([None, None], 0.0)
        queries, _ = steps.rotate_and_store(projected, weights, eps, None, self.rotary, call.place, cache)
        if call.is_prompt:
            queries = queries.unflatten(0, (len(cache), -1))
            keys, values = cache[:, :, : queries.shape[1]].transpose(1, 2).chunk(2, -1)
            mixed = _attend_to_prompt(call, (queries, keys, None, values), self.scale)
        else:
            mixed = steps.attend(queries, cache, call.place, self.scale, self.key_width)
        return call.projector.linears(mixed, self.output)[0]


def _turned_halves(rows: Tensor, angles: Tensor) -> Tensor:
    (cos, sin), half = angles.chunk(2, -1), angles.shape[-1] // 2
    a, b, rest = rows.tensor_split([half, 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(rows.dtype)


class TokenIndexer(NamedTuple):
    """DeepSeek-V3.2's. It has keys of its own, and lets each token see the `top_k` best."""

    queries: nn.Module
    keys: nn.Module
    key_norm: nn.LayerNorm
    head_weights: nn.Linear
    top_k: int

    def __call__(self, x: Tensor, low_rank: Tensor, keys: Tensor, call: Call) -> Tensor | None:
        """A prompt's mask, or a later token's choice. It is None while every key is seen."""
        shape, angles = call.tokens.shape, call.place.angles[call.positions.clamp(min=0)]
        new = self.key_norm(call.projector.linears(x, self.keys)[0]).view(*shape, -1)
        keys.index_copy_(1, call.slots, _turned_halves(new, angles))
        keys = keys[:, : shape[1]] if call.is_prompt else keys
        if keys.shape[1] <= self.top_k:
            return None
        weights = self.head_weights(x.to(self.head_weights.weight.dtype)).view(*shape, -1)
        queries = call.projector.linears(low_rank, self.queries)[0].view(*weights.shape, -1)
        queries, parts = _turned_halves(queries, angles[:, :, None]), []
        for part in indexing.query_slices(shape[1], shape[0] * weights.shape[2] * keys.shape[1]):
            allowed = call.allowed(keys.shape[1], part)
            chosen = indexing.best_keys(queries[:, part], weights[:, part], keys, allowed, self.top_k)
            parts.append(indexing.as_mask(chosen, keys.shape[1]) if call.is_prompt else chosen)
        return torch.cat(parts, 1)


class LatentAttention(NamedTuple):
    """A row of the cache holds a latent, and then the rotated key that all heads share.

    After the prompt, `expansion` is applied to the query and to the result, and never to the cache.
    """

    projections: tuple[nn.Module, nn.Module]
    low_rank_query: tuple[Norm, nn.Module] | None
    norm: Norm
    expansion: Any
    output: nn.Module
    rotary: Rotary
    value_width: int
    scale: float
    indexer: TokenIndexer | None = None

    def empty_cache(self, like: Tensor, batch: int, slots: int) -> Cache:
        latents = like.new_empty(batch, 1, slots, self.rotary.key.width)
        return (
            (latents, like.new_zeros(batch, slots, len(self.indexer.key_norm.weight))) if self.indexer else (latents,)
        )

    @property
    def key_width(self) -> int:
        """Of the first of the two tensors that transformers caches."""
        return self.rotary.key.normed

    def _prompt(self, queries: Tensor, latents: Tensor, cache: Tensor, call: Call, mask: Tensor | None) -> Tensor:
        queries, own = queries.unflatten(0, (len(cache), -1)), self.rotary.query.rotated_from
        keys, values = self.expansion(latents).view(*queries.shape[:3], -1).tensor_split([own], -1)
        common = cache[:, :, : queries.shape[1], self.key_width :].transpose(1, 2)
        return _attend_to_prompt(call, (queries, keys, common, values), self.scale, mask)

    def __call__(self, x: Tensor, caches: Cache, call: Call) -> Tensor:
        projector, steps, packed = call.projector, call.projector.steps, isinstance(self.expansion, QuantLinear)
        (q, kv), cache, place, chosen = projector.linears(x, *self.projections), caches[0], call.place, None
        if self.low_rank_query:
            norm, second = self.low_rank_query
            low_rank = steps.add_norm(q, Update(), 1.0, *norm)[1]
            (q,), chosen = (
                projector.linears(low_rank, second),
                self.indexer and self.indexer(x, low_rank, caches[1], call),
            )
        given = self.expansion.weight.input_scale if packed else None
        norms = None, self.norm.weight
        queries, latents = steps.rotate_and_store((q, kv), norms, self.norm.eps, given, self.rotary, place, cache)
        if call.is_prompt:
            mixed = self._prompt(queries, latents, cache, call, chosen)
        else:
            if chosen is not None:
                cache, last = indexing.chosen_rows(cache[:, 0], chosen)[:, None], chosen.shape[2] - 1
                place = Place(torch.full_like(place.length, last), (chosen < 0).sum((1, 2)).int(), place.angles)
            weight = self.expansion.weight.part() if packed else self.expansion.weight
            queries = steps.absorb_queries(queries, weight, self.rotary.query.rotated_from)
            mixed = steps.attend(queries, cache, place, self.scale, self.value_width, weight)
        return projector.linears(mixed, self.output)[0]
