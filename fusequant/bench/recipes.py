"""Full-size DeepSeek-V2-Lite with random weights in every recipe, through `fq.generate` at batch 1."""

import functools
from typing import Any

import torch

import fusequant as fq
from fusequant.bench.model import patched_copy, random_v2_lite
from fusequant.bench.timing import decode_rate, prefill_rate
from fusequant.models.reports import tensor_bytes
from fusequant.runtime.recipes import SCHEMES


def _row(name: str, model: Any, prompt: torch.Tensor) -> dict[str, Any]:
    return {
        "recipe": name,
        "weights, GB": tensor_bytes(model) / 1e9,
        "decode, tokens/s": decode_rate(model, prompt[:, :128], 64),
        "prefill of 4,096, tokens/s": prefill_rate(functools.partial(fq.generate, model), prompt),
    }


def measure() -> list[dict[str, Any]]:
    stock, prompt = random_v2_lite(), torch.randint(100_000, (1, 4096), device="cuda")
    return [_row(name, patched_copy(stock, name), prompt) for name in SCHEMES]
