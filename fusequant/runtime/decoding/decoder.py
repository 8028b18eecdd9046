"""A pre-norm decoder, described by the layers of a model that it shares its weights with."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusequant.kernels.steps import Update
from fusequant.runtime.decoding.attention import Call, GroupedAttention, LatentAttention, Norm
from fusequant.runtime.decoding.projecting import FeedForward


class Layer(NamedTuple):
    attention_norm: Norm
    attention: GroupedAttention | LatentAttention
    feed_forward_norm: Norm
    feed_forward: FeedForward


class Decoder(NamedTuple):
    """`angles(count)` gives the table of `steps.Place` for that many positions."""

    embedding: Tensor
    layers: tuple[Layer, ...]
    norm: Norm
    head: nn.Module
    angles: Callable[[int], Tensor]
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0

    def empty_caches(self, batch: int, slots: int) -> list[Tensor]:
        attentions = (layer.attention for layer in self.layers)
        return [self.embedding.new_empty((batch, each.key_heads, slots, each.row_width)) for each in attentions]

    def __call__(self, tokens: Tensor, caches: list[Tensor], call: Call) -> Tensor:
        """FP32 logits after each row of `tokens`, which enter the caches."""
        projector, add_norm, multiplier = call.projector, call.projector.steps.add_norm, self.residual_multiplier
        residual, update = F.embedding(tokens.flatten(), self.embedding), Update()
        if self.embedding_multiplier != 1:
            residual *= self.embedding_multiplier
        for layer, cache in zip(self.layers, caches, strict=True):
            residual, x, _ = add_norm(residual, update, multiplier, *layer.attention_norm)
            update, router = Update((layer.attention(x, cache, call),)), layer.feed_forward.router
            residual, x, logits = add_norm(
                residual, update, multiplier, *layer.feed_forward_norm, router and router.weight
            )
            update = projector.feed_forward(x, layer.feed_forward, logits)
        x = add_norm(residual, update, multiplier, *self.norm)[1]
        (logits,) = projector.linears(x.view(*tokens.shape, -1)[:, -1], self.head)
        call.place.length.add_(tokens.shape[1])
        return (logits if self.logits_divisor == 1 else logits / self.logits_divisor).to(torch.float32)
