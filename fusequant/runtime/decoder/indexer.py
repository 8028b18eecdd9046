"""DeepSeek's indexer, which scores every key cheaply so that attention reads only the best. It is plain PyTorch."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusequant.runtime.decoder.forward_batch import ForwardBatch, QueryBlock
from fusequant.runtime.decoder.kv_cache import CacheSpec
from fusequant.runtime.decoder.projector import Projector


def best_keys(queries: Tensor, head_weights: Tensor, keys: Tensor, allowed: Tensor, count: int) -> Tensor:
    """For [sequences, tokens, heads, width] and [sequences, keys, width]: each token's choice, latest first, and then
    a -1 for each key that it lacks."""
    products = (queries.flatten(1, 2).float() @ keys.float().mT).relu_().unflatten(1, queries.shape[1:3])
    scores = (head_weights.float()[..., None, :] @ products)[..., 0, :].where(allowed, -math.inf)
    best, indices = scores.topk(min(count, keys.shape[1]), sorted=False)
    return indices.masked_fill_(best == -math.inf, -1).sort(descending=True)[0]


def _apply_rope(rows: Tensor, cos_sin: Tensor, pairs: bool) -> Tensor:
    (cos, sin), half = cos_sin.chunk(2, -1), cos_sin.shape[-1] // 2
    a, b, rest = rows.tensor_split([half, 2 * half], -1)
    if pairs:
        a, b = rows[..., : 2 * half : 2], rows[..., 1 : 2 * half : 2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(rows.dtype)


def _cos_sin(batch: ForwardBatch) -> Tensor:
    return batch.once("cos_sin", lambda: batch.cos_sin_cache[batch.positions])


def _all_keys(batch: ForwardBatch, block: QueryBlock) -> tuple[Tensor, Tensor]:
    """Their slots, and which of them each token may see."""
    tokens = torch.arange(block.keys, device=block.seq_lens.device).expand(len(block.seq_lens), -1)
    return batch.slots(None, block.sequences, tokens), tokens[:, None] < block.seq_lens[..., None]


def latest_choice(batch: ForwardBatch) -> list[tuple[slice, Tensor]]:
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

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(1, len(self.key_norm.weight))

    def store(self, x: Tensor, cache: Tensor, batch: ForwardBatch, projector: Projector) -> None:
        keys = self.key_norm(projector.linears(x, self.keys)[0])
        cache[batch.slot_mapping[None]] = _apply_rope(keys, _cos_sin(batch), self.rotates_pairs)[:, None]

    def choose(
        self, x: Tensor, low_rank: Tensor, cache: Tensor, batch: ForwardBatch, projector: Projector, row_width: int
    ) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the batch's rows, with the slots that each chose. A run is short enough to gather them."""
        weights = self.head_weights(x.to(self.head_weights.weight.dtype))
        queries = projector.linears(low_rank, self.queries)[0].view(*weights.shape, -1)
        queries = _apply_rope(queries, _cos_sin(batch)[:, None], self.rotates_pairs)
        (kept := latest_choice(batch)).clear()
        for block in batch.query_blocks(max(weights.shape[1] * batch.most_keys, self.top_k * row_width // 8)):
            slots, allowed = batch.once_a_step("keys", functools.partial(_all_keys, batch, block))
            chosen = best_keys(block.of(queries), block.of(weights), cache[:, 0][slots], allowed, self.top_k)
            choice = block.rows, slots.gather(1, chosen.clamp(min=0).flatten(1)).view(-1, chosen.shape[2])
            kept += [choice] * self.is_shared
            yield choice
