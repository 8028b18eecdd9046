"""A tiny random model of every causal mixture of experts in the installed transformers."""

import functools
import importlib.util
import re
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.models.tiny import CONFIGS, tiny_model

# A config takes those of these that it has. Every expert is chosen, so that no rounding can flip a route.
_SIZES = {
    "vocab_size": 259,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "max_position_embeddings": 96,
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group", "n_shared_experts", "num_shared_experts"), 1),
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers"), 1),
    **dict.fromkeys(
        ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
        96,
    ),
    **dict.fromkeys(
        ("ffn_hidden_size", "expert_ffn_hidden_size", "intermediate_size_mlp", "dense_intermediate_size"), 96
    ),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "index_head_dim"), 32),
    **dict.fromkeys(("head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 4),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), None),
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INKLING = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 16, "unpadded_vocab_size": 259}
_QWEN4 = _HYBRID | {"hc_lowrank": 16, "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4 |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
_OWN = {
    **dict.fromkeys(("kimi_linear", "qwen3_next", "qwen3_5_moe_text"), _HYBRID),
    **dict.fromkeys(("inkling_text", "inkling2_text"), _INKLING),
    **dict.fromkeys(("qwen4_exp_text", "qwen4_moe_text"), _QWEN4),
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "flint": {"mlp_only_layers": [0]},
    "bailing_hybrid": {"layer_group_size": 2},
    "dbrx": {
        **{"d_model": 64, "n_heads": 4, "n_layers": 2},
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 4},
    },
    "doge": {"is_moe": True, "num_experts": 16},
    "ergo": {"first_dense_intermediate_size": 96},
    "gemma4_text": {
        "enable_moe_block": True,
        **dict.fromkeys(("head_dim", "global_head_dim"), 4),  # its scores are unscaled, so wide heads amplify roundings
        "vocab_size_per_layer_input": 259,
        "hidden_size_per_layer_input": 16,
    },
    "granitemoehybrid": _HYBRID | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16},
    "inkling2_loop_text": _INKLING
    | {
        "num_hidden_layers": 3,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kolibri1_1": {"mlp_only_layers": [0], "index_num_heads": 1, "mlp_only_intermediate_size": 96},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"num_layers": 1, "zero_expert_num": 2, "moe_topk": 6},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron_h": {
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 96,
    },
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 16},
}


def _has_experts(model_type):
    name = model_type_to_module_name(model_type)
    folder = Path(importlib.util.find_spec("transformers").origin).parent / "models" / name
    return any(
        re.search(r"^class \w+(Experts|ExpertGLU|MoE)\(", path.read_text(), re.M)
        for path in folder.glob("modeling_*.py")
    )


@functools.cache
def model_types():
    """A wrapper counts as its text model."""
    types = filter(_has_experts, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    return [name for name in types if "text_config" not in CONFIG_MAPPING[name].sub_configs]


def tiny_config(model_type, **changes):
    kind = CONFIG_MAPPING[model_type]
    sizes = {name: size for name, size in _SIZES.items() if name in kind.__dataclass_fields__}
    return kind(**sizes | _OWN.get(model_type, {}) | changes)


def tiny_mixture(model_type, **changes):
    if model_type in CONFIGS:
        return tiny_model(model_type, num_experts_per_tok=4, **changes)
    return AutoModelForCausalLM.from_config(tiny_config(model_type, **changes), dtype=torch.bfloat16).eval()
