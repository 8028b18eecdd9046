"""A batch's caches, and the CUDA graph of its decode step."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.steps import Place
from fusequant.runtime.decoder.attention import Cache, Call
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.decoder.moe import THIN_TOKENS, Projector

_LEAST_SLOTS = 512
# cuDNN's would plan anew for every prompt length.
_PROMPT_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Session:
    """Kernels read the filled length on the GPU, so one graph serves every prompt that fits the caches.

    It holds no weights: each call is handed the decoder.
    """

    def __init__(self, decoder: Decoder, steps: Any, batch: int) -> None:
        self.steps, self.batch, self.slots, self.length = steps, batch, 0, 0
        self.tokens = decoder.embedding.new_zeros((batch, 1), dtype=torch.int64)
        self.place = Place(*(self.tokens.new_zeros(size, dtype=torch.int32) for size in (1, batch, 0)))
        self.caches: list[Cache] = []
        self._graph: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def reserve(self, decoder: Decoder, slots: int) -> None:
        """Grow by at least half, keeping what is filled."""
        if slots <= self.slots:
            return
        slots = -(-max(slots, self.slots * 3 // 2) // _LEAST_SLOTS) * _LEAST_SLOTS
        self._graph, self.slots, filled, self.caches = None, 0, self.caches if self.length else [], []
        self.caches = decoder.empty_caches(self.batch, slots)
        for new, old in zip(itertools.chain(*self.caches), itertools.chain(*filled), strict=False):
            new[..., : old.shape[-2], :] = old
        self.place, self.slots = self.place._replace(angles=decoder.angles(slots)), slots

    def prefill(self, decoder: Decoder, tokens: Tensor, starts: Tensor | None = None, room: int = 0) -> Tensor:
        """Start again from these prompts. `starts` counts each one's padding, and `room` the tokens to expect."""
        self.length, count = 0, tokens.shape[1]
        self.reserve(decoder, count + room)
        self.place.length.zero_()
        if starts is None:
            self.place.starts.zero_()
        else:
            self.place.starts.copy_(starts)
        with sdpa_kernel(_PROMPT_ATTENTION):
            logits = decoder(self.caches, Call(tokens, Projector(self.steps), self.place, True, starts is not None))
        self.length = count
        return logits

    def _forward(self, decoder: Decoder, side: torch.Stream | None = None) -> Tensor:
        return decoder(self.caches, Call(self.tokens, Projector(self.steps, side), self.place, False))

    def _capture(self, decoder: Decoder) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self._forward(decoder)  # sets up what can't be set up in a capture; the replay writes the same slot again
        self.place.length.sub_(1)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            return graph, self._forward(decoder, side)

    def step(self, decoder: Decoder, tokens: Tensor) -> Tensor:
        """The logits after one more token for each sequence. The next step overwrites them."""
        self.reserve(decoder, self.length + 1)
        self.tokens.copy_(tokens.view(-1, 1))
        self.length += 1
        if not self.tokens.is_cuda:
            return self._forward(decoder)
        if self._graph is None:
            self._graph = self._capture(decoder)
        self._graph[0].replay()
        return self._graph[1]


def programs_of(decoder: Decoder, steps: Any, arch: str) -> list[compiler.Program]:
    """Every kernel that a batch or prompt of any size needs, found by running the decoder with no launches."""
    with compiler.listing(arch) as programs:
        for batch in (1, THIN_TOKENS + 1):
            session = Session(decoder, steps, batch)
            session.prefill(decoder, session.tokens)
            session._forward(decoder)
    return list(dict.fromkeys(programs))
