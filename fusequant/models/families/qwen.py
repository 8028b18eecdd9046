"""Qwen2 and Qwen3, dense and MoE: grouped attention, in some layers over a sliding window."""

from typing import TYPE_CHECKING

from fusequant.kernels.steps import Routing
from fusequant.models.families import layers
from fusequant.models.families.family import ATTENTION, Family

if TYPE_CHECKING:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter


def _routing(gate: "Qwen3MoeTopKRouter") -> Routing:
    return Routing("softmax", gate.top_k, normalized=gate.norm_topk_prob, rounded=True)


QWEN2 = Family({"Qwen2Attention": ATTENTION}, "Qwen2MLP", decoder=layers.grouped_decoder())
QWEN2_MOE = Family(
    {"Qwen2MoeAttention": ATTENTION},
    "Qwen2MoeMLP",
    "Qwen2MoeExperts",
    ("Qwen2MoeTopKRouter", "shared_expert_gate"),
    decoder=layers.grouped_decoder(_routing),
)
QWEN3 = Family({"Qwen3Attention": ATTENTION}, "Qwen3MLP", decoder=layers.grouped_decoder())
QWEN3_MOE = Family(
    {"Qwen3MoeAttention": ATTENTION},
    "Qwen3MoeMLP",
    "Qwen3MoeExperts",
    ("Qwen3MoeTopKRouter",),
    decoder=layers.grouped_decoder(_routing),
)
