from typing import Self

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.kernels import layouts
from fusequant.kernels.formats import DATA_DTYPES, FLOAT_DTYPES, SCALE_DTYPES, Quantized, ceil_div
from fusequant.kernels.ops import checks, layers
from fusequant.runtime.modules.base import Device, QuantModule, frozen_bias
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
        fmt, width, weight = x.format, self.in_features, self.weight.tensors()
        if fmt != self.scheme.activations:
            raise FuseQuantError(
                f"this layer takes {self.scheme.activations or 'unquantized'} input, not {fmt}; "
                "cast with the layer's own scheme, as in FP4Prologue(layer.scheme)"
            )
        if dtype not in FLOAT_DTYPES:
            raise FuseQuantError(f"dtype must be BF16, FP16 or FP32, not {dtype}")
        leading = x.data.shape[:-1]
        checks.tensor("x.data", x.data, (DATA_DTYPES[fmt.element],), (*leading, fmt.data_columns(width)), weight[0])
        data = x.data.reshape(-1, x.data.shape[-1])
        if x.swizzled:
            shape = layouts.swizzled_shape(fmt, ceil_div(data.shape[0], layouts.SWIZZLED_ROWS), width)
            checks.tensor("x.sf", x.sf, (layouts.swizzled_dtype(fmt),), shape, data)
        else:
            checks.tensor("x.sf", x.sf, (SCALE_DTYPES[fmt.scale],), (*leading, fmt.grid(1, width)[1]), data)
        row_scales = None
        if fmt.scale == "e4m3":
            checks.tensor("x.tensor_scale", x.tensor_scale, (torch.float32,), (*leading, 1), data)
            row_scales = x.tensor_scale.reshape(-1, 1).contiguous()  # type: ignore[union-attr]
        codes = data, x.sf.reshape(-1, x.sf.shape[-1]), row_scales, x.swizzled
        out = layers.linear_of_codes(*codes, *weight[:3], self._bias("bias"), self._scheme_name, width, dtype)
        return out.view(*leading, self.out_features)

    def forward(self, x: Tensor | Quantized, *, dtype: torch.dtype | None = None) -> Tensor:
        """`x` may be cast already, by `FP4Prologue` or `SwiGLUCast`. The result is then BF16, or `dtype`."""
        if isinstance(x, Quantized):
            return self._of_codes(x, dtype or torch.bfloat16)
        if dtype is not None:
            raise FuseQuantError("dtype goes with quantized input; any other gives a result of its own dtype")
        weight = self._tensors("weight")
        rows = self._as_rows(x, self.in_features, weight[0])
        out = layers.linear(rows, *weight, self._bias("bias"), self._scheme_name)
        if rows is x:
            return out
        *leading, _ = x.shape
        return out.view(*leading, self.out_features)
