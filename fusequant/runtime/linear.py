from typing import Any, Self

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.kernels.library import layers
from fusequant.kernels.replay import replayed_forward
from fusequant.runtime.base import Device, QuantModule, frozen_bias, without_gradient
from fusequant.runtime.recipes import Scheme
from fusequant.runtime.weights import PackedWeight


def is_plain_linear(module: object) -> bool:
    """A subclass, or a pruned or parametrized layer, computes something else from the same weight."""
    return type(module) is nn.Linear and "weight" in module._parameters


def check_plain_linear(name: str, linear: nn.Module) -> None:
    if not is_plain_linear(linear):
        raise FuseQuantError(f"{name} must be a plain nn.Linear, not {type(linear).__name__}")


class QuantLinear(QuantModule):
    """nn.Linear with a packed weight. The constructor gives zero weights, ready for `load_state_dict`."""

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        scheme: Scheme | str = "fp8",
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(scheme, in_features, out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = PackedWeight((out_features, in_features), self.scheme.weights, device)
        self.register_parameter("bias", frozen_bias(out_features, device, dtype) if bias else None)

    @classmethod
    def from_linear(cls, linear: nn.Linear, scheme: Scheme | str = "fp8") -> Self:
        """Quantize a copy of `linear`."""
        check_plain_linear("linear", linear)
        weight = linear.weight
        out_features, in_features = weight.shape
        layer = cls(
            in_features, out_features, linear.bias is not None, scheme, device=weight.device, dtype=weight.dtype
        )
        layer.weight.assign(weight, "weight")
        if layer.bias is not None:
            layer.bias.copy_(linear.bias.detach())
        return layer

    def _state(self: Any) -> tuple[None, tuple[Tensor | None, ...]]:
        return None, (*self._modules["weight"].tensors(), self.bias)

    @replayed_forward
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.tensors()
        rows = self._as_rows(x, self.in_features, weight[0])
        out = layers.linear(rows, *weight, without_gradient(self.bias), self._scheme_name)
        return out if x.ndim == 2 else out.view(*x.shape[:-1], self.out_features)
