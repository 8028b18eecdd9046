"""Reads a patched model as a `Decoder`, or says why it is none, and notices when that reading goes stale."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TypeGuard, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusequant.models import hf_compat
from fusequant.models.attention_options import options_of
from fusequant.models.families import FAMILIES
from fusequant.models.families.layers import Unsupported, require
from fusequant.models.placement.expert_parallel import SameTokens
from fusequant.models.placement.layer_split import staged
from fusequant.models.placement.offload import execution_devices, is_only_placed
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.distributed import expert_shard, splits
from fusequant.runtime.modules.base import QuantModule
from fusequant.runtime.modules.host_experts import HostExperts
from fusequant.runtime.packed_weight import PackedWeight

_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_is_not_none: Callable[[Tensor | None], TypeGuard[Tensor]] = functools.partial(operator.is_not, None)  # type: ignore[assignment]
_requires_grad = operator.attrgetter("requires_grad")


def is_hooked(module: nn.Module) -> bool:
    """transformers leaves idle hooks after a call that asked for hidden states, and ours repair its norms or join
    the ranks."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    own = ("transformers.", hf_compat.__name__, expert_shard.__name__, splits.__name__, SameTokens.__module__)
    is_replaced = "forward" in vars(module) and not is_only_placed(module)
    return is_replaced or any(not getattr(hook, "__module__", "").startswith(own) for hook in hooks)


def _check_untouched(base: PreTrainedModel, prefix: str, fp32_norm: str | None) -> None:
    """The decoder calls few of the model's modules, and a graph calls none."""
    require(not any(_GLOBAL_HOOKS), "there is a hook on all modules")
    dtype = base.get_input_embeddings().weight.dtype
    for name, module in itertools.islice(base.named_modules(prefix=base.base_model_prefix), 1, None):
        kind = type(module)
        require("lora" not in module._modules, f"{name} has an adapter that isn't merged")
        require(not is_hooked(module), f"{name} has a hook")
        require(kind.__module__.startswith(("torch.nn.modules", "transformers.", "fusequant.")), f"{name} is custom")
        require(not (module.training and getattr(module, "attention_dropout", 0)), f"{name} is training, with dropout")
        if name.endswith("norm") and "indexer" not in name:
            is_own = kind.__name__ in (f"{prefix}RMSNorm", f"{prefix}UnweightedRMSNorm")
            require(is_own and (fp32_norm or module.weight.dtype == dtype), f"{name} is an unusual norm")
    require(type(base.get_input_embeddings()) is nn.Embedding, "its embedding is custom")
    own = set(base.modules()) - HostExperts.within(base)
    tensors = (held for module in own for held in (*module._parameters.values(), *module._buffers.values()))
    devices = {tensor.device for tensor in tensors if tensor is not None}
    require(len(devices) == 1 or execution_devices(base), "it is spread over several devices")
    require(any(isinstance(module, QuantModule) for module in base.modules()), "its layers aren't quantized")


def describe(base: PreTrainedModel) -> Decoder:
    """`base` is a model without its head."""
    kind, family = type(base), FAMILIES.get(base.config.model_type)
    prefix, is_stock = kind.__name__.removesuffix("Model"), kind.__module__.startswith("transformers.")
    if family is None or family.decoder is None or not is_stock or f"{prefix}Attention" not in family.linears:
        raise Unsupported(f"there is no fused decoder for {kind.__name__}")
    _check_untouched(base, prefix, family.fp32_norm)
    require(getattr(base.config, "is_causal", True) is not False, "its attention isn't causal")

    def read(model: PreTrainedModel, layers_of: Callable[[PreTrainedModel], Decoder] = family.decoder) -> Decoder:
        return options_of(model).applied(layers_of(model), model)

    return staged(base, read) if execution_devices(base) else read(base)


def _settings(module: nn.Module) -> Iterator[tuple[dict, str]]:
    """Where the module keeps what a `Decoder` may have read, tensors apart."""
    state = vars(module)
    if isinstance(module, QuantModule | nn.Linear):  # their sizes are their weights'
        names = ["clamp"] if "clamp" in state else []
    else:
        names = [name for name in state if not name.startswith("_") and not isinstance(state[name], Tensor)]
    yield from ((state, name) for name in (*names, "forward"))
    yield from ((module._modules, name) for name in module._modules)


class _Watch:
    """Notices a new value at some places in dicts, and a change to some tables of hooks."""

    def __init__(self, places: Iterable[tuple[dict, str]], hooks: Iterable[dict]) -> None:
        self._places, self._hooks = tuple(zip(*places, strict=True)), list(hooks)
        self._taken = self._take()

    def _take(self) -> tuple[object, ...]:
        return list(map(dict.get, *self._places)), list(itertools.chain.from_iterable(filter(None, self._hooks)))

    def is_current(self) -> bool:
        return self._take() == self._taken


def _hooks(modules: Iterable[nn.Module]) -> list[dict]:
    return [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]


class Snapshot:
    """A model's modules, hooks, settings and addresses. Every call compares it, so no loop here runs in Python."""

    def __init__(self, base: PreTrainedModel) -> None:
        called = [module for module in base.modules() if module is not base and not isinstance(module, PackedWeight)]
        holders = [held for module in base.modules() for held in (module._parameters, module._buffers)]
        settings = [place for module in called for place in _settings(module)]
        settings += [(vars(base.config), name) for name in vars(base.config) if not name.startswith("_")]
        settings += [(held, name) for held in holders for name in held if held[name] is None]
        self._layers = _Watch(settings, _hooks(called))
        embeddings = [module for module in base.children() if isinstance(module, nn.Embedding)]
        entry = [(base._modules, name) for name in base._modules] + [(vars(each), "forward") for each in embeddings]
        self._entry = _Watch(entry, [*_hooks(embeddings), *_GLOBAL_HOOKS])
        tensors = [(held, name) for held in holders for name in held if held[name] is not None]
        self._tensors, self._first_weight = tuple(zip(*tensors, strict=True)), next(base.parameters())
        self._parameters = [module._parameters.values() for module in base.modules() if module._parameters]
        self._memory = self._find_memory()

    def _find_memory(self) -> tuple[list[int], torch.dtype] | None:
        tensors = cast("Iterator[Tensor]", map(operator.getitem, *self._tensors))
        try:
            return list(map(Tensor.data_ptr, tensors)), self._first_weight.dtype
        except (KeyError, TypeError):  # a tensor has been deleted, or set to None
            return None

    def allows_replay(self) -> bool:
        """Whether a graph can run without a fault, right or not: its weights are where they were, and a call's ids
        still index its embedding."""
        return self._find_memory() == self._memory and self._entry.is_current()

    def has_same_layers(self) -> bool:
        return self._layers.is_current()

    def is_current(self) -> bool:
        return self.allows_replay() and self.has_same_layers()

    def needs_gradients(self) -> bool:
        return any(map(_requires_grad, filter(_is_not_none, itertools.chain.from_iterable(self._parameters))))
