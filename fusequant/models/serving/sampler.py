"""Chooses a token for each row of a step, by that row's own settings, and never waits for the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusequant.models.serving.request import Logprobs, SamplingParams
from fusequant.runtime.decoder.graph_runner import CAPTURE_LOCK

_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


class Row(NamedTuple):
    slot: int
    params: SamplingParams
    generator: torch.Generator | None


def on_device(values: Sequence[object], dtype: type[np.generic], device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(values, dtype)).to(device, non_blocking=True)


class Sampled:
    """A step's tokens. They stay on the device for the next step, while a copy is on its way to the host."""

    def __init__(self, tokens: Tensor, logits: Tensor, rows: Sequence[Row]) -> None:
        self.tokens, self._counts, parts = tokens, [row.params.logprobs for row in rows], [tokens]
        if wanted := [count for count in self._counts if count is not None]:
            logprobs = logits.float().log_softmax(-1).nan_to_num_(_LEAST_LOGPROB).clamp_(min=_LEAST_LOGPROB)
            parts += [logprobs.gather(1, tokens[:, None]), *logprobs.topk(min(max(wanted), logits.shape[1]))]
        self._parts = [part.to("cpu", non_blocking=part.is_cuda) for part in parts]
        self._arrived = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def read(self) -> list[tuple[int, Logprobs | None]]:
        if self._arrived:
            self._arrived.synchronize()
        tokens, *rest = (part.tolist() for part in self._parts)
        if not rest:
            return [(token, None) for token in tokens]
        return [
            (token, None if count is None else Logprobs(token, own, list(zip(ids, values, strict=True))[:count]))
            for token, count, (own,), values, ids in zip(tokens, self._counts, *rest, strict=True)
        ]


def _truncate(scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Top-k, top-p and then min-p, as in transformers. Each is a least score, so ties stay together."""
    vocabulary, device = scores.shape[1], scores.device
    ranked = [min(each.top_k or vocabulary, vocabulary) for each in params if each.top_k or each.top_p < 1]
    if ranked:
        best = scores.topk(max(ranked))[0]
        top_k = on_device([[min(each.top_k, vocabulary)] for each in params], np.int64, device)
        least = best.gather(1, (top_k - 1).clamp(min=0)).where(top_k > 0, -math.inf)
        scores = scores.masked_fill(scores < least, -math.inf)
        if any(each.top_p < 1 for each in params):
            top_p = on_device([[each.top_p] for each in params], np.float32, device)
            reached = (best - scores.logsumexp(1, keepdim=True)).exp_().cumsum(1)
            least = best.gather(1, (reached[:, :-1] < top_p).sum(1, keepdim=True)).where(top_p < 1, -math.inf)
            scores = scores.masked_fill(scores < least, -math.inf)
    if any(each.min_p for each in params):
        least = scores.amax(1, keepdim=True) + on_device([[each.min_p] for each in params], np.float32, device).log()
        scores = scores.masked_fill(scores < least, -math.inf)
    return scores


def _draw(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """`torch.multinomial`'s own method, with a generator for each seeded row. So a seed means the same in any batch."""
    params, noise = [row.params for row in rows], torch.empty_like(scores)
    temperatures = on_device([[each.temperature] for each in params], np.float32, scores.device)
    with CAPTURE_LOCK:
        if any(row.generator is None for row in rows):
            noise.exponential_()
        for index, row in enumerate(rows):
            if row.generator is not None:
                noise[index].exponential_(generator=row.generator)
    return _truncate(scores.float() / temperatures, params).softmax(-1).div_(noise).argmax(-1)


class _History(NamedTuple):
    """[slots, vocabulary]"""

    in_prompt: Tensor
    counts: Tensor  # in the answer
    bias: Tensor


class Sampler:
    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self.device, self._shape = device, (slots, vocabulary)
        self._history: _History | None = None  # until a request has penalties

    def start(self, slot: int, params: SamplingParams, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """A request takes this slot. It has an `answer` already if it was preempted."""
        if not params.has_penalties:
            return
        if self._history is None:
            kinds = torch.bool, torch.float32, torch.float32
            self._history = _History(*(torch.zeros(self._shape, dtype=kind, device=self.device) for kind in kinds))
        size, bias = self._shape[1], np.zeros(self._shape[1], np.float32)
        for token, value in params.logit_bias:
            bias[token] = value
        in_prompt, counts = (np.bincount(np.array(tokens, np.int64), minlength=size) for tokens in (prompt, answer))
        for table, row in zip(self._history, (in_prompt > 0, counts.astype(np.float32), bias), strict=True):
            table[slot].copy_(torch.from_numpy(row), non_blocking=True)

    def _penalized(self, logits: Tensor, rows: Sequence[Row], slots: Tensor, history: _History) -> Tensor:
        """Rows without penalties read what another request left in their slot, and multiply it away."""
        settings = [
            (p.repetition_penalty, p.frequency_penalty, p.presence_penalty, p.has_penalties) for _, p, _ in rows
        ]
        repetition, frequency, presence, is_biased = on_device(settings, np.float32, self.device).T[..., None]
        in_prompt, counts, bias = (table[slots] for table in history)
        scores, in_answer = logits.float() + bias * is_biased, counts > 0
        scores = torch.where(scores < 0, scores * repetition, scores / repetition).where(in_prompt | in_answer, scores)
        return scores - frequency * counts - presence * in_answer

    def __call__(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        scores, history = logits, self._history if any(row.params.has_penalties for row in rows) else None
        if history:
            slots = on_device([row.slot for row in rows], np.int64, self.device)
            scores = self._penalized(logits, rows, slots, history)
        drawn = [index for index, row in enumerate(rows) if row.params.temperature]
        if len(drawn) == len(rows):
            tokens = _draw(scores, rows)
        else:
            tokens = scores.argmax(-1)
            if drawn:
                where = on_device(drawn, np.int64, self.device)
                tokens[where] = _draw(scores[where], [rows[index] for index in drawn])
        if history:
            history.counts[slots, tokens] += 1
        return tokens
