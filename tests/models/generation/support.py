"""Tiny models in which a wrong route, angle or page shows, and the comparison of the decoder with their modules."""

import contextlib

import torch

import fusequant as fq
from tests.models.tiny import WHOLE_RUNS, tiny_model

_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
_LATENT = _GROUPS | {"num_key_value_heads": 4}
WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"]}
SIZES = {
    "deepseek_v2": _LATENT | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_topk": 24},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "num_hidden_layers": 3,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention", "sliding_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"heavily_compressed_attention": 10, "compressed_sparse_attention": 4},
        "partial_rotary_factor": 0.5,
        "index_n_heads": 32,
        "index_topk": 6,
    },
    "glm4_moe": _GROUPS | {"norm_topk_prob": False},
    "glm_moe_dsa": _LATENT | {"index_topk": 24, "num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2},
    "granitemoe": {"residual_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 6.0},
    "mixtral": {"sliding_window": 20},
    "qwen2": WINDOWS,
    "qwen2_moe": WINDOWS,
    "qwen3_moe": {"norm_topk_prob": True},
}


def patched(device="cpu", family="deepseek_v3", recipe="nvfp4", dtype=torch.float32, **sizes):
    """By default nothing rounds but FP32 itself."""
    model = tiny_model(family, **WHOLE_RUNS | {"num_key_value_heads": 2} | SIZES.get(family, {}) | sizes)
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("sinks", "position_bias", "base")):
            tensor.normal_()
        elif name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.05)
        elif name.endswith(("fn", "gate.weight", "router.weight")):
            tensor *= 3
        elif "self_attn" in name and ".o_" not in name and tensor.ndim == 2:
            tensor *= 4  # so that attention looks somewhere, and a wrong angle shows
    fq.patch((model if dtype == torch.bfloat16 else model.to(dtype)).to(device), recipe)
    return model


def tokens(device, *shape):
    return torch.randint(1, 259, shape).to(device)


def on_modules(function, *arguments, **named):
    with fq.set_decoder("modules"):
        return function(*arguments, **named)


def token_errors(actual, expected):
    return (actual.float() - expected).flatten(2).norm(dim=2) / expected.float().flatten(2).norm(dim=2)


def assert_same(actual, expected):
    assert actual.shape == expected.shape
    assert token_errors(actual, expected).max() < 1e-4


def in_pieces(model, ids, sizes, cache=None):
    """The hidden states of all layers, with the tokens given so many at a time."""
    pieces = []
    for piece in ids.split([*sizes, ids.shape[1] - sum(sizes)], 1):
        out = model.base_model(piece, past_key_values=cache, output_hidden_states=True)
        cache, pieces = out.past_key_values, [*pieces, out.hidden_states]
    return [torch.cat(layer, 1) for layer in zip(*pieces, strict=True)]


def layer_errors(model, ids, sizes):
    """[layers, batch, tokens]: the error in what each layer adds. Each of the modules' layers gets the decoder's own
    input, so a route that a rounding flips spoils one token of one layer."""
    states = in_pieces(model, ids, sizes)
    outputs = []
    with contextlib.ExitStack() as hooks:
        for layer, state in zip(model.base_model.layers, states, strict=False):
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, given, state=state: (state, *given[1:])))
            hooks.enter_context(layer.register_forward_hook(lambda *call: outputs.append(call[2])))
        last = on_modules(model.base_model, ids, use_cache=False).last_hidden_state
    outputs = [output[0] if isinstance(output, tuple) else output for output in outputs]
    added = zip(states[:-2], states[1:-1], outputs, strict=False)
    errors = [token_errors(ours.float() - given, theirs.float() - given) for given, ours, theirs in added]
    return torch.stack([*errors, token_errors(states[-1], last)])
