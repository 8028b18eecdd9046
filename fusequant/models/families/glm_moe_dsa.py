"""GLM-5: DeepSeek-V3.2, whose indexer rotates pairs. A layer without one reuses the latest indexer's choice."""

from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from fusequant.models.families import deepseek_v3, deepseek_v32, layers
from fusequant.models.families.family import LATENT_ATTENTION, Family
from fusequant.runtime.decoder.decoder import Decoder, Layer
from fusequant.runtime.decoder.indexer import EarlierChoice

if TYPE_CHECKING:
    from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaDecoderLayer


def _decoder(base: PreTrainedModel) -> Decoder:
    model: layers.Stock = base
    is_shared = any(layer.self_attn.indexer is None for layer in model.layers)
    choices: list[EarlierChoice] = []

    def read_layer(layer: "GlmMoeDsaDecoderLayer", rotated: int) -> Layer:
        own = None
        if stock := layer.self_attn.indexer:
            own = deepseek_v32.indexer(stock)._replace(rotates_pairs=True, is_shared=is_shared)
            choices.append(EarlierChoice(own.top_k))
        layers.require(choices, "its first layer has no indexer")
        attention = layers.latent_attention(layer.self_attn, rotated, "pairs_to_halves", own or choices[-1])
        return layers.layer(layer, attention, layers.feed_forward(layer.mlp, deepseek_v3.routing))

    return layers.decoder(base, read_layer)


FAMILY = Family(
    {"GlmMoeDsaAttention": LATENT_ATTENTION, "GlmMoeDsaIndexer": ("wq_b", "wk")},
    "GlmMoeDsaMLP",
    "GlmMoeDsaExperts",
    ("GlmMoeDsaTopkRouter",),
    decoder=_decoder,
    cached_values=deepseek_v32.FAMILY.cached_values,
)
