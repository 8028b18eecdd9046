"""DeepSeek-V4's attention: one head of keys that are also the values, from a sliding window and from compressed groups.

Between the products it is plain PyTorch. Groups are counted from each sequence's first token.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusequant.kernels.steps import Limits, Update
from fusequant.runtime.decoder.attention import Norm
from fusequant.runtime.decoder.forward_batch import ForwardBatch, QueryBlock
from fusequant.runtime.decoder.indexer import best_keys
from fusequant.runtime.decoder.kv_cache import CacheSpec, LayerCache
from fusequant.runtime.decoder.projector import Projector


def _apply_rope(rows: Tensor, phases: Tensor, dtype: torch.dtype) -> Tensor:
    """Rotates the last pairs of FP32 `rows` in place, by complex `phases`."""
    torch.view_as_complex(rows[..., -2 * phases.shape[-1] :].unflatten(-1, (-1, 2))).mul_(phases)
    return rows.to(dtype)


def _normed(rows: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(rows.float(), rows.shape[-1:], norm.weight.float(), norm.eps)


def _gather(cache: Tensor, slots: Tensor, exists: Tensor) -> Tensor:
    """What a slot holds before it is written may be NaN, which no mask on the scores would hide."""
    return cache[:, 0][slots].where(exists[..., None], 0.0)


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
    def reach(self) -> int:
        """How many tokens an entry reads."""
        return self.bias.numel() // len(self.norm.weight)

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        return CacheSpec(1, 2 * self.bias.shape[1], self.reach), CacheSpec(1, len(self.norm.weight), None, self.rate)

    def _group_ends(self, batch: ForwardBatch) -> tuple[slice | Tensor, slice | Tensor]:
        """The rows that may end a group, and their sequences. In a graph that is all of them."""
        if batch.is_decode:
            return slice(None), slice(None)
        ends = [
            (request.start + row, request.sequence)
            for request in batch.requests
            for row in range(-(request.cached + 1) % self.rate, request.length, self.rate)
        ]
        rows, sequences = batch.to_device(np.array(ends).reshape(-1, 2).T)
        return rows, sequences

    def _groups(self, batch: ForwardBatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Their members' slots, which members come before the first token, each entry's slot, and its position."""
        rows, sequences = self._group_ends(batch)
        ends = batch.seq_lens[rows, None].long()
        members = ends + torch.arange(-self.reach, 0, device=ends.device)
        slots = batch.slots(None, sequences, ends - 1, self.rate).where(ends % self.rate == 0, 0)[:, 0]
        return (
            batch.slots(self.reach, sequences, members),
            members[..., None] < 0,
            slots,
            (ends - self.rate).clamp(min=0),
        )

    def store(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, phases: Tensor) -> None:
        (recent, entries), rate, reach = cache, self.rate, self.reach
        recent[batch.slot_mapping[reach]] = torch.cat([self.values(x), self.gates(x)], -1)[:, None]
        members, are_absent, slots, positions = batch.once(("groups", rate, reach), lambda: self._groups(batch))
        values, gates = recent[:, 0][members].float().chunk(2, -1)
        gates = (gates.unflatten(1, (reach // rate, rate)) + self.bias).flatten(1, 2)
        if reach > rate:
            half = entries.shape[2]
            values, gates = (torch.cat([t[:, :rate, :half], t[:, rate:, half:]], 1) for t in (values, gates))
            gates.masked_fill_(are_absent, -math.inf)
        pooled = _normed((values * gates.softmax(1)).sum(1, keepdim=True), self.norm)
        entries[slots] = _apply_rope(pooled, phases[positions], x.dtype)

    def entry_slots(self, batch: ForwardBatch, block: QueryBlock) -> tuple[Tensor, Tensor]:
        """The slots [sequences, entries] of all entries, and which of them each token may see."""
        ends = torch.arange(1, block.keys // self.rate + 1, device=block.seq_lens.device) * self.rate
        slots = batch.slots(None, block.sequences, (ends - 1).expand(len(block.seq_lens), -1), self.rate)
        return slots, ends <= block.seq_lens[..., None]


class EntryIndexer(NamedTuple):
    compressor: Compressor
    queries: nn.Module
    head_weights: nn.Linear
    top_k: int


class CompressedAttention(NamedTuple):
    """The cos_sin_cache has two kinds side by side, as complex numbers. Layers that compress use the second."""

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

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        compressors = filter(None, (self.compressor, self.indexer and self.indexer.compressor))
        window = CacheSpec(1, len(self.key_norm.weight), self.window)
        return window, *(spec for compressor in compressors for spec in compressor.cache_specs)

    def fits(self, limits: Limits) -> bool:
        return len(self.low_rank_query[0].weight) % limits.multiple == 0

    def _attend(self, queries: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
        scores = (queries.flatten(1, 2) @ keys.mT).unflatten(1, queries.shape[1:3]).float() * self.scale
        sinks = self.sinks.float()[:, None].expand(*scores.shape[:3], 1)
        weights = torch.cat([scores.where(visible[:, :, None], -math.inf), sinks], -1).softmax(-1)[..., :-1]
        return (weights.flatten(1, 2).to(keys.dtype) @ keys).view_as(queries)

    def _window_slots(self, batch: ForwardBatch, block: QueryBlock) -> tuple[Tensor, Tensor]:
        """The slots of the keys that some of these tokens may see, and which sees which."""
        seq_lens = block.seq_lens
        tokens = seq_lens[:, :1] + torch.arange(-self.window, seq_lens.shape[1] - 1, device=seq_lens.device)
        distance = seq_lens[..., None] - tokens[:, None]
        visible = (distance > 0) & (distance <= self.window) & (tokens >= 0)[:, None]
        return batch.slots(self.window, block.sequences, tokens), visible

    def _in_window(self, cache: Tensor, batch: ForwardBatch, block: QueryBlock) -> tuple[Tensor, Tensor]:
        slots, visible = batch.once_a_step(("window", self.window), lambda: self._window_slots(batch, block))
        return cache[:, 0][slots], visible

    def _in_entries(
        self, compressor: Compressor, cache: LayerCache, index: Sequence[Tensor], batch: ForwardBatch, block: QueryBlock
    ) -> tuple[Tensor, Tensor]:
        slots, visible = batch.once_a_step(("entries", compressor.rate), lambda: compressor.entry_slots(batch, block))
        exists = visible[:, -1]
        if self.indexer and slots.shape[1] > self.indexer.top_k:
            queries, head_weights = map(block.of, index)
            chosen = best_keys(queries, head_weights, cache[4][:, 0][slots], visible, self.indexer.top_k)
            if chosen.shape[1] == 1:
                visible = chosen >= 0
                return _gather(cache[2], slots.gather(1, chosen[:, 0].clamp(min=0)), visible[:, 0]), visible
            visible = F.pad(torch.zeros_like(visible), (1, 0)).scatter_(-1, chosen + 1, True)[..., 1:]
        return _gather(cache[2], slots, exists), visible

    def __call__(self, x: Tensor, cache: LayerCache, batch: ForwardBatch, projector: Projector) -> Tensor:
        compressor, indexer, (norm, second) = self.compressor, self.indexer, self.low_rank_query
        phases = torch.view_as_complex(batch.cos_sin_cache.unflatten(1, (2, -1, 2)))[:, int(compressor is not None)]
        own = batch.once(("phases", compressor is None), lambda: phases[batch.positions][:, None])
        low_rank, keys = projector.linears(x, *self.projections)
        low_rank = projector.steps.add_norm(low_rank, Update(), 1.0, norm.weight.to(x.dtype), norm.eps)[1]
        queries, *index = projector.linears(low_rank, second, *[indexer.queries] if indexer else [])
        queries = queries.view(len(x), len(self.sinks), -1)
        cache[0][batch.slot_mapping[self.window]] = _apply_rope(_normed(keys[:, None], self.key_norm), own, x.dtype)
        if compressor:
            compressor.store(x, cache[1:3], batch, phases)
        if indexer:
            indexer.compressor.store(x, cache[3:], batch, phases)
            head_weights = indexer.head_weights(x)
            index = [_apply_rope(index[0].view(*head_weights.shape, -1).float(), own, x.dtype), head_weights]
        mixed, entries = [], batch.most_keys // compressor.rate if compressor else 0
        # A block's tokens also meet each other's keys, which a few windows allow for.
        for block in batch.query_blocks(len(self.sinks) * (8 * self.window + entries)):
            seen = [self._in_window(cache[0], batch, block)]
            seen += [self._in_entries(compressor, cache, index, batch, block)] if compressor else []
            all_keys, visible = torch.cat([each[0] for each in seen], 1), torch.cat([each[1] for each in seen], 2)
            normed = F.rms_norm(block.of(queries).float(), queries.shape[-1:], None, self.key_norm.eps)
            result = self._attend(_apply_rope(normed, block.of(own), x.dtype), all_keys, visible)
            mixed.append(_apply_rope(result.flatten(0, 1).float(), own[block.rows].conj(), x.dtype))
        grouped = self.outputs[0](torch.cat(mixed).view(len(x), self.output_groups, -1))
        return projector.linears(grouped.flatten(1), self.outputs[1])[0]
