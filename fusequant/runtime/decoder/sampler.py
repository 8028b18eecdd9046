"""From a step's logits to its tokens, and to whether each sequence has ended. A GPU replays that as one graph.

The shapes are fixed, nothing is read on the host, and the random numbers are drawn before the replay.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels.cuda import sampling
from fusequant.kernels.forcing import say_once
from fusequant.runtime.decoder.graph_runner import CAPTURE_LOCK, capturing
from fusequant.runtime.decoder.kv_cache import PagePool
from fusequant.runtime.decoder.pieces import Replayable

_MOST_GRAPHED = 1 << 21  # logits. A graph keeps its working memory, and longer kernels hide their launches anyway.
_MOST_IDLE = 8
_FAILED: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators may still point to them


class Settings(NamedTuple):
    """transformers' usual processors, in its order. None leaves one out."""

    penalty: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


_NEUTRAL = Settings(1.0, 1.0, 0, -1.0, 0.0)  # as the kernels read them


class Form(NamedTuple):
    """All that a graph depends on. The settings other than `top_k` are its inputs, so only their presence counts."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    present: tuple[bool, ...]
    top_k: int | None
    samples: bool
    pads: bool

    @classmethod
    def of(cls, logits: Tensor, settings: Settings, samples: bool, pads: bool) -> "Form":
        top_k = settings.top_k if (settings.top_k or math.inf) < logits.shape[1] else None
        present = tuple(value is not None for value in settings)
        return cls(logits.shape, logits.dtype, logits.device, present, top_k, samples, pads)


def _past_top_p(scores: Tensor, best: Tensor, mass: Tensor) -> Tensor:
    """The tokens that have `mass` or more ahead of them. Scores are at most 0, and `best` has the highest, in order.

    BF16 logits often tie. As in transformers' sort, the higher id then comes first.
    """
    weights = best.exp()
    least = best.gather(1, (weights.cumsum(1)[:, :-1] < mass).sum(1, keepdim=True))
    room = (mass - (weights * (best > least)).sum(1, keepdim=True)) / least.exp()
    counted = (ties := scores == least).cumsum(1, dtype=torch.int32)
    return (scores < least) | (ties & (counted[:, -1:] - counted >= room.clamp(min=1)))


def weights_of(scores: Tensor, top_k: int | None, top_p: Tensor | None, min_p: Tensor | None) -> Tensor:
    """Each token's probability over the likeliest one's. After top-k, top-p needs no sort of the vocabulary."""
    best = scores.topk(top_k)[0] if top_k else None if top_p is None else scores.sort(descending=True)[0]
    top = scores.amax(1, keepdim=True) if best is None else best[:, :1]
    weights = (shifted := scores - top).exp()
    if best is not None and top_k:
        weights.masked_fill_(scores < best[:, -1:], 0)
    if best is not None and top_p is not None:
        weights.masked_fill_(_past_top_p(shifted, best - top, top_p * weights.sum(1, keepdim=True)), 0)
    return weights if min_p is None else weights.masked_fill_(weights < min_p, 0)


def _cuda_graph(step: Callable[[], object], device: torch.device) -> Replayable:
    with CAPTURE_LOCK, torch.cuda.stream(torch.cuda.Stream(device)):
        graph, memory = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            with capturing(graph, memory):
                step()
        except RuntimeError:
            # PyTorch may have left its allocator and its generator in the capture. One that ends frees the generator.
            _FAILED.append(graph)
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(device.index, memory)
            with capturing(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()):
                torch.zeros(1, device=device)
            raise
    return graph


# By the device's type. A CPU is faster without a graph, whose replay would copy each result.
GRAPHS: dict[str, Callable[[Callable[[], object], torch.device], Replayable] | None] = {
    "cuda": _cuda_graph,
    "cpu": None,
}


class Sampler:
    """Holds one call's state. The rows of `report` are the tokens, 1 where a sequence goes on, and 1 where its scores
    were no distribution."""

    def __init__(self, form: Form, has_kernels: bool = False) -> None:
        new, (batch, vocabulary) = functools.partial(torch.zeros, device=form.device), form.shape
        self.form, self.numbers = form, new(len(form.present), dtype=torch.float32)
        self.seen = new(form.shape if Settings(*form.present).penalty else 0, dtype=torch.bool)
        # A GPU draws other numbers in FP64, which a processor may give.
        self.noise = new(form.shape if form.samples else 0, dtype=torch.promote_types(form.dtype, torch.float32))
        self.is_end, self.padding = new(vocabulary, dtype=torch.bool), new(batch, dtype=torch.int64)
        self.report = new((3, batch), dtype=torch.int64)
        self.graph: tuple[Replayable, Tensor] | None = None
        self.has_kernels = has_kernels

    def start(self, settings: Settings, seen: Tensor | None, ends: list[Tensor], padding: Tensor | None) -> None:
        """`seen` marks the tokens that have the penalty already, and `ends` list the ids that end a sequence."""
        given = zip(settings, self.form.present, _NEUTRAL, strict=True)
        numbers = [(value or 0) if is_present else neutral for value, is_present, neutral in given]
        self.numbers.copy_(torch.tensor(numbers, dtype=torch.float32, device="cpu"), non_blocking=True)
        self.report[1].fill_(1)
        self.is_end.zero_()
        for ids in ends:
            self.is_end |= torch.isin(torch.arange(len(self.is_end), device=self.form.device), ids.to(self.form.device))
        if seen is not None:
            self.seen.copy_(seen)
        if padding is not None:
            self.padding.copy_(padding)

    def _choose(self, logits: Tensor) -> None:
        if self.has_kernels:
            state = sampling.State(self.numbers, self.seen, self.noise, self.is_end, self.padding, self.report)
            sampling.choose(logits, state, self.form.top_k, self.form.pads)
            return
        form, (tokens, goes_on, is_broken) = self.form, self.report
        given = zip(self.numbers, form.present, strict=True)
        penalty, temperature, _, top_p, min_p = (number if is_present else None for number, is_present in given)
        scores = logits.float() if form.samples or any(form.present) else logits
        if penalty is not None:
            scores = torch.where(scores < 0, scores * penalty, scores / penalty).where(self.seen, scores)
        if temperature is not None:
            scores = scores / temperature
        if form.samples:
            # As `torch.multinomial` does it, so that a seed means the same.
            winning, chosen = weights_of(scores, form.top_k, top_p, min_p).div_(self.noise).max(1)
            is_broken.copy_(~(winning > 0))
        else:
            chosen = scores.argmax(1)
        if penalty is not None:
            self.seen.scatter_(1, chosen[:, None], True)
        tokens.copy_(chosen.where(goes_on != 0, self.padding) if form.pads else chosen)
        goes_on.masked_fill_(self.is_end.gather(0, chosen), 0)

    def _rehearse(self, run: Callable[[], None], logits: Tensor, turn: int) -> Tensor:
        """On made-up numbers, which take none from the caller's generator."""
        wave = torch.arange(turn, turn + logits.numel(), dtype=torch.float32, device=logits.device).view_as(logits)
        logits.copy_(wave.sin() * 4)
        self.start(Settings(1.5, 0.7, None, 0.9, 0.1), wave.cos() > 0 if self.seen.numel() else None, [], None)
        if self.form.samples:
            self.noise.copy_(wave % 97 + 1)
        run()
        return self.report.clone()

    def rehearsals(self) -> list[Tensor]:
        logits = torch.zeros(self.form.shape, dtype=self.form.dtype, device=self.form.device)
        return [self._rehearse(functools.partial(self._choose, logits), logits, turn) for turn in (1, 2)]

    def capture(self, record: Callable[[Callable[[], object], torch.device], Replayable]) -> None:
        """The eager runs also set up what a capture can't."""
        logits = torch.zeros(self.form.shape, dtype=self.form.dtype, device=self.form.device)
        expected = self.rehearsals()
        graph = record(functools.partial(self._choose, logits), self.form.device)
        with CAPTURE_LOCK:
            replayed = [self._rehearse(graph.replay, logits, turn) for turn in (1, 2)]
        if not all(map(torch.equal, replayed, expected)):
            raise RuntimeError("its replay chose other tokens than an eager run")
        self.graph = graph, logits

    def __call__(self, logits: Tensor) -> Tensor:
        """Gives `report`, which the next call overwrites."""
        with CAPTURE_LOCK:
            if self.form.samples:
                self.noise.exponential_()
            if self.graph:
                self.graph[1].copy_(logits)
                self.graph[0].replay()
        if not self.graph:
            self._choose(logits)
        return self.report


class Samplers:
    """Keeps the graphs between calls. A call has its sampler to itself, so threads share no state."""

    def __init__(self, pool: PagePool, has_kernels: bool = False) -> None:
        self.pool, self.has_kernels, self.has_failed = pool, has_kernels, False
        self._checked: set[Form] = set()
        self._idle: list[Sampler] = []
        self._lock = threading.Lock()

    def _takes_kernels(self, form: Form) -> bool:
        """At first use they are compared with PyTorch's operators, on two rows."""
        if not (self.has_kernels and form.device.type == "cuda" and form.dtype in sampling.DTYPES):
            return False
        if (small := form._replace(shape=(2, form.shape[1]))) not in self._checked:
            try:
                if not all(map(torch.equal, Sampler(small, True).rehearsals(), Sampler(small).rehearsals())):
                    raise RuntimeError("they chose other tokens")
                self._checked.add(small)
            except (RuntimeError, FuseQuantError) as error:
                self.has_kernels, cause = False, str(error).partition("\n")[0]
                say_once(f"samples with PyTorch's operators, since its own kernels failed: {cause}")
        return self.has_kernels

    def take(self, form: Form) -> Sampler | None:
        """None on a device that isn't listed, and from the first failed capture on."""
        if self.has_failed or form.device.type not in GRAPHS:
            return None
        with self._lock:
            if found := next((sampler for sampler in self._idle if sampler.form == form), None):
                self._idle.remove(found)
                return found
        with self.pool.locked():
            sampler, record = Sampler(form, self._takes_kernels(form)), GRAPHS[form.device.type]
            try:
                if record and math.prod(form.shape) <= _MOST_GRAPHED:
                    sampler.capture(record)
            except RuntimeError as error:
                self.has_failed, cause = True, str(error).partition("\n")[0]
                say_once(f"chooses tokens with transformers' processors, since its own graph for that failed: {cause}")
        return None if self.has_failed else sampler

    def give_back(self, sampler: Sampler) -> None:
        """Once the device has finished with it."""
        if sampler.graph:
            with self._lock:
                self._idle = [*self._idle, sampler][-_MOST_IDLE:]
