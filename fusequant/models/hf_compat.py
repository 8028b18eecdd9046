"""Every difference between the releases of transformers that we support."""

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPast

# The name of the cache, as an argument and as a result.
CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
# Older releases cache DeepSeek-V3.2's keys and values expanded, for every head.
EXPANDS_SPARSE_LATENTS = not hasattr(Cache, "update_compressed_states")


def as_input_dtype(norm: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.to(inputs[0].dtype)


def repair_norms(model: nn.Module, kind: str | None) -> None:
    """In transformers 5.17, DeepSeek-V4's FP32 norms hand FP32 to BF16 layers, which crashes."""
    norms = [module for module in model.modules() if type(module).__name__ == kind]
    with torch.device("cpu"):
        if not norms or type(norms[0])(2).float()(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.bfloat16:
            return
    for norm in norms:
        if as_input_dtype not in norm._forward_hooks.values():
            norm.register_forward_hook(as_input_dtype)
