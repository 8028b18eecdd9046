"""Reads a patched model as a `Decoder`, or says why it is none, and notices when that reading goes stale."""

import itertools
import operator
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusequant.models import hf_compat
from fusequant.models.families import FAMILIES
from fusequant.models.families.layers import Unsupported, require
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.modules.base import QuantModule

_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


def is_hooked(module: nn.Module) -> bool:
    """transformers leaves idle hooks after a call that asked for hidden states, and ours repair its norms."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    own = ("transformers.", hf_compat.__name__)
    return "forward" in vars(module) or any(not getattr(hook, "__module__", "").startswith(own) for hook in hooks)


def _check_untouched(base: PreTrainedModel, prefix: str, fp32_norm: str | None) -> None:
    """The decoder calls few of the model's modules, and a graph calls none."""
    require(not any(_GLOBAL_HOOKS), "there is a hook on all modules")
    dtype = base.get_input_embeddings().weight.dtype
    for name, module in itertools.islice(base.named_modules(prefix=base.base_model_prefix), 1, None):
        kind = type(module)
        require(not is_hooked(module), f"{name} has a hook")
        require(kind.__module__.startswith(("torch.nn.modules", "transformers.", "fusequant.")), f"{name} is custom")
        require(not (module.training and getattr(module, "attention_dropout", 0)), f"{name} is training, with dropout")
        if name.endswith("norm") and "indexer" not in name:
            is_own = kind.__name__ in (f"{prefix}RMSNorm", f"{prefix}UnweightedRMSNorm")
            require(is_own and (fp32_norm or module.weight.dtype == dtype), f"{name} is an unusual norm")
    require(type(base.get_input_embeddings()) is nn.Embedding, "its embedding is custom")
    devices = {tensor.device for tensor in itertools.chain(base.parameters(), base.buffers())}
    require(len(devices) == 1, "it is spread over several devices")
    require(any(isinstance(module, QuantModule) for module in base.modules()), "its layers aren't quantized")


def describe(base: PreTrainedModel) -> Decoder:
    """`base` is a model without its head."""
    kind, family = type(base), FAMILIES.get(base.config.model_type)
    prefix, is_stock = kind.__name__.removesuffix("Model"), kind.__module__.startswith("transformers.")
    if family is None or family.decoder is None or not is_stock or f"{prefix}Attention" not in family.linears:
        raise Unsupported(f"there is no fused decoder for {kind.__name__}")
    _check_untouched(base, prefix, family.fp32_norm)
    require(getattr(base.config, "is_causal", True) is not False, "its attention isn't causal")
    return family.decoder(base)


class Snapshot:
    """A model's modules, hooks, settings and addresses. Every call compares it, so no loop here runs in Python."""

    def __init__(self, base: PreTrainedModel) -> None:
        modules = list(base.modules())
        settings = [
            (state, name)
            for state in (vars(base.config), *map(vars, modules))
            for name in (*state, "forward")
            if not name.startswith("_") and not isinstance(state.get(name), Tensor)
        ]
        self._states, self._names = zip(*settings, strict=True)
        self._values = list(map(dict.get, self._states, self._names))
        hooks = [hooks for module in modules[1:] for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        self._hooks = [*hooks, *_GLOBAL_HOOKS]
        self._children = [module._modules for module in modules if module._modules]
        self._tensors = [held for module in modules for held in (module._parameters, module._buffers) if held]
        self._fingerprint = self._take()

    def _take(self) -> list[list[int | torch.dtype]]:
        def members(holders: list[dict]) -> Iterator:
            return itertools.chain.from_iterable(map(dict.values, holders))

        tensors = [tensor for tensor in members(self._tensors) if tensor is not None]
        return [
            list(itertools.chain.from_iterable(filter(None, self._hooks))),
            list(map(id, members(self._children))),
            list(map(Tensor.data_ptr, tensors)),
            list(map(operator.attrgetter("dtype"), tensors)),
        ]

    def is_current(self) -> bool:
        same = all(map(operator.is_, map(dict.get, self._states, self._names), self._values))
        return same and self._take() == self._fingerprint
