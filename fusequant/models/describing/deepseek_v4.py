"""DeepSeek-V4 as a `StreamDecoder`."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels.steps import Mixing
from fusequant.models.describing.layers import feed_forward_of, norm_of, require
from fusequant.runtime.decoding.compressed import CompressedAttention, EntryIndexer, Pooling
from fusequant.runtime.decoding.decoder import Layer, Mixer, StreamDecoder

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


def _layer(layer: Any) -> Layer:
    first, second = norm_of(layer.input_layernorm), norm_of(layer.post_attention_layernorm)
    return Layer(
        first, _attention(layer.self_attn), second, feed_forward_of(layer.mlp, "DeepseekV4", layer.self_attn.config)
    )


def _mixer(module: Any) -> Mixer:
    return Mixer(module.fn, module.base, module.scale)


def stream_decoder(model: Any) -> StreamDecoder:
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
        mixers=tuple((_mixer(layer.attn_hc), _mixer(layer.ffn_hc)) for layer in layers),
        last_mixer=Mixer(last.hc_fn, last.hc_base, last.hc_scale),
        mixing=Mixing(config.hc_mult, config.hc_sinkhorn_iters, config.hc_eps),
        eps=config.rms_norm_eps,
    )
