"""DeepSeek-V4's attention: one head of keys that are also the values, from a sliding window and from pooled groups.

Between the products it is plain PyTorch with fixed shapes, which a graph can replay. Recent rows lie in rings, by slot.
Groups are counted from each sequence's first token, so padding changes nothing.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusequant.kernels.steps import Update
from fusequant.runtime.decoder import indexer as indexing
from fusequant.runtime.decoder.attention import Cache, Call, Norm


def _turned(rows: Tensor, turns: Tensor, dtype: torch.dtype) -> Tensor:
    """Rotates the last pairs of FP32 `rows` in place, by complex `turns`."""
    torch.view_as_complex(rows[..., -2 * turns.shape[-1] :].unflatten(-1, (-1, 2))).mul_(turns)
    return rows.to(dtype)


def _normed(rows: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(rows.float(), rows.shape[-1:], norm.weight.float(), norm.eps)


def _remember(ring: Tensor, rows: Tensor, slots: Tensor) -> None:
    size = ring.shape[1]
    ring.index_copy_(1, slots[-size:] % size, rows[:, -size:])


class Pooling(NamedTuple):
    """Makes an entry of each `len(bias)` tokens. Where projections are twice as wide as entries, their first halves
    count towards the next group."""

    values: nn.Module
    gates: nn.Module
    bias: Tensor
    norm: Norm

    def empty_cache(self, like: Tensor, batch: int, slots: int) -> Cache:
        (rate, width), entry = self.bias.shape, len(self.norm.weight)
        return like.new_zeros(batch, rate * width // entry, 2 * width), like.new_zeros(batch, slots // rate + 1, entry)

    def __call__(self, x: Tensor, cache: Cache, call: Call, turns: Tensor) -> Tensor:
        """The entries so far. That of a group that isn't whole yet is written too, and must not be seen."""
        (ring, entries), (batch, tokens), rate = cache, call.positions.shape, len(self.bias)
        rows = torch.cat([self.values(x), self.gates(x)], -1).view(batch, tokens, -1)
        _remember(ring, rows, call.slots)
        if call.is_prompt:
            groups = torch.arange(-(-tokens // rate), device=x.device).expand(batch, -1)
        else:
            rows, groups = ring, call.positions // rate
        members = groups[..., None] * rate + torch.arange(rate - ring.shape[1], rate, device=x.device)
        places = (members + call.place.starts[:, None, None]) % rows.shape[1]
        values, gates = rows[torch.arange(batch, device=x.device)[:, None, None], places].float().chunk(2, -1)
        gates = (gates.unflatten(2, (-1, rate)) + self.bias).flatten(2, 3)
        if ring.shape[1] > rate:
            half = entries.shape[2]
            values, gates = (torch.cat([t[:, :, :rate, :half], t[:, :, rate:, half:]], 2) for t in (values, gates))
            gates.masked_fill_(members[..., None] < 0, -math.inf)
        pooled = _turned(_normed((values * gates.softmax(2)).sum(2), self.norm), turns[groups * rate], x.dtype)
        entries.scatter_(1, groups[..., None].expand_as(pooled), pooled)
        return entries[:, : groups.shape[1]] if call.is_prompt else entries


class EntryIndexer(NamedTuple):
    pooling: Pooling
    queries: nn.Module
    head_weights: nn.Linear
    top_k: int


class CompressedAttention(NamedTuple):
    """The table of angles has two kinds side by side, as complex numbers. Layers that pool use the second."""

    projections: tuple[nn.Module, nn.Module]
    low_rank_query: tuple[Norm, nn.Module]
    key_norm: Norm
    sinks: Tensor
    outputs: tuple[nn.Module, nn.Module]
    output_groups: int
    window: int
    scale: float
    pooling: Pooling | None
    indexer: EntryIndexer | None

    def empty_cache(self, like: Tensor, batch: int, slots: int) -> Cache:
        poolings = filter(None, (self.pooling, self.indexer and self.indexer.pooling))
        window = like.new_zeros(batch, self.window, len(self.key_norm.weight))
        return window, *(part for pooling in poolings for part in pooling.empty_cache(like, batch, slots))

    def _attend(self, queries: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
        scores = (queries.flatten(1, 2) @ keys.mT).unflatten(1, queries.shape[1:3]).float() * self.scale
        sinks = self.sinks.float()[:, None].expand(*scores.shape[:3], 1)
        weights = torch.cat([scores.where(visible[:, :, None], -math.inf), sinks], -1).softmax(-1)[..., :-1]
        return (weights.flatten(1, 2).to(keys.dtype) @ keys).view_as(queries)

    def _in_window(self, keys: Tensor, ring: Tensor, call: Call, part: slice) -> tuple[Tensor, Tensor]:
        """The keys that some of these tokens may see, and which sees which."""
        own = call.slots[part, None]
        if call.is_prompt:
            near = slice(max(0, part.start - self.window + 1), part.stop)
            keys, slots = keys[:, near], call.slots[near]
        else:
            keys, slots = ring, own - (own - torch.arange(self.window, device=own.device)) % self.window
        return keys, (slots <= own) & (slots > own - self.window) & (slots >= call.place.starts[:, None, None])

    def _in_entries(self, entries: Tensor, index: Cache, call: Call, part: slice) -> tuple[Tensor, Tensor]:
        whole = (call.positions[:, part, None] + 1) // len(self.pooling.bias)  # type: ignore[union-attr]
        visible = torch.arange(entries.shape[1], device=whole.device) < whole
        if self.indexer is None or entries.shape[1] <= self.indexer.top_k:
            return entries, visible
        chosen = indexing.best_keys(index[0][:, part], index[1][:, part], index[2], visible, self.indexer.top_k)
        if call.is_prompt:
            return entries, indexing.as_mask(chosen, entries.shape[1])
        return indexing.chosen_rows(entries, chosen), chosen >= 0

    def __call__(self, x: Tensor, cache: Cache, call: Call) -> Tensor:
        projector, shape, (norm, second) = call.projector, call.positions.shape, self.low_rank_query
        turns = torch.view_as_complex(call.place.angles.unflatten(1, (2, -1, 2)))[:, int(self.pooling is not None)]
        own = turns[call.positions.clamp(min=0)][:, :, None]
        for rows in cache if call.is_prompt else ():
            rows.zero_()  # what is masked must still be finite
        low_rank, keys = projector.linears(x, *self.projections)
        low_rank = projector.steps.add_norm(low_rank, Update(), 1.0, norm.weight.to(x.dtype), norm.eps)[1]
        queries, *for_index = projector.linears(low_rank, second, *[self.indexer.queries] if self.indexer else [])
        queries = queries.view(*shape, len(self.sinks), -1).float()
        queries = _turned(F.rms_norm(queries, queries.shape[-1:], None, self.key_norm.eps), own, x.dtype)
        keys = _turned(_normed(keys.view(*shape, -1), self.key_norm), own[:, :, 0], x.dtype)
        _remember(cache[0], keys, call.slots)
        entries = self.pooling and self.pooling(x, cache[1:3], call, turns)
        index: Cache = ()
        if self.indexer:
            head_weights = self.indexer.head_weights(x).view(*shape, -1)
            index_queries = _turned(for_index[0].view(*head_weights.shape, -1).float(), own, x.dtype)
            index = index_queries, head_weights, self.indexer.pooling(x, cache[3:], call, turns)
        mixed = []
        for part in indexing.query_slices(shape[1], shape[0] * len(self.sinks) * (self.window + shape[1])):
            seen = [self._in_window(keys, cache[0], call, part)]
            seen += [] if entries is None else [self._in_entries(entries, index, call, part)]
            all_keys, visible = torch.cat([each[0] for each in seen], 1), torch.cat([each[1] for each in seen], 2)
            mixed.append(
                _turned(self._attend(queries[:, part], all_keys, visible).float(), own[:, part].conj(), x.dtype)
            )
        grouped = self.outputs[0](torch.cat(mixed, 1).view(len(x), self.output_groups, -1))
        return projector.linears(grouped.flatten(1), self.outputs[1])[0]
