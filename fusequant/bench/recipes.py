"""Full-size DeepSeek-V2-Lite with random weights in every recipe, eager and at batch 1."""

from typing import Any

import torch

from fusequant.bench.model import patched_copy, random_v2_lite
from fusequant.bench.timing import decode_rate, wall_us
from fusequant.models.reports import tensor_bytes
from fusequant.runtime.recipes import SCHEMES


def _row(name: str, model: Any, prompt: torch.Tensor) -> dict[str, Any]:
    return {
        "recipe": name,
        "weights, GB": tensor_bytes(model) / 1e9,
        "decode, tokens/s": max(decode_rate(model, prompt[:, :128], 20) for _ in range(3)),
        "prefill of 4,096, tokens/s": 4096e6 / wall_us(lambda: model(prompt, logits_to_keep=1), [()], 3),
    }


def measure() -> list[dict[str, Any]]:
    stock, prompt = random_v2_lite(), torch.randint(100_000, (1, 4096), device="cuda")
    return [_row("stock BF16", stock, prompt), *(_row(name, patched_copy(stock, name), prompt) for name in SCHEMES)]
