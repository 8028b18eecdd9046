"""Reads the kinds of layer that several families share, for the decoder."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusequant.kernels.steps import Head, Rotary, Routing
from fusequant.runtime.decoder.attention import GroupedAttention, LatentAttention, Norm, TokenIndexer
from fusequant.runtime.decoder.decoder import Decoder, Layer
from fusequant.runtime.decoder.moe import FeedForward, Router
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.linear import QuantLinear, is_plain_linear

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


def latent_attention(module: Any, rotated: int, pairing: str, indexer: TokenIndexer | None = None) -> LatentAttention:
    rank, own, expansion = module.kv_lora_rank, module.qk_nope_head_dim, module.kv_b_proj
    require(isinstance(expansion, QuantLinear) or is_plain_linear(expansion), "kv_b_proj was replaced")
    require(rank <= _WIDEST_LATENT and rotated == module.qk_rope_head_dim, "its latents have an unusual shape")
    cast = expansion.scheme.activations if isinstance(expansion, QuantLinear) else None
    low_rank = None if module.q_lora_rank is None else (norm_of(module.q_a_layernorm), module.q_b_proj)
    return LatentAttention(
        (module.q_a_proj if low_rank else module.q_proj, module.kv_a_proj_with_mqa),
        low_rank,
        norm_of(module.kv_a_layernorm),
        expansion,
        module.o_proj,
        Rotary(Head(own + rotated, 0, own), Head(rank + rotated, rank, rank), rotated, pairing, True, cast),
        module.v_head_dim,
        module.scaling,
        indexer,
    )


def grouped_attention(module: Any, rotated: int) -> GroupedAttention:
    require(getattr(module, "sliding_window", None) is None, "it has a sliding window")
    norms = (norm_of(module.q_norm), norm_of(module.k_norm)) if hasattr(module, "q_norm") else None
    head = Head(module.head_dim, module.head_dim if norms else 0, 0)
    projections, key_heads = (module.q_proj, module.k_proj, module.v_proj), module.config.num_key_value_heads
    rotary = Rotary(head, head, rotated, "halves")
    return GroupedAttention(projections, module.o_proj, norms, rotary, key_heads, module.scaling)


def feed_forward(block: Any, routing: Callable[..., Routing] | None, router: str = "gate") -> FeedForward:
    if routing is None or not hasattr(block, "experts"):
        return FeedForward(block)
    require(isinstance(block.experts, QuantExperts), "its experts are not quantized")
    gate = getattr(block, router)
    bias, table = getattr(gate, "e_score_correction_bias", None), getattr(gate, "tid2eid", None)
    shared = getattr(block, "shared_experts", None)
    return FeedForward(shared, block.experts, Router(gate.weight, bias, routing(gate), table))


def layer(stock: Any, attention: Any, block: FeedForward) -> Layer:
    if rotary := getattr(attention, "rotary", None):
        sizes = (*rotary.query, *rotary.key, rotary.rotated)
        require(all(size % 8 == 0 for size in sizes) and sizes[0] <= _WIDEST_HEAD, "its heads have an unusual width")
    return Layer(norm_of(stock.input_layernorm), attention, norm_of(stock.post_attention_layernorm), block)


def decoder(model: Any, read_layer: Callable[..., Layer]) -> Decoder:
    body, embedding = model.model, model.get_input_embeddings().weight
    layers = (read_layer(stock, 2 * len(body.rotary_emb.inv_freq)) for stock in body.layers)
    angles = functools.partial(_angles, body.rotary_emb, embedding)
    return Decoder(
        embedding, tuple(layers)[: model.config.num_hidden_layers], norm_of(body.norm), model.lm_head, angles
    )


def grouped_decoder(routing: Callable[..., Routing] | None = None) -> Callable[[Any], Decoder]:
    """For a family that is Llama's layers, with experts where `routing` is given."""

    def read_layer(stock: nn.Module, rotated: int) -> Layer:
        return layer(stock, grouped_attention(stock.self_attn, rotated), feed_forward(stock.mlp, routing))

    return functools.partial(decoder, read_layer=read_layer)
