"""Full-size DeepSeek-V2-Lite with random weights in every recipe, through `fq.generate` at batch 1."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import fusequant as fq
from fusequant.bench.model import packed_v2_lite
from fusequant.bench.timing import decode_rate, prefill_rate
from fusequant.models.reports import tensor_bytes
from fusequant.runtime.recipes import SCHEMES

_DECODE = "decode, tokens/s"
# The recipe of as many bits that each should keep up with, and the least ratio of their decode rates.
_TARGETS = {"fp8-channel": ("fp8", 0.95), "int8": ("fp8", 0.95), "int4": ("nvfp4", 1.0)}


def _row(name: str, model: Any, prompt: torch.Tensor) -> dict[str, Any]:
    return {
        "recipe": name,
        "weights, GB": tensor_bytes(model) / 1e9,
        _DECODE: decode_rate(model, prompt[:, :128], 64),
        "prefill of 4,096, tokens/s": prefill_rate(functools.partial(fq.generate, model), prompt),
    }


def measure() -> Iterator[dict[str, Any]]:
    prompt, rates = torch.randint(100_000, (1, 4096), device="cuda"), {}
    for name in sorted(SCHEMES, key=_TARGETS.__contains__):
        row, (other, least) = _row(name, packed_v2_lite(name), prompt), _TARGETS.get(name, (None, None))
        rates[name] = row[_DECODE]
        yield row | {"against": other, "decode ratio": other and rates[name] / rates[other], "target": least}
