"""GraniteMoE: grouped attention, no shared experts, and multipliers on the embedding, the residual and the logits."""

import dataclasses
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from fusequant.kernels.steps import Routing
from fusequant.models.families import layers
from fusequant.models.families.family import ATTENTION, Family
from fusequant.runtime.decoder.decoder import Decoder, Layer

if TYPE_CHECKING:
    from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeDecoderLayer, GraniteMoeTopKRouter


def _routing(gate: "GraniteMoeTopKRouter") -> Routing:
    return Routing("softmax", gate.top_k, normalized=True, rounded=True)


def _layer(layer: "GraniteMoeDecoderLayer", rotated: int) -> Layer:
    feed_forward = layers.feed_forward(layer.block_sparse_moe, _routing, "router")
    return layers.layer(layer, layers.grouped_attention(layer.self_attn, rotated), feed_forward)


def _decoder(base: PreTrainedModel) -> Decoder:
    return dataclasses.replace(
        layers.decoder(base, _layer),
        embedding_multiplier=float(base.config.embedding_multiplier),
        residual_multiplier=float(base.config.residual_multiplier),
        logits_divisor=float(base.config.logits_scaling),
    )


FAMILY = Family(
    {"GraniteMoeAttention": ATTENTION}, None, "GraniteMoeExperts", ("GraniteMoeTopKRouter",), decoder=_decoder
)
