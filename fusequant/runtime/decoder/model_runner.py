"""Feeds new tokens to the decoder: in chunks, each of which replays a graph or runs as a prefill."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.kernels.cuda.backend import Cuda
from fusequant.kernels.formats import ceil_div
from fusequant.kernels.steps import MOST_CHOSEN, PAGE_SIZE
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.decoder.forward_batch import ForwardBatch, Request, Scratch
from fusequant.runtime.decoder.graph_runner import DecodeStep, GraphRunner, Shape
from fusequant.runtime.decoder.kv_cache import BlockTables, Ints, PagePool, ScratchTable, Window, flatten, slots_in
from fusequant.runtime.decoder.projector import MOST_GEMV_TOKENS, Projector
from fusequant.runtime.decoder.sampler import Samplers
from fusequant.runtime.decoder.stages import StagedDecoder
from fusequant.runtime.modules.host_experts import HostExperts

CHUNK_TOKENS = 8192
# A prefill's launches take the host tens of milliseconds. So a short one takes a decode step's graph instead, although
# each of its tokens then reads the cache for itself: these limit its tokens, and its tokens times their keys.
GRAPH_TOKENS = 256
_GRAPH_KEYS = {True: 1 << 21, False: 1 << 16}  # by whether attention reads the pages in place
_LEAST_PAGES = {True: 128, False: 8}  # a graph's block tables; attention that gathers pays for their whole width
_LEAST_POSITIONS = 8192
_INDEXED_PAGES = 4 * MOST_CHOSEN // PAGE_SIZE + 1  # more keys than an indexer picks, at V4's four tokens to a key
Follower = Callable[[Tensor, Ints, Ints, Tensor], None]


class OutOfMemory(FuseQuantError, torch.OutOfMemoryError):
    """Callers that halve their batch look for PyTorch's class, and for its words."""


class Wanted(NamedTuple):
    """`last_only` asks for one row a sequence. `room` is the number of tokens that the caller expects to add later.

    A `follower` is told of each chunk: its inputs, counts and positions, and the states that a prediction layer reads.
    """

    last_only: bool = False
    hidden_states: bool = False
    room: int = 0
    chunk_tokens: int | None = None
    as_prefill: bool = False  # however few the tokens, so that the end of a long prompt rounds like the rest
    as_decode: bool = False  # however many, so that drafted tokens replay a graph and round like a step's
    follower: Follower | None = None


def _at_least(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def _is_self_contained(decoder: Decoder) -> bool:
    """Whether a step is a replay and nothing else: it calls no module, and joins no other rank."""
    on_host = any(isinstance(layer.feed_forward.experts, HostExperts) for layer in decoder.layers)
    return not (on_host or decoder.ranks or decoder.rope.varies or isinstance(decoder, StagedDecoder))


class ModelRunner:
    """Any thread may call it. `in_place` says that all attention reads the pages where they lie."""

    graph_runner = GraphRunner

    def __init__(self, decoder: Decoder, projector: Projector, in_place: bool, pool: PagePool | None = None) -> None:
        """It goes on with an earlier `pool` that fits, so that the caches in it stay paged."""
        self.decoder, self.projector, self.in_place = decoder, projector, in_place
        layout = decoder.cache_specs, decoder.embedding.dtype, decoder.embedding.device
        with torch.inference_mode(False):
            self.pool = pool if pool and (pool.specs, pool.dtype, pool.device) == layout else PagePool(*layout)
        self.graphs = self.graph_runner(decoder, projector, self.pool)
        self.is_self_contained = _is_self_contained(decoder)
        self.samplers = Samplers(self.pool, isinstance(projector.steps, Cuda))
        self._cos_sin_cache = decoder.embedding.new_empty(0)
        self.drafter: ModelRunner | None = None  # the prediction layer's, from its first use on
        self.drafted = self.accepted = 0  # tokens that it has checked, of any source
        self._with_streams: ModelRunner | None = None

    def _cover(self, positions: int, keys: int, room: int) -> None:
        """A compressor's entries turn by their place among the `keys`, whatever the positions."""
        rope = self.decoder.rope
        if (rows := max(positions, keys)) > len(self._cos_sin_cache):
            self._cos_sin_cache = rope.cos_sin(_at_least(rows + room, _LEAST_POSITIONS))
        if rope.varies:
            self._cos_sin_cache[:positions] = rope.cos_sin(positions)

    def _shape(self, tokens: int, keys: int, wanted: Wanted, one_each: bool = False) -> Shape:
        pages = _at_least(ceil_div(keys + wanted.room, PAGE_SIZE), _LEAST_PAGES[self.in_place])
        if self.in_place and (limits := self.projector.steps.step_limits) and 0 < keys <= limits.few_keys:
            pages = min(pages, limits.few_keys // PAGE_SIZE)
        return Shape(self.graphs.padded_tokens(tokens), pages, wanted.hidden_states, one_each)

    def takes_graph(self, tokens: int, keys: int) -> bool:
        """Whether so many tokens run as a decode step even if some share a sequence. None sees more than `keys`."""
        return self._is_short(tokens, keys, self._shape(tokens, keys, Wanted()))

    def _is_short(self, tokens: int, keys: int, shape: Shape) -> bool:
        reads = shape.tokens * (keys if self.in_place else shape.pages * PAGE_SIZE)
        return tokens <= GRAPH_TOKENS and reads <= _GRAPH_KEYS[self.in_place]

    def _decode(
        self,
        tables: BlockTables,
        inputs: Tensor,
        rows: Ints,
        seq_lens: Ints,
        positions: Ints,
        shape: Shape,
        writes: bool,
    ) -> list[Tensor]:
        slots = {window: tables.slots(window, rows, seq_lens - 1) * writes for window in tables.tables}
        step = DecodeStep(
            positions, seq_lens, slots, {w: table[rows, : shape.pages] for w, table in tables.tables.items()}
        )
        return self.graphs(inputs, step, shape, self._cos_sin_cache)

    def _prefill(
        self,
        tables: BlockTables,
        inputs: Tensor,
        counts: Ints,
        positions: Ints,
        scratch: Mapping[Window, ScratchTable],
        hidden_states: bool,
    ) -> list[Tensor]:
        def on_device(numbers: Ints, dtype: type[np.integer] = np.int32) -> Tensor:
            return torch.from_numpy(numbers.astype(dtype)).to(inputs.device, non_blocking=True)

        addressed = tables.tables | {window: own.table for window, own in scratch.items()}
        rows, tokens = flatten(counts, tables.lengths)
        requests = np.stack([np.arange(len(counts)), counts.cumsum() - counts, counts, tables.lengths], 1)[counts > 0]
        is_embedded = inputs.is_floating_point()
        batch = ForwardBatch(
            positions=on_device(positions),
            seq_lens=on_device(tokens + 1),
            slot_mapping={window: on_device(slots_in(table, rows, tokens)) for window, table in addressed.items()},
            block_tables={window: on_device(table) for window, table in addressed.items()},
            inputs_embeds=inputs.contiguous() if is_embedded else self.decoder.embed(inputs),
            input_ids=None if is_embedded else inputs,
            cos_sin_cache=self._cos_sin_cache,
            requests=[Request(*request) for request in requests.tolist()],
            host_tables=tables,
            scratch={
                window: Scratch(*(on_device(pages, np.int64) for pages in (sources, kept, sources[kept])))
                for window, (_, sources, kept) in scratch.items()
            },
        )
        return self.decoder(batch, self.pool.layers, self.projector, hidden_states)

    def _chunk(
        self, tables: BlockTables, inputs: Tensor, counts: Ints, positions: Ints, wanted: Wanted
    ) -> list[Tensor]:
        if tables.evicts:
            tables.evict()
        one_each = bool(counts.max() == 1)
        keys = int((tables.lengths + counts)[counts > 0].max())
        shape = self._shape(len(inputs), keys, wanted, one_each)
        is_step, scratch = wanted.as_decode or one_each, {}
        if not wanted.as_prefill and (is_step or self._is_short(len(inputs), keys, shape)):
            if not (one_each and tables.has_room()):
                tables.make_room(counts)
            rows, tokens = flatten(counts, tables.lengths)
            states = self._decode(tables, inputs, rows, tokens + 1, positions, shape, True)
        else:
            scratch = tables.make_room_for_prefill(counts)
            states = self._prefill(tables, inputs, counts, positions, scratch, wanted.hidden_states)
        if wanted.follower:
            wanted.follower(inputs, counts, positions, states[0])
            states = states[-1:]
        tables.add(counts, scratch)
        return states

    def _chunks(
        self, tables: BlockTables, inputs: Tensor, counts: Ints, positions: Ints, wanted: Wanted
    ) -> list[Tensor]:
        ends, size = counts.cumsum(), min(wanted.chunk_tokens or CHUNK_TOKENS, CHUNK_TOKENS)
        kept = ends[counts > 0] - 1 if wanted.last_only else np.arange(len(inputs))
        results: list[Tensor] = []
        for first in range(0, len(inputs), size):
            part, own = slice(first, first + size), np.diff(ends.clip(first, first + size), prepend=first)
            states = self._chunk(tables, inputs[part], own, positions[part], wanted)
            begin, end = np.searchsorted(kept, (first, first + size))
            if wanted.last_only:
                rows = torch.from_numpy(kept[begin:end] - first).to(inputs.device, non_blocking=True)
                states = [state.index_select(0, rows) for state in states]
            if len(inputs) <= size:
                return states
            results = results or [state.new_empty(len(kept), *state.shape[1:]) for state in states]
            for result, state in zip(results, states, strict=True):
                result[begin:end] = state
        return results

    def _extend(
        self, tables: BlockTables, inputs: Tensor, counts: Ints, positions: Ints, wanted: Wanted
    ) -> list[Tensor]:
        if (ranks := self.decoder.ranks) and not inputs.is_floating_point():
            ranks.check_tokens_later(inputs, int(counts @ np.arange(1, len(counts) + 1) ** 2))
        self._cover(int(positions.max()) + 1, int((tables.lengths + counts).max()), wanted.room)
        if counts.max() == 1:
            return self._chunk(tables, inputs, counts, positions, wanted)
        tables.reserve(counts + wanted.room)
        if len(inputs) <= min(wanted.chunk_tokens or CHUNK_TOKENS, CHUNK_TOKENS):
            return self._chunks(tables, inputs, counts, positions, wanted)
        if tables.tail_only and len(inputs) > CHUNK_TOKENS:  # in a graph, a short last chunk would need all its pages
            wanted = wanted._replace(as_prefill=True)
        fork = tables.fork()  # so that a failure in a later chunk changes nothing
        states = self._chunks(fork, inputs, counts, positions, wanted)
        tables.swap(fork)
        return states

    def _followed(self) -> "ModelRunner":
        """V4's prediction layer reads the last residual streams, which a plain step's graphs don't keep."""
        if getattr(self.decoder, "gives_streams", True):
            return self
        if self._with_streams is None:
            decoder = replace(self.decoder, gives_streams=True)  # type: ignore[call-arg]
            self._with_streams = type(self)(decoder, self.projector, self.in_place, self.pool)
        return self._with_streams

    def extend(
        self, tables: BlockTables, inputs: Tensor, counts: Ints, positions: Ints, wanted: Wanted
    ) -> list[Tensor]:
        """Append `counts` tokens to each sequence, and give `Decoder`'s result for them. After an error, none is added.

        `inputs` holds their ids or their embeddings, end to end.
        """
        with self.pool.locked(), _without_autocast(inputs.device):
            runner = self._followed() if wanted.follower else self
            try:
                return runner._extend(tables, inputs, counts, positions, wanted)
            except torch.OutOfMemoryError as error:
                cause = str(error).splitlines()[0]  # the error itself would keep the failed step's tensors alive
            runner.graphs.graphs.clear()
            tables.truncate(tables.lengths)
            self.pool.trim()
        raise OutOfMemory(
            f"out of memory while adding {len(inputs):,} tokens to {int(tables.lengths.sum()):,} in the cache, "
            f"which is unchanged. Use a smaller batch or a shorter text, or delete the caches that you keep. {cause}"
        )

    def replay_step(self, tables: BlockTables, ids: Tensor, positions: Ints) -> Tensor | None:
        """`extend`'s result for one more token of each sequence, if a graph is ready for that. Else None.

        The tokens count only after `tables.advance()`, so the caller may drop them. It is for a runner that
        `is_self_contained`.
        """
        seq_lens, count, given = tables.lengths + 1, len(positions), positions.tolist()
        shape = self._shape(count, keys := max(seq_lens.tolist()), Wanted(), True)
        with self.pool.locked(), _without_autocast(ids.device):
            is_covered = min(given) >= 0 and max(*given, keys - 1) < self._cos_sin_cache.shape[0]
            if not (is_covered and self.graphs.has(shape, self._cos_sin_cache)):
                return None
            try:
                if not tables.has_room():
                    if not tables.fits_pool(ones := np.ones_like(seq_lens)):
                        return None
                    tables.make_room(ones)
                return self._decode(tables, ids, np.arange(count), seq_lens, positions, shape, True)[0]
            except torch.OutOfMemoryError:  # `extend` names it, and frees what it can
                return None

    def logits(self, hidden: Tensor, head: nn.Module) -> Tensor:
        (logits,), divisor = self.projector.linears(hidden, head), self.decoder.logits_divisor
        return logits if divisor == 1 else logits / divisor

    def query(self, tables: BlockTables, inputs: Tensor, rows: Ints, positions: Ints, wanted: Wanted) -> list[Tensor]:
        """The result for one more token of each of these `rows`, which sees the cache and doesn't enter it."""
        with self.pool.locked(), _without_autocast(inputs.device):
            keys = int(tables.lengths.max())
            if max(positions.max() + 1, keys) > len(self._cos_sin_cache):
                self._cover(int(positions.max()) + 1, keys, 0)
            shape = self._shape(len(rows), keys, wanted)
            return self._decode(tables, inputs, rows, tables.lengths[rows], positions, shape, False)


def rehearse(decoder: Decoder, projector: Projector) -> None:
    """Take every road once, for first-use checks, or for a compiler that lists kernels and launches none."""
    runner = ModelRunner(decoder, projector, False)
    runner.graphs.captures = False
    runner._cos_sin_cache = decoder.embedding.new_zeros(MOST_GEMV_TOKENS + 1, decoder.rope.width, dtype=torch.float32)
    for count in (1, 2, len(runner._cos_sin_cache)):
        tables, counts, zeros = BlockTables(runner.pool, 1), np.array([count]), np.zeros(count, np.int64)
        ids = decoder.embedding.new_zeros(count, dtype=torch.int64)
        with runner.pool.locked():
            runner._prefill(tables, ids, counts, zeros, tables.make_room_for_prefill(counts), False)
            for pages in (1,) if decoder.plain_attentions else (1, _INDEXED_PAGES):
                runner._decode(tables, ids, zeros, zeros + 1, zeros, Shape(count, pages, False, count == 1), True)
