"""DeepSeek-V4: compressed attention beside a sliding window, hash routing, and hyper-connections."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels.formats import ceil_div
from fusequant.kernels.steps import Mixing, Routing
from fusequant.models.families.family import Family
from fusequant.models.families.layers import feed_forward, layer, norm_of, require
from fusequant.runtime.decoder.compressed_attention import CompressedAttention, EntryIndexer, Pooling
from fusequant.runtime.decoder.decoder import Layer, Mixer, StreamDecoder

_MOST_STREAMS = 8


def _angles(rotary_embedding: Any, like: Tensor, count: int) -> Tensor:
    positions, pairs = torch.arange(count, device=like.device)[None], len(rotary_embedding.main_inv_freq)
    kinds = [torch.stack(rotary_embedding(like, positions, layer_type=kind), -1)[0] for kind in ("main", "compress")]
    # Some releases of transformers give each angle twice.
    return torch.cat([kind[:, :: kind.shape[1] // pairs] for kind in kinds], 1).flatten(1).float()


def _pooling(module: Any) -> Pooling:
    return Pooling(module.kv_proj, module.gate_proj, module.position_bias, norm_of(module.kv_norm))


def _attention(module: Any) -> CompressedAttention:
    require(module.config.q_lora_rank % 8 == 0 and module.head_dim % 2 == 0, "its heads have an unusual width")
    stock = getattr(module.compressor, "indexer", None)
    return CompressedAttention(
        (module.q_a_proj, module.kv_proj),
        (norm_of(module.q_a_norm), module.q_b_proj),
        norm_of(module.kv_norm),
        module.sinks,
        (module.o_a_proj, module.o_b_proj),
        module.config.o_groups,
        module.sliding_window,
        module.scaling,
        module.compressor and _pooling(module.compressor),
        stock and EntryIndexer(_pooling(stock), stock.q_b_proj, stock.scorer.weights_proj, stock.index_topk),
    )


def _routing(gate: Any) -> Routing:
    return Routing("sqrtsoftplus", gate.top_k, normalized=True, factor=gate.routed_scaling_factor, rounded=True)


def _layer(stock: Any) -> Layer:
    scoring = stock.self_attn.config.scoring_func
    require(scoring == "sqrtsoftplus", f"its router scores by {scoring}")
    return layer(stock, _attention(stock.self_attn), feed_forward(stock.mlp, _routing))


def _mixer(module: Any) -> Mixer:
    return Mixer(module.fn, module.base, module.scale)


def _decoder(model: Any) -> StreamDecoder:
    body, config, embedding = model.model, model.config, model.get_input_embeddings().weight
    rotary, last, layers = body.rotary_emb, body.hc_head, list(body.layers)[: config.num_hidden_layers]
    require(len(rotary.main_inv_freq) == len(rotary.compress_inv_freq), "its two rotary embeddings differ in width")
    require(config.hc_mult <= _MOST_STREAMS, f"it has more than {_MOST_STREAMS} residual streams")
    return StreamDecoder(
        embedding,
        tuple(map(_layer, layers)),
        norm_of(body.norm),
        model.lm_head,
        functools.partial(_angles, rotary, embedding),
        mixers=tuple((_mixer(stock.attn_hc), _mixer(stock.ffn_hc)) for stock in layers),
        last_mixer=Mixer(last.hc_fn, last.hc_base, last.hc_scale),
        mixing=Mixing(config.hc_mult, config.hc_sinkhorn_iters, config.hc_eps),
        eps=config.rms_norm_eps,
    )


def _cached_values(config: Any, layer: int, tokens: int) -> int:
    """A window of keys and values, and an entry for each run of earlier tokens."""
    kind, window = config.layer_types[layer], 2 * min(tokens, config.sliding_window) * config.head_dim
    if not (rate := config.compress_rates.get(kind)):
        return window
    overlaps = kind == "compressed_sparse_attention"
    width = config.head_dim + config.index_head_dim * overlaps
    # The unfinished run holds a value and a gate for each token. Overlapping runs hold two of each, and the run before.
    unfinished = (8 if overlaps else 2) * rate
    return window + (ceil_div(tokens, rate) + unfinished) * width


FAMILY = Family(
    {
        "DeepseekV4Attention": ("q_a_proj", "q_b_proj", "kv_proj", "o_a_proj", "o_b_proj"),
        "DeepseekV4Indexer": ("q_b_proj",),
    },
    "DeepseekV4MLP",
    "DeepseekV4Experts",
    ("DeepseekV4TopKRouter", "DeepseekV4HashRouter"),
    clamp="limit",
    block_diagonal="DeepseekV4GroupedLinear",
    fp32_norm="DeepseekV4RMSNorm",
    decoder=_decoder,
    cached_values=_cached_values,
)
