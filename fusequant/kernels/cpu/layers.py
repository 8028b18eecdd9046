"""The CPU's linear, MLP and expert layers, and the casts that pack their weights."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fusequant.kernels import backend
from fusequant.kernels.backend import MatrixSpec
from fusequant.kernels.cpu.library import Library, format_fields, values, weight_fields
from fusequant.kernels.formats import (
    AMAX_FLOORS,
    DATA_DTYPES,
    SCALE_DTYPES,
    Format,
    Quantized,
    input_scale_of,
    is_microscaled,
)
from fusequant.kernels.plans import TensorSpec
from fusequant.kernels.reference import Reference, casts
from fusequant.kernels.reference.layers import decoded

_MOST_VALUES = 1 << 23  # in a launch's input or result, which bounds the FP32 working memory of a long prompt
_LEAST_ROUTES = 64  # for an expert in each part, since each part decodes all the experts
_Affine = tuple[Quantized, Tensor | None]


def _by_parts(run: Callable[..., Tensor], values_a_token: int, *by_token: Tensor) -> Tensor:
    size = max(1, _MOST_VALUES // max(1, values_a_token))
    if len(by_token[0]) <= size:
        return run(*by_token)
    return torch.cat([run(*part) for part in zip(*(tensor.split(size) for tensor in by_token), strict=True)])


def _takes_cast(x: TensorSpec, fmt: Format, data: TensorSpec, sf: TensorSpec) -> bool:
    plain_sf = sf.new(*fmt.grid(*x.shape), dtype=SCALE_DTYPES[fmt.scale])
    is_plain = sf[:3] == plain_sf[:3] and data.strides == data.new(*data.shape).strides
    return is_plain and is_microscaled(fmt) and fmt.block[1] in (16, 32, 64, 128)


class CpuLayers(Reference):
    library: Library

    def _cast(self, x: Tensor, fmt: Format, floor: float, data: Tensor, sf: Tensor, scale: Tensor | None) -> None:
        self.library.launch("Cast", values(x), *x.shape, format_fields(fmt), float(floor), scale, data, sf)

    def plan_cast(
        self,
        x: MatrixSpec,
        fmt: Format,
        floor: float,
        data: TensorSpec | None,
        sf: TensorSpec,
        seed: TensorSpec | None,
    ) -> backend.CastPlan:
        if not isinstance(x, TensorSpec) or data is None or seed is not None or not _takes_cast(x, fmt, data, sf):
            return casts.cast
        return lambda x, fmt, floor, data, sf, seed: self._cast(x, fmt, floor, data, sf, None)  # type: ignore[arg-type]

    def quantize_nvfp4(self, x: Tensor, fmt: Format, tensor_scale: Tensor) -> Quantized:
        data = x.new_empty(len(x), fmt.data_columns(x.shape[1]), dtype=DATA_DTYPES[fmt.element])
        sf = x.new_empty(fmt.grid(*x.shape), dtype=SCALE_DTYPES[fmt.scale])
        self._cast(x, fmt, AMAX_FLOORS[fmt.element], data, sf, tensor_scale)
        return Quantized(data, sf, fmt, tensor_scale)

    def product(
        self,
        x: Tensor | Quantized,
        weight: Tensor | Quantized,
        bias: Tensor | None,
        activations: Format | None,
        dtype: torch.dtype,
        indices: Tensor | None = None,
        gated: bool = False,
        clamp: float | None = None,
    ) -> Tensor:
        """A row for each token, or for each route in `indices`. `gated` gives the SwiGLU of gate and up, in FP32."""
        is_cast, shape = isinstance(x, Quantized), weight.data.shape
        x = decoded(x, weight.data) if isinstance(x, Quantized) else x
        routes, experts = (len(x), 1) if indices is None else (indices.numel(), shape[0])
        out = x.new_empty(routes, shape[-2], dtype=torch.float32 if gated else dtype)
        input_scale = input_scale_of(weight) if isinstance(weight, Quantized) and not is_cast else None
        self.library.launch(
            "Linear",
            (values(x), len(x), is_cast, format_fields(activations), weight_fields(weight, x.shape[1])),
            (None if input_scale is None else input_scale.contiguous(), values(bias)),
            (indices, routes, experts, gated, math.inf if clamp is None else float(clamp), dtype, values(out)),
        )
        return out

    def _mlp(
        self,
        x: Tensor | Quantized,
        first: _Affine,
        second: _Affine,
        fmt: Format | None,
        clamp: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        return self.product(self.product(x, *first, fmt, dtype, None, True, clamp), *second, fmt, dtype)

    def _experts(
        self,
        x: Tensor | Quantized,
        indices: Tensor,
        weights: Tensor,
        stacks: tuple[Quantized, Quantized],
        fmt: Format | None,
        clamp: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        indices, (gate_up, down) = indices.long().contiguous(), stacks
        hidden = self.product(x, gate_up, None, fmt, dtype, indices, True, clamp)
        rows = self.product(hidden, down, None, fmt, dtype, indices)
        out, sizes = rows.new_empty(len(indices), rows.shape[1]), (*indices.shape, rows.shape[1], len(down.data))
        self.library.launch("Combine", values(rows), values(weights), indices, sizes, values(out))
        return out

    def linear(self, x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, activations: Format | None) -> Tensor:
        return _by_parts(lambda x: self.product(x, weight, bias, activations, x.dtype), x.shape[1], x)

    def linear_of_codes(self, x: Quantized, weight: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self.product(x, weight, bias, x.format, dtype)

    def mlp(
        self,
        x: Tensor,
        gate_up: Quantized,
        gate_up_bias: Tensor | None,
        down: Quantized,
        down_bias: Tensor | None,
        activations: Format | None,
        clamp: float | None,
    ) -> Tensor:
        rest = (gate_up, gate_up_bias), (down, down_bias), activations, clamp, x.dtype
        return _by_parts(lambda x: self._mlp(x, *rest), max(x.shape[1], gate_up.data.shape[-2]), x)

    def mlp_of_codes(
        self,
        x: Quantized,
        gate_up: Quantized,
        gate_up_bias: Tensor | None,
        down: Quantized,
        down_bias: Tensor | None,
        clamp: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        return self._mlp(x, (gate_up, gate_up_bias), (down, down_bias), x.format, clamp, dtype)

    def routed_linear(self, x: Tensor, indices: Tensor, weight: Quantized, activations: Format | None) -> Tensor:
        return self.product(x, weight, None, activations, x.dtype, indices.long().contiguous())

    def experts(
        self,
        x: Tensor,
        indices: Tensor,
        weights: Tensor,
        gate_up: Quantized,
        down: Quantized,
        activations: Format | None,
        clamp: float | None,
    ) -> Tensor:
        def run(x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
            return self._experts(x, indices, weights, (gate_up, down), activations, clamp, x.dtype)

        width = min(max(x.shape[1], gate_up.data.shape[-2]), _MOST_VALUES // (_LEAST_ROUTES * len(down.data)))
        return _by_parts(run, width * indices.shape[1], x, indices, weights)

    def experts_of_codes(
        self,
        x: Quantized,
        indices: Tensor,
        weights: Tensor,
        gate_up: Quantized,
        down: Quantized,
        clamp: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        return self._experts(x, indices, weights, (gate_up, down), x.format, clamp, dtype)
