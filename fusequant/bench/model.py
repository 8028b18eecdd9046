"""Full-size models with random weights, in tokens a second: against stock BF16's best mode, and the memory's limit."""

import copy
import functools
import gc
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, DeepseekV2Config, Qwen3MoeConfig

import fusequant as fq
from fusequant.bench.compare import check_close
from fusequant.bench.full_size import bandwidth, random_model, step_bytes
from fusequant.bench.timing import decode_rate, prefill_rate, step_rates
from fusequant.models.families.layers import Stock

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
QWEN3_30B: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_RECIPES = ("fp8", "nvfp4")
CHARTED = {f"{recipe} ratio": f"V2-Lite in {recipe} / stock BF16 at its best" for recipe in _RECIPES}
_NEW_TOKENS, _SHORT = 64, 128
_SAMPLING = {"do_sample": True, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}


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


def packed_v2_lite(recipe: str) -> Stock:
    """For a benchmark that times no stock model, and so needs no room for one."""
    model = random_model(DeepseekV2Config(**V2_LITE), recipe, torch.device("cuda", 0))
    check_layers(model)
    return model


def prompt_of(batch: int, length: int, device: torch.device | str = "cuda") -> torch.Tensor:
    return torch.randint(100_000, (batch, length), generator=torch.Generator().manual_seed(0)).to(device)


def stock_rates(stock: Any, prompt: torch.Tensor) -> dict[str, float]:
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


class Work(NamedTuple):
    """A decode step of `batch` sequences after `length` tokens, or the prefill of those."""

    batch: int
    length: int
    is_prefill: bool = False
    samples: bool = False

    def __str__(self) -> str:
        if self.is_prefill:
            return f"prefill of {self.length:,}"
        if self.samples:
            return f"sampling with top-p and a penalty, batch {self.batch}"
        return f"decode, batch {self.batch}" if self.length == _SHORT else f"decode after {self.length:,}"


WORKS = (
    *(Work(batch, _SHORT) for batch in (1, 2, 4, 8, 16, 32, 64, 128, 256)),
    *(Work(batch, _SHORT, samples=True) for batch in (1, 32)),
    *(Work(1, length) for length in (4096, 32768, 131072)),
    *(Work(1, length, True) for length in (_SHORT, 4096)),
)
_BESIDE_STOCK = (Work(1, _SHORT), Work(32, _SHORT), Work(1, 4096), Work(1, 4096, True))
Peers = Mapping[Work, Mapping[str, float]]


def speed(model: Any, work: Work, bytes_a_second: float) -> tuple[float, float]:
    """Tokens a second, and their percentage of what the bandwidth allows."""
    prompt = prompt_of(work.batch, work.length, model.device) % model.config.vocab_size
    if work.is_prefill:
        rate, tokens = prefill_rate(functools.partial(fq.generate, model), prompt), prompt.numel()
        read = step_bytes(model, tokens)
    else:
        rate, tokens = decode_rate(model, prompt, _NEW_TOKENS, **_SAMPLING if work.samples else {}), work.batch
        read = step_bytes(model, tokens, work.batch, work.length + _NEW_TOKENS // 2)
    return rate, 100 * rate / tokens * read / bytes_a_second


def rows_of(name: str, build: Callable[[str], Any], peers: Peers, bytes_a_second: float) -> list[dict[str, Any]]:
    """`build` makes the model in a recipe."""
    absent = dict.fromkeys(("stock, eager", "stock, compiled"))
    rows: list[dict[str, Any]] = [{"model": name, "work": str(work), **absent, **peers.get(work, {})} for work in WORKS]
    for recipe in _RECIPES:
        model = build(recipe)
        for row, work in zip(rows, WORKS, strict=True):
            rate, share = speed(model, work, bytes_a_second)
            ratio = rate / max(peers[work].values()) if work in peers else None
            row |= {recipe: rate, f"{recipe} ratio": ratio, f"{recipe}, % of {bytes_a_second / 1e9:,.0f} GB/s": share}
        del model  # the next needs its memory
    return rows


def _v2_lite_rows(bytes_a_second: float) -> list[dict[str, Any]]:
    stock = random_v2_lite()
    peers = {
        work: {"stock, eager": prefill_rate(stock.generate, prompt)} if work.is_prefill else stock_rates(stock, prompt)
        for work in _BESIDE_STOCK
        for prompt in [prompt_of(work.batch, work.length)]
    }
    return rows_of("V2-Lite", functools.partial(patched_copy, stock), peers, bytes_a_second)


def measure() -> Iterator[dict[str, Any]]:
    bytes_a_second = bandwidth(device := torch.device("cuda"))
    yield from _v2_lite_rows(bytes_a_second)
    torch.compiler.reset()  # its graphs hold the stock model
    gc.collect()
    qwen = functools.partial(random_model, Qwen3MoeConfig(**QWEN3_30B), device=device)
    yield from rows_of("Qwen3-30B-A3B", qwen, {}, bytes_a_second)
