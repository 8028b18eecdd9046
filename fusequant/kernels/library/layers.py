"""Custom ops for whole layers: one op a module keeps the host's share of a decode step small.

A weight crosses the boundary as data, scales, tensor scale and input scale.
`scheme` is `scheme_name(weights, activations)`.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels import dispatch
from fusequant.kernels.cuda.quant.elementwise import realigned
from fusequant.kernels.cuda.support import layer_obstacle
from fusequant.kernels.formats import Format, Quantized, Weight, parse_format
from fusequant.kernels.library.registration import define, needs_dispatcher, refuse_gradient
from fusequant.kernels.replay import replayed

_layer_obstacle = functools.cache(layer_obstacle)


def scheme_name(weights: Format, activations: Format | None) -> str:
    return f"{weights}/{activations or ''}"


@functools.cache
def _formats(scheme: str) -> tuple[Format, Any]:
    weights, activations = scheme.split("/")
    return parse_format(weights), parse_format(activations) if activations else None


def _backend(x: Tensor, scheme: str, widths: tuple[int, ...], experts: int = 0) -> ModuleType:
    return dispatch.select(x.device, _layer_obstacle(*_formats(scheme), widths, experts, x.dtype))


def _layer(fake: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def decorate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(x: Tensor, *arguments: Any) -> Tensor:
            return (function if x.numel() else fake)(x, *arguments)

        op = define(function.__name__, replayed(run), fake)
        refuse_gradient(op)
        return lambda x, *arguments: (op if needs_dispatcher(x) else run)(x, *arguments)

    return decorate


def _linear_result(
    x: Tensor,
    data: Tensor,
    sf: Tensor,
    tensor_scale: Tensor | None,
    input_scale: Tensor | None,
    bias: Tensor | None,
    scheme: str,
) -> Tensor:
    return x.new_empty((x.shape[0], data.shape[0]))


@_layer(_linear_result)
def linear(x: Tensor, *arguments: Any) -> Tensor:
    data, sf, tensor_scale, input_scale, bias, scheme = arguments
    weights, activations = _formats(scheme)
    backend = _backend(x, scheme, (x.shape[1],))
    return backend.linear(x, Weight.of(data, sf, tensor_scale, input_scale, weights), bias, activations)


def _linear_of_codes_result(
    x: Tensor,
    x_sf: Tensor,
    x_tensor_scale: Tensor | None,
    swizzled: bool,
    data: Tensor,
    sf: Tensor,
    tensor_scale: Tensor | None,
    bias: Tensor | None,
    scheme: str,
    width: int,
    dtype: torch.dtype,
) -> Tensor:
    return x.new_empty((x.shape[0], data.shape[0]), dtype=dtype)


@_layer(_linear_of_codes_result)
def linear_of_codes(x: Tensor, x_sf: Tensor, x_tensor_scale: Tensor | None, swizzled: bool, *arguments: Any) -> Tensor:
    data, sf, tensor_scale, bias, scheme, width, dtype = arguments
    weights, activations = _formats(scheme)
    codes = Quantized(realigned(x.contiguous()), x_sf.contiguous(), activations, x_tensor_scale, swizzled)
    return _backend(x, scheme, (width,)).linear_of_codes(codes, Quantized(data, sf, weights, tensor_scale), bias, dtype)


def _mlp_result(
    x: Tensor,
    gate_up_data: Tensor,
    gate_up_sf: Tensor,
    gate_up_tensor_scale: Tensor | None,
    gate_up_input_scale: Tensor | None,
    down_data: Tensor,
    down_sf: Tensor,
    down_tensor_scale: Tensor | None,
    down_input_scale: Tensor | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    scheme: str,
    clamp: float | None,
) -> Tensor:
    return x.new_empty((x.shape[0], down_data.shape[0]))


def _gate_up_and_down(tensors: tuple[Any, ...], fmt: Format) -> tuple[Quantized, Quantized]:
    return Weight.of(*tensors[:4], format=fmt), Weight.of(*tensors[4:8], format=fmt)  # type: ignore[misc]


@_layer(_mlp_result)
def mlp(x: Tensor, *arguments: Any) -> Tensor:
    gate_up_bias, down_bias, scheme, clamp = arguments[8:]
    weights, activations = _formats(scheme)
    gate_up, down = _gate_up_and_down(arguments, weights)
    backend = _backend(x, scheme, (x.shape[1], gate_up.data.shape[-2]))
    return backend.mlp(x, gate_up, gate_up_bias, down, down_bias, activations, clamp)


def _experts_result(
    x: Tensor,
    gate_up_data: Tensor,
    gate_up_sf: Tensor,
    gate_up_tensor_scale: Tensor | None,
    gate_up_input_scale: Tensor | None,
    down_data: Tensor,
    down_sf: Tensor,
    down_tensor_scale: Tensor | None,
    down_input_scale: Tensor | None,
    indices: Tensor,
    route_weights: Tensor,
    scheme: str,
    clamp: float | None,
) -> Tensor:
    return x.new_empty(x.shape)


@_layer(_experts_result)
def experts(x: Tensor, *arguments: Any) -> Tensor:
    indices, route_weights, scheme, clamp = arguments[8:]
    weights, activations = _formats(scheme)
    gate_up, down = _gate_up_and_down(arguments, weights)
    count, width = len(gate_up.data), gate_up.data.shape[1:-1].numel() // 2  # a back end may have joined gate and up
    backend = _backend(x, scheme, (x.shape[1], width), count)
    return backend.experts(x, indices, route_weights, gate_up, down, activations, clamp)
