"""Linear, MLP and expert layers. Each has the signature of its twin in `reference`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fusequant.kernels import forcing
from fusequant.kernels.ascend import first_use, gemms, operands, routes, weights
from fusequant.kernels.ascend.gemms import Job, Problem
from fusequant.kernels.ascend.operands import Values
from fusequant.kernels.formats import Format, Quantized, row_width
from fusequant.kernels.options import SwiGLU
from fusequant.kernels.reference import layers as reference
from fusequant.kernels.reference.activations import unswizzled


class _Unserved(Exception):
    """The message says why the reference must run the layer."""


def _or_reference(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(layer)
    def call(x: Tensor | Quantized, *arguments: object) -> Tensor:
        try:
            return layer(x, *arguments)
        except _Unserved as unsupported_reason:
            forcing.fall_back(str(unsupported_reason))
        restored = (weights.plain(part) if isinstance(part, Quantized) else part for part in arguments)
        return getattr(reference, layer.__name__)(x, *restored)

    return call


def lay_out(weight: Quantized, width: int, activations: Format | None, grouped: bool) -> Quantized:
    """The weight in the cube's layout, once this machine has shown that it can multiply by that and undo it."""
    problem = Problem.of(weight, width, activations, grouped)._replace(laid_out=True)
    *packed, _ = gemms.offered(problem)
    is_sound = packed and first_use.gemm_is_sound(packed[0], problem, False, weight.data.device)
    return weights.laid_out(weight) if is_sound else weight


def _product(
    tokens: Values | Quantized,
    weight: Quantized,
    bias: Tensor | None,
    activations: Format | None,
    dtype: torch.dtype,
    ends: Tensor | None = None,
) -> Tensor:
    if isinstance(tokens, Quantized):
        # E2M1 codes round an odd width up.
        width, swiglu = min(row_width(tokens.data), row_width(weight.data)), False
    else:
        width, swiglu = tokens.size[1], tokens.source.kind == "swiglu"
    problem = Problem.of(weight, width, activations, ends is not None, dtype=dtype, bias=getattr(bias, "dtype", None))
    if reason := gemms.detour(problem):
        forcing.say_once(f"is decoding weights at each call: {reason}")
    for gemm in gemms.offered(problem):
        if first_use.gemm_is_sound(gemm, problem, swiglu, weight.data.device):
            return gemm.multiply(Job(problem, tokens, weight, bias, ends))
    raise _Unserved(f"every GEMM for {weight.format} failed its first-use check")


@_or_reference
def linear(x: Tensor, weight: Quantized, bias: Tensor | None, activations: Format | None) -> Tensor:
    return _product(operands.plain(x), weight, bias, activations, x.dtype)


@_or_reference
def linear_of_codes(x: Quantized, weight: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    codes = unswizzled(x)
    return _product(codes, weight, bias, codes.format, dtype)


@_or_reference
def mlp(
    x: Tensor,
    gate_up: Quantized,
    gate_up_bias: Tensor | None,
    down: Quantized,
    down_bias: Tensor | None,
    activations: Format | None,
    clamp: float | None,
) -> Tensor:
    hidden = _product(operands.plain(x), gate_up, gate_up_bias, activations, x.dtype)
    return _product(operands.activated(hidden, SwiGLU(clamp)), down, down_bias, activations, x.dtype)


@_or_reference
def mlp_of_codes(
    x: Quantized,
    gate_up: Quantized,
    gate_up_bias: Tensor | None,
    down: Quantized,
    down_bias: Tensor | None,
    clamp: float | None,
    dtype: torch.dtype,
) -> Tensor:
    hidden = linear_of_codes(x, gate_up, gate_up_bias, dtype)
    return _product(operands.activated(hidden, SwiGLU(clamp)), down, down_bias, x.format, dtype)


@_or_reference
def experts(
    x: Tensor,
    indices: Tensor,
    route_weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    activations: Format | None,
    clamp: float | None,
) -> Tensor:
    if len(down.data) > routes.MOST_EXPERTS:
        raise _Unserved(f"torch_npu routes to at most {routes.MOST_EXPERTS} experts")
    if not first_use.routing_is_sound(x.dtype, x.device):
        raise _Unserved("torch_npu's routing failed its first-use check")
    sent = routes.dispatch(x, indices, len(down.data))
    hidden = _product(operands.plain(sent.tokens), gate_up, None, activations, x.dtype, sent.ends)
    rows = _product(operands.activated(hidden, SwiGLU(clamp)), down, None, activations, x.dtype, sent.ends)
    return routes.combine(rows, sent, route_weights)


@_or_reference
def experts_of_codes(x: Quantized, *arguments: object) -> Tensor:
    raise _Unserved("the Ascend back end routes only unquantized tokens to experts")
