"""Llama: grouped attention and dense MLPs."""

from fusequant.models.families import layers
from fusequant.models.families.family import ATTENTION, Family

FAMILY = Family({"LlamaAttention": ATTENTION}, "LlamaMLP", decoder=layers.grouped_decoder())
