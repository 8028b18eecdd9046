"""DeepSeek-V3, R1 and Kimi K2: latent attention, and sigmoid routing in groups."""

from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from fusequant.kernels.steps import Routing
from fusequant.models.families import layers
from fusequant.models.families.family import LATENT_ATTENTION, Family
from fusequant.models.families.routers import followed
from fusequant.runtime.decoder.decoder import Decoder, Layer

if TYPE_CHECKING:
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer, DeepseekV3TopkRouter


def routing(gate: "DeepseekV3TopkRouter") -> Routing:
    groups = gate.num_group, gate.topk_group
    scoring, normalized = followed(gate) or ("sigmoid", bool(gate.norm_topk_prob))
    return Routing(scoring, gate.top_k, *groups, 2, normalized, gate.routed_scaling_factor)


def _layer(layer: "DeepseekV3DecoderLayer", rotated: int) -> Layer:
    pairing = "pairs_to_halves" if layer.self_attn.config.rope_interleave else "halves"
    attention = layers.latent_attention(layer.self_attn, rotated, pairing)
    return layers.layer(layer, attention, layers.feed_forward(layer.mlp, routing))


def _decoder(base: PreTrainedModel) -> Decoder:
    return layers.decoder(base, _layer)


FAMILY = Family(
    {"DeepseekV3Attention": LATENT_ATTENTION},
    "DeepseekV3MLP",
    "DeepseekV3Experts",
    ("DeepseekV3TopkRouter",),
    decoder=_decoder,
)
