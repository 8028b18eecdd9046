"""Checks the fused decoder's steps and graph together, on a tiny DeepSeek-V3."""

import torch

import fusequant as fq
from fusequant.bench.compare import check_close

# Every token takes every expert, so that no rounding can flip a route.
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_WIDTHS = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}
_ATTENTION = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128}
_STEPS = 8


@torch.no_grad()
def decoder(device: str, recipe: str, tolerance: float) -> str:
    # The other checks need no transformers, whose import is slow.
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("deepseek_v3", **_EXPERTS, **_WIDTHS, **_ATTENTION, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().to(device)
    fq.patch(model, recipe)
    ids, options = torch.arange(2, 22, device=device)[None], {"max_new_tokens": _STEPS, "do_sample": False}
    with fq.set_decoder("fused"):
        out = model.generate(ids, **options, return_dict_in_generate=True, output_logits=True)
    with fq.set_decoder("modules"):
        expected = model(out.sequences).logits[:, -_STEPS - 1 : -1]
    return f"off by {check_close('the logits', torch.stack(out.logits, 1), expected, tolerance):.1g}"
