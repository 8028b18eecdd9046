"""GLM-4 MoE: grouped attention, and DeepSeek-V3's routing."""

from fusequant.models.families import deepseek_v3, layers
from fusequant.models.families.family import ATTENTION, Family

FAMILY = Family(
    {"Glm4MoeAttention": ATTENTION},
    "Glm4MoeMLP",
    "Glm4MoeExperts",
    ("Glm4MoeTopkRouter",),
    decoder=layers.grouped_decoder(deepseek_v3.routing),
)
