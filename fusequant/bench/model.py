"""Full-size DeepSeek-V2-Lite with random weights, at batch 1 after a 128-token prompt, against stock BF16."""

import copy
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV2Config

import fusequant as fq
from fusequant.bench.comparing import check_close
from fusequant.bench.timing import decode_rate, wall_us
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


def _in_turns(models: Sequence[Any], rounds: int, rate: Callable[[Any], float]) -> list[float]:
    """Each model's median. Taking turns spreads the host's slow spells over all of them."""
    for model in models:
        rate(model)
    by_round = [[rate(model) for model in models] for _ in range(rounds)]
    return [statistics.median(rates) for rates in zip(*by_round, strict=True)]


def speeds(models: Sequence[Any]) -> dict[str, list[float]]:
    prompt = torch.randint(100_000, (1, 4096), device="cuda")
    short = prompt[:, :128]
    return {
        "eager decode, tokens/s": _in_turns(models, 21, lambda model: decode_rate(model, short, 10)),
        # With a static cache, transformers compiles the decode step and replays it as a CUDA graph.
        "compiled decode, tokens/s": _in_turns(
            models, 5, lambda model: decode_rate(model, short, 64, cache_implementation="static")
        ),
        "prefill of 4,096, tokens/s": _in_turns(
            models, 3, lambda model: 4096e6 / wall_us(lambda: model(prompt, logits_to_keep=1), [()], 3)
        ),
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
