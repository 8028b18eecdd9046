"""A site is a stock module and its quantized stand-in. Weights move between the two by their stock names."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.runtime.base import QuantModule
from fusequant.runtime.experts import QuantExperts
from fusequant.runtime.linear import QuantLinear
from fusequant.runtime.mlp import QuantMLP
from fusequant.runtime.recipes import Scheme
from fusequant.runtime.weights import PackedWeight


def _skeleton(module: nn.Module) -> nn.Module:
    """A copy that shares the module's settings and holds no weights."""
    shell = copy.copy(module)
    # accelerate binds these to the original, which would keep its weights alive.
    for name in ("forward", "_old_forward", "_hf_hook"):
        shell.__dict__.pop(name, None)
    shell._parameters = {
        name: None if value is None else nn.Parameter(value.detach().to("meta"), value.requires_grad)
        for name, value in module._parameters.items()
    }
    shell._modules = {name: None if child is None else _skeleton(child) for name, child in module._modules.items()}
    return shell


class Site(ABC):
    # Stock parameter name to the stand-in's attribute, and the part of it if it holds both gate and up.
    slots: ClassVar[dict[str, tuple[str, int | None]]]

    def __init__(self, name: str, stock: nn.Module, scheme: Scheme) -> None:
        self.name, self.scheme = name, scheme
        self.skeleton: Any = _skeleton(stock)
        self.shapes = {key: parameter.shape for key, parameter in stock.named_parameters()}

    @abstractmethod
    def empty(self, device: torch.device, dtype: torch.dtype) -> QuantModule:
        """The stand-in, with zero weights."""

    def _slot(self, module: QuantModule, key: str) -> tuple[PackedWeight | Tensor, tuple[int, ...]]:
        attribute, part = self.slots[key]
        holder = getattr(module, attribute)
        if isinstance(holder, PackedWeight):
            return holder, () if part is None else (part,)
        return holder.data if part is None else holder.data.chunk(2)[part], ()

    def write(self, module: QuantModule, key: str, values: Tensor) -> None:
        name = f"{self.name}.{key}"
        if values.shape != self.shapes[key]:
            raise FuseQuantError(
                f"{name} has shape {tuple(values.shape)}; the config asks for {tuple(self.shapes[key])}"
            )
        holder, at = self._slot(module, key)
        if isinstance(holder, PackedWeight):
            holder.assign(values.reshape(holder.shape[len(at) :]), name, at)
        elif values.isfinite().all():
            holder.copy_(values.detach())
        else:
            raise FuseQuantError(f"{name} holds NaN or infinity; check the checkpoint")

    def quantized(self, stock: nn.Module) -> QuantModule:
        first = next(stock.parameters())
        module = self.empty(first.device, first.dtype).train(stock.training)
        for key, values in stock.named_parameters():
            self.write(module, key, values)
        return module

    def restored(self, module: QuantModule, dtype: torch.dtype) -> nn.Module:
        """The stock module, holding the stand-in's decoded weights."""
        stock = _skeleton(self.skeleton).train(module.training)
        state = {}
        for key, shape in self.shapes.items():
            holder, at = self._slot(module, key)
            values = holder.dequantize(dtype, at) if isinstance(holder, PackedWeight) else holder.to(dtype, copy=True)
            state[key] = values.view(shape)
        stock.load_state_dict(state, assign=True)
        return stock


class LinearSite(Site):
    slots: ClassVar = {"weight": ("weight", None), "bias": ("bias", None)}

    def empty(self, device: torch.device, dtype: torch.dtype) -> QuantModule:
        out_features, in_features = self.shapes["weight"]
        return QuantLinear(in_features, out_features, "bias" in self.shapes, self.scheme, device=device, dtype=dtype)


class MLPSite(Site):
    slots: ClassVar = {
        "gate_proj.weight": ("gate_up", 0),
        "up_proj.weight": ("gate_up", 1),
        "down_proj.weight": ("down", None),
        "gate_proj.bias": ("gate_up_bias", 0),
        "up_proj.bias": ("gate_up_bias", 1),
        "down_proj.bias": ("down_bias", None),
    }

    def empty(self, device: torch.device, dtype: torch.dtype) -> QuantModule:
        hidden_size, width = self.shapes["down_proj.weight"]
        biased = any(key.endswith("bias") for key in self.shapes)
        return QuantMLP(hidden_size, width, biased, self.scheme, device=device, dtype=dtype)


class ExpertsSite(Site):
    slots: ClassVar = {"gate_up_proj": ("gate_up", None), "down_proj": ("down", None)}

    def empty(self, device: torch.device, dtype: torch.dtype) -> QuantModule:
        count, hidden_size, width = self.shapes["down_proj"]
        return QuantExperts(count, hidden_size, width, self.scheme, device=device)
