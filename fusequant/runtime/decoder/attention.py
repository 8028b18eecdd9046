"""Grouped and latent attention over pages.

A decode step reads the pages in place. A prefill gathers its keys a segment at a time, and merges the results.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusequant.kernels.formats import Quantized
from fusequant.kernels.reference.layers import as_activations
from fusequant.kernels.steps import PAGE_SIZE, Limits, Pages, Rotary, Steps, Update
from fusequant.runtime.decoder.forward_batch import ForwardBatch
from fusequant.runtime.decoder.indexer import EarlierChoice, TokenIndexer, latest_choice
from fusequant.runtime.decoder.kv_cache import CacheSpec, LayerCache, Window
from fusequant.runtime.decoder.projector import Projector
from fusequant.runtime.modules.linear import QuantLinear


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Attention(Protocol):
    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    def fits(self, limits: Limits) -> bool: ...

    def __call__(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, projector: Projector) -> Tensor: ...


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _prefill(
    queries: Tensor,
    cache: Tensor,
    split: Callable[[Tensor], tuple[Tensor, Tensor | None, Tensor]],
    scale: float,
    window: Window,
    batch: ForwardBatch,
    steps: Steps,
) -> Tensor:
    """`split` makes rows of the cache into keys, the key that heads share, and values."""
    results = []
    for rows, segments in batch.once(("segments", window), lambda: list(batch.key_segments(window))):
        partials = (
            steps.prefill_attention(queries[rows], *split(cache.index_select(0, slots)), varlen, scale, window)
            for slots, varlen in segments
        )
        out, log_sums = next(partials)
        for other, other_log_sums in partials:
            out = out.float().lerp_(other.float(), (other_log_sums - log_sums).sigmoid()[..., None])
            log_sums = torch.logaddexp(log_sums, other_log_sums)
        results.append(out.to(queries.dtype).flatten(1))
    return _joined(results)


class GroupedAttention(NamedTuple):
    """A row of the cache holds a key, and then its value."""

    projections: tuple[nn.Module, nn.Module, nn.Module]
    output: nn.Module
    norms: tuple[Norm, Norm] | None
    rotary: Rotary
    key_heads: int
    scale: float
    window: Window
    row_norms: tuple[Norm, Norm] | None = None  # of a token's whole query and key, where `norms` are of each head's

    @property
    def key_width(self) -> int:
        return self.rotary.key.width

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        return (CacheSpec(self.key_heads, 2 * self.key_width, self.window),)

    def fits(self, limits: Limits) -> bool:
        return limits.take(self.rotary)

    def cache_rows(self, keys: Tensor, values: Tensor) -> Tensor:
        """From the two tensors [tokens, heads, width] that the modules cache."""
        return torch.cat([keys, values], -1)

    def _split(self, rows: Tensor) -> tuple[Tensor, None, Tensor]:
        return rows[..., : self.key_width], None, rows[..., self.key_width :]

    def __call__(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, projector: Projector) -> Tensor:
        steps, window, projected = projector.steps, self.window, projector.linears(x, *self.projections)
        for index, norm in enumerate(self.row_norms or ()):
            projected[index] = steps.add_norm(projected[index], Update(), 1.0, *norm)[1]
        weights, eps = ([norm.weight for norm in self.norms], self.norms[0].eps) if self.norms else ([None, None], 0.0)
        where = batch.positions, batch.cos_sin_cache, batch.slot_mapping[window], cache[0]
        queries = steps.rope_and_store(projected, weights, eps, None, self.rotary, *where)
        if batch.is_decode:
            mixed = steps.decode_attention(queries, cache[0], batch.pages(window), self.scale, self.key_width, window)
        else:
            mixed = _prefill(queries, cache[0], self._split, self.scale, window, batch, steps)
        return projector.linears(mixed, self.output)[0]


class LatentAttention(NamedTuple):
    """A row of the cache holds a latent, as `expansion`'s cast leaves it, and then the key that all heads share.

    A decode step applies `expansion` to the query and to the result, and never to the cache.
    """

    projections: tuple[nn.Module, nn.Module]
    low_rank_query: tuple[Norm, nn.Module] | None
    norm: Norm
    expansion: QuantLinear | nn.Linear
    output: nn.Module
    rotary: Rotary
    value_width: int
    scale: float
    indexer: TokenIndexer | EarlierChoice | None = None

    @property
    def key_width(self) -> int:
        """Of the first of the two tensors that the modules cache."""
        return self.rotary.key.normed

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        return CacheSpec(1, self.rotary.key.width), *(
            [self.indexer.cache_spec] if isinstance(self.indexer, TokenIndexer) else []
        )

    @property
    def _input_scale(self) -> Tensor | None:
        return self.expansion.weight.input_scale if isinstance(self.expansion, QuantLinear) else None

    def fits(self, limits: Limits) -> bool:
        return limits.take(self.rotary)

    def cache_rows(self, keys: Tensor, values: Tensor) -> Tensor:
        latents = as_activations(keys[:, 0], self.rotary.cast, keys.dtype, self._input_scale)
        return torch.cat([latents[:, None].to(keys.dtype), values], -1)

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = self.rotary.query.rotated_from
        expanded = self.expansion(rows[:, 0, : self.key_width]).view(len(rows), -1, own + self.value_width)
        return expanded[..., :own], rows[..., self.key_width :], expanded[..., own:]

    def _absorbed(self, queries: Tensor, cache: Tensor, pages: Pages, steps: Steps) -> Tensor:
        expansion = self.expansion
        weight: Tensor | Quantized = expansion.weight.part() if isinstance(expansion, QuantLinear) else expansion.weight
        queries = steps.absorb_queries(queries, weight, self.rotary.query.rotated_from)
        return steps.decode_attention(queries, cache, pages, self.scale, self.value_width, None, weight)

    def _sparse(self, queries: Tensor, cache: Tensor, slots: Tensor, seq_lens: Tensor, steps: Steps) -> Tensor:
        """Each token's chosen rows are copied to pages of its own."""
        seq_lens, slots = seq_lens.clamp(max=slots.shape[1]), F.pad(slots, (0, -slots.shape[1] % PAGE_SIZE))
        table = torch.arange(slots.numel() // PAGE_SIZE, dtype=torch.int32, device=slots.device).view(len(slots), -1)
        return self._absorbed(queries, cache.index_select(0, slots.flatten()), Pages(table, seq_lens), steps)

    def __call__(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, projector: Projector) -> Tensor:
        steps, indexer, (q, kv) = projector.steps, self.indexer, projector.linears(x, *self.projections)
        if self.low_rank_query:
            norm, second = self.low_rank_query
            low_rank = steps.add_norm(q, Update(), 1.0, *norm)[1]
            (q,) = projector.linears(low_rank, second)
        where = batch.positions, batch.cos_sin_cache, batch.slot_mapping[None], cache[0]
        norms = None, self.norm.weight
        queries = steps.rope_and_store((q, kv), norms, self.norm.eps, self._input_scale, self.rotary, *where)
        if isinstance(indexer, TokenIndexer):
            indexer.store(x, cache[1], batch, projector)
        if indexer and batch.most_keys > indexer.top_k:
            if isinstance(indexer, TokenIndexer):
                choices = indexer.choose(x, low_rank, cache[1], batch, projector, self.rotary.key.width)
            else:
                choices = iter(latest_choice(batch))
            mixed = _joined(
                [self._sparse(queries[r], cache[0], slots, batch.seq_lens[r], steps) for r, slots in choices]
            )
        elif batch.is_decode:
            mixed = self._absorbed(queries, cache[0], batch.pages(), steps)
        else:
            mixed = _prefill(queries, cache[0], self._split, self.scale, None, batch, steps)
        return projector.linears(mixed, self.output)[0]
