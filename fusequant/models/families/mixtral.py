"""Mixtral: grouped attention, and a softmax over the chosen experts."""

from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from fusequant.kernels.steps import Routing
from fusequant.models.families import layers
from fusequant.models.families.family import ATTENTION, Family
from fusequant.runtime.decoder.decoder import Decoder, Layer

if TYPE_CHECKING:
    from transformers.models.mixtral.modeling_mixtral import MixtralDecoderLayer, MixtralTopKRouter


def _routing(gate: "MixtralTopKRouter") -> Routing:
    # Rounded logits choose the modules' experts. The price is rounded weights, which the modules keep in FP32.
    return Routing("softmax", gate.top_k, normalized=True, rounded=True)


def _layer(layer: "MixtralDecoderLayer", rotated: int) -> Layer:
    attention = layers.grouped_attention(layer.self_attn, rotated)._replace(
        window=layer.self_attn.config.sliding_window
    )
    return layers.layer(layer, attention, layers.feed_forward(layer.mlp, _routing))


def _decoder(base: PreTrainedModel) -> Decoder:
    return layers.decoder(base, _layer)


FAMILY = Family({"MixtralAttention": ATTENTION}, None, "MixtralExperts", ("MixtralTopKRouter",), decoder=_decoder)
