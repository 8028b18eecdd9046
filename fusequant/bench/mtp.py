"""Drafts of a prediction layer: what a small model trained here accepts, and what a check costs over a plain step."""

import functools
import itertools
import random
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, DeepseekV3Config

import fusequant as fq
from fusequant.bench.full_size import bandwidth, random_model, step_bytes
from fusequant.bench.timing import best_in_turns, wall_us
from fusequant.models.families import prediction
from fusequant.models.families.layers import Stock
from fusequant.models.generation import drafts, engine
from fusequant.runtime.decoder.kv_cache import BlockTables, flatten
from fusequant.runtime.decoder.model_runner import ModelRunner, Wanted

Row = dict[str, str | float | None]
_SMALL = {
    **{"vocab_size": 32, "hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64},
    **{"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_attention_heads": 2, "num_key_value_heads": 2},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "q_lora_rank": None},
    **{"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32, "eos_token_id": None},
}
_WORDS, _LETTERS, _LENGTH = 16, 12, 48
_STEPS, _BATCH = 150, 8
_V3_LAYERS = 4  # with the prediction layer, 62 GB in FP8
_BATCHES, _CACHED, _NEW_TOKENS = (1, 8, 32), 128, 38


def text(count: int, seed: int = 0) -> Tensor:
    """Windows of made-up words, each mostly followed by the next. Few letters, so one alone says little of another."""
    spelling, order = random.Random(0), random.Random(seed)
    words = [[*spelling.choices(range(1, _LETTERS + 1), k=spelling.randint(3, 6)), 0] for _ in range(_WORDS)]
    letters, word = list[int](), 0
    while len(letters) < count * _LENGTH:
        letters += words[word := (word + 1) % _WORDS if order.random() < 0.9 else order.randrange(_WORDS)]
    return torch.tensor(letters[: count * _LENGTH]).view(count, _LENGTH)


def _loss(model: Stock, ids: Tensor) -> Tensor:
    """Of the next token, and of the prediction layer's guess at the one after."""
    base, layer = model.model, model.model.layers[-1]
    hidden = base(ids[:, :-2], use_cache=False).last_hidden_state
    fused = layer.eh_proj(torch.cat([layer.enorm(base.embed_tokens(ids[:, 1:-1])), layer.hnorm(hidden)], 2))
    ahead = prediction.as_base_model(base, layer)[1](inputs_embeds=fused, use_cache=False).last_hidden_state
    logits, labels = model.lm_head(torch.cat([hidden, ahead])), torch.cat([ids[:, 1:-1], ids[:, 2:]])
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@torch.enable_grad()
def trained() -> Stock:
    """A stock DeepSeek-V3 with a prediction layer, in FP32 on the CPU."""
    model = AutoModelForCausalLM.from_config(DeepseekV3Config.from_dict(_SMALL), experts_implementation="eager")
    prediction.attach(model, 1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=_STEPS)
    for ids in text(_STEPS * _BATCH).split(_BATCH):
        _loss(model, ids).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


def _step_us(runner: ModelRunner, head: torch.nn.Module, inputs: Tensor) -> float:
    """Of a step and its head, for each of `inputs` [repeats, batch, tokens, ...] after the same cached tokens.

    Those are zeros. What a fresh page holds, or a text that all tokens share, would send them to the same experts.
    """
    batch, count = inputs.shape[1:3]
    tables, counts = BlockTables(runner.pool, batch), np.full(batch, count)
    with runner.pool.locked():
        tables.make_room(counts + _CACHED)
        for cache in itertools.chain(*runner.pool.layers):
            cache.zero_()

    def step(given: Tensor) -> None:
        tables.lengths = np.full(batch, _CACHED)
        (hidden,) = runner.extend(tables, given, counts, flatten(counts, tables.lengths)[1], Wanted(as_decode=True))
        runner.logits(hidden[::count] if given.is_floating_point() else hidden, head)

    return wall_us(step, [(given.flatten(0, 1),) for given in inputs])


@functools.cache
def _ceiling(device: torch.device) -> float:
    return bandwidth(device) if device.type == "cuda" else bandwidth(device, 1 << 27)


def costs(model: Stock, batch: int) -> Row:
    """A second token adds no bytes but its experts'. So one column is a step and the time to read those."""
    runner = engine.runner_for(model.model)
    drafter, ids = drafts.prediction_runner(model.model, runner), torch.randint(model.config.vocab_size, (8, batch, 2))
    rows = torch.randn(*ids.shape, drafter.decoder.embedding.shape[1], dtype=model.dtype)
    steps = {"step": (runner, ids[..., :1]), "check": (runner, ids), "draft": (drafter, rows)}
    times = best_in_turns(
        {
            name: functools.partial(_step_us, own, model.lm_head, inputs.to(model.device).contiguous())
            for name, (own, inputs) in steps.items()
        }
    )
    step, check = (step_bytes(model, tokens * batch, batch, _CACHED) for tokens in (1, 2))
    return {
        "step, µs": times["step"],
        "check / step": times["check"] / times["step"],
        "its bytes / step's": check / step,
        "by more experts alone": 1 + 1e6 * (check - step) / _ceiling(model.device) / times["step"],
        "draft / step": times["draft"] / times["step"],
    }


def acceptance(model: Stock, batch: int) -> Row:
    runner, prompts, row = engine.runner_for(model.model), text(batch, seed=1)[:, : _LENGTH - _NEW_TOKENS - 2], Row()
    generate = functools.partial(fq.generate, model, prompts, max_new_tokens=_NEW_TOKENS)
    for name, samples in (("greedy", False), ("sampled", True)):
        runner.drafted = runner.accepted = 0
        generate(use_mtp=True, do_sample=samples)
        row[f"accepted, {name}, %"] = 100 * runner.accepted / runner.drafted
    is_same = (generate(use_mtp=True) == generate()).all(1)
    return row | {"rows with the plain text, %": 100 * is_same.float().mean().item()}


def _rows(device: torch.device) -> Iterator[Row]:
    fq.patch(small := trained().to(device, torch.bfloat16), "fp8")
    for batch in _BATCHES:
        row = costs(small, batch) | (found := acceptance(small, batch))
        yield {"model": "small, trained", "batch": batch, **row}
    if device.type == "cuda":
        large = random_model(DeepseekV3Config(num_hidden_layers=_V3_LAYERS, first_k_dense_replace=0), "fp8", device, 1)
        for batch in _BATCHES:
            row = costs(large, batch) | dict.fromkeys(found)
            yield {"model": f"V3, {_V3_LAYERS} random layers", "batch": batch, **row}


def measure() -> Iterator[Row]:
    with fq.set_decoder("fused"):
        yield from _rows(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
