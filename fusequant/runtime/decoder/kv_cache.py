"""The paged cache: a model's pool of pages, and the block tables of a batch's sequences.

Layers that read only a window of latest tokens have pages apart from the others', which go back to the pool as the
window moves on. So pages come in groups, one for each window. Page 0 is nobody's: padding writes there.

In a `tail_only` group, a prefill takes pages only for the window at its end. Its other rows last for one layer.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels.formats import ceil_div
from fusequant.kernels.steps import PAGE_SIZE, RowFormat

Ints = NDArray[np.integer]
Window = int | None
LayerCache = Sequence[Tensor]
_LEAST_PAGES = 16
_STACKED = 8


class CacheSpec(NamedTuple):
    """One tensor [slots, heads, width] of a layer's cache. It has a row for each `stride` tokens.

    With a `format`, the tensor holds each row's bytes.
    """

    heads: int
    width: int
    window: Window = None
    stride: int = 1
    format: RowFormat | None = None
    device: torch.device | None = None  # where not the pool's
    tail_only: bool = False  # its layer uses it inside `ForwardBatch.whole`

    @property
    def page_rows(self) -> int:
        return ceil_div(PAGE_SIZE, self.stride)

    def row_bytes(self, dtype: torch.dtype) -> int:
        """Of all heads."""
        return self.heads * (sum(self.format.sizes) if self.format else self.width * dtype.itemsize)


def pages_for(tokens: Ints) -> Ints:
    return -(-tokens // PAGE_SIZE)


def tail_only_windows(specs: Sequence[Sequence[CacheSpec]]) -> set[int]:
    others = {spec.window for layer in specs for spec in layer if not spec.tail_only}
    return {spec.window for layer in specs for spec in layer if spec.window and spec.window not in others}


def window_pages(window: int) -> int:
    """The most that one sequence's window touches."""
    return ceil_div(window, PAGE_SIZE) + 1


def tail_pages(window: int, lengths: Ints) -> int:
    """Of a `tail_only` group, while it takes in sequences of these lengths. One that spans two chunks has two tails."""
    pages, tail = pages_for(lengths), window_pages(window)
    return int(min(pages.sum(), np.minimum(pages, tail).sum() + tail))


def least_pages(window: Window, tail_only: set[int]) -> int:
    """That a group starts with, page 0 included. Growth costs the graphs, but a compressor's pages are large."""
    return 1 + 2 * window_pages(window) if window and window in tail_only else _LEAST_PAGES


class ScratchTable(NamedTuple):
    """A block table into scratch pages, which start as copies of the pool's `sources`. Those at `kept` go back."""

    table: Ints
    sources: Ints
    kept: Ints


@dataclass
class _Stack:
    """Some layers' tensors as one, [layers, pages, ...], so that copying a page takes few launches."""

    window: Window
    places: list[tuple[int, int]]  # in `PagePool.layers`
    pages: Tensor


class PagePool:
    """Change it only inside `locked`. `version` counts the moves of its tensors, which a graph doesn't survive."""

    def __init__(self, specs: Sequence[Sequence[CacheSpec]], dtype: torch.dtype, device: torch.device) -> None:
        self.specs, self.dtype, self.device, self.version = specs, dtype, device, 0
        places = [(spec, layer, index) for layer, own in enumerate(specs) for index, spec in enumerate(own)]
        self.layers: list[list[Tensor]] = [[torch.empty(0)] * len(own) for own in specs]
        self._stacks: list[_Stack] = []
        for spec in dict.fromkeys(spec for spec, *_ in places):
            alike = [(layer, index) for own, layer, index in places if own == spec]
            for part in (alike[first : first + _STACKED] for first in range(0, len(alike), _STACKED)):
                width, kind = (sum(spec.format.sizes), torch.uint8) if spec.format else (spec.width, dtype)
                shape = len(part), 1, spec.page_rows, spec.heads, width
                pages = torch.zeros(shape, dtype=kind, device=spec.device or device)
                self._stacks.append(_Stack(spec.window, part, pages))
                self._share_out(self._stacks[-1])
        self.ref_counts = {spec.window: np.ones(1, np.int32) for layer in specs for spec in layer}
        self.tail_only = tail_only_windows(specs)
        self.dropped: deque[dict[Window, Ints]] = deque()  # by finalizers, which may run in the middle of anything
        self.lock = threading.RLock()
        self._stream: torch.Stream | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One thread at a time, on the pool's device, and behind the work that the last one queued."""
        # Each of these costs a step microseconds, so only those that change something are entered.
        with self.lock, contextlib.ExitStack() as stack:
            if torch.is_inference_mode_enabled():  # its tensors could not be written by a later call outside it
                stack.enter_context(torch.inference_mode(False))
            if torch.is_grad_enabled():
                stack.enter_context(torch.no_grad())
            if self.device.type not in ("cpu", "meta"):
                devices = torch.get_device_module(self.device)
                stack.enter_context(devices.device(self.device))
                last, self._stream = self._stream, devices.current_stream(self.device)
                if last is not None and last != self._stream:
                    last.synchronize()
            while self.dropped:
                for window, table in self.dropped.popleft().items():
                    self.count(window, table, -1)
            yield

    def count(self, window: Window, pages: Ints, change: int) -> None:
        np.add.at(self.ref_counts[window], pages[pages > 0], change)

    def _share_out(self, stack: _Stack) -> None:
        for (layer, index), pages in zip(stack.places, stack.pages, strict=True):
            self.layers[layer][index] = pages.flatten(0, 1)

    def _resize(self, window: Window, pages: int) -> None:
        """A stack at a time, so that the old and the new pool never exist whole together."""
        self.version += 1
        counts = self.ref_counts[window]
        counts = self.ref_counts[window] = counts[: np.flatnonzero(counts)[-1] + 1]
        for stack in (stack for stack in self._stacks if stack.window == window):
            resized = stack.pages.new_empty(len(stack.pages), pages, *stack.pages.shape[2:])
            resized[:, : len(counts)] = stack.pages[:, : len(counts)]
            stack.pages = resized
            self._share_out(stack)
        self.ref_counts[window] = np.pad(counts, (0, pages - len(counts)))

    def reserve(self, window: Window, free: int) -> None:
        """Grow by half if that fits, or else by what is missing."""
        counts = self.ref_counts[window]
        if (needed := np.count_nonzero(counts) + free) <= len(counts):
            return
        least = least_pages(window, self.tail_only)
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._resize(window, max(int(needed), len(counts) * 3 // 2, least))
        self._resize(window, int(needed))

    def trim(self) -> None:
        """Give back the memory after the last page in use."""
        for window, counts in self.ref_counts.items():
            with contextlib.suppress(torch.OutOfMemoryError):  # a smaller copy needs room too
                self._resize(window, int(np.flatnonzero(counts)[-1]) + 1)

    def allocate(self, window: Window, count: int) -> Ints:
        self.reserve(window, count)
        pages = np.flatnonzero(self.ref_counts[window] == 0)[:count]
        self.ref_counts[window][pages] = 1
        return pages

    def copy(self, window: Window, sources: Ints, targets: Ints) -> None:
        source, target = torch.from_numpy(np.stack([sources, targets]).astype(np.int64)).to(
            self.device, non_blocking=True
        )
        for pages in (stack.pages for stack in self._stacks if stack.window == window):
            pages.index_copy_(1, target.to(pages.device), pages.index_select(1, source.to(pages.device)))


class BlockTables:
    """The pages of a batch's sequences, which hold no padding. Forks share pages until one of them writes."""

    def __init__(self, pool: PagePool, batch: int) -> None:
        self.pool = pool
        self.lengths: Ints = np.zeros(batch, np.int64)
        self.tables: dict[Window, Ints] = {window: np.zeros((batch, 0), np.int32) for window in pool.ref_counts}
        self.least_lengths: Ints = np.zeros(batch, np.int64)  # to which each can be cut and still have its windows
        self.earlier_lengths: Ints = np.zeros(batch, np.int64)  # and to which, from before a gap in its pages
        self.evicts = True
        self.skips_pages = bool(pool.tail_only)  # if it evicts. Without, prefixes can be shared at any page.

    def __del__(self) -> None:
        self.pool.dropped.append(self.tables)

    def fork(self, rows: Ints | None = None) -> Self:
        rows = np.arange(len(self.lengths)) if rows is None else rows
        other = type(self)(self.pool, 0)
        other.lengths, other.least_lengths, other.evicts = self.lengths[rows], self.least_lengths[rows], self.evicts
        other.earlier_lengths, other.skips_pages = self.earlier_lengths[rows], self.skips_pages
        with self.pool.locked():
            for window, table in self.tables.items():
                self.pool.count(window, table[rows], 1)
                other.tables[window] = table[rows]
        return other

    def swap(self, other: Self) -> None:
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__

    def assign(self, row: int, length: int, pages: Mapping[Window, Sequence[int]]) -> None:
        """Make `row` another sequence, which shares these last pages of its `length` tokens. They fill them."""
        end = length // PAGE_SIZE
        for window, table in self.tables.items():
            if end > table.shape[1]:
                table = self.tables[window] = np.pad(table, ((0, 0), (0, end - table.shape[1])))
            own = pages.get(window, ())
            self.pool.count(window, table[row], -1)
            table[row], table[row, end - len(own) : end] = 0, own
            self.pool.count(window, table[row], 1)
        self.lengths[row] = self.least_lengths[row] = self.earlier_lengths[row] = length

    def _release(self, window: Window, where: NDArray[np.bool_]) -> None:
        self.pool.count(window, self.tables[window][where], -1)
        self.tables[window][where] = 0

    def can_truncate(self, lengths: Ints) -> bool:
        return bool(((lengths >= self.least_lengths) | (lengths == self.earlier_lengths) | (lengths == 0)).all())

    def truncate(self, lengths: Ints) -> None:
        if not self.can_truncate(lengths):
            raise FuseQuantError(
                "this cache can't be cropped so far back: its sliding windows have moved on. "
                "Call its activate_past_recording() before the tokens that you may take back"
            )
        with self.pool.locked():
            for window, table in self.tables.items():
                self._release(window, np.arange(table.shape[1]) >= pages_for(lengths)[:, None])
        self.lengths, self.least_lengths = lengths, np.minimum(self.least_lengths, lengths)
        self.earlier_lengths = self.earlier_lengths * (self.earlier_lengths <= lengths)

    def _move_window(self, window: int, first: Ints) -> None:
        self.least_lengths = np.maximum(self.least_lengths, (first * PAGE_SIZE + window) * (first > 0))

    def evict(self) -> None:
        """Give back the pages that every window has left behind."""
        for window, table in self.tables.items():
            if window is not None:
                first = _first_page(window, self.lengths)
                self._release(window, np.arange(table.shape[1]) < first[:, None])
                self._move_window(window, first)
        self.earlier_lengths = np.zeros(len(self.lengths), np.int64)

    @property
    def tail_only(self) -> set[int]:
        return self.pool.tail_only if self.evicts and self.skips_pages else set()

    def reserve(self, counts: Ints) -> None:
        """Grow the pool once, for so many more tokens of each sequence."""
        if None in self.tables:
            self.pool.reserve(None, int((pages_for(self.lengths + counts) - self.lengths // PAGE_SIZE).sum()))
        for window in self.tail_only:
            held = int(np.count_nonzero(self.tables[window]))
            self.pool.reserve(window, tail_pages(window, self.lengths + counts) - held)

    def _lacking(self, window: Window, first: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """The places in a table, of each row's from `first` up to `ends`, that have no page of their own."""
        table = self.tables[window]
        if (missing := int(ends.max()) - table.shape[1]) > 0:
            table = self.tables[window] = np.pad(table, ((0, 0), (0, missing)))
        rows, columns = flatten(np.maximum(ends - first, 0), first)
        pages = table[rows, columns]
        lacks = (pages == 0) | (self.pool.ref_counts[window][pages] > 1)
        return rows[lacks], columns[lacks]

    def _own(self, window: Window, first: Ints, ends: Ints) -> None:
        places = self._lacking(window, first, ends)
        if (old := self.tables[window][places]).size:
            new = self.pool.allocate(window, len(old))
            try:
                if old.any():
                    self.pool.copy(window, old[old > 0], new[old > 0])
            except BaseException:
                self.pool.count(window, new, -1)
                raise
            self.tables[window][places] = new
            self.pool.count(window, old, -1)

    def _columns(self, counts: Ints) -> tuple[Ints, Ints]:
        return self.lengths // PAGE_SIZE, pages_for(self.lengths + counts) * (counts > 0)

    def fits_pool(self, counts: Ints) -> bool:
        """Whether `make_room` would leave the pool where it is."""
        columns = self._columns(counts)
        return all(
            np.count_nonzero(used) + len(self._lacking(window, *columns)[0]) <= len(used)
            for window, used in self.pool.ref_counts.items()
        )

    def make_room(self, counts: Ints) -> None:
        """Give each sequence pages of its own for its next `counts` tokens."""
        columns = self._columns(counts)
        for window in self.tables:
            self._own(window, *columns)

    def make_room_for_prefill(self, counts: Ints) -> dict[Window, ScratchTable]:
        """As `make_room`, but a `tail_only` group gets no page that its window passes. It then needs scratch pages."""
        if not self.tail_only:
            self.make_room(counts)
            return {}
        (first, ends), scratch = self._columns(counts), dict[Window, ScratchTable]()
        tails = {window: np.maximum(first, _first_page(window, self.lengths + counts)) for window in self.tail_only}
        for window in self.tables:
            self._own(window, tails.get(window or 0, first), ends)
        for window, tail in tails.items():
            if (tail > first).any():
                begin, table = _first_page(window, self.lengths), np.zeros_like(self.tables[window])
                rows, columns = flatten(np.maximum(ends - begin, 0), begin)
                table[rows, columns] = places = np.arange(1, len(rows) + 1)
                sources = np.pad(self.tables[window][rows, columns], (1, 0))
                scratch[window] = ScratchTable(table, sources, places[columns >= tail[rows]])
        return scratch

    def add(self, counts: Ints, scratch: Mapping[Window, ScratchTable]) -> None:
        """Count tokens that have been written. The windows from before them last until the next `evict`."""
        earlier, self.lengths = self.lengths, self.lengths + counts
        for window in self.pool.tail_only & scratch.keys():
            self._move_window(window, _first_page(window, self.lengths))
            self.earlier_lengths = earlier.copy()

    def has_room(self) -> bool:
        """Whether each sequence has a page of its own for one more token, as in 63 steps of 64."""
        rows, columns = np.arange(len(self.lengths)), self.lengths // PAGE_SIZE
        width = max(columns.tolist()) + 1
        for window, table in self.tables.items():
            if table.shape[1] < width:
                return False
            pages = table[rows, columns]
            if 0 in pages.tolist() or max(self.pool.ref_counts[window][pages].tolist()) > 1:
                return False
        return True

    def advance(self) -> None:
        """Count one more token of each sequence, which a step has written."""
        if self.evicts and any(window is not None for window in self.tables):
            with self.pool.locked():
                self.evict()
        self.lengths = self.lengths + 1

    def slots(self, window: Window, rows: Ints, tokens: Ints) -> Ints:
        return slots_in(self.tables[window], rows, tokens)


def _first_page(window: int, lengths: Ints) -> Ints:
    return np.maximum(lengths - window, 0) // PAGE_SIZE


def slots_in(table: Ints, rows: Ints, tokens: Ints) -> Ints:
    return table[rows, tokens // PAGE_SIZE] * PAGE_SIZE + tokens % PAGE_SIZE


def flatten(counts: Ints, starts: Ints) -> tuple[Ints, Ints]:
    """For runs of `counts` numbers from `starts` on, laid end to end: each number's run, and the number."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) + (starts + counts - counts.cumsum())[runs]
