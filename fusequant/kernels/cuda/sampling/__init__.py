"""The launcher of the sampler's kernels. `runtime.decoder.sampler` defines their result."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels.cuda.jit.compiler import KernelId, launch
from fusequant.kernels.formats import ceil_div

DTYPES = torch.bfloat16, torch.float16, torch.float32
WARPS = 32  # that choose a token
_GROUP = 128


class State(NamedTuple):
    """What a sampler keeps between steps. `seen` is empty without a penalty, and `noise` for a greedy choice."""

    numbers: Tensor
    seen: Tensor
    noise: Tensor
    is_end: Tensor
    padding: Tensor
    report: Tensor


def kernel_ids(dtype: torch.dtype) -> list[KernelId]:
    return [("cuda.sampling.choice:rank_logits", dtype), ("cuda.sampling.choice:choose_tokens", WARPS)]


def choose(logits: Tensor, state: State, top_k: int | None, pads: bool) -> None:
    (rows, count), is_end = logits.shape, state.is_end.view(torch.uint8)
    peaks = logits.new_empty((rows, ceil_div(count, _GROUP)), dtype=torch.uint32)
    keys, penalizes, samples = peaks.new_empty(rows, peaks.shape[1] * _GROUP), state.seen.ndim > 1, state.noise.ndim > 1
    # What is absent is never read, so any tensor of its type stands in for it.
    seen = state.seen.view(torch.uint8) if penalizes else is_end[None]
    noise = state.noise if samples else state.numbers[None]
    ranking, choosing = kernel_ids(logits.dtype)
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    launch(ranking, logits, seen, state.numbers, keys, peaks, int(penalizes))
    launch(
        choosing, keys, peaks, noise, state.numbers, seen, is_end, state.padding, state.report,
        top_k or 0, int(samples), int(penalizes), int(pads),
    )  # fmt: skip
