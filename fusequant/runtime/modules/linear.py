from typing import Self

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.kernels.formats import Quantized
from fusequant.kernels.ops import layers
from fusequant.runtime.modules.base import Device, QuantModule, frozen_bias, refuse_dtype, result_dtype
from fusequant.runtime.packed_weight import PackedWeight
from fusequant.runtime.recipes import Scheme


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
        self.weight = PackedWeight((out_features, in_features), self.scheme, device)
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

    def _of_codes(self, x: Quantized, dtype: torch.dtype) -> Tensor:
        width, weight = self.in_features, self.weight.tensors()
        codes = self._as_codes(x, width, weight[0])
        out = layers.linear_of_codes(*codes, *weight[:3], self._bias("bias"), self._scheme_name, width, dtype)
        return out.view(*x.data.shape[:-1], self.out_features)

    def forward(self, x: Tensor | Quantized, *, dtype: torch.dtype | None = None) -> Tensor:
        """`x` may be cast already, by `FP4Prologue` or `SwiGLUCast`. The result is then BF16, or `dtype`."""
        if isinstance(x, Quantized):
            return self._of_codes(x, result_dtype(dtype))
        refuse_dtype(dtype)
        weight = self._tensors("weight")
        rows = self._as_rows(x, self.in_features, weight[0])
        out = layers.linear(rows, *weight, self._bias("bias"), self._scheme_name)
        if rows is x:
            return out
        *leading, _ = x.shape
        return out.view(*leading, self.out_features)
