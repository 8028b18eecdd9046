"""The paged cache: a model's pool of pages, and the block tables of a batch's sequences.

Layers that read only a window of latest tokens have pages apart from the others', which go back to the pool as the
window moves on. So pages come in groups, one for each window. Page 0 is nobody's: padding writes there.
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

    @property
    def page_rows(self) -> int:
        return ceil_div(PAGE_SIZE, self.stride)

    def row_bytes(self, dtype: torch.dtype) -> int:
        """Of all heads."""
        return self.heads * (sum(self.format.sizes) if self.format else self.width * dtype.itemsize)


def pages_for(tokens: Ints) -> Ints:
    return -(-tokens // PAGE_SIZE)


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
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._resize(window, max(int(needed), len(counts) * 3 // 2, _LEAST_PAGES))
        self._resize(window, int(needed))

    def trim(self) -> None:
        """Give back the memory after the last page in use."""
        for window, counts in self.ref_counts.items():
            with contextlib.suppress(torch.OutOfMemoryError):  # a smaller copy needs room too
                self._resize(window, int(np.flatnonzero(counts)[-1]) + 1)

    def has_free(self, count: int) -> bool:
        """Whether each group can give so many pages without growing."""
        return all(np.count_nonzero(counts) + count <= len(counts) for counts in self.ref_counts.values())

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
        self.evicts = True

    def __del__(self) -> None:
        self.pool.dropped.append(self.tables)

    def fork(self, rows: Ints | None = None) -> Self:
        rows = np.arange(len(self.lengths)) if rows is None else rows
        other = type(self)(self.pool, 0)
        other.lengths, other.least_lengths, other.evicts = self.lengths[rows], self.least_lengths[rows], self.evicts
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
        self.lengths[row] = self.least_lengths[row] = length

    def _release(self, window: Window, where: NDArray[np.bool_]) -> None:
        self.pool.count(window, self.tables[window][where], -1)
        self.tables[window][where] = 0

    def truncate(self, lengths: Ints) -> None:
        if ((lengths < self.least_lengths) & (lengths > 0)).any():
            raise FuseQuantError(
                "this cache can't be cropped so far back: its sliding windows have moved on. "
                "Call its activate_past_recording() before the tokens that you may take back"
            )
        with self.pool.locked():
            for window, table in self.tables.items():
                self._release(window, np.arange(table.shape[1]) >= pages_for(lengths)[:, None])
        self.lengths, self.least_lengths = lengths, np.minimum(self.least_lengths, lengths)

    def evict(self) -> None:
        """Give back the pages that every window has left behind."""
        for window, table in self.tables.items():
            if window is not None:
                first = np.maximum(self.lengths - window, 0) // PAGE_SIZE
                self._release(window, np.arange(table.shape[1]) < first[:, None])
                self.least_lengths = np.maximum(self.least_lengths, (first * PAGE_SIZE + window) * (first > 0))

    def reserve(self, counts: Ints) -> None:
        """Grow the pool once, for so many more tokens of each sequence."""
        if None in self.tables:
            self.pool.reserve(None, int((pages_for(self.lengths + counts) - self.lengths // PAGE_SIZE).sum()))

    def make_room(self, counts: Ints) -> None:
        """Give each sequence pages of its own for its next `counts` tokens."""
        first, ends = self.lengths // PAGE_SIZE, pages_for(self.lengths + counts) * (counts > 0)
        for window, table in self.tables.items():
            if (missing := int(ends.max()) - table.shape[1]) > 0:
                table = self.tables[window] = np.pad(table, ((0, 0), (0, missing)))
            rows, columns = flatten(np.maximum(ends - first, 0), first)
            old = table[rows, columns]
            replaced = (old == 0) | (self.pool.ref_counts[window][old] > 1)
            if replaced.any():
                old, new = old[replaced], self.pool.allocate(window, int(replaced.sum()))
                try:
                    if old.any():
                        self.pool.copy(window, old[old > 0], new[old > 0])
                except BaseException:
                    self.pool.count(window, new, -1)
                    raise
                table[rows[replaced], columns[replaced]] = new
                self.pool.count(window, old, -1)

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
        return self.tables[window][rows, tokens // PAGE_SIZE] * PAGE_SIZE + tokens % PAGE_SIZE


def flatten(counts: Ints, starts: Ints) -> tuple[Ints, Ints]:
    """For runs of `counts` numbers from `starts` on, laid end to end: each number's run, and the number."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) + (starts + counts - counts.cumsum())[runs]
