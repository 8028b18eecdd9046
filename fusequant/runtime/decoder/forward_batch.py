"""All that one step of the decoder knows."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from fusequant.kernels.steps import PAGE_SIZE, Pages, Span, Varlen
from fusequant.runtime.decoder.kv_cache import BlockTables, Ints, LayerCache, Window, flatten

MOST_KEYS = 16384  # that prefill attention gathers at once
MOST_SCORES = 1 << 26  # that an indexer holds at once
_Result = TypeVar("_Result")


class Request(NamedTuple):
    """`length` tokens, from row `start` of the batch on, that follow the `cached` ones of a `sequence`."""

    sequence: int
    start: int
    length: int
    cached: int


class KeySegment(NamedTuple):
    slots: Tensor
    varlen: Varlen


class QueryBlock(NamedTuple):
    """Rows of the batch that read as [sequences, tokens]. None of them sees more than `keys` keys."""

    rows: slice
    sequences: slice | Tensor
    seq_lens: Tensor
    keys: int


class Scratch(NamedTuple):
    """A `ScratchTable`'s pages on the device. Those that are `kept` go to the pool's `targets`."""

    sources: Tensor
    kept: Tensor
    targets: Tensor


@dataclass(frozen=True)
class ForwardBatch:
    """A row for each token, and no padding.

    A prefill lists its `requests`, whose sequences each have a row in the block tables. A decode step lists none: each
    token is a request, with a row of its own, and the host need know no length. That is the form that graphs replay.
    Several tokens of one sequence can take it too, since all are in the cache before any attends.
    """

    inputs_embeds: Tensor
    input_ids: Tensor | None
    positions: Tensor
    seq_lens: Tensor  # how many tokens of its sequence each one sees, itself included
    slot_mapping: Mapping[Window, Tensor]
    block_tables: Mapping[Window, Tensor]
    cos_sin_cache: Tensor
    requests: Sequence[Request] = ()
    host_tables: BlockTables | None = None
    one_each: bool = False  # a decode step adds one token to each of its sequences
    scratch: Mapping[Window, Scratch] = field(default_factory=dict)  # their slots and tables aren't the pool's
    _found: dict[Hashable, object] = field(default_factory=dict, init=False)

    @property
    def is_decode(self) -> bool:
        return not self.requests

    @property
    def most_keys(self) -> int:
        if self.is_decode:
            return next(iter(self.block_tables.values())).shape[1] * PAGE_SIZE
        return max(request.cached + request.length for request in self.requests)

    def once(self, key: Hashable, find: Callable[[], _Result]) -> _Result:
        """What is the same for every layer is found by the first."""
        if key not in self._found:
            self._found[key] = find()
        return cast(_Result, self._found[key])

    @contextlib.contextmanager
    def whole(self, cache: LayerCache, windows: Sequence[Window]) -> Iterator[LayerCache]:
        """A layer's cache, of tensors with these `windows`, as this batch's slots and block tables address it."""
        own, moved = list(cache), []
        for index, window in enumerate(windows):
            if scratch := self.scratch.get(window):
                pages = cache[index].unflatten(0, (-1, PAGE_SIZE))
                moved.append((scratch, pages, copy := pages.index_select(0, scratch.sources)))
                own[index] = copy.flatten(0, 1)
        yield own
        for scratch, pages, copy in moved:
            pages.index_copy_(0, scratch.targets, copy.index_select(0, scratch.kept))

    def pages(self, window: Window = None) -> Pages:
        return Pages(self.block_tables[window], self.seq_lens)

    def to_device(self, numbers: Ints) -> Tensor:
        return torch.from_numpy(numbers.astype(np.int32)).to(self.positions.device, non_blocking=True)

    def _segment(self, window: Window, parts: Sequence[tuple[Request, range]]) -> KeySegment:
        counts, top = np.array([len(keys) for _, keys in parts]), parts[0][0].start
        spans = tuple(
            Span(request.start - top, request.length, end - len(keys), len(keys), request.cached - keys.start)
            for (request, keys), end in zip(parts, counts.cumsum().tolist(), strict=True)
        )
        runs, tokens = flatten(counts, np.array([keys.start for _, keys in parts]))
        sequences = np.array([request.sequence for request, _ in parts])[runs]
        slots = cast(BlockTables, self.host_tables).slots(window, sequences, tokens)
        return KeySegment(self.to_device(slots), Varlen(spans, self.to_device(np.array(spans))))

    def key_segments(self, window: Window) -> Iterator[tuple[slice, list[KeySegment]]]:
        """A prefill's rows in runs, each with the keys that it sees. Short requests share a segment, and a long one
        has several, so that no more than `MOST_KEYS` are out of their pages at a time."""
        runs: list[list[tuple[Request, range]]] = []
        room = 0
        for request in self.requests:
            keys = range(max(0, request.cached + 1 - window) if window else 0, request.cached + request.length)
            if len(keys) > room:
                runs.append([])
                room = MOST_KEYS
            runs[-1].append((request, keys))
            room -= len(keys)
        for run in runs:
            (first, keys), (last, _) = run[0], run[-1]
            parts = ([(r, own[at : at + MOST_KEYS]) for r, own in run] for at in range(0, len(keys), MOST_KEYS))
            yield slice(first.start, last.start + last.length), [self._segment(window, part) for part in parts]

    def query_blocks(self, scores_a_token: int) -> Iterator[QueryBlock]:
        """For sparse attention, which wants rectangles of a bounded size."""
        if self.is_decode:
            yield QueryBlock(slice(None), slice(None), self.seq_lens[:, None], self.most_keys)
            return
        most = max(1, MOST_SCORES // scores_a_token)
        for count, alike in itertools.groupby(self.requests, lambda request: request.length):
            requests, together = list(alike), max(1, most // count)
            for group in (requests[first : first + together] for first in range(0, len(requests), together)):
                sequences = self.to_device(np.array([request.sequence for request in group]))
                for first in range(0, count, most):
                    end = min(first + most, count)
                    rows = slice(group[0].start + first, group[-1].start + end)
                    keys = max(request.cached for request in group) + end
                    yield QueryBlock(rows, sequences, self.seq_lens[rows].view(len(group), -1), keys)
