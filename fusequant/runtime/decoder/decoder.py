"""Pre-norm decoders, as plain code over the weights of a model's modules."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from fusequant.kernels.steps import Limits, Update
from fusequant.runtime.decoder.attention import Attention, GroupedAttention, LatentAttention, Norm
from fusequant.runtime.decoder.forward_batch import ForwardBatch
from fusequant.runtime.decoder.kv_cache import CacheSpec, LayerCache
from fusequant.runtime.decoder.moe import FeedForward
from fusequant.runtime.decoder.projector import Projector
from fusequant.runtime.distributed.ranks import Ranks
from fusequant.runtime.distributed.splits import Split


class Layer(NamedTuple):
    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward
    heads_split: Split | None = None

    @property
    def ranks(self) -> Ranks | None:
        return self.heads_split.ranks if self.heads_split else self.feed_forward.ranks

    @property
    def projections(self) -> Sequence[nn.Module]:
        """Those that read the first norm."""
        return self.attention.projections if isinstance(self.attention, GroupedAttention | LatentAttention) else ()

    def attend(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, projector: Projector) -> Tensor:
        result = self.attention(x, cache, batch, projector)
        return self.heads_split.join(result) if self.heads_split else result


class Rope(NamedTuple):
    """`cos_sin(count)` has a row for each of the first positions. Where it `varies`, rows depend on that count.

    In a call with no positions, most families count columns, padding too.
    """

    cos_sin: Callable[[int], Tensor]
    width: int
    varies: bool
    counts_padding: bool = True


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    layers: tuple[Layer, ...]
    norm: Norm
    rope: Rope
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    hands_on: bool = False  # its result is the residual, for the next `part`

    @property
    def cache_specs(self) -> list[Sequence[CacheSpec]]:
        return [layer.attention.cache_specs for layer in self.layers]

    @functools.cached_property
    def reads_ids(self) -> bool:
        routers = (layer.feed_forward.router for layer in self.layers)
        return any(router and router.table is not None for router in routers)

    @functools.cached_property
    def ranks(self) -> Ranks | None:
        """Those over which its layers are split."""
        return next(filter(None, (layer.ranks for layer in self.layers)), None)

    @property
    def plain_attentions(self) -> list[GroupedAttention | LatentAttention]:
        """Every layer's, unless one has an indexer, a compressor or an FP8 cache."""
        attentions = (layer.attention for layer in self.layers)
        known = (attention for attention in attentions if [spec.format for spec in attention.cache_specs] == [None])
        plain = [attention for attention in known if isinstance(attention, GroupedAttention | LatentAttention)]
        return plain if len(plain) == len(self.layers) else []

    def fits(self, limits: Limits) -> bool:
        is_usual = self.embedding.dtype in limits.dtypes and self.embedding.shape[1] % limits.multiple == 0
        return is_usual and all(layer.attention.fits(limits) for layer in self.layers)

    def embed(self, ids: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.index_select(self.embedding, 0, ids, out=out)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Without collectives, for a run that another rank may not make, or not now."""
        return self.ranks.alone() if self.ranks else contextlib.nullcontext()

    def part(self, layers: range) -> Self:
        """Of these layers alone. The final norm counts as one more."""
        own, hands_on = self.layers[layers.start : layers.stop], layers.stop <= len(self.layers)
        multiplier = 1.0 if layers.start else self.embedding_multiplier
        norm = own[-1].attention_norm if hands_on else self.norm  # any on its device: only the sum is kept
        return replace(self, layers=own, norm=norm, embedding_multiplier=multiplier, hands_on=hands_on)

    def __call__(
        self, batch: ForwardBatch, caches: Sequence[LayerCache], projector: Projector, hidden_states: bool = False
    ) -> list[Tensor]:
        """The last hidden state, after each layer's input if `hidden_states`. The tokens enter the caches."""
        add_norm, multiplier, update, states = projector.add_norm, self.residual_multiplier, Update(), []
        residual = batch.inputs_embeds
        residual = residual if self.embedding_multiplier == 1 else residual * self.embedding_multiplier
        for layer, cache in zip(self.layers, caches, strict=True):
            residual, x, _, fed = add_norm(residual, update, multiplier, layer.attention_norm, layer.projections)
            states += [residual] * hidden_states
            update, block = Update((layer.attend(x, cache, batch, fed),)), layer.feed_forward
            residual, x, logits, fed = add_norm(
                residual, update, multiplier, layer.feed_forward_norm, block.dense_modules, block.router_weight
            )
            update = block(x, logits, batch.input_ids, fed)
        residual, x, _, _ = add_norm(residual, update, multiplier, self.norm, ())
        return [*states, residual if self.hands_on else x]
