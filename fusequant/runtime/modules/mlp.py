from typing import Self

import torch
from torch import Tensor, nn

from fusequant.kernels.formats import Quantized
from fusequant.kernels.ops import layers
from fusequant.runtime.modules.base import Device, QuantModule, checked_clamp, frozen_bias, refuse_dtype, result_dtype
from fusequant.runtime.modules.linear import check_plain_linear
from fusequant.runtime.packed_weight import PackedWeight
from fusequant.runtime.recipes import Scheme


class QuantMLP(QuantModule):
    """down(silu(gate(x)) · up(x)), with one cast of x and one GEMM for gate and up."""

    gate_up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        scheme: Scheme | str = "fp8",
        *,
        clamp: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(scheme, hidden_size, intermediate_size)
        self.hidden_size, self.intermediate_size, self.clamp = hidden_size, intermediate_size, checked_clamp(clamp)
        self.gate_up = PackedWeight((2, intermediate_size, hidden_size), self.scheme, device)
        self.down = PackedWeight((hidden_size, intermediate_size), self.scheme, device)
        self.register_parameter("gate_up_bias", frozen_bias(2 * intermediate_size, device, dtype) if bias else None)
        self.register_parameter("down_bias", frozen_bias(hidden_size, device, dtype) if bias else None)

    @classmethod
    def from_linears(
        cls,
        gate: nn.Linear,
        up: nn.Linear,
        down: nn.Linear,
        scheme: Scheme | str = "fp8",
        *,
        clamp: float | None = None,
    ) -> Self:
        """Quantize copies of the three projections."""
        for name, linear in (("gate", gate), ("up", up), ("down", down)):
            check_plain_linear(name, linear)
        weight, biased = gate.weight, any(linear.bias is not None for linear in (gate, up, down))
        layer = cls(
            gate.in_features, gate.out_features, biased, scheme, clamp=clamp, device=weight.device, dtype=weight.dtype
        )
        layer.gate_up.assign(gate.weight, "gate.weight", (0,))
        layer.gate_up.assign(up.weight, "up.weight", (1,))
        layer.down.assign(down.weight, "down.weight")
        if layer.gate_up_bias is not None and layer.down_bias is not None:
            for bias, linear in zip((*layer.gate_up_bias.chunk(2), layer.down_bias), (gate, up, down), strict=True):
                if linear.bias is not None:
                    bias.copy_(linear.bias.detach())
        return layer

    def forward(self, x: Tensor | Quantized, *, dtype: torch.dtype | None = None) -> Tensor:
        """`x` may be cast already, to the layer's activation format. The result is then BF16, or `dtype`."""
        gate_up, down = self._tensors("gate_up"), self._tensors("down")
        options = self._bias("gate_up_bias"), self._bias("down_bias"), self._scheme_name, self.clamp
        if isinstance(x, Quantized):
            codes = self._as_codes(x, self.hidden_size, gate_up[0])
            out = layers.mlp_of_codes(*codes, *gate_up[:3], *down, *options, self.hidden_size, result_dtype(dtype))
            return out.view(*x.data.shape[:-1], self.hidden_size)
        refuse_dtype(dtype)
        rows = self._as_rows(x, self.hidden_size, gate_up[0])
        out = layers.mlp(rows, *gate_up, *down, *options)
        return out if rows is x else out.view_as(x)
