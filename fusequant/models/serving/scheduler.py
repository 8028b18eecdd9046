"""Continuous batching, in tokens: who runs in each step, and who waits for pages."""

import bisect
import itertools
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fusequant.errors import FuseQuantError
from fusequant.kernels.formats import ceil_div
from fusequant.kernels.steps import PAGE_SIZE
from fusequant.models.checkpoints.config import context_length
from fusequant.models.families.layers import VARYING_ROPES, Stock, Unsupported, text_model
from fusequant.models.generation import engine
from fusequant.models.generation.prompts import TooLong
from fusequant.models.quantization.plan import PLAN_ATTRIBUTE
from fusequant.models.serving.module_runner import module_runner
from fusequant.models.serving.paged_runner import PagedRunner
from fusequant.models.serving.request import BadSetting, FinishReason, Logprobs, Request
from fusequant.models.serving.runner import Chunk, Limits, Runner, cache_bytes, extend_hashes
from fusequant.models.serving.sampler import Row, Sampled, Sampler
from fusequant.runtime.distributed.expert_shard import any_shard
from fusequant.runtime.distributed.ranks import Ranks

_PREFILL_TOKENS = {"cpu": 512}
_ACCELERATOR_PREFILL_TOKENS = 4096


class Token(NamedTuple):
    """Without a `token`, the request failed."""

    id: int
    token: int | None
    finish_reason: FinishReason | None
    logprobs: Logprobs | None = None
    cached_tokens: int = 0
    error: str = ""


@dataclass(eq=False)
class _Sequence:
    request: Request
    tokens: list[int]  # the prompt's, and those of the answer that the host has read
    end: int  # the most that it may have
    generator: torch.Generator | None
    hashes: list[bytes] = field(default_factory=list)
    slot: int = -1
    computed: int = 0  # tokens that are in the cache, once the launched steps have run
    published: int = 0  # pages
    unread: int = 0  # tokens that were chosen, and are still on the device
    row: int = 0  # of the latest of those, in its step
    cached_tokens: int | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def pending(self) -> int:
        return self.length - self.computed if self.length < self.end else 0

    @property
    def is_prefilling(self) -> bool:
        return self.computed < max(len(self.request.prompt), len(self.tokens) - 1)

    @property
    def owed_pages(self) -> int:
        return ceil_div(self.computed + self.pending, PAGE_SIZE) - ceil_div(self.computed, PAGE_SIZE)


class _Step(NamedTuple):
    sequences: list[_Sequence]
    sampled: Sampled


def _runner_for(model: Stock, slots: int, prefill_tokens: int) -> Runner:
    try:
        runner = engine.runner_for(text_model(model))
    except Unsupported as reason:
        if hasattr(model, PLAN_ATTRIBUTE):
            engine.fall_back(text_model(model), reason)
        return module_runner(model)
    return PagedRunner(runner, model.get_output_embeddings(), slots, prefill_tokens)


def _rope_varies(model: Stock) -> bool:
    """Such angles depend on the longest sequence in a call. V4 has a dict of kinds."""
    return any(kind in str(getattr(module, "rope_type", "")) for module in model.modules() for kind in VARYING_ROPES)


def _cache_pages(runner: Runner, tokens: int | None, most: int, ranks: Ranks | None) -> int:
    if tokens is not None:
        return ceil_div(tokens, PAGE_SIZE)
    budget = cache_bytes(runner.device) // (ranks.count if ranks and runner.device.type == "cpu" else 1)
    pages = max(1, bisect.bisect(range(1, most + 1), budget, key=runner.bytes_for))
    if ranks:  # all must make the same choices
        pages = int(ranks.reduce(torch.tensor(pages, device=ranks.device), torch.distributed.ReduceOp.MIN))
    return pages


class Scheduler:
    """First come, first served. When the cache is full the newest request gives way, and later goes on from its tokens.

    On a GPU a step is launched before the last one's tokens are read, so the host's work hides behind the device's.
    Ranks that are given the same calls make the same choices.
    """

    def __init__(self, model: Stock, stop_tokens: Collection[int], limits: Limits) -> None:
        self.stop_tokens, self.ranks = frozenset(stop_tokens), shard.ranks if (shard := any_shard(model)) else None
        self.vocabulary, window = model.config.get_text_config().vocab_size, context_length(model.config)
        self.isolates = _rope_varies(model)
        self.max_running = 1 if self.isolates else limits.max_running
        usual = limits.prefill_tokens or _PREFILL_TOKENS.get(model.device.type, _ACCELERATOR_PREFILL_TOKENS)
        self.prefill_tokens = window if self.isolates else usual
        self.runner = runner = _runner_for(model, self.max_running, self.prefill_tokens)
        most = self.max_running * (ceil_div(window, PAGE_SIZE) + 1)
        pages = min(most, _cache_pages(runner, limits.cache_tokens, most, self.ranks))
        try:
            runner.reserve(pages)
        except RuntimeError as error:  # a CPU has no class for running out of memory
            size = f"{pages * PAGE_SIZE:,} tokens ({runner.bytes_for(pages) / 1e9:.1f} GB)"
            raise FuseQuantError(f"there is no memory for a cache of {size}; lower --cache-tokens") from error
        self.max_length = min(window, pages * PAGE_SIZE)
        self.sampler = Sampler(self.max_running, self.vocabulary, runner.device)
        self.sequences: dict[int, _Sequence] = {}
        self.waiting: deque[_Sequence] = deque()
        self.running: dict[int, _Sequence] = {}  # by slot, the oldest first
        self.preemptions = 0
        self._launched: _Step | None = None
        self._halvings = 0  # of a step's size, after memory ran out

    def __str__(self) -> str:
        cache = f"a cache of {self.runner.pages * PAGE_SIZE:,} tokens"
        return f"{self.max_length:,} tokens a request; {cache}; {self.max_running} running"

    @property
    def is_idle(self) -> bool:
        return not (self.sequences or self._launched)

    def check(self, request: Request) -> None:
        """Any thread may call it. On a GPU, an id outside the embedding would take the whole CUDA context down."""
        prompt = request.prompt
        if not prompt:
            raise FuseQuantError("the prompt has no tokens")
        if len(prompt) >= self.max_length:
            raise TooLong(f"the prompt has {len(prompt)} tokens, but the limit with its answer is {self.max_length}")
        for name, tokens in (("prompt", prompt), ("logit_bias", [token for token, _ in request.params.logit_bias])):
            if wrong := [token for token in tokens if not 0 <= token < self.vocabulary]:
                raise BadSetting(name, f"token ids from 0 to {self.vocabulary - 1}", wrong[0])

    def add(self, request: Request) -> None:
        params, prompt = request.params, request.prompt
        is_seeded = params.seed is not None and params.temperature
        generator = torch.Generator(self.runner.device).manual_seed(params.seed or 0) if is_seeded else None
        end = min(len(prompt) + (params.max_tokens or self.max_length), self.max_length)
        self.sequences[request.id] = sequence = _Sequence(request, list(prompt), end, generator)
        self.waiting.append(sequence)

    def abort(self, id: int) -> None:
        """One that has finished is no error."""
        if sequence := self.sequences.pop(id, None):
            if sequence.slot < 0:
                self.waiting.remove(sequence)
            else:
                self._release(sequence)

    def _release(self, sequence: _Sequence) -> None:
        self.runner.close(sequence.slot, sequence.hashes)
        del self.running[sequence.slot]
        sequence.slot = -1

    def _preempt_newest(self) -> None:
        sequence = next(reversed(self.running.values()))
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _spare_pages(self) -> int:
        return self.runner.pages - self.runner.used_pages() - sum(each.owed_pages for each in self.running.values())

    def _is_being_computed(self, hashes: list[bytes], page: int) -> bool:
        """Whether a running request is about to fill this same page."""
        others = (other for other in self.running.values() if other.published <= page < len(other.hashes))
        return page < len(hashes) and any(other.hashes[page] == hashes[page] for other in others)

    def _admit(self) -> None:
        free = max(self.max_running >> self._halvings, 1) - len(self.running)
        for sequence in list(itertools.islice(self.waiting, max(free, 0))):
            if sequence.unread:  # just preempted
                return
            if not self.isolates:
                extend_hashes(sequence.hashes, sequence.tokens)
            slot = next(slot for slot in range(self.max_running) if slot not in self.running)
            usable = sequence.hashes[: (len(sequence.tokens) - 1) // PAGE_SIZE]  # the last token must give logits
            sequence.computed = self.runner.open(slot, usable)
            sequence.published = sequence.computed // PAGE_SIZE
            # Each running request gets a page to grow into, or the newcomer would soon be preempted.
            fits = not self.running or self._spare_pages() >= sequence.owed_pages + len(self.running)
            if not fits or self._is_being_computed(usable, sequence.published):
                self.runner.close(slot, sequence.hashes)
                if fits:
                    continue
                return
            self.waiting.remove(sequence)
            sequence.slot, self.running[slot], prompt = slot, sequence, sequence.request.prompt
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            self.sampler.start(slot, sequence.request.params, prompt, sequence.tokens[len(prompt) :])

    def _schedule(self) -> list[Chunk]:
        if self._spare_pages() >= 0:
            self._admit()
        else:
            while len(self.running) > 1 and self._spare_pages() < 0:
                self._preempt_newest()
        running = self.running.values()
        decoding = (each for each in running if each.pending and not each.is_prefilling)
        chunks = [Chunk(each.slot, [~each.row if each.unread else each.tokens[-1]], True) for each in decoding]
        if prompts := [sequence for sequence in running if sequence.is_prefilling]:
            backlog, keys = sum(each.pending for each in prompts), max(each.length for each in running)
            most = max(self.prefill_tokens >> self._halvings, 1)
            budget = self.runner.prefill_budget(most, len(chunks), backlog, keys)
            for each in prompts:
                if tokens := each.tokens[each.computed : each.computed + budget]:
                    chunks.append(Chunk(each.slot, tokens, len(tokens) == each.pending, len(each.tokens)))
                    budget -= len(tokens)
        return chunks

    def _publish(self, sequence: _Sequence) -> None:
        """A later step reads a page only after this one has written it, so it can be offered at once."""
        pages = min(sequence.computed, len(sequence.tokens)) // PAGE_SIZE
        if pages > sequence.published and not self.isolates:
            extend_hashes(sequence.hashes, sequence.tokens)
            self.runner.publish(sequence.slot, sequence.hashes[:pages], sequence.published)
            sequence.published = pages

    def _launch(self) -> _Step | None:
        if not (chunks := self._schedule()):
            return None
        slots, logits = self.runner.run(chunks, self._launched.sampled.tokens if self._launched else None)
        for chunk in chunks:
            self.running[chunk.slot].computed += len(chunk.tokens)
            self._publish(self.running[chunk.slot])
        if logits is None:
            return None
        sequences = [self.running[slot] for slot in slots]
        rows = [Row(each.slot, each.request.params, each.generator) for each in sequences]
        tokens = self.sampler(logits, rows)
        sampled = Sampled(self.ranks.broadcast(tokens) if self.ranks else tokens, logits, rows)
        for row, sequence in enumerate(sequences):
            sequence.unread, sequence.row = sequence.unread + 1, row
        return _Step(sequences, sampled)

    def _read(self, step: _Step) -> list[Token]:
        tokens = []
        for sequence, (token, logprobs) in zip(step.sequences, step.sampled.read(), strict=True):
            if (id := sequence.request.id) not in self.sequences:  # it ended while this step was under way
                continue
            sequence.tokens.append(token)
            sequence.unread -= 1
            is_full = len(sequence.tokens) == sequence.end
            reason: FinishReason | None = "stop" if token in self.stop_tokens else "length" if is_full else None
            tokens.append(Token(id, token, reason, logprobs, sequence.cached_tokens or 0))
            if reason:
                self.abort(id)
        return tokens

    def _back_off(self, cause: str) -> list[Token]:
        """After memory ran out, all start again in steps of half the size. One that fails alone has failed."""
        if len(self.running) == 1 and (self.isolates or self.prefill_tokens >> self._halvings <= PAGE_SIZE):
            id = next(iter(self.running.values())).request.id
            self.abort(id)
            return [Token(id, None, "error", error=f"out of memory, even with no other request running: {cause}")]
        while self.running:
            self._preempt_newest()
        self.runner.forget()
        self._halvings += 1
        return []

    def step(self) -> list[Token]:
        tokens: list[Token] = []
        with torch.no_grad():
            try:
                launched = self._launch()
            except RuntimeError as error:
                is_memory = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
                if self.ranks or not is_memory:  # other ranks are inside a collective
                    raise
                launched, tokens = None, self._back_off(str(error).partition("\n")[0])
        if self.runner.overlaps:
            launched, self._launched = self._launched, launched
        tokens += self._read(launched) if launched else []
        if not self.sequences:
            self._halvings = 0
        return tokens
