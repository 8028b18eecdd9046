"""Full-size DeepSeek-V2-Lite with random weights, through each way to call it, at batch 1 after 128 tokens."""

import copy
import functools
import statistics
import time
from collections.abc import Callable

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast, pipeline

import fusequant as fq
from fusequant.bench.model import V2_LITE, packed_v2_lite, prompt_of
from fusequant.bench.timing import wall_us
from fusequant.models.families.layers import Stock
from fusequant.models.generation import engine

_GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
_NEW_TOKENS, _CACHED, _TURN, _LONG = 256, 8192, 64, 131072


def _seconds(call: Callable[[], object]) -> float:
    return wall_us(call, [()], 3) / 1e6


def _by_hand(model: Stock, ids: Tensor, count: int) -> None:
    """It reads each token on the host, as a loop that prints or stops does."""
    cache = None
    for _ in range(count):
        out = model(ids, past_key_values=cache)
        ids, cache = out.logits[:, -1:].argmax(-1), out.past_key_values
        ids.item()


def _rates(model: Stock) -> dict[str, float]:
    """Whole calls, with their prefill and their setting up."""
    prompt, words = prompt_of(1, 128), {f"w{i}": i for i in range(V2_LITE["vocab_size"])}
    splitter = Tokenizer(models.WordLevel(words))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer, options = PreTrainedTokenizerFast(tokenizer_object=splitter), _GREEDY | {"max_new_tokens": _NEW_TOKENS}
    write = pipeline("text-generation", model, tokenizer=tokenizer, device=model.device)
    calls: dict[str, Callable[[], object]] = {
        "fq.generate, tokens/s": lambda: fq.generate(model, prompt, **options),
        "model.generate, tokens/s": lambda: model.generate(prompt, **options),
        "pipeline, tokens/s": functools.partial(write, tokenizer.decode(prompt[0]), **options),
        "a loop by hand, tokens/s": lambda: _by_hand(model, prompt, _NEW_TOKENS),
        "four beams, steps/s": lambda: model.generate(prompt, num_beams=4, **options),
    }
    return {name: _NEW_TOKENS / _seconds(call) for name, call in calls.items()}


def _second_turn(model: Stock) -> dict[str, float]:
    ids, options, times = prompt_of(1, _CACHED + _TURN), _GREEDY | {"max_new_tokens": 1}, []
    cache = model(ids[:, :_CACHED], logits_to_keep=1).past_key_values
    for _ in range(6):
        kept = copy.deepcopy(cache)
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(ids, past_key_values=kept, **options).cpu()
        times.append(time.perf_counter() - start)
    return {
        f"first token, {_TURN} after {_CACHED:,} cached, ms": 1e3 * statistics.median(times[1:]),
        "first token, reading all again, ms": 1e3 * _seconds(lambda: model.generate(ids, **options)),
    }


def _memory(model: Stock) -> dict[str, float]:
    """The first hundred calls meet every size, and the second hundred must add nothing."""
    held = []
    for call in range(200):
        model.generate(prompt_of(1 + call % 4, 1 + call % 25 * 97), max_new_tokens=2 + call % 5, **_GREEDY)
        held.append(torch.cuda.memory_allocated())
    engine.release(model.base_model)
    torch.cuda.reset_peak_memory_stats()
    weights, start = torch.cuda.memory_allocated(), time.perf_counter()
    model.generate(prompt_of(1, _LONG), max_new_tokens=2, **_GREEDY).cpu()
    seconds, config = time.perf_counter() - start, model.config
    cache = _LONG * config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim) * model.dtype.itemsize
    return {
        "growth over the last 100 of 200 mixed calls, MB": (max(held[100:]) - held[99]) / 1e6,
        f"prompt of {_LONG:,}, s": seconds,
        f"prompt of {_LONG:,}, GB beyond weights and cache": (torch.cuda.max_memory_allocated() - weights - cache)
        / 1e9,
    }


def measure() -> list[dict[str, str | float]]:
    figures = {}
    for recipe in ("fp8", "nvfp4"):
        model = packed_v2_lite(recipe)
        with fq.set_decoder("fused"):
            figures[recipe] = _rates(model) | _second_turn(model) | _memory(model)
    return [{"figure": name, **{recipe: own[name] for recipe, own in figures.items()}} for name in figures["fp8"]]
