"""DeepSeek-V4's attention: one head of keys that are also the values, from a sliding window and from compressed groups.

Groups are counted from each sequence's first token.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import numpy as np
from torch import Tensor, nn

from fusequant.kernels.formats import MXFP4, Quantized
from fusequant.kernels.steps import (
    Angles,
    Compression,
    Groups,
    Keys,
    Limits,
    Projection,
    RowFormat,
    Rows,
    Slots,
    Steps,
    Transform,
)
from fusequant.runtime.decoder.attention import Norm, counting, joined
from fusequant.runtime.decoder.forward_batch import ForwardBatch, QueryBlock
from fusequant.runtime.decoder.indexer import pages_of
from fusequant.runtime.decoder.kv_cache import CacheSpec, LayerCache
from fusequant.runtime.decoder.projector import GEMV_TOKENS, Projector
from fusequant.runtime.decoder.rounding import Rounding
from fusequant.runtime.modules.block_diagonal import QuantBlockDiagonal
from fusequant.runtime.modules.linear import is_plain_linear

_KEY_BLOCK = 64  # values under one scale, as in DeepSeek's code


class Compressor(NamedTuple):
    """Makes an entry of each `rate` tokens, and keeps it in the page of the last. Where projections are twice as wide
    as entries, their first halves count towards the next group."""

    values: nn.Module
    gates: nn.Module
    bias: Tensor
    norm: Norm

    @property
    def rate(self) -> int:
        return len(self.bias)

    @property
    def width(self) -> int:
        return len(self.norm.weight)

    @property
    def reach(self) -> int:
        """How many tokens an entry reads."""
        return self.bias.numel() // self.width

    def cache_specs(self, fmt: RowFormat | None) -> Sequence[CacheSpec]:
        recent = CacheSpec(1, 2 * self.bias.shape[1], self.reach, tail_only=True)
        return recent, CacheSpec(1, self.width, None, self.rate, fmt)

    def groups(self, batch: ForwardBatch) -> Groups:
        """In a graph, any row may end one. A prefill in which none does lists its first."""
        rows = sequences = counting(batch, len(batch.seq_lens))
        if not batch.is_decode:
            ends = [
                (request.start + row, request.sequence)
                for request in batch.requests
                for row in range(-(request.cached + 1) % self.rate, request.length, self.rate)
            ]
            rows, sequences = map(batch.to_device, np.array(ends or [(0, batch.requests[0].sequence)]).T)
        tables = batch.block_tables[self.reach], batch.block_tables[None]
        return Groups(rows, sequences, batch.seq_lens, batch.slot_mapping[self.reach], *tables)

    def job(
        self, projected: Sequence[Tensor], cache: LayerCache, fmt: RowFormat | None, rope: Transform
    ) -> Compression:
        transform = rope._replace(norm="rms", eps=self.norm.eps)
        return Compression(projected[0], projected[1], self.bias, transform, self.norm.weight, cache[0], cache[1], fmt)


def _plain_products(x: Tensor, modules: Sequence[nn.Module], projector: Projector) -> list[Tensor]:
    """Of the projections that checkpoints leave unquantized."""
    linears = [cast(nn.Linear, module) for module in modules if is_plain_linear(module)]
    weights = [linear.weight for linear in linears if linear.bias is None and linear.weight.dtype == x.dtype]
    if projector.uses_gemv and len(x) <= GEMV_TOKENS and len(weights) == len(modules):
        return projector.steps.project_plain(x, weights)
    return projector.linears(x, *modules)


def _block_diagonal(x: Tensor, module: nn.Module, batch: ForwardBatch, projector: Projector) -> Tensor:
    """[tokens, groups, width]. To a GEMV the groups are experts, and every token takes them all."""
    is_stack = isinstance(module, QuantBlockDiagonal) and module.weight.input_scale is None and module.groups()
    if not (isinstance(module, QuantBlockDiagonal) and is_stack and projector.takes_gemv(x, [module])):
        return module(x).flatten(1)
    (tokens, groups, _), whole = x.shape, module.weight.part()
    outer = None if whole.tensor_scale is None else whole.tensor_scale.repeat(groups)
    stack = Quantized(whole.data.unflatten(0, (groups, -1)), whole.sf.unflatten(0, (groups, -1)), whole.format, outer)
    projection = Projection(x.flatten(0, 1), stack, module.scheme.activations, routed=True)
    return projector.steps.project([projection], x.dtype, counting(batch, groups).expand(tokens, -1))[0].view(
        tokens, -1
    )


class EntryIndexer(NamedTuple):
    compressor: Compressor
    queries: nn.Module
    head_weights: nn.Linear
    top_k: int


class CompressedAttention(NamedTuple):
    """The last `rotated` values of a head turn. The cos_sin_cache has two kinds side by side, and layers that compress
    use the second."""

    projections: tuple[nn.Module, nn.Module]
    low_rank_query: tuple[Norm, nn.Module]
    key_norm: Norm
    sinks: Tensor
    outputs: tuple[nn.Module, nn.Module]
    output_groups: int
    window: int
    scale: float
    compressor: Compressor | None
    indexer: EntryIndexer | None
    rotated: int
    rounding: Rounding = Rounding()

    @property
    def width(self) -> int:
        return len(self.key_norm.weight)

    @property
    def _format(self) -> RowFormat | None:
        coded = (self.width - self.rotated) // 8 * 8 or self.width
        return self.rounding.row_format(self.width, coded, _KEY_BLOCK, pow2=True)

    def _index_format(self, indexer: EntryIndexer) -> RowFormat | None:
        """It holds FP4's values exactly."""
        return self.rounding.row_format(indexer.compressor.width, indexer.compressor.width, MXFP4.block[1], pow2=True)

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        return (
            CacheSpec(1, self.width, self.window, format=self._format, tail_only=True),
            *(self.compressor.cache_specs(self._format) if self.compressor else ()),
            *(self.indexer.compressor.cache_specs(self._index_format(self.indexer)) if self.indexer else ()),
        )

    def rounded(self, rounding: Rounding) -> Self:
        return self._replace(rounding=rounding)

    def fits(self, limits: Limits) -> bool:
        rank = len(self.low_rank_query[0].weight)
        is_whole = rank % limits.multiple == self.width % limits.multiple == 0 and rank <= 4 * limits.widest_latent
        takes_indexer = not self.indexer or limits.take_indexer(self.indexer.compressor.width, self.indexer.top_k)
        return is_whole and self.width <= limits.widest_latent and takes_indexer

    def _rope(self, width: int) -> Transform:
        return Transform(width, rotated_from=width - self.rotated, rotated=self.rotated)

    def _quantized_products(self, x: Tensor, chooser: EntryIndexer | None, projector: Projector) -> list[Tensor]:
        """The key, the queries, and any of the indexer's."""
        (norm, second), (low_rank, keys) = self.low_rank_query, projector.linears(x, *self.projections)
        # `add_norm` would need a launch before it, to round this FP32 weight.
        job = Rows(low_rank, Transform(len(norm.weight), "rms", norm.eps), (norm.weight,))
        (normed,) = projector.steps.make_rows([job])
        return [keys, *projector.linears(normed[:, 0], second, *[chooser.queries] if chooser else [])]

    def _prepare(
        self, x: Tensor, cache: LayerCache, angles: Angles, chooses: bool, batch: ForwardBatch, projector: Projector
    ) -> list[Tensor]:
        """Fills the caches. Returns the queries, and if the indexer `chooses`, its queries and head weights."""
        compressor, indexer = self.compressor, self.indexer
        steps, rope, chooser = projector.steps, self._rope(self.width), indexer if chooses else None
        modules = (
            *(compressor[:2] if compressor else ()),
            *(indexer.compressor[:2] if indexer else ()),
            *([chooser.head_weights] if chooser else ()),
        )
        quantized = functools.partial(self._quantized_products, x, chooser, projector)
        unquantized = functools.partial(_plain_products, x, modules, projector)
        products, plain = projector.together(quantized, unquantized) if modules else (quantized(), [])
        keys, *queries = products
        normed, slots = rope._replace(norm="rms", eps=self.key_norm.eps), batch.slot_mapping[self.window]
        jobs = [
            Rows(queries[0], normed),
            Rows(keys, normed, (self.key_norm.weight,), Slots(cache[0], self._format, slots)),
        ]
        if not compressor:
            return steps.make_rows(jobs, angles)
        compressions = [compressor.job(plain, cache[1:], self._format, rope)]
        if indexer:
            index_rope = self.rounding.indexing(self._rope(indexer.compressor.width), MXFP4)
            compressions.append(indexer.compressor.job(plain[2:], cache[3:], self._index_format(indexer), index_rope))
            jobs += [Rows(own, index_rope) for own in queries[1:]]
        groups = batch.once(("groups", compressor.rate, compressor.reach), lambda: compressor.groups(batch))
        return [*steps.make_rows(jobs, angles, compressions, groups), *plain[4:]]

    def _sources(
        self, cache: LayerCache, index: Sequence[Tensor], batch: ForwardBatch, block: QueryBlock, steps: Steps
    ) -> list[Keys]:
        """`index` has the indexer's queries and head weights, if there are more entries than it picks."""
        window = Keys(cache[0], self._format, pages_of(batch, block, self.window), window=self.window)
        if not self.compressor:
            return [window]
        entries = Keys(cache[2], self._format, pages_of(batch, block), self.compressor.rate)
        if self.indexer and index:
            keys = entries._replace(cache=cache[4], format=self._index_format(self.indexer))
            chosen = steps.choose_keys(index[0][block.rows], index[1][block.rows], keys, self.indexer.top_k)
            entries = entries._replace(chosen=chosen)
        return [window, entries]

    def _attend(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, projector: Projector) -> list[Tensor]:
        steps, back, mixed = projector.steps, self._rope(self.width)._replace(inverse=True), []
        angles = Angles(batch.positions, batch.cos_sin_cache.chunk(2, 1)[self.compressor is not None])
        entries = batch.most_keys // self.compressor.rate if self.compressor else 0
        chooses = self.indexer is not None and entries > self.indexer.top_k
        queries, *index = self._prepare(x, cache, angles, chooses, batch, projector)
        for block in batch.query_blocks(max(entries * chooses, queries.shape[1] * self.width)):
            sources = self._sources(cache, index, batch, block, steps)
            result = steps.sparse_attention(queries[block.rows], sources, self.scale, self.width, self.sinks)
            mixed += steps.make_rows([Rows(result, back)], angles._replace(positions=angles.positions[block.rows]))
        return mixed

    def __call__(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, projector: Projector) -> Tensor:
        with batch.whole(cache, [spec.window for spec in self.cache_specs]) as whole:
            mixed = joined(self._attend(x, whole, batch, projector)).view(len(x), self.output_groups, -1)
        return projector.linears(_block_diagonal(mixed, self.outputs[0], batch, projector), self.outputs[1])[0]
