"""The scheduler's steps on a model's own `forward`, for models that the fused decoder can't run."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fusequant.kernels.formats import ceil_div
from fusequant.kernels.steps import PAGE_SIZE
from fusequant.models import hf_compat
from fusequant.models.families import FAMILIES
from fusequant.models.families.family import cached_values
from fusequant.models.families.layers import Stock
from fusequant.models.placement.offload import input_device
from fusequant.models.serving.runner import Chunk, Runner

_States = list[Tensor]  # each layer's keys and then its values, as [batch, heads, tokens, width]
_LEAST_BUCKET = 512  # tokens; shorter sequences are all padded together
_COPIES = 3  # padding can double a cache, and a step that regroups copies it


class _Kept(NamedTuple):
    content: _States | DynamicCache
    pages: int


class _Modules:
    """What the two kinds of cache have in common. Kept prefixes are copies, the least recently used first."""

    overlaps = False

    def __init__(self, model: Stock) -> None:
        self.model, self.device, self.pages = model, input_device(model), 0
        self.lengths: dict[int, int] = {}
        self.kept: OrderedDict[bytes, _Kept] = OrderedDict()
        self._kept_pages = 0
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if model._supports_logits_to_keep() else {})

    def reserve(self, pages: int) -> None:
        self.pages = pages

    def bytes_for(self, pages: int) -> int:
        config = self.model.config.get_text_config()
        count = FAMILIES[config.model_type].cached_values if config.model_type in FAMILIES else cached_values
        values = sum(count(config, layer, PAGE_SIZE) for layer in range(config.num_hidden_layers))
        return _COPIES * pages * values * self.model.dtype.itemsize

    def used_pages(self) -> int:
        return sum(ceil_div(length, PAGE_SIZE) for length in self.lengths.values())

    def prefill_budget(self, most: int, decoding: int, backlog: int, keys: int) -> int:
        return most

    def _trim(self, pages: int) -> None:
        while self._kept_pages > max(pages, 0):
            self._kept_pages -= self.kept.popitem(last=False)[1].pages

    def _keep(self, key: bytes, kept: _Kept) -> None:
        self.kept[key], self._kept_pages = kept, self._kept_pages + kept.pages

    def _touch(self, hashes: Sequence[bytes]) -> None:
        for key in filter(self.kept.__contains__, hashes):
            self.kept.move_to_end(key)
        self._trim(self.pages - self.used_pages())

    def forget(self) -> None:
        self._trim(0)

    def _forward(self, chunks: Sequence[Chunk], cache: DynamicCache) -> Tensor:
        """Each row's tokens lie together at the right of its padding. Gives the last column's logits."""
        width = max(len(chunk.tokens) for chunk in chunks)
        ids = torch.tensor([[0] * (width - len(chunk.tokens)) + chunk.tokens for chunk in chunks], device=self.device)
        for chunk in chunks:
            self.lengths[chunk.slot] += len(chunk.tokens)
        self._trim(self.pages - self.used_pages())
        lengths = [self.lengths[chunk.slot] for chunk in chunks]
        positions = torch.tensor(lengths, device=self.device)[:, None] + torch.arange(
            -max(lengths), 0, device=self.device
        )
        inputs = {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, -width:].clamp(min=0)}
        return self.model(ids, **inputs, **{hf_compat.CACHE: cache}, **self._options).logits[:, -1].to(self.device)


def _wanted(chunks: Sequence[Chunk], logits: Sequence[Tensor]) -> tuple[list[int], Tensor | None]:
    rows = [row for row, chunk in enumerate(chunks) if chunk.is_last]
    return [chunks[row].slot for row in rows], torch.cat(list(logits))[rows] if rows else None


def _cache_of(states: _States) -> DynamicCache:
    """It knows of no window, so it keeps every token, and the model's mask applies the window."""
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(states[::2], states[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


class _Batch(NamedTuple):
    cache: DynamicCache
    slots: list[int]


class BatchingRunner(_Modules):
    """For caches of keys and values alone. Requests of like lengths run as a padded batch, until one comes or goes."""

    def __init__(self, model: Stock) -> None:
        super().__init__(model)
        self.batches: dict[int, _Batch] = {}

    def _states(self, slot: int) -> _States:
        (cache, slots), length = self.batches[slot], self.lengths[slot]
        layers: list[Stock] = cache.layers
        return [part[slots.index(slot), None, :, -length:] for layer in layers for part in (layer.keys, layer.values)]

    def open(self, slot: int, hashes: Sequence[bytes]) -> int:
        count = next((index for index, key in enumerate(hashes) if key not in self.kept), len(hashes))
        pages = (self.kept[key].content for key in hashes[:count])
        self.batches[slot] = _Batch(_cache_of([torch.cat(parts, 2) for parts in zip(*pages, strict=True)]), [slot])
        self.lengths[slot] = count * PAGE_SIZE
        return self.lengths[slot]

    def publish(self, slot: int, hashes: Sequence[bytes], first: int) -> None:
        states = self._states(slot)
        for page, key in enumerate(hashes[first:], first):
            if key not in self.kept:
                self._keep(key, _Kept([state.narrow(2, page * PAGE_SIZE, PAGE_SIZE).clone() for state in states], 1))
        self._touch(hashes[::-1])

    def close(self, slot: int, hashes: Sequence[bytes]) -> None:
        del self.lengths[slot]
        self.batches.pop(slot)
        self._touch(hashes[::-1])

    def _joined(self, slots: list[int]) -> DynamicCache:
        batch = self.batches[slots[0]]
        if batch.slots != slots or any(self.batches[slot] is not batch for slot in slots):
            width = max(self.lengths[slot] for slot in slots)
            layers = zip(*map(self._states, slots), strict=True)
            states = [torch.cat([F.pad(row, (0, 0, width - row.shape[2], 0)) for row in rows]) for rows in layers]
            batch = _Batch(_cache_of(states), slots)
            self.batches.update(dict.fromkeys(slots, batch))
        return batch.cache

    def _group(self, chunk: Chunk) -> Hashable:
        """A later chunk of a prompt runs alone, since its padding would come between its tokens."""
        length, count = self.lengths[chunk.slot], len(chunk.tokens)
        if not length:
            return "new", count.bit_length()
        return ("decode", (length // _LEAST_BUCKET).bit_length()) if count == 1 else chunk.slot

    def run(self, chunks: Sequence[Chunk], previous: Tensor | None) -> tuple[list[int], Tensor | None]:
        groups: dict[Hashable, list[Chunk]] = defaultdict(list)
        for chunk in sorted(chunks):
            groups[self._group(chunk)].append(chunk)
        logits = [self._forward(group, self._joined([chunk.slot for chunk in group])) for group in groups.values()]
        return _wanted([chunk for group in groups.values() for chunk in group], logits)


class TurnTakingRunner(_Modules):
    """For caches with more state, such as a compressor's, which can't be cut or joined. Requests take turns within a
    step. A prefix is kept as a copy of the whole cache, at the last full page of each chunk of a prompt."""

    def __init__(self, model: Stock) -> None:
        super().__init__(model)
        self.caches: dict[int, DynamicCache] = {}
        self._copies: dict[int, _Kept] = {}

    def open(self, slot: int, hashes: Sequence[bytes]) -> int:
        count = max((pages for pages, key in enumerate(hashes, 1) if key in self.kept), default=0)
        kept = self.kept[hashes[count - 1]].content if count else None
        self.caches[slot] = (
            copy.deepcopy(kept) if isinstance(kept, DynamicCache) else DynamicCache(config=self.model.config)
        )
        self.lengths[slot] = count * PAGE_SIZE
        return self.lengths[slot]

    def publish(self, slot: int, hashes: Sequence[bytes], first: int) -> None:
        if (kept := self._copies.pop(slot, None)) and hashes[kept.pages - 1] not in self.kept:
            self._keep(hashes[kept.pages - 1], kept)
        self._touch(hashes)

    def close(self, slot: int, hashes: Sequence[bytes]) -> None:
        del self.lengths[slot], self.caches[slot]
        self._copies.pop(slot, None)
        self._touch(hashes)

    def _run_one(self, chunk: Chunk) -> Tensor:
        slot, tokens, cache = chunk.slot, chunk.tokens, self.caches[chunk.slot]
        pages = (self.lengths[slot] + len(tokens)) // PAGE_SIZE
        if len(tokens) == 1 or (cut := pages * PAGE_SIZE - self.lengths[slot]) <= 0:
            return self._forward([chunk], cache)
        logits = self._forward([chunk._replace(tokens=tokens[:cut])], cache)
        self._copies[slot] = _Kept(copy.deepcopy(cache), pages)
        return self._forward([chunk._replace(tokens=tokens[cut:])], cache) if tokens[cut:] else logits

    def run(self, chunks: Sequence[Chunk], previous: Tensor | None) -> tuple[list[int], Tensor | None]:
        return _wanted(chunks, list(map(self._run_one, chunks)))


def module_runner(model: Stock) -> Runner:
    kinds = set(map(type, DynamicCache(config=model.config).layers))
    return BatchingRunner(model) if kinds <= {DynamicLayer, DynamicSlidingWindowLayer} else TurnTakingRunner(model)
