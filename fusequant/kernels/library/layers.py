"""Custom ops for whole layers: one op a module keeps the host's share of a decode step small.

A weight crosses the boundary as data, scales and tensor scale. `scheme` is `scheme_name(weights, activations)`.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels import backends, reference
from fusequant.kernels.formats import AMAX_FLOORS, DATA_DTYPES, SCALE_DTYPES, Format, Quantized, parse_format
from fusequant.kernels.hopper.support import format_obstacle, layer_obstacle
from fusequant.kernels.library.registration import define, needs_dispatcher, refuse_gradient, unit_stride
from fusequant.kernels.options import SwiGLU
from fusequant.kernels.replay import replayed

_layer_obstacle = functools.cache(layer_obstacle)


def scheme_name(weights: Format, activations: Format | None) -> str:
    return f"{weights}/{activations or ''}"


@functools.cache
def _formats(scheme: str) -> tuple[Format, Any]:
    weights, activations = scheme.split("/")
    return parse_format(weights), parse_format(activations) if activations else None


def _backend(x: Tensor, scheme: str, widths: tuple[int, ...], experts: int = 0) -> ModuleType:
    return backends.select(x.device, _layer_obstacle(*_formats(scheme), widths, experts))


def _layer(fake: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def decorate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(x: Tensor, *arguments: Any) -> Tensor:
            return (function if x.numel() else fake)(x, *arguments)

        op = define(function.__name__, replayed(run), fake)
        refuse_gradient(op)
        return lambda x, *arguments: (op if needs_dispatcher(x) else run)(x, *arguments)

    return decorate


def _linear_result(
    x: Tensor, data: Tensor, sf: Tensor, tensor_scale: Tensor | None, bias: Tensor | None, scheme: str
) -> Tensor:
    return x.new_empty((x.shape[0], data.shape[0]))


@_layer(_linear_result)
def linear(
    x: Tensor, data: Tensor, sf: Tensor, tensor_scale: Tensor | None, bias: Tensor | None, scheme: str
) -> Tensor:
    weights, activations = _formats(scheme)
    backend = _backend(x, scheme, (x.shape[1],))
    return backend.linear(x, Quantized(data, sf, weights, tensor_scale), bias, activations)


def _mlp_result(
    x: Tensor,
    gate_up_data: Tensor,
    gate_up_sf: Tensor,
    gate_up_tensor_scale: Tensor | None,
    down_data: Tensor,
    down_sf: Tensor,
    down_tensor_scale: Tensor | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    scheme: str,
    clamp: float | None,
) -> Tensor:
    return x.new_empty((x.shape[0], down_data.shape[0]))


def _gate_up_and_down(tensors: tuple[Any, ...], fmt: Format) -> tuple[Quantized, Quantized]:
    return Quantized(tensors[0], tensors[1], fmt, tensors[2]), Quantized(tensors[3], tensors[4], fmt, tensors[5])


@_layer(_mlp_result)
def mlp(x: Tensor, *arguments: Any) -> Tensor:
    gate_up_bias, down_bias, scheme, clamp = arguments[6:]
    weights, activations = _formats(scheme)
    gate_up, down = _gate_up_and_down(arguments, weights)
    backend = _backend(x, scheme, (x.shape[1], gate_up.data.shape[-2]))
    return backend.mlp(x, gate_up, gate_up_bias, down, down_bias, activations, clamp)


def _experts_result(
    x: Tensor,
    gate_up_data: Tensor,
    gate_up_sf: Tensor,
    gate_up_tensor_scale: Tensor | None,
    down_data: Tensor,
    down_sf: Tensor,
    down_tensor_scale: Tensor | None,
    indices: Tensor,
    route_weights: Tensor,
    scheme: str,
    clamp: float | None,
) -> Tensor:
    return x.new_empty(x.shape)


@_layer(_experts_result)
def experts(x: Tensor, *arguments: Any) -> Tensor:
    indices, route_weights, scheme, clamp = arguments[6:]
    weights, activations = _formats(scheme)
    gate_up, down = _gate_up_and_down(arguments, weights)
    count, _, width, _ = gate_up.data.shape
    backend = _backend(x, scheme, (x.shape[1], width), count)
    return backend.experts(x, indices, route_weights, gate_up, down, activations, clamp)


def _activation_outputs(x: Tensor, format_name: str, clamp: float | None) -> list[Tensor]:
    fmt, rows, width = parse_format(format_name), x.shape[0], x.shape[1] // 2
    data = x.new_empty((rows, fmt.data_columns(width)), dtype=DATA_DTYPES[fmt.element])
    outputs = [data, x.new_empty(fmt.grid(rows, width), dtype=SCALE_DTYPES[fmt.scale])]
    return [*outputs, x.new_empty((rows, 1), dtype=torch.float32)] if fmt.scale == "e4m3" else outputs


def _swiglu_activations(x: Tensor, format_name: str, clamp: float | None) -> list[Tensor]:
    """SwiGLU and a cast with a recipe's fixed arithmetic: data, scales, and for NVFP4 each row's tensor scale."""
    fmt, outputs = parse_format(format_name), _activation_outputs(x, format_name, clamp)
    backend = backends.select(x.device, format_obstacle(fmt))
    if x.numel() and fmt.scale == "e4m3":
        result = reference.casts.quantize(reference.fused.activate(x, clamp), fmt)
        return [to.copy_(part) for to, part in zip(outputs, (*result, result.tensor_scale), strict=True)]  # type: ignore[arg-type]
    if x.numel():
        backend.swiglu(unit_stride(x), SwiGLU(clamp), Quantized(outputs[0], outputs[1], fmt), AMAX_FLOORS[fmt.element])
    return outputs


_swiglu_activations_op = define("swiglu_activations", _swiglu_activations, _activation_outputs)


def swiglu_activations(x: Tensor, format_name: str, clamp: float | None) -> list[Tensor]:
    return (_swiglu_activations_op if needs_dispatcher(x) else _swiglu_activations)(x, format_name, clamp)
