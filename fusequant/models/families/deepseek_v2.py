"""DeepSeek-V2: latent attention, and softmax routing beside shared experts."""

from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from fusequant.kernels.steps import Routing
from fusequant.models.families import layers
from fusequant.models.families.family import LATENT_ATTENTION, Family
from fusequant.models.families.routers import followed
from fusequant.runtime.decoder.decoder import Decoder, Layer

if TYPE_CHECKING:
    from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2DecoderLayer, DeepseekV2TopkRouter


def _routing(gate: "DeepseekV2TopkRouter") -> Routing:
    groups, top_groups = (1, 1) if gate.topk_method == "greedy" else (gate.num_group, gate.topk_group)
    scoring, normalized = followed(gate) or ("softmax", False)
    return Routing(scoring, gate.top_k, groups, top_groups, 1, normalized, gate.routed_scaling_factor)


def _layer(layer: "DeepseekV2DecoderLayer", rotated: int) -> Layer:
    attention = layers.latent_attention(layer.self_attn, rotated, "pairs")
    return layers.layer(layer, attention, layers.feed_forward(layer.mlp, _routing))


def _decoder(base: PreTrainedModel) -> Decoder:
    return layers.decoder(base, _layer)


FAMILY = Family(
    {"DeepseekV2Attention": LATENT_ATTENTION},
    "DeepseekV2MLP",
    "DeepseekV2Experts",
    ("DeepseekV2TopkRouter",),
    decoder=_decoder,
)
