"""DeepSeek-V3.2: V3, with an indexer that picks the keys that each token attends to."""

from typing import TYPE_CHECKING

from transformers import PreTrainedConfig, PreTrainedModel

from fusequant.models import hf_compat
from fusequant.models.families import deepseek_v3, layers
from fusequant.models.families.family import LATENT_ATTENTION, Family, cached_values
from fusequant.runtime.decoder.decoder import Decoder, Layer
from fusequant.runtime.decoder.indexer import TokenIndexer

if TYPE_CHECKING:
    from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32DecoderLayer


def indexer(stock: layers.Stock) -> TokenIndexer:
    return TokenIndexer(stock.wq_b, stock.wk, stock.k_norm, stock.weights_proj, stock.index_topk)


def _layer(layer: "DeepseekV32DecoderLayer", rotated: int) -> Layer:
    attention = layers.latent_attention(layer.self_attn, rotated, "pairs_to_halves", indexer(layer.self_attn.indexer))
    return layers.layer(layer, attention, layers.feed_forward(layer.mlp, deepseek_v3.routing))


def _decoder(base: PreTrainedModel) -> Decoder:
    return layers.decoder(base, _layer)


def _cached_values(config: PreTrainedConfig, layer: int, tokens: int) -> int:
    if not hf_compat.EXPANDS_SPARSE_LATENTS:
        return cached_values(config, layer, tokens)
    return tokens * (config.num_attention_heads * (config.qk_head_dim + config.v_head_dim) + config.index_head_dim)


FAMILY = Family(
    {"DeepseekV32Attention": LATENT_ATTENTION, "DeepseekV32Indexer": ("wq_b", "wk")},
    "DeepseekV32MLP",
    "DeepseekV32Experts",
    ("DeepseekV32TopkRouter",),
    decoder=_decoder,
    cached_values=_cached_values,
)
