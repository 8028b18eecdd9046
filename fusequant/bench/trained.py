"""KL divergence from BF16 of a small DeepSeek-V3, trained here on the bytes of Python's standard library."""

import copy
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, DeepseekV3Config

import fusequant as fq
from fusequant.models.families.layers import Stock

# Random weights predict nothing, and so can neither convict nor clear a decoder.
_CONFIG = {
    **{"vocab_size": 256, "hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 256},
    **{"num_hidden_layers": 4, "first_k_dense_replace": 1, "num_attention_heads": 4, "num_key_value_heads": 4},
    **{"n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1, "q_lora_rank": 256},
}
_STEPS, _BATCH, _LENGTH, _HELD_OUT = 400, 64, 384, 1024
# The batch of each kind of step, and how many windows it scores. A few rerouted tokens make most of a window's KL.
_DECODES = {64: _HELD_OUT, 2: 256}


def _windows() -> Tensor:
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8)[: len(text) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    return windows[torch.randperm(len(windows))].cuda().long()


@torch.enable_grad()
def _trained(windows: Tensor) -> Stock:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(DeepseekV3Config.from_dict(_CONFIG), dtype=torch.bfloat16)
    exact = [weight.detach().float() for weight in model.parameters()]
    optimizer = torch.optim.AdamW(exact, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, total_steps=_STEPS)
    for _ in range(_STEPS):
        ids = windows[torch.randint(len(windows), (_BATCH,))]
        model(ids, labels=ids, use_cache=False).loss.backward()
        for own, weight in zip(exact, model.parameters(), strict=True):
            own.grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(exact, 1.0)
        optimizer.step()
        schedule.step()
        for own, weight in zip(exact, model.parameters(), strict=True):
            weight.data.copy_(own)
    return model.eval()


def _stepped(model: Stock, ids: Tensor) -> Tensor:
    cache, logits = None, []
    for column in ids.split(1, 1):
        out = model(column, past_key_values=cache)
        cache = out.past_key_values
        logits.append(out.logits)
    return torch.cat(logits, 1)


def _divergences(logits_of: Callable[[Tensor], Tensor], ids: Tensor, expected: Tensor, batch: int) -> Tensor:
    """Each window's mean."""
    actual = torch.cat([logits_of(part) for part in ids.split(batch)]).float().log_softmax(-1)
    return F.kl_div(actual, expected[: len(ids)], reduction="none", log_target=True).sum(2).mean(1)


def _rows(model: Stock, ids: Tensor, expected: Tensor) -> Iterator[dict[str, str | float]]:
    with fq.set_decoder("modules"):
        modules = _divergences(lambda part: model(part).logits, ids, expected, _BATCH)
    with fq.set_decoder("fused"):
        paths = {"prefill": _divergences(lambda part: model(part).logits, ids, expected, _BATCH)}
        for batch, count in _DECODES.items():
            paths[f"decode, batch {batch}"] = _divergences(partial(_stepped, model), ids[:count], expected, batch)
    for path, ours in paths.items():
        theirs = modules[: len(ours)]
        yield {
            "path": path,
            "modules, KL × 1000": 1e3 * theirs.mean().item(),
            "decoder": 1e3 * ours.mean().item(),
            "difference, %": 100 * (ours.mean() / theirs.mean() - 1).item(),
            "its standard error": 100 * ((ours - theirs).std() / theirs.mean()).item() / len(ours) ** 0.5,
        }


def measure() -> list[dict[str, str | float]]:
    windows = _windows()
    ids, stock = windows[:_HELD_OUT], _trained(windows[_HELD_OUT:])
    expected = torch.cat([stock(part).logits for part in ids.split(_BATCH)]).float().log_softmax(-1)
    loss, rows = F.nll_loss(expected[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).item(), []
    for recipe in ("fp8", "nvfp4"):
        fq.patch(model := copy.deepcopy(stock), recipe)
        rows += [{"recipe": recipe, "BF16's loss": loss, **row} for row in _rows(model, ids, expected)]
    return rows
