"""Describes a patched transformers model as a `Decoder`, or says why it is none."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fusequant.kernels.steps import Head, Rotary, Routing
from fusequant.runtime.base import QuantModule
from fusequant.runtime.decoding.attention import GroupedAttention, LatentAttention, Norm
from fusequant.runtime.decoding.decoder import Decoder, Layer
from fusequant.runtime.decoding.projecting import FeedForward, Router
from fusequant.runtime.experts import QuantExperts
from fusequant.runtime.linear import QuantLinear, is_plain_linear

_LATENT = ("DeepseekV2", "DeepseekV3", "DeepseekV32")
_GROUPED = ("Glm4Moe", "GraniteMoe", "Llama", "Qwen2", "Qwen3", "Qwen3Moe")
_WIDEST_HEAD, _WIDEST_LATENT = 256, 512


class Undescribable(Exception):
    """Its text is the reason."""


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Undescribable(otherwise)


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


def _angles(rotary_embedding: nn.Module, like: Tensor, count: int) -> Tensor:
    angles = rotary_embedding(like, torch.arange(count, device=like.device)[None])
    cos, sin = (angles.real, angles.imag) if isinstance(angles, Tensor) else (both.chunk(2, -1)[0] for both in angles)
    return torch.cat([cos[0], sin[0]], -1).float()


def _latent_attention(module: Any, prefix: str, rotated: int) -> LatentAttention:
    rank, own, expansion = module.kv_lora_rank, module.qk_nope_head_dim, module.kv_b_proj
    _require(isinstance(expansion, QuantLinear) or is_plain_linear(expansion), "kv_b_proj was replaced")
    _require(rank <= _WIDEST_LATENT and rotated == module.qk_rope_head_dim, "its latents have an unusual shape")
    interleaved = getattr(module.config, "rope_interleave", True) or prefix == "DeepseekV32"
    pairing = "pairs" if prefix == "DeepseekV2" else "pairs_to_halves" if interleaved else "halves"
    cast = expansion.scheme.activations if isinstance(expansion, QuantLinear) else None
    low_rank = None if module.q_lora_rank is None else (_norm(module.q_a_layernorm), module.q_b_proj)
    return LatentAttention(
        (module.q_a_proj if low_rank else module.q_proj, module.kv_a_proj_with_mqa),
        low_rank,
        _norm(module.kv_a_layernorm),
        expansion,
        module.o_proj,
        Rotary(Head(own + rotated, 0, own), Head(rank + rotated, rank, rank), rotated, pairing, True, cast),
        module.v_head_dim,
        module.scaling,
    )


def _grouped_attention(module: Any, rotated: int) -> GroupedAttention:
    _require(getattr(module, "sliding_window", None) is None, "it has a sliding window")
    norms = (_norm(module.q_norm), _norm(module.k_norm)) if hasattr(module, "q_norm") else None
    head = Head(module.head_dim, module.head_dim if norms else 0, 0)
    projections, key_heads = (module.q_proj, module.k_proj, module.v_proj), module.config.num_key_value_heads
    rotary = Rotary(head, head, rotated, "halves")
    return GroupedAttention(projections, module.o_proj, norms, rotary, key_heads, module.scaling)


def _router(gate: Any, prefix: str) -> Router:
    if prefix in ("GraniteMoe", "Qwen3Moe"):
        routing = Routing("softmax", gate.top_k, normalized=getattr(gate, "norm_topk_prob", True), rounded=True)
    elif prefix == "DeepseekV2":
        groups: tuple[int, int] = (1, 1) if gate.topk_method == "greedy" else (gate.num_group, gate.topk_group)
        routing = Routing("softmax", gate.top_k, *groups, factor=gate.routed_scaling_factor)
    else:
        groups, factor = (gate.num_group, gate.topk_group), gate.routed_scaling_factor
        routing = Routing("sigmoid", gate.top_k, *groups, 2, bool(gate.norm_topk_prob), factor)
    return Router(gate.weight, getattr(gate, "e_score_correction_bias", None), routing)


def _feed_forward(block: Any, prefix: str) -> FeedForward:
    if not hasattr(block, "experts"):
        return FeedForward(block)
    _require(isinstance(block.experts, QuantExperts), "its experts are not quantized")
    gate = block.router if prefix == "GraniteMoe" else block.gate
    return FeedForward(getattr(block, "shared_experts", None), block.experts, _router(gate, prefix))


def _layer(layer: Any, prefix: str, rotated: int) -> Layer:
    stock = layer.self_attn
    attention = _latent_attention(stock, prefix, rotated) if prefix in _LATENT else _grouped_attention(stock, rotated)
    sizes = (*attention.rotary.query, *attention.rotary.key, rotated)
    _require(all(size % 8 == 0 for size in sizes) and sizes[0] <= _WIDEST_HEAD, "its heads have an unusual width")
    feed_forward = _feed_forward(layer.block_sparse_moe if prefix == "GraniteMoe" else layer.mlp, prefix)
    return Layer(_norm(layer.input_layernorm), attention, _norm(layer.post_attention_layernorm), feed_forward)


def _is_hooked(module: nn.Module) -> bool:
    """transformers leaves idle hooks of its own after a call that asked for hidden states."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _check_untouched(model: Any, prefix: str) -> None:
    """The decoder calls few of the model's modules, and a graph calls none."""
    embedding = model.get_input_embeddings().weight
    _require(embedding.dtype in (torch.bfloat16, torch.float16), f"it is in {embedding.dtype}")
    _require(embedding.shape[1] % 8 == 0, "its hidden size is no multiple of 8")
    device, is_quantized = embedding.device, False
    for name, module in model.named_modules():  # on every call, and so kept lean
        kind, state = type(module), vars(module)
        is_quantized |= isinstance(module, QuantModule)
        if "forward" in state or ((module._forward_hooks or module._forward_pre_hooks) and _is_hooked(module)):
            raise Undescribable(f"{name or 'the model'} has a hook")
        if not kind.__module__.startswith(("torch.nn.modules", "transformers.", "fusequant.")):
            raise Undescribable(f"{name} is a custom module")
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and tensor.device != device:
                raise Undescribable("it is spread over several devices")
        if name.endswith("norm") and "indexer" not in name:
            is_usual = kind.__name__ == f"{prefix}RMSNorm" and module.weight.dtype == embedding.dtype
            _require(is_usual, f"{name} is an unusual norm")
    _require(is_quantized, "it isn't quantized")


def describe(model: Any) -> Decoder:
    kind, config = type(model).__name__, model.config
    prefix = kind.removesuffix("ForCausalLM")
    _require(prefix in (*_LATENT, *_GROUPED), f"there is none for {kind}")
    _check_untouched(model, prefix)
    body, embedding = model.model, model.get_input_embeddings().weight
    _require(body.rotary_emb.rope_type not in ("dynamic", "longrope"), "its rotary angles change with the length")
    layers = (_layer(layer, prefix, 2 * len(body.rotary_emb.inv_freq)) for layer in body.layers)
    multipliers = ("embedding_multiplier", "residual_multiplier", "logits_scaling") if prefix == "GraniteMoe" else ()
    return Decoder(
        embedding,
        tuple(layers)[: config.num_hidden_layers],
        _norm(body.norm),
        model.lm_head,
        functools.partial(_angles, body.rotary_emb, embedding),
        *(float(getattr(config, name)) for name in multipliers),
    )
