"""What fusequant knows of one model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedModel

from fusequant.runtime.decoder.decoder import Decoder

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
LATENT_ATTENTION = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")


def cached_values(config: PreTrainedConfig, layer: int, tokens: int) -> int:
    """How many numbers one layer of latent or grouped attention keeps for one sequence, at most."""
    kind = kinds[layer] if (kinds := getattr(config, "layer_types", None)) else "full_attention"
    if kind == "linear_attention" or "attention" not in kind or not hasattr(config, "num_attention_heads"):
        return 0  # a recurrent state doesn't grow, and isn't counted
    if getattr(config, "kv_lora_rank", None):
        return tokens * (config.kv_lora_rank + config.qk_rope_head_dim + getattr(config, "index_head_dim", 0))
    if kind == "sliding_attention":
        tokens = min(tokens, config.sliding_window)
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return tokens * 2 * width * (getattr(config, "num_key_value_heads", None) or heads)


@dataclass(frozen=True)
class Family:
    """Modules are known by class name. Attribute names alone would mislead: not every `gate_proj` is an MLP's."""

    linears: Mapping[str, tuple[str, ...]]  # the linears to quantize, by the class that holds them
    mlp: str | None = None  # has gate_proj, up_proj and down_proj
    experts: str | None = None  # has the stacked parameters gate_up_proj and down_proj
    routers: tuple[str, ...] = ()  # a plain linear is known by its attribute
    clamp: str | None = None  # the attribute of `mlp` and `experts` that limits their SwiGLU's inputs
    block_diagonal: str | None = None  # a linear with `n_groups`
    fp32_norm: str | None = None  # keeps its weight in FP32, and in some releases of transformers its result too
    decoder: Callable[[PreTrainedModel], Decoder] | None = None  # reads the base model's layers
    cached_values: Callable[[PreTrainedConfig, int, int], int] = cached_values
