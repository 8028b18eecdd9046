"""Describes a patched transformers model as a `Decoder`, or says why it is none."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fusequant.models.families import FAMILIES
from fusequant.models.families.layers import Undescribable, require
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.modules.base import QuantModule

__all__ = ["Undescribable", "describe"]
_STREAMS = "DeepseekV4"


def _is_hooked(module: nn.Module) -> bool:
    """transformers leaves idle hooks after a call that asked for hidden states, and ours repair its norms."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(
        not getattr(hook, "__module__", "").startswith(("transformers.", "fusequant.models.hf_compat"))
        for hook in hooks
    )


def _check_untouched(model: Any, modules: Iterable[tuple[str, Any]], prefix: str) -> None:
    """The decoder calls few of the model's modules, and a graph calls none."""
    embedding = model.get_input_embeddings().weight
    require(embedding.dtype in (torch.bfloat16, torch.float16), f"it is in {embedding.dtype}")
    require(embedding.shape[1] % 8 == 0, "its hidden size is no multiple of 8")
    kinds, devices = set(), set()
    for name, module in modules:  # on every call, and so kept lean
        kind, state = type(module), vars(module)
        if "forward" in state or ((state["_forward_hooks"] or state["_forward_pre_hooks"]) and _is_hooked(module)):
            raise Undescribable(f"{name or 'the model'} has a hook")
        if kind not in kinds and not kind.__module__.startswith(("torch.nn.modules", "transformers.", "fusequant.")):
            raise Undescribable(f"{name} is a custom module")
        kinds.add(kind)
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            if tensor is not None:
                devices.add(tensor.device)
        if name.endswith("norm") and "indexer" not in name:
            is_own = kind.__name__ in (f"{prefix}RMSNorm", f"{prefix}UnweightedRMSNorm")
            require(
                is_own and (prefix == _STREAMS or module.weight.dtype == embedding.dtype), f"{name} is an unusual norm"
            )
    require(len(devices) == 1, "it is spread over several devices")
    require(any(issubclass(kind, QuantModule) for kind in kinds), "it isn't quantized")


def describe(model: Any, named_modules: Iterable[tuple[str, Any]] | None = None) -> Decoder:
    kind = type(model).__name__
    prefix = kind.removesuffix("ForCausalLM")
    read = FAMILIES[model.config.model_type].decoder if model.config.model_type in FAMILIES else None
    if read is None or prefix == kind:
        raise Undescribable(f"there is none for {kind}")
    _check_untouched(model, named_modules or model.named_modules(), prefix)
    rope_type = model.model.rotary_emb.rope_type
    rope_types = {*rope_type.values()} if isinstance(rope_type, dict) else {rope_type}
    require(rope_types.isdisjoint(("dynamic", "longrope")), "its rotary angles change with the length")
    return read(model)


def decoder_status(model: Any) -> str:
    try:
        describe(model)
    except Undescribable as reason:
        return str(reason)
    return "fused" if model.device.type == "cuda" else f"it is on the {model.device.type}"
