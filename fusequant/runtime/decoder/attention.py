"""Grouped and latent attention over pages.

A decode step reads the pages in place. A prefill gathers its keys a segment at a time, and merges the results.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from fusequant.kernels.formats import Quantized
from fusequant.kernels.reference.layers import as_activations
from fusequant.kernels.reference.sparse import decode_rows
from fusequant.kernels.steps import Keys, Limits, NewTokens, Rotary, RowFormat, Rows, Slots, Steps, Transform, Update
from fusequant.runtime.decoder.forward_batch import ForwardBatch
from fusequant.runtime.decoder.indexer import EarlierChoice, TokenIndexer, latest_choice, pages_of
from fusequant.runtime.decoder.kv_cache import CacheSpec, LayerCache, Window
from fusequant.runtime.decoder.projector import Projector
from fusequant.runtime.decoder.rounding import Rounding
from fusequant.runtime.modules.linear import QuantLinear

_LATENT_BLOCK = 128  # values under one scale, as in DeepSeek's code


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Attention(Protocol):
    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    def rounded(self, rounding: Rounding) -> "Attention": ...

    def fits(self, limits: Limits) -> bool: ...

    def __call__(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, projector: Projector) -> Tensor: ...


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def counting(batch: ForwardBatch, count: int) -> Tensor:
    return batch.once(("counting", count), lambda: torch.arange(count, dtype=torch.int32, device=batch.seq_lens.device))


def _rope_and_store(tokens: NewTokens, slots: Slots, batch: ForwardBatch, steps: Steps) -> Tensor:
    """Rows for an FP8 cache pass through a buffer of their own."""
    if slots.format is None:
        return steps.rope_and_store(*tokens, slots.cache)
    rows = tokens.projected[0].new_empty(len(batch.positions), slots.cache.shape[1], slots.format.width)
    queries = steps.rope_and_store(*tokens._replace(slot_mapping=counting(batch, len(rows))), rows)
    steps.make_rows([Rows(rows.flatten(1), Transform(slots.format.width), (), slots)])
    return queries


def _prefill(
    queries: Tensor,
    cache: Slots,
    split: Callable[[Tensor], tuple[Tensor, Tensor | None, Tensor]],
    scale: float,
    window: Window,
    batch: ForwardBatch,
    steps: Steps,
    sinks: Tensor | None = None,
) -> Tensor:
    """`split` makes rows of the cache into keys, the key that heads share, and values."""

    def read(slots: Tensor) -> Tensor:
        return decode_rows(cache.cache.index_select(0, slots), cache.format)

    results = []
    for rows, segments in batch.once(("segments", window), lambda: list(batch.key_segments(window))):
        partials = (
            steps.prefill_attention(queries[rows], *split(read(slots)), varlen, scale, window)
            for slots, varlen in segments
        )
        out, log_sums = next(partials)
        for other, other_log_sums in partials:
            out = out.float().lerp_(other.float(), (other_log_sums - log_sums).sigmoid()[..., None])
            log_sums = torch.logaddexp(log_sums, other_log_sums)
        if sinks is not None:
            out = out * (log_sums - sinks.float()).sigmoid()[..., None]
        results.append(out.to(queries.dtype).flatten(1))
    return joined(results)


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
    sinks: Tensor | None = None  # for each head, the score of a key that has no value
    rounding: Rounding = Rounding()

    @property
    def key_width(self) -> int:
        return self.rotary.key.width

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        fmt = self.rounding.row_format(2 * self.key_width, 2 * self.key_width, self.key_width)
        return (CacheSpec(self.key_heads, 2 * self.key_width, self.window, format=fmt),)

    def rounded(self, rounding: Rounding) -> Self:
        return self._replace(rounding=rounding)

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
        slots = Slots(cache[0], self.cache_specs[0].format, batch.slot_mapping[window], self.rounding.scales)
        where = batch.positions, batch.cos_sin_cache, slots.slot_mapping
        tokens = NewTokens(projected, weights, eps, None, self.rotary, *where)
        if batch.one_each and slots.format is None and self.sinks is None:
            pages = batch.pages(window)
            mixed = steps.rope_and_attend(tokens, cache[0], pages, self.scale, self.key_width, window, None)
            return projector.linears(mixed, self.output)[0]
        queries = _rope_and_store(tokens, slots, batch, steps)
        if not batch.is_decode:
            mixed = _prefill(queries, slots, self._split, self.scale, window, batch, steps, self.sinks)
        elif slots.format is None and self.sinks is None:
            mixed = steps.decode_attention(queries, cache[0], batch.pages(window), self.scale, self.key_width, window)
        else:
            keys = Keys(cache[0], slots.format, batch.pages(window), window=window)
            mixed = steps.sparse_attention(queries, [keys], self.scale, self.key_width, self.sinks)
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
    rounding: Rounding = Rounding()

    @property
    def key_width(self) -> int:
        """Of the first of the two tensors that the modules cache."""
        return self.rotary.key.normed

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        return CacheSpec(1, self.rotary.key.width, format=self._format), *(
            [self.indexer.cache_spec] if isinstance(self.indexer, TokenIndexer) else []
        )

    @property
    def _input_scale(self) -> Tensor | None:
        return self.expansion.weight.input_scale if isinstance(self.expansion, QuantLinear) else None

    @property
    def _stores_cast(self) -> bool:
        """Whether the cache holds the very codes that `expansion` casts a latent to."""
        cast = self.rotary.cast
        return self.rounding.fp8_cache and cast is not None and cast.element == "e4m3" and self._input_scale is None

    @property
    def _format(self) -> RowFormat | None:
        (width, rank, _), cast = self.rotary.key, self.rotary.cast
        if cast and self._stores_cast:
            return self.rounding.row_format(width, rank, cast.block[1], pow2=cast.scale != "fp32")
        return self.rounding.row_format(width, rank, _LATENT_BLOCK if self.rounding.scales is None else rank)

    def rounded(self, rounding: Rounding) -> Self:
        indexer = self.indexer._replace(rounding=rounding) if isinstance(self.indexer, TokenIndexer) else self.indexer
        return self._replace(rounding=rounding, indexer=indexer)

    def fits(self, limits: Limits) -> bool:
        own = self.indexer if isinstance(self.indexer, TokenIndexer) else None
        return limits.take(self.rotary) and (not own or limits.take_indexer(own.cache_spec.width, own.top_k))

    def cache_rows(self, keys: Tensor, values: Tensor) -> Tensor:
        latents = as_activations(keys[:, 0], self.rotary.cast, keys.dtype, self._input_scale)
        return torch.cat([latents[:, None].to(keys.dtype), values], -1)

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = self.rotary.query.rotated_from
        expanded = self.expansion(rows[:, 0, : self.key_width]).view(len(rows), -1, own + self.value_width)
        return expanded[..., :own], rows[..., self.key_width :], expanded[..., own:]

    @property
    def _weight(self) -> Tensor | Quantized:
        return self.expansion.weight.part() if isinstance(self.expansion, QuantLinear) else self.expansion.weight

    def _over(self, queries: Tensor, keys: Keys, steps: Steps) -> Tensor:
        if keys.format is not None or keys.chosen is not None:
            return steps.sparse_attention(queries, [keys], self.scale, self.value_width, None, self._weight)
        queries = steps.absorb_queries(queries, weight := self._weight, self.rotary.query.rotated_from)
        return steps.decode_attention(queries, keys.cache, keys.pages, self.scale, self.value_width, None, weight)

    def __call__(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, projector: Projector) -> Tensor:
        steps, indexer, (q, kv) = projector.steps, self.indexer, projector.linears(x, *self.projections)
        if self.low_rank_query:
            norm, second = self.low_rank_query
            _, low_rank, _, fed = projector.add_norm(q, Update(), 1.0, norm, [second])
            (q,) = fed.linears(low_rank, second)
        fmt, norms, scales = self._format, (None, self.norm.weight), self.rounding.scales
        slots = Slots(
            cache[0], fmt, batch.slot_mapping[None], None if scales is None or self._stores_cast else scales[:1]
        )
        rotary = self.rotary._replace(cast=None) if self._stores_cast else self.rotary
        where = batch.positions, batch.cos_sin_cache, slots.slot_mapping
        tokens = NewTokens((q, kv), norms, self.norm.eps, self._input_scale, rotary, *where)
        if batch.one_each and fmt is None and not indexer:
            pages = batch.pages()
            mixed = steps.rope_and_attend(tokens, cache[0], pages, self.scale, self.value_width, None, self._weight)
            return projector.linears(mixed, self.output)[0]
        queries = _rope_and_store(tokens, slots, batch, steps)
        if isinstance(indexer, TokenIndexer):
            indexer.store(x, cache[1], batch, projector)
        if indexer and batch.most_keys > indexer.top_k:
            if isinstance(indexer, TokenIndexer):
                absorbed_size = queries.shape[1] * self.rotary.key.width
                choices = indexer.choose(x, low_rank, cache[1], batch, projector, absorbed_size)
            else:
                choices = iter(latest_choice(batch))
            mixed = joined(
                [
                    self._over(queries[block.rows], Keys(cache[0], fmt, pages_of(batch, block), chosen=chosen), steps)
                    for block, chosen in choices
                ]
            )
        elif batch.is_decode:
            mixed = self._over(queries, Keys(cache[0], fmt, batch.pages()), steps)
        else:
            mixed = _prefill(queries, slots, self._split, self.scale, None, batch, steps)
        return projector.linears(mixed, self.output)[0]
