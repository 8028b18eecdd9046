"""Full-size DeepSeek-V2-Lite with random weights, at batch 1 after a 128-token prompt, against stock BF16."""

import copy
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV2Config

import fusequant as fq
from fusequant.bench.comparing import check_close
from fusequant.bench.timing import step_rates, wall_us
from fusequant.models.reports import tensor_bytes

V2_LITE: dict[str, Any] = {
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 8192,
}


def random_v2_lite() -> Any:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(DeepseekV2Config(**V2_LITE), dtype=torch.bfloat16).eval()


def _in_turns(models: Sequence[Any], rounds: int, rates: Callable[[Any], list[float]]) -> list[list[float]]:
    """All of each model's rates. Taking turns spreads the host's slow spells over the models."""
    for model in models:
        rates(model)
    by_round = [[rates(model) for model in models] for _ in range(rounds)]
    return [[rate for turn in turns for rate in turn] for turns in zip(*by_round, strict=True)]


def speeds(models: Sequence[Any]) -> dict[str, list[float]]:
    prompt = torch.randint(100_000, (1, 4096), device="cuda")
    short = prompt[:, :128]
    measured = {
        "eager decode": _in_turns(models, 21, lambda model: step_rates(model, short, 16)),
        # With a static cache, transformers compiles the decode step and replays it as a CUDA graph.
        "compiled decode": _in_turns(
            models, 5, lambda model: step_rates(model, short, 64, cache_implementation="static")
        ),
        "prefill of 4,096": _in_turns(
            models, 9, lambda model: [4096e6 / wall_us(lambda: model(prompt, logits_to_keep=1), [()], 1)]
        ),
    }
    # On a shared host the median follows the neighbours' load, and the best step shows the code's own cost.
    return {
        f"{name}, {label} tokens/s": [summary(rates) for rates in by_model]
        for name, by_model in measured.items()
        for label, summary in (("median", statistics.median), ("best", max))
    }


def _check_layers(model: Any) -> None:
    """Layer by layer: through 27 random layers, one flipped route would swamp any error of a kernel's."""
    hidden = torch.randn(1, 9, V2_LITE["hidden_size"], device="cuda", dtype=torch.bfloat16)
    for layer in model.model.layers[:2]:
        for module in (layer.mlp, layer.self_attn.kv_a_proj_with_mqa):
            with fq.set_backend("reference"):
                expected = module(hidden)
            check_close(type(module).__name__, module(hidden), expected, 0.01)


def patched_copy(stock: Any, recipe: str) -> Any:
    """Until it is patched the copy shares the weights, so that both models fit one card."""
    model = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    with fq.set_backend("hopper"):
        fq.patch(model, recipe)
    _check_layers(model)
    return model


def measure() -> list[dict[str, Any]]:
    stock = random_v2_lite()
    ours = patched_copy(stock, "fp8")
    figures = speeds([stock, ours]) | {"weights, GB": [tensor_bytes(model) / 1e9 for model in (stock, ours)]}
    return [
        {"figure": name, "stock": before, "fp8": after, "ratio": after / before}
        for name, (before, after) in figures.items()
    ]
