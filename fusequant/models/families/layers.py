"""Reads the kinds of layer that several families share, for the decoder."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fusequant.kernels.steps import Head, Rotary, Routing
from fusequant.models.shadows import shadow
from fusequant.runtime.decoder.attention import Attention, GroupedAttention, LatentAttention, Norm
from fusequant.runtime.decoder.decoder import Decoder, Layer, Rope
from fusequant.runtime.decoder.indexer import EarlierChoice, TokenIndexer
from fusequant.runtime.decoder.moe import FeedForward, Router
from fusequant.runtime.distributed.splits import split_of
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.linear import QuantLinear, is_plain_linear

# transformers' families share attribute names and no base class.
Stock: TypeAlias = Any
VARYING_ROPES = ("dynamic", "longrope")


class Unsupported(Exception):
    """Its text is the reason that the modules run."""


def text_model(model: Stock) -> Stock:
    """What the decoder runs: the model without its head, and without any vision tower."""
    return getattr(model.base_model, "language_model", model.base_model)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def norm_of(module: Stock) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


def unused(rotary_embedding: Stock) -> Stock:
    """A copy that has seen no call: dynamic rope remembers its longest, and would let one call change the next."""
    fresh = shadow(rotary_embedding)
    for name, original in rotary_embedding.named_buffers():
        if name.endswith("original_inv_freq"):
            setattr(fresh, name.replace("original_", ""), original.clone())
    for name in [name for name in vars(fresh) if name.endswith("max_seq_len_cached")]:
        setattr(fresh, name, fresh.original_max_seq_len)
    return fresh


def _cos_sin(rotary_embedding: Stock, like: Tensor, count: int) -> Tensor:
    module = unused(rotary_embedding) if rotary_embedding.rope_type in VARYING_ROPES else rotary_embedding
    angles = module(like, torch.arange(count, device=like.device)[None])
    cos, sin = (angles.real, angles.imag) if isinstance(angles, Tensor) else angles
    pairs = len(module.inv_freq)  # most families repeat their angles for the second half
    return torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], -1).float()


def latent_attention(
    module: Stock, rotated: int, pairing: str, indexer: TokenIndexer | EarlierChoice | None = None
) -> LatentAttention:
    rank, own, expansion = module.kv_lora_rank, module.qk_nope_head_dim, module.kv_b_proj
    require(isinstance(expansion, QuantLinear) or is_plain_linear(expansion), "kv_b_proj was replaced")
    require(rotated == module.qk_rope_head_dim, "its rope doesn't match its heads")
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


def grouped_attention(module: Stock, rotated: int) -> GroupedAttention:
    norms = (norm_of(module.q_norm), norm_of(module.k_norm)) if hasattr(module, "q_norm") else None
    spans_heads = norms and len(norms[0].weight) != module.head_dim
    norms, row_norms = (None, norms) if spans_heads else (norms, None)
    head = Head(module.head_dim, module.head_dim if norms else 0, 0)
    projections, key_heads = (module.q_proj, module.k_proj, module.v_proj), module.config.num_key_value_heads
    rotary, window = Rotary(head, head, rotated, "halves"), getattr(module, "sliding_window", None)
    return GroupedAttention(projections, module.o_proj, norms, rotary, key_heads, module.scaling, window, row_norms)


def feed_forward(block: Stock, routing: Callable[[Stock], Routing] | None, router: str = "gate") -> FeedForward:
    if routing is None or not hasattr(block, "experts"):
        return FeedForward(block)
    require(isinstance(block.experts, QuantExperts), "its experts are not quantized")
    require(not (block.training and getattr(block, "jitter_noise", 0)), "its experts are training, with jitter")
    gate = getattr(block, router)
    bias = getattr(gate, "e_score_correction_bias", getattr(block, "e_score_correction_bias", None))
    shared = getattr(block, "shared_experts", getattr(block, "shared_expert", None))
    chooser = Router(gate.weight, bias, routing(gate), getattr(gate, "tid2eid", None), getattr(gate, "bias", None))
    return FeedForward(shared, block.experts, chooser, getattr(block, "shared_expert_gate", None))


def layer(stock: Stock, attention: Attention, block: FeedForward) -> Layer:
    first, second = norm_of(stock.input_layernorm), norm_of(stock.post_attention_layernorm)
    return Layer(first, attention, second, block, split_of(stock.self_attn))


def decoder(base: PreTrainedModel, read_layer: Callable[[Stock, int], Layer]) -> Decoder:
    model: Stock = base
    embedding, rotary = model.embed_tokens.weight, model.rotary_emb
    rotated = 2 * len(rotary.inv_freq)
    layers = tuple(read_layer(stock, rotated) for stock in list(model.layers)[: base.config.num_hidden_layers])
    rope = Rope(functools.partial(_cos_sin, rotary, embedding), rotated, rotary.rope_type in VARYING_ROPES)
    return Decoder(embedding, layers, norm_of(model.norm), rope)


def grouped_decoder(routing: Callable[[Stock], Routing] | None = None) -> Callable[[PreTrainedModel], Decoder]:
    """For a family that has Llama's layers, with experts where `routing` is given."""

    def read_layer(stock: Stock, rotated: int) -> Layer:
        return layer(stock, grouped_attention(stock.self_attn, rotated), feed_forward(stock.mlp, routing))

    return functools.partial(decoder, read_layer=read_layer)
