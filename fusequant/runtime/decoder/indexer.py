"""DeepSeek's indexer, which scores every key cheaply so that attention reads only the best."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusequant.kernels.formats import Format, ceil_div
from fusequant.kernels.steps import PAGE_SIZE, Angles, Keys, Pages, Rows, Slots, Transform
from fusequant.runtime.decoder.forward_batch import ForwardBatch, QueryBlock
from fusequant.runtime.decoder.kv_cache import CacheSpec, Window
from fusequant.runtime.decoder.projector import Projector
from fusequant.runtime.decoder.rounding import Rounding

Choice = tuple[QueryBlock, Tensor]
_RELEASED = Format("e4m3", (1, 128), "e8m0")


def pages_of(batch: ForwardBatch, block: QueryBlock, window: Window = None) -> Pages:
    table = batch.block_tables[window][block.sequences, : ceil_div(block.keys, PAGE_SIZE)]
    return Pages(table, block.seq_lens.flatten())


def latest_choice(batch: ForwardBatch) -> list[Choice]:
    """What the last shared indexer chose for this batch."""
    return batch.once("choice", list)


class EarlierChoice(NamedTuple):
    """Stands for the indexer of a layer that reuses the `latest_choice`."""

    top_k: int


class TokenIndexer(NamedTuple):
    """DeepSeek-V3.2's. It has keys of its own, and lets each token see the `top_k` best."""

    queries: nn.Module
    keys: nn.Module
    key_norm: nn.LayerNorm
    head_weights: nn.Linear
    top_k: int
    rotates_pairs: bool = False  # and not halves
    is_shared: bool = False  # later layers reuse its choice
    rounding: Rounding = Rounding()

    @property
    def cache_spec(self) -> CacheSpec:
        width = len(self.key_norm.weight)
        return CacheSpec(1, width, format=self.rounding.row_format(width, width, _RELEASED.block[1], pow2=True))

    def _transform(self, batch: ForwardBatch) -> Transform:
        pairing = "pairs_to_halves" if self.rotates_pairs else "halves"
        rope = Transform(len(self.key_norm.weight), rotated=batch.cos_sin_cache.shape[1], pairing=pairing)
        return self.rounding.indexing(rope, _RELEASED)

    def store(self, x: Tensor, cache: Tensor, batch: ForwardBatch, projector: Projector) -> None:
        norm, slots = self.key_norm, Slots(cache, self.cache_spec.format, batch.slot_mapping[None])
        transform = self._transform(batch)._replace(norm="layer", eps=norm.eps)
        keys, angles = projector.linears(x, self.keys)[0], Angles(batch.positions, batch.cos_sin_cache)
        projector.steps.make_rows([Rows(keys, transform, (norm.weight, norm.bias), slots)], angles)

    def choose(
        self, x: Tensor, low_rank: Tensor, cache: Tensor, batch: ForwardBatch, projector: Projector, least_size: int
    ) -> Iterator[Choice]:
        """Blocks of the batch's rows, with the keys that each chose. A row counts as `least_size` scores.

        Fewer rows are scored at once as a prompt grows. These blocks stay, since attention decodes an FP8 cache for
        each. For that reason they are also twice as large with one.
        """
        steps, weights = projector.steps, self.head_weights(x.to(self.head_weights.weight.dtype))
        queries, angles = projector.linears(low_rank, self.queries)[0], Angles(batch.positions, batch.cos_sin_cache)
        (queries,) = steps.make_rows([Rows(queries, self._transform(batch))], angles)
        (kept := latest_choice(batch)).clear()
        parts = []
        for block in batch.query_blocks(max(batch.most_keys, least_size)):
            keys = Keys(cache, self.cache_spec.format, pages_of(batch, block))
            parts.append(steps.choose_keys(queries[block.rows], weights[block.rows], keys, self.top_k))
        chosen = parts[0] if len(parts) == 1 else torch.cat(parts)
        blocks = batch.query_blocks(least_size // 2 if self.rounding.fp8_cache else least_size)
        choices = [(block, chosen[block.rows]) for block in blocks]
        kept += choices * self.is_shared
        return iter(choices)
