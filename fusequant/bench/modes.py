"""Full-size DeepSeek-V2-Lite in fp8 on its modules against stock BF16, both in transformers' own loop, at batch 1."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import fusequant as fq
from fusequant.bench.model import patched_copy, prompt_of, random_v2_lite
from fusequant.bench.timing import step_rates
from fusequant.models.reports import tensor_bytes


def _median_in_turns(models: Sequence[Any], rounds: int, rates: Callable[[Any], list[float]]) -> list[float]:
    """Each model's median rate. Taking turns spreads the host's slow spells over the models."""
    for model in models:
        rates(model)
    by_round = [[rates(model) for model in models] for _ in range(rounds)]
    return [statistics.median(rate for turn in turns for rate in turn) for turns in zip(*by_round, strict=True)]


def measure() -> list[dict[str, Any]]:
    with fq.set_decoder("modules"):
        return _rows()


def _rows() -> list[dict[str, Any]]:
    stock, prompt = random_v2_lite(), prompt_of(1, 128)
    models = stock, patched_copy(stock, "fp8")
    figures = {
        "eager decode, tokens/s": _median_in_turns(models, 21, lambda model: step_rates(model.generate, prompt, 18)),
        "compiled decode, tokens/s": _median_in_turns(
            models, 5, lambda model: step_rates(model.generate, prompt, 64, cache_implementation="static")
        ),
        "weights, GB": [tensor_bytes(model) / 1e9 for model in models],
    }
    return [
        {"figure": name, "stock": before, "fp8": after, "ratio": after / before}
        for name, (before, after) in figures.items()
    ]
