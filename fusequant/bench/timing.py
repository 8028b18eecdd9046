"""Clocks for the benchmarks."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria

import fusequant as fq

Inputs = Sequence[Sequence[Any]]


def copies(nbytes: int) -> int:
    """How many sets of inputs it takes to overflow the L2 cache several times."""
    return max(4, min(64, 400_000_000 // nbytes + 1))


def graph_us(function: Callable[..., Any], inputs: Inputs, repeats: int = 15) -> float:
    """Median GPU time of a call, replayed from a CUDA graph that makes one call for each set of inputs."""
    function(*inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [function(*arguments) for arguments in inputs]  # held, so that each call writes memory of its own
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / len(results)


def wall_us(function: Callable[..., Any], inputs: Inputs, repeats: int = 7) -> float:
    """Median wall time of an eager call, made back to back. For a tiny input that is the host's time."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for arguments in inputs:
            function(*arguments)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / len(inputs))
    return statistics.median(times[1:])


class _Clock(StoppingCriteria):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> Any:
        input_ids[0, -1].item()
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def step_rates(model: Any, prompt: Tensor, tokens: int, **options: Any) -> list[float]:
    """Greedy tokens a second, for each step after the first few."""
    clock, skipped = _Clock(), 4
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    fq.generate(model, prompt, attention_mask=torch.ones_like(prompt), stopping_criteria=[clock], **options)
    return [1 / (later - earlier) for earlier, later in itertools.pairwise(clock.times[skipped:])]


def decode_rate(model: Any, prompt: Tensor, tokens: int) -> float:
    return statistics.median(step_rates(model, prompt, tokens))
