"""Pre-norm decoders, described by the layers of a model that they share their weights with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusequant.kernels.steps import Mixing, Update
from fusequant.runtime.decoder.attention import Cache, Call, GroupedAttention, LatentAttention, Norm
from fusequant.runtime.decoder.compressed_attention import CompressedAttention
from fusequant.runtime.decoder.moe import FeedForward


class Layer(NamedTuple):
    attention_norm: Norm
    attention: GroupedAttention | LatentAttention | CompressedAttention
    feed_forward_norm: Norm
    feed_forward: FeedForward


@dataclass(frozen=True)
class Decoder:
    """`angles(count)` gives the table of `steps.Place` for that many positions."""

    embedding: Tensor
    layers: tuple[Layer, ...]
    norm: Norm
    head: nn.Module
    angles: Callable[[int], Tensor]
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0

    def empty_caches(self, batch: int, slots: int) -> list[Cache]:
        return [layer.attention.empty_cache(self.embedding, batch, slots) for layer in self.layers]

    def _normed_result(self, residual: Tensor, caches: list[Cache], call: Call) -> Tensor:
        add_norm, multiplier, update = call.projector.steps.add_norm, self.residual_multiplier, Update()
        for layer, cache in zip(self.layers, caches, strict=True):
            residual, x, _ = add_norm(residual, update, multiplier, *layer.attention_norm)
            update, router = Update((layer.attention(x, cache, call),)), layer.feed_forward.router
            residual, x, logits = add_norm(
                residual, update, multiplier, *layer.feed_forward_norm, router and router.weight
            )
            update = call.projector.feed_forward(x, layer.feed_forward, logits, call.tokens)
        return add_norm(residual, update, multiplier, *self.norm)[1]

    def __call__(self, caches: list[Cache], call: Call) -> Tensor:
        """FP32 logits after each row of the call's tokens, which enter the caches."""
        embedded = F.embedding(call.tokens.flatten(), self.embedding)
        if self.embedding_multiplier != 1:
            embedded *= self.embedding_multiplier
        x = self._normed_result(embedded, caches, call)
        (logits,) = call.projector.linears(x.view(*call.tokens.shape, -1)[:, -1], self.head)
        call.place.length.add_(call.tokens.shape[1])
        return (logits if self.logits_divisor == 1 else logits / self.logits_divisor).to(torch.float32)


class Mixer(NamedTuple):
    """A hyper-connection. The last one has only the rows of `weight` that merge the streams."""

    weight: Tensor
    bias: Tensor
    scales: Tensor


@dataclass(frozen=True, kw_only=True)
class StreamDecoder(Decoder):
    """Its residual is several streams. A block reads a weighted sum of them, and its result is added to a mix."""

    mixers: tuple[tuple[Mixer, Mixer], ...]
    last_mixer: Mixer
    mixing: Mixing
    eps: float

    def _logits(self, streams: Tensor, mixer: Mixer) -> Tensor:
        flat = streams.flatten(1)
        return F.linear(F.rms_norm(flat, flat.shape[1:], None, self.eps), mixer.weight.float())

    def _normed_result(self, residual: Tensor, caches: list[Cache], call: Call) -> Tensor:
        steps, dtype = call.projector.steps, residual.dtype
        streams = residual[:, None].expand(-1, self.mixing.streams, -1).float()

        def normed(weights: Tensor, norm: Norm, router: Tensor | None = None) -> tuple[Tensor, Tensor]:
            merged = (weights[:, None] @ streams)[:, 0].to(dtype)
            return steps.add_norm(merged, Update(), 1.0, norm.weight.to(dtype), norm.eps, router)[1:]

        def weighed(mixer: Mixer) -> tuple[Tensor, Tensor, Tensor]:
            return steps.weigh_streams(self._logits(streams, mixer), *(part.float() for part in mixer[1:]), self.mixing)

        def mixed(result: Tensor, spread: Tensor, mix: Tensor) -> Tensor:
            return (mix.mT @ streams).addcmul_(spread[:, :, None], result[:, None]).to(dtype).float()

        for layer, cache, mixers in zip(self.layers, caches, self.mixers, strict=True):
            merge, *back = weighed(mixers[0])
            streams = mixed(layer.attention(normed(merge, layer.attention_norm)[0], cache, call), *back)
            (merge, *back), router = weighed(mixers[1]), layer.feed_forward.router
            x, logits = normed(merge, layer.feed_forward_norm, router and router.weight)
            update = call.projector.feed_forward(x, layer.feed_forward, logits, call.tokens)
            streams = mixed(steps.add_norm(torch.zeros_like(x), update, 1.0, x[0], 1.0)[0], *back)
        _, bias, scale = self.last_mixer
        return normed((self._logits(streams, self.last_mixer) * scale + bias).sigmoid() + self.mixing.eps, self.norm)[0]
