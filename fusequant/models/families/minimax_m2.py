"""MiniMax-M2: grouped attention whose queries and keys are normed across all heads, and sigmoid routing."""

from typing import TYPE_CHECKING

from fusequant.kernels.steps import Routing
from fusequant.models.families import layers
from fusequant.models.families.family import ATTENTION, Family

if TYPE_CHECKING:
    from transformers.models.minimax_m2.modeling_minimax_m2 import MiniMaxM2TopKRouter


def _routing(gate: "MiniMaxM2TopKRouter") -> Routing:
    return Routing("sigmoid", gate.top_k, normalized=True, rounded=True)  # rounded as Mixtral's


FAMILY = Family(
    {"MiniMaxM2Attention": ATTENTION},
    None,
    "MiniMaxM2Experts",
    ("MiniMaxM2TopKRouter",),
    decoder=layers.grouped_decoder(_routing),
)
