"""The size of transformers' attention cache, from a config."""

from typing import Any

from transformers import Cache

from fusequant.kernels.formats import ceil_div

# Older releases cache DeepSeek-V3.2's keys and values expanded, for every head.
_EXPANDS_SPARSE_LATENTS = not hasattr(Cache, "update_compressed_states")


def _compressed_values(config: Any, layer: int, tokens: int) -> int:
    """DeepSeek-V4: a window of keys and values, and an entry for each run of earlier tokens."""
    kind, window = config.layer_types[layer], 2 * min(tokens, config.sliding_window) * config.head_dim
    if not (rate := config.compress_rates.get(kind)):
        return window
    overlaps = kind == "compressed_sparse_attention"
    width = config.head_dim + config.index_head_dim * overlaps
    # The unfinished run holds a value and a gate for each token. Overlapping runs hold two of each, and the run before.
    unfinished = (8 if overlaps else 2) * rate
    return window + (ceil_div(tokens, rate) + unfinished) * width


def cached_values(config: Any, layer: int, tokens: int) -> int:
    """How many numbers one layer keeps for one sequence, at most."""
    if getattr(config, "compress_rates", None):
        return _compressed_values(config, layer, tokens)
    heads = config.num_attention_heads
    if getattr(config, "kv_lora_rank", None):
        index_width = getattr(config, "index_head_dim", 0)
        if index_width and _EXPANDS_SPARSE_LATENTS:
            return tokens * (heads * (config.qk_head_dim + config.v_head_dim) + index_width)
        return tokens * (config.kv_lora_rank + config.qk_rope_head_dim + index_width)
    if (kinds := getattr(config, "layer_types", None)) and kinds[layer] == "sliding_attention":
        tokens = min(tokens, config.sliding_window)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return tokens * 2 * width * (getattr(config, "num_key_value_heads", None) or heads)
