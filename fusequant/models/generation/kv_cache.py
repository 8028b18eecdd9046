"""Pages as a transformers cache.

A `DynamicCache` that meets the decoder becomes a `KVCache` in place, so its owner may keep using it. Whatever asks for
its tensors, as the modules do, turns it back.
"""

import contextlib
import copy
import itertools
import weakref
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, SupportsIndex, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fusequant.errors import FuseQuantError
from fusequant.kernels.steps import PAGE_SIZE
from fusequant.models import hf_compat
from fusequant.models.families.layers import Stock, Unsupported, require
from fusequant.models.generation import engine
from fusequant.runtime.decoder.kv_cache import BlockTables, Ints, Window
from fusequant.runtime.decoder.model_runner import ModelRunner, Wanted

Mask = NDArray[np.bool_]


class _Inputs(NamedTuple):
    """Some columns of a batch."""

    ids_or_embeds: Tensor
    positions: Ints


@dataclass
class Paged:
    """`mask` [batch, columns] says which of the caller's columns are tokens. The pages hold only those.

    What the modules cache for an indexer or a compressor differs between releases of transformers. Such a model's
    caches have no `key_widths`. They keep their `inputs`, from which the modules can fill a cache of their own.

    `drafts` are a prediction layer's pages. They decide no token, so they may lack some, or be dropped.
    """

    tables: BlockTables
    mask: Mask
    key_widths: list[int] | None
    base: "weakref.ref[PreTrainedModel]"
    inputs: tuple[_Inputs, ...] = ()
    drafts: BlockTables | None = None

    @classmethod
    def empty(cls, base: PreTrainedModel, runner: ModelRunner, batch: int) -> Self:
        key_widths = [attention.key_width for attention in runner.decoder.plain_attentions] or None
        return cls(BlockTables(runner.pool, batch), np.zeros((batch, 0), bool), key_widths, weakref.ref(base))

    def record(self, inputs: Tensor, mask: Mask, positions: Ints) -> None:
        self.mask = np.concatenate([self.mask, mask], 1)
        if self.key_widths is None:
            self.inputs += (_Inputs(inputs.detach().clone(), positions.copy()),)

    def _joined_inputs(self) -> list[_Inputs]:
        runs = (list(run) for _, run in itertools.groupby(self.inputs, lambda inputs: inputs.ids_or_embeds.ndim))
        return [_Inputs(torch.cat([i[0] for i in run], 1), np.concatenate([i[1] for i in run], 1)) for run in runs]

    def select(self, rows: Ints) -> Self:
        inputs = tuple(_Inputs(given[rows.tolist()], positions[rows]) for given, positions in self._joined_inputs())
        drafts = self.drafts and self.drafts.fork(rows)
        return replace(self, tables=self.tables.fork(rows), mask=self.mask[rows], inputs=inputs, drafts=drafts)

    def _first_inputs(self, columns: int) -> tuple[_Inputs, ...]:
        kept = []
        for given, positions in self._joined_inputs():
            kept += [_Inputs(given[:, :columns], positions[:, :columns])] if columns > 0 else []
            columns -= positions.shape[1]
        return tuple(kept)

    def truncate(self, columns: int) -> None:
        self.tables.truncate(self.mask[:, :columns].sum(1))
        self.mask, self.drafts, self.inputs = self.mask[:, :columns], None, self._first_inputs(columns)

    def _refill(self, base: PreTrainedModel, columns: int) -> None:
        """New pages for the first columns. The old ones stay until those are whole."""
        runner, end = engine.runner_for(base), 0
        tables = BlockTables(runner.pool, len(self.mask))
        for given, positions in self._first_inputs(columns):
            if (mask := self.mask[:, end : (end := end + positions.shape[1])]).any():
                flat = given[torch.from_numpy(mask).to(given.device)]
                runner.extend(tables, flat, mask.sum(1), positions[mask], Wanted(last_only=True))
        tables.evicts, self.tables = self.tables.evicts, tables

    def crop(self, columns: int) -> None:
        """A prefill leaves `tail_only` windows just their ends. To go back further, the kept tokens run again."""
        is_lost = self.tables.pool.tail_only and not self.tables.can_truncate(self.mask[:, :columns].sum(1))
        if is_lost and (base := self.base()):
            with contextlib.suppress(Unsupported):  # then `truncate` names the remedy
                self._refill(base, columns)
        self.truncate(columns)

    def slots(self, window: Window) -> Tensor:
        """Of each column. Padding, and tokens whose page has gone, are on page 0."""
        slots, (rows, columns) = np.zeros(self.mask.shape, np.int64), self.mask.nonzero()
        slots[rows, columns] = self.tables.slots(window, rows, self.mask.cumsum(1)[rows, columns] - 1)
        return torch.from_numpy(slots).to(self.tables.pool.device)

    def _recompute(self, cache: Cache) -> None:
        if (base := self.base()) is None:
            raise FuseQuantError("this cache's tensors can be read only while its model exists; keep the model")
        mask, end = torch.from_numpy(self.mask).to(base.device), 0
        for given, positions in self._joined_inputs():
            end += positions.shape[1]
            named = {"inputs_embeds" if given.is_floating_point() else "input_ids": given, hf_compat.CACHE: cache}
            position_ids = torch.from_numpy(positions).to(base.device)
            type(base).forward(base, attention_mask=mask[:, :end], position_ids=position_ids, use_cache=True, **named)

    def fill(self, cache: Cache) -> None:
        """Write everything to an empty stock cache."""
        pool = self.tables.pool
        with pool.locked():
            if self.key_widths is None:
                return self._recompute(cache)
            slots = {window: self.slots(window) for window in self.tables.tables}
            for index, key_width in enumerate(self.key_widths if self.mask.size else ()):
                own = slots[pool.specs[index][0].window]
                rows = pool.layers[index][0][own].where((own >= PAGE_SIZE)[..., None, None], 0.0).transpose(1, 2)
                cache.update(rows[..., :key_width], rows[..., key_width:], index)


def _read_into(paged: Paged, layers: list[Stock], runner: ModelRunner, mask: Mask) -> None:
    attentions, tables, pool = runner.decoder.plain_attentions, paged.tables, runner.pool
    require(attentions, "the modules filled this cache")
    require(len(layers) == len(attentions), "the cache has another number of layers")
    paged.mask, lengths = mask, mask.sum(1)
    with pool.locked():
        tables.make_room(lengths)
        tables.lengths = lengths
        slots = {window: paged.slots(window) for window in tables.tables}
        for layer, attention, (pages,) in zip(layers, attentions, pool.layers, strict=True):
            require(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer), f"the cache has a {type(layer).__name__}")
            require(layer.get_seq_length() == mask.shape[1], "the cache's layers differ in length")
            (heads, width, window, *_), keys, values = attention.cache_specs[0], layer.keys, layer.values
            shape = len(mask), heads, keys.shape[2]
            fits = keys.shape == (*shape, attention.key_width) and values.shape == (*shape, width - attention.key_width)
            require(fits and (keys.dtype, keys.device) == (pool.dtype, pool.device), "the cache is of another shape")
            first = mask.shape[1] - keys.shape[2]
            gone = mask[:, :first].sum(1)
            tables.least_lengths = np.maximum(tables.least_lengths, (gone + (window or 1 << 40) - 1) * (gone > 0))
            require((tables.least_lengths <= lengths).all(), "the cache lacks keys that a window needs")
            rows = attention.cache_rows(*(part.transpose(1, 2).flatten(0, 1) for part in (keys, values)))
            pages[slots[window][:, first:].flatten()] = rows


def _emptied(layer: Stock) -> Stock:
    fresh = copy.copy(layer)
    vars(fresh).update(keys=None, values=None, is_initialized=False)
    if isinstance(fresh, DynamicSlidingWindowLayer):
        fresh.cumulative_length = 0
    return fresh


class KVCache(DynamicCache):
    """It overrides what generation calls. The stock layers stay empty behind it, and keep their settings."""

    paged: Paged

    @classmethod
    def adopt(cls, cache: Cache, base: PreTrainedModel, runner: ModelRunner, mask: Mask, is_given: bool) -> "KVCache":
        """`mask` covers the cached columns. Unless it `is_given`, a paged cache keeps its own."""
        if isinstance(cache, KVCache):
            own = cache.paged.mask
            is_same = own.shape == mask.shape and (not is_given or np.array_equal(own, mask))
            if cache.paged.tables.pool is runner.pool and is_same:
                return cache
            mask = own if is_same else mask
            cache.unpage()
        require(type(cache) is DynamicCache and not cache.offloading, f"the call brings a {type(cache).__name__}")
        paged = Paged.empty(base, runner, len(mask))
        if mask.size:
            _read_into(paged, cache.layers, runner, mask)
            cache.layers = [_emptied(layer) for layer in cache.layers]
        is_recording = any(getattr(layer, "record_past", False) for layer in cache.layers)
        vars(cache)["paged"], cache.__class__ = paged, cls
        paged.tables.evicts = cast(KVCache, cache)._forgets and not is_recording
        return cast(KVCache, cache)

    @property
    def _forgets(self) -> bool:
        """A `DynamicCache()` that knows of no window keeps everything, and can be cropped to any length."""
        return any(self.is_sliding) or self.paged.key_widths is None

    @property
    def _stock_layers(self) -> list[Stock]:
        return vars(self)["layers"]

    def _stock_state(self) -> dict[str, object]:
        state = {name: value for name, value in vars(self).items() if name != "paged"}
        return state | {"layers": copy.deepcopy(self._stock_layers)}

    def to_dynamic(self) -> DynamicCache:
        dense = DynamicCache.__new__(DynamicCache)
        vars(dense).update(self._stock_state())
        self.paged.fill(dense)
        return dense

    def _become(self, state: dict[str, object]) -> None:
        self.__class__, self.__dict__ = DynamicCache, state  # type: ignore[assignment]

    def unpage(self) -> None:
        self._become(vars(self.to_dynamic()))

    @property
    def layers(self) -> list[Stock]:
        self.unpage()
        return self.layers

    @layers.setter
    def layers(self, layers: list[Stock]) -> None:
        self._become({name: value for name, value in vars(self).items() if name != "paged"} | {"layers": layers})

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(self._stock_state(), paged=self.paged.select(np.arange(self.batch_size)))
        return other

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.__copy__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return DynamicCache, (), vars(self.to_dynamic())

    def __repr__(self) -> str:
        return f"KVCache(batch_size={self.batch_size}, seq_length={self.get_seq_length()})"

    def __len__(self) -> int:
        return len(self.paged.tables.pool.layers)

    @property
    def batch_size(self) -> int:
        return len(self.paged.mask)

    @property
    def is_sliding(self) -> list[bool]:
        return [getattr(layer, "is_sliding", False) for layer in self._stock_layers] or [False] * len(self)

    is_compileable = False
    is_croppable = True
    is_initialized = True

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.paged.mask.shape[1]

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def activate_past_recording(self, **options: int) -> None:
        self.paged.tables.evicts = False
        for layer in self._stock_layers:
            if hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording(**options)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes minus the number of columns to remove, or the number to keep."""
        count, columns = int(tokens_to_remove), self.get_seq_length()
        if count:
            self.paged.crop(min(count, columns) if count > 0 else max(columns + count, 0))
        if self._forgets:
            with self.paged.tables.pool.locked():
                self.paged.tables.evict()

    def reset(self) -> None:
        self._become(self._stock_state())

    def batch_select_indices(self, indices: Tensor) -> None:
        rows = torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()]
        self.paged = self.paged.select(rows.numpy())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.paged = self.paged.select(np.arange(self.batch_size).repeat(repeats))
