"""What to quantize in each model family."""

from dataclasses import dataclass

from fusequant.errors import FuseQuantError

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_LATENT_ATTENTION = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")


@dataclass(frozen=True)
class Family:
    """Modules are known by class name. Attribute names alone would mislead: not every `gate_proj` is an MLP's."""

    attention: str
    projections: tuple[str, ...]  # the attention class's linears
    mlp: str | None = None  # has gate_proj, up_proj and down_proj
    experts: str | None = None  # has the stacked parameters gate_up_proj and down_proj
    router: str | None = None


FAMILIES = {
    "deepseek_v2": Family(
        "DeepseekV2Attention", _LATENT_ATTENTION, "DeepseekV2MLP", "DeepseekV2Experts", "DeepseekV2TopkRouter"
    ),
    "deepseek_v3": Family(
        "DeepseekV3Attention", _LATENT_ATTENTION, "DeepseekV3MLP", "DeepseekV3Experts", "DeepseekV3TopkRouter"
    ),
    "granitemoe": Family("GraniteMoeAttention", _ATTENTION, experts="GraniteMoeExperts", router="GraniteMoeTopKRouter"),
    "llama": Family("LlamaAttention", _ATTENTION, "LlamaMLP"),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise FuseQuantError(f"unknown model type {model_type!r}; fusequant knows {', '.join(FAMILIES)}")
    return FAMILIES[model_type]
