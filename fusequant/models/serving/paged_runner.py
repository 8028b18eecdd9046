"""The scheduler's steps on the fused decoder. Requests are the rows of one `BlockTables`, and share their prefixes."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fusequant.kernels.formats import ceil_div
from fusequant.kernels.steps import PAGE_SIZE
from fusequant.models.serving.runner import Chunk
from fusequant.models.serving.sampler import on_device
from fusequant.runtime.decoder.kv_cache import BlockTables, Ints, PagePool, Window, flatten, pages_for
from fusequant.runtime.decoder.model_runner import GRAPH_TOKENS, ModelRunner, Wanted

# Up to so many steps' worth of prompts ride in the decode graph. More repay the host's time for an eager prefill.
_RIDING_STEPS = 8


class _KeptPages:
    """One group's full pages by their hash, the least recently used first. It holds a reference to each."""

    def __init__(self, pool: PagePool, window: Window) -> None:
        self.pool, self.window = pool, window
        self.pages: OrderedDict[bytes, int] = OrderedDict()

    def __del__(self) -> None:
        self.pool.dropped.append({self.window: np.array(list(self.pages.values()), np.int64)})

    def first_needed(self, pages: int) -> int:
        """Of a sequence of so many, for it to go on."""
        return 0 if self.window is None else max(pages * PAGE_SIZE - self.window, 0) // PAGE_SIZE

    def keep(self, key: bytes, page: int) -> None:
        if page and key not in self.pages:
            self.pages[key] = page
            self.pool.ref_counts[self.window][page] += 1

    def touch(self, hashes: Sequence[bytes]) -> None:
        """A full prefix is no use without its start, and a window is no use without its end."""
        for key in reversed(hashes) if self.window is None else hashes:
            if key in self.pages:
                self.pages.move_to_end(key)

    def free(self, count: int) -> None:
        """Up to so many pages that no request reads."""
        counts = self.pool.ref_counts[self.window]
        for _ in range(len(self.pages)):
            if count <= 0:
                return
            key, page = self.pages.popitem(last=False)
            if counts[page] > 1:
                self.pages[key] = page
            else:
                counts[page], count = 0, count - 1


class PagedRunner:
    def __init__(self, runner: ModelRunner, head: nn.Module, slots: int, prefill_tokens: int) -> None:
        self.runner, self.head, self.pool, self.device = runner, head, runner.pool, runner.pool.device
        self.tables, self.pages = BlockTables(self.pool, slots), 0
        self.tables.skips_pages = False  # a later prompt may part from this one at any page
        self.captures = self.overlaps = runner.graphs.captures
        self.kept = {window: _KeptPages(self.pool, window) for window in self.pool.ref_counts}
        self._slots, self._prefill_pages = slots, ceil_div(prefill_tokens, PAGE_SIZE)
        self._used: int | None = None

    def _group_pages(self, window: Window, pages: int) -> int:
        """A window's group holds twice what the running requests read. The other half keeps prefixes."""
        if window is None:
            return pages
        return min(pages, 2 * (self._slots * (ceil_div(window, PAGE_SIZE) + 2) + self._prefill_pages))

    def bytes_for(self, pages: int) -> int:
        specs = (spec for layer in self.pool.specs for spec in layer)
        return sum(self._group_pages(s.window, pages) * s.page_rows * s.row_bytes(self.pool.dtype) for s in specs)

    def reserve(self, pages: int) -> None:
        """All at once, since growth would cost the graphs. `extend` asks for a spare page for each sequence."""
        self.pages = pages
        with self.pool.locked():
            for window in self.kept:
                self.pool.reserve(window, self._group_pages(window, pages) + self._slots)

    def used_pages(self) -> int:
        if self._used is None and None in self.kept:
            is_used = np.zeros(len(self.pool.ref_counts[None]), bool)
            is_used[self.tables.tables[None]] = True
            self._used = int(np.count_nonzero(is_used[1:]))
        return int(pages_for(self.tables.lengths).sum()) if self._used is None else self._used

    def _known_pages(self, hashes: Sequence[bytes]) -> int:
        """The longest prefix of which every group has the pages that it will read."""
        known, runs = 0, dict.fromkeys(self.kept.values(), 0)
        for count, key in enumerate(hashes, 1):
            runs = {kept: (run + 1) * (key in kept.pages) for kept, run in runs.items()}
            if all(run >= count - kept.first_needed(count) for kept, run in runs.items()):
                known = count
            elif None in self.kept and not runs[self.kept[None]]:
                break
        return known

    def open(self, slot: int, hashes: Sequence[bytes]) -> int:
        count, self._used = self._known_pages(hashes), None
        pages = {
            w: [kept.pages[key] for key in hashes[kept.first_needed(count) : count]] for w, kept in self.kept.items()
        }
        with self.pool.lock:
            self.tables.assign(slot, count * PAGE_SIZE, pages)
        return count * PAGE_SIZE

    def publish(self, slot: int, hashes: Sequence[bytes], first: int) -> None:
        with self.pool.lock:
            for window, kept in self.kept.items():
                for key, page in zip(hashes[first:], self.tables.tables[window][slot, first:].tolist(), strict=False):
                    kept.keep(key, page)

    def close(self, slot: int, hashes: Sequence[bytes]) -> None:
        self.open(slot, ())
        for kept in self.kept.values():
            kept.touch(hashes)

    def forget(self) -> None:
        with self.pool.lock:
            for kept in self.kept.values():
                kept.free(len(kept.pages))

    def prefill_budget(self, most: int, decoding: int, backlog: int, keys: int) -> int:
        """A decode step reads most weights anyway, so a few prompt tokens in its graph cost little."""
        room = min(GRAPH_TOKENS - decoding, most)
        rides = self.captures and decoding and backlog <= _RIDING_STEPS * room
        return room if rides and self.runner.takes_graph(decoding + min(room, backlog), keys) else most

    def _free_pages_for(self, counts: Ints) -> None:
        lengths = self.tables.lengths
        if not (new := int((pages_for(lengths + counts) - pages_for(lengths)).sum())):
            return
        self._used = None
        with self.pool.lock:
            self.tables.evict()
            for window, kept in self.kept.items():
                taken = int(np.count_nonzero(self.pool.ref_counts[window])) - 1
                kept.free(taken + new - self._group_pages(window, self.pages))

    def _inputs(self, chunks: Sequence[Chunk], previous: Tensor | None) -> Tensor:
        ids = list(itertools.chain.from_iterable(chunk.tokens for chunk in chunks))
        if previous is not None and ids == list(range(-1, ~len(previous), -1)):  # nobody came or went
            return previous
        inputs = on_device(ids, np.int64, self.device)
        if previous is None or min(ids) >= 0:
            return inputs
        return inputs.where(inputs >= 0, previous[(~inputs).clamp_(min=0)])

    def _hidden(self, chunks: Sequence[Chunk], previous: Tensor | None, as_prefill: bool) -> Tensor:
        """A row for each chunk."""
        counts = np.zeros(self._slots, np.int64)
        counts[[chunk.slot for chunk in chunks]] = [len(chunk.tokens) for chunk in chunks]
        self._free_pages_for(counts)
        inputs, positions = self._inputs(chunks, previous), flatten(counts, self.tables.lengths)[1]
        return self.runner.extend(self.tables, inputs, counts, positions, Wanted(True, as_prefill=as_prefill))[0]

    def _takes_graph(self, chunks: Sequence[Chunk]) -> bool:
        keys = max(int(self.tables.lengths[chunk.slot]) + len(chunk.tokens) for chunk in chunks)
        return self.runner.takes_graph(sum(len(chunk.tokens) for chunk in chunks), keys)

    def _calls(self, chunks: Sequence[Chunk]) -> list[tuple[list[Chunk], bool]]:
        """Each with whether it must be a prefill. Decoding requests stay out of one, which would gather their keys."""
        steps, prompts = [[c for c in chunks if not c.prompt_tokens]], [c for c in chunks if c.prompt_tokens]
        if self.captures:
            is_one = not prompts or self._takes_graph(chunks)
            return [(list(chunks), False)] if is_one else [(steps[0], False), (prompts, False)]
        # The two forms round differently. With no graph to gain, a prompt takes the one that it would take alone.
        long = []
        for chunk in prompts:
            if not self.runner.takes_graph(chunk.prompt_tokens, chunk.prompt_tokens):
                long.append(chunk)
            elif self._takes_graph([*steps[-1], chunk]):
                steps[-1].append(chunk)
            else:
                steps.append([chunk])
        return [*((step, False) for step in steps), (long, True)]

    def run(self, chunks: Sequence[Chunk], previous: Tensor | None) -> tuple[list[int], Tensor | None]:
        calls = [(sorted(call), as_prefill) for call, as_prefill in self._calls(chunks) if call]
        states = [self._hidden(call, previous, as_prefill) for call, as_prefill in calls]
        chunks = [chunk for call, _ in calls for chunk in call]
        hidden = states[0] if len(states) == 1 else torch.cat(states)
        if not (rows := [row for row, chunk in enumerate(chunks) if chunk.is_last]):
            return [], None
        if len(rows) < len(chunks):
            hidden = hidden[on_device(rows, np.int64, self.device)]
        return [chunks[row].slot for row in rows], self.runner.logits(hidden, self.head)
