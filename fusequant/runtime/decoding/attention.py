"""The two kinds of attention, over a cache of [batch, heads, slots, width].

A prompt goes through PyTorch's attention. Each later token goes through the back end's, which reads the cache in place.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusequant.kernels.steps import Place, Rotary, Update
from fusequant.runtime.decoding.projecting import Projector
from fusequant.runtime.linear import QuantLinear


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Call(NamedTuple):
    """What every layer of one forward pass shares. A prompt without padding has no `mask`."""

    projector: Projector
    place: Place
    is_prompt: bool
    mask: Tensor | None = None


def _attend_to_prompt(call: Call, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """From and to [batch, tokens, heads, width], but for keys and values that have their heads second."""
    if call.mask is not None and (group := queries.shape[2] // keys.shape[1]) > 1:
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    options: Any = {"is_causal": call.mask is None, "scale": scale, "enable_gqa": queries.shape[2] > keys.shape[1]}
    return F.scaled_dot_product_attention(queries.transpose(1, 2), keys, values, call.mask, **options).transpose(1, 2)


class GroupedAttention(NamedTuple):
    """A row of the cache holds a key, and then its value."""

    projections: tuple[nn.Module, nn.Module, nn.Module]
    output: nn.Module
    norms: tuple[Norm, Norm] | None
    rotary: Rotary
    key_heads: int
    scale: float

    @property
    def row_width(self) -> int:
        return 2 * self.rotary.key.width

    @property
    def key_width(self) -> int:
        return self.rotary.key.width

    def __call__(self, x: Tensor, cache: Tensor, call: Call) -> Tensor:
        steps, projected = call.projector.steps, call.projector.linears(x, *self.projections)
        weights, eps = ([norm.weight for norm in self.norms], self.norms[0].eps) if self.norms else ([None, None], 0.0)
        queries, _ = steps.rotate_and_store(projected, weights, eps, None, self.rotary, call.place, cache)
        if call.is_prompt:
            queries = queries.unflatten(0, (len(cache), -1))
            keys, values = cache[:, :, : queries.shape[1]].chunk(2, -1)
            mixed = _attend_to_prompt(call, queries, keys, values, self.scale).reshape(len(x), -1)
        else:
            mixed = steps.attend(queries, cache, call.place, self.scale, self.key_width)
        return call.projector.linears(mixed, self.output)[0]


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
    key_heads: int = 1

    @property
    def row_width(self) -> int:
        return self.rotary.key.width

    @property
    def key_width(self) -> int:
        """Of the first of the two tensors that transformers caches."""
        return self.rotary.key.normed

    def _prompt(self, queries: Tensor, latents: Tensor, cache: Tensor, call: Call) -> Tensor:
        queries, own = queries.unflatten(0, (len(cache), -1)), self.rotary.query.rotated_from
        expanded = self.expansion(latents).view(*queries.shape[:3], -1).transpose(1, 2)
        shared = cache[:, :, : queries.shape[1], self.key_width :].expand(-1, queries.shape[2], -1, -1)
        # Flash attention wants values as wide as keys, so they bring some of the keys' columns along.
        values = expanded[..., -max(self.value_width, min(queries.shape[3], expanded.shape[3])) :]
        mixed = _attend_to_prompt(call, queries, torch.cat([expanded[..., :own], shared], -1), values, self.scale)
        return mixed[..., -self.value_width :].reshape(len(latents), -1)

    def __call__(self, x: Tensor, cache: Tensor, call: Call) -> Tensor:
        projector, steps, packed = call.projector, call.projector.steps, isinstance(self.expansion, QuantLinear)
        q, kv = projector.linears(x, *self.projections)
        if self.low_rank_query:
            norm, second = self.low_rank_query
            (q,) = projector.linears(steps.add_norm(q, Update(), 1.0, *norm)[1], second)
        weight = self.expansion.weight.part() if packed else self.expansion.weight
        given = self.expansion.weight.input_scale if packed else None
        norms = None, self.norm.weight
        queries, latents = steps.rotate_and_store((q, kv), norms, self.norm.eps, given, self.rotary, call.place, cache)
        if call.is_prompt:
            mixed = self._prompt(queries, latents, cache, call)
        else:
            queries = steps.absorb_queries(queries, weight, self.rotary.query.rotated_from)
            mixed = steps.attend(queries, cache, call.place, self.scale, self.value_width, weight)
        return projector.linears(mixed, self.output)[0]
