"""The families with one residual stream, as a `Decoder`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fusequant.kernels.steps import Head, Rotary, Routing
from fusequant.runtime.decoding.attention import GroupedAttention, LatentAttention, Norm, TokenIndexer
from fusequant.runtime.decoding.decoder import Decoder, Layer
from fusequant.runtime.decoding.projecting import FeedForward, Router
from fusequant.runtime.experts import QuantExperts
from fusequant.runtime.linear import QuantLinear, is_plain_linear

LATENT = ("DeepseekV2", "DeepseekV3", "DeepseekV32")
GROUPED = ("Glm4Moe", "GraniteMoe", "Llama", "Qwen2", "Qwen3", "Qwen3Moe")
_WIDEST_HEAD, _WIDEST_LATENT = 256, 512


class Undescribable(Exception):
    """Its text is the reason."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Undescribable(otherwise)


def norm_of(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


def _angles(rotary_embedding: nn.Module, like: Tensor, count: int) -> Tensor:
    angles = rotary_embedding(like, torch.arange(count, device=like.device)[None])
    cos, sin = (angles.real, angles.imag) if isinstance(angles, Tensor) else (both.chunk(2, -1)[0] for both in angles)
    return torch.cat([cos[0], sin[0]], -1).float()


def _latent_attention(module: Any, prefix: str, rotated: int) -> LatentAttention:
    rank, own, expansion = module.kv_lora_rank, module.qk_nope_head_dim, module.kv_b_proj
    require(isinstance(expansion, QuantLinear) or is_plain_linear(expansion), "kv_b_proj was replaced")
    require(rank <= _WIDEST_LATENT and rotated == module.qk_rope_head_dim, "its latents have an unusual shape")
    interleaved = getattr(module.config, "rope_interleave", True) or prefix == "DeepseekV32"
    pairing = "pairs" if prefix == "DeepseekV2" else "pairs_to_halves" if interleaved else "halves"
    cast = expansion.scheme.activations if isinstance(expansion, QuantLinear) else None
    low_rank = None if module.q_lora_rank is None else (norm_of(module.q_a_layernorm), module.q_b_proj)
    stock = getattr(module, "indexer", None)
    return LatentAttention(
        (module.q_a_proj if low_rank else module.q_proj, module.kv_a_proj_with_mqa),
        low_rank,
        norm_of(module.kv_a_layernorm),
        expansion,
        module.o_proj,
        Rotary(Head(own + rotated, 0, own), Head(rank + rotated, rank, rank), rotated, pairing, True, cast),
        module.v_head_dim,
        module.scaling,
        stock and TokenIndexer(stock.wq_b, stock.wk, stock.k_norm, stock.weights_proj, stock.index_topk),
    )


def _grouped_attention(module: Any, rotated: int) -> GroupedAttention:
    require(getattr(module, "sliding_window", None) is None, "it has a sliding window")
    norms = (norm_of(module.q_norm), norm_of(module.k_norm)) if hasattr(module, "q_norm") else None
    head = Head(module.head_dim, module.head_dim if norms else 0, 0)
    projections, key_heads = (module.q_proj, module.k_proj, module.v_proj), module.config.num_key_value_heads
    rotary = Rotary(head, head, rotated, "halves")
    return GroupedAttention(projections, module.o_proj, norms, rotary, key_heads, module.scaling)


def _router(gate: Any, prefix: str, config: Any) -> Router:
    if prefix == "DeepseekV4":
        require(config.scoring_func == "sqrtsoftplus", f"its router scores by {config.scoring_func}")
        routing = Routing(
            config.scoring_func, gate.top_k, normalized=True, factor=gate.routed_scaling_factor, rounded=True
        )
    elif prefix in ("GraniteMoe", "Qwen3Moe"):
        routing = Routing("softmax", gate.top_k, normalized=getattr(gate, "norm_topk_prob", True), rounded=True)
    elif prefix == "DeepseekV2":
        groups: tuple[int, int] = (1, 1) if gate.topk_method == "greedy" else (gate.num_group, gate.topk_group)
        routing = Routing("softmax", gate.top_k, *groups, factor=gate.routed_scaling_factor)
    else:
        groups, factor = (gate.num_group, gate.topk_group), gate.routed_scaling_factor
        routing = Routing("sigmoid", gate.top_k, *groups, 2, bool(gate.norm_topk_prob), factor)
    return Router(gate.weight, getattr(gate, "e_score_correction_bias", None), routing, getattr(gate, "tid2eid", None))


def feed_forward_of(block: Any, prefix: str, config: Any) -> FeedForward:
    if not hasattr(block, "experts"):
        return FeedForward(block)
    require(isinstance(block.experts, QuantExperts), "its experts are not quantized")
    gate = block.router if prefix == "GraniteMoe" else block.gate
    return FeedForward(getattr(block, "shared_experts", None), block.experts, _router(gate, prefix, config))


def _layer(layer: Any, prefix: str, rotated: int) -> Layer:
    stock = layer.self_attn
    attention = _latent_attention(stock, prefix, rotated) if prefix in LATENT else _grouped_attention(stock, rotated)
    sizes = (*attention.rotary.query, *attention.rotary.key, rotated)
    require(all(size % 8 == 0 for size in sizes) and sizes[0] <= _WIDEST_HEAD, "its heads have an unusual width")
    feed_forward = feed_forward_of(
        layer.block_sparse_moe if prefix == "GraniteMoe" else layer.mlp, prefix, stock.config
    )
    return Layer(norm_of(layer.input_layernorm), attention, norm_of(layer.post_attention_layernorm), feed_forward)


def usual_decoder(model: Any, prefix: str) -> Decoder:
    body, config, embedding = model.model, model.config, model.get_input_embeddings().weight
    layers = (_layer(layer, prefix, 2 * len(body.rotary_emb.inv_freq)) for layer in body.layers)
    multipliers = ("embedding_multiplier", "residual_multiplier", "logits_scaling") if prefix == "GraniteMoe" else ()
    return Decoder(
        embedding,
        tuple(layers)[: config.num_hidden_layers],
        norm_of(body.norm),
        model.lm_head,
        functools.partial(_angles, body.rotary_emb, embedding),
        *(float(getattr(config, name)) for name in multipliers),
    )
