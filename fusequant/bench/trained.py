"""KL divergence from BF16 of a small DeepSeek-V3, trained here on the bytes of Python's standard library."""

import copy
import sysconfig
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
_STEPS, _BATCH, _LENGTH, _HELD_OUT = 400, 64, 384, 64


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


def measure() -> list[dict[str, str | float]]:
    windows = _windows()
    ids, stock = windows[:_HELD_OUT], _trained(windows[_HELD_OUT:])
    baseline = stock(ids, labels=ids)
    expected, rows = baseline.logits.float().log_softmax(-1), []

    def millinats(logits: Tensor) -> float:
        return (
            1e3
            * F.kl_div(logits.float().log_softmax(-1), expected, reduction="sum", log_target=True).item()
            / ids.numel()
        )

    for recipe in ("fp8", "nvfp4"):
        fq.patch(model := copy.deepcopy(stock), recipe)
        with fq.set_decoder("modules"):
            row = {
                "recipe": recipe,
                "BF16's loss": baseline.loss.item(),
                "modules, KL × 1000": millinats(model(ids).logits),
            }
        with fq.set_decoder("fused"):
            row |= {"prefill": millinats(model(ids).logits), "decode, batch 64": millinats(_stepped(model, ids))}
            row["decode, batch 2"] = millinats(torch.cat([_stepped(model, pair) for pair in ids.split(2)]))
        rows.append(row)
    return rows
