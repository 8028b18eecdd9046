"""Full-size DeepSeek-V2-Lite with random weights, in tokens a second: `fq.generate` against stock BF16's best mode."""

import copy
import functools
import statistics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV2Config

import fusequant as fq
from fusequant.bench.compare import check_close
from fusequant.bench.timing import decode_rate, prefill_rate, step_rates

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
# The batch, and each prompt's length.
DECODES = {"decode, batch 1": (1, 128), "decode, batch 32": (32, 128), "decode after 4,096": (1, 4096)}
CHARTED = {f"{recipe} ratio": f"V2-Lite in {recipe} / stock BF16 at its best" for recipe in ("fp8", "nvfp4")}
_NEW_TOKENS = 64


def random_v2_lite() -> Any:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(DeepseekV2Config(**V2_LITE), dtype=torch.bfloat16).eval()


def check_layers(model: Any) -> None:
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
    check_layers(model)
    return model


def prompt_of(batch: int, length: int) -> torch.Tensor:
    return torch.randint(100_000, (batch, length), generator=torch.Generator().manual_seed(0)).cuda()


def stock_rates(stock: Any, prompt: torch.Tensor) -> dict[str, float | None]:
    """With a static cache, transformers compiles the decode step and replays it as a CUDA graph."""
    torch.compiler.reset()  # or a second shape would get slower code, for dynamic shapes
    for kept in ("_compiled_call", "_cache"):
        vars(stock).pop(kept, None)
    step_rates(stock.generate, prompt, _NEW_TOKENS, cache_implementation="static")
    step_rates(stock.generate, prompt, 24)  # attention may plan anew for each length that it meets
    return {
        "stock, eager": statistics.median(step_rates(stock.generate, prompt, 24)),
        "stock, compiled": statistics.median(
            step_rates(stock.generate, prompt, _NEW_TOKENS, cache_implementation="static")
        ),
    }


def measure() -> list[dict[str, Any]]:
    stock, long = random_v2_lite(), prompt_of(1, 4096)
    rows: list[dict[str, Any]] = [
        {"work": name, **stock_rates(stock, prompt_of(*shape))} for name, shape in DECODES.items()
    ]
    rows.append(
        {"work": "prefill of 4,096", "stock, eager": prefill_rate(stock.generate, long), "stock, compiled": None}
    )
    for recipe in ("fp8", "nvfp4"):
        ours = patched_copy(stock, recipe)
        rates = [decode_rate(ours, prompt_of(*shape), _NEW_TOKENS) for shape in DECODES.values()]
        for row, rate in zip(rows, (*rates, prefill_rate(functools.partial(fq.generate, ours), long)), strict=True):
            row |= {recipe: rate, f"{recipe} ratio": rate / max(row["stock, eager"], row["stock, compiled"] or 0)}
    return rows
