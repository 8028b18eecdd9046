"""Casts to NVFP4 under one scale for the whole matrix, on the back ends' prologues."""

from __future__ import annotations  # torch.compile traces the planners, and can't evaluate these

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels import dispatch
from fusequant.kernels.capture import is_capturing
from fusequant.kernels.cuda.support import quantizer_unsupported_reason
from fusequant.kernels.formats import FLOAT_DTYPES, LEAST_TENSOR_SCALE, NVFP4, NVFP4Cast, Quantized
from fusequant.kernels.ops import checks
from fusequant.kernels.ops.fused import swiglu_forward
from fusequant.kernels.ops.prologue import prologue, prologue_outputs
from fusequant.kernels.ops.registration import Fill, Outputs, OutputSpecs, operator
from fusequant.kernels.options import Prologue
from fusequant.kernels.plans import QuantizedSpec, TensorSpec, unit_stride
from fusequant.kernels.reference.scales import tensor_scale_for

_FORMAT = str(NVFP4)


def _own_scale(x: Tensor) -> Tensor:
    """From the finite values, so that any other spoils only its block."""
    return tensor_scale_for(x.nan_to_num(0, 0, 0).abs_().amax())


def _checked_scale(scale: Tensor) -> Tensor:
    """This reads the value. Under capture it can't, and holds it in range instead."""
    if is_capturing(scale):
        return scale.nan_to_num(0).clamp_(min=LEAST_TENSOR_SCALE)
    checks.tensor_scale(scale.item())
    return scale


def _outputs(x: TensorSpec, scale: TensorSpec | None, swizzle: bool, fused: str | None, _: float | None) -> OutputSpecs:
    return prologue_outputs(x, None, None, _FORMAT, swizzle, fused)


@operator("nvfp4_cast(Tensor x, Tensor? tensor_scale, bool swizzle, str? fused, float? clamp)", _outputs)
def _cast_op(
    outputs: OutputSpecs, x: TensorSpec, scale: TensorSpec | None, swizzle: bool, fused: str | None, clamp: float | None
) -> Fill:
    """The scale stays on the device. Without one, x must hold the values themselves."""
    x, as_rows = unit_stride(x)
    options = Prologue(fused, clamp, tensor_scale=x.new(1, 1, dtype=torch.float32))
    backend = dispatch.select(x.device, quantizer_unsupported_reason(NVFP4, 2 * outputs[0].shape[1]))
    cast = backend.plan_prologue(x, options, QuantizedSpec(outputs[0], outputs[1], NVFP4, outputs[2], swizzle))

    def fill(out: Outputs, x: Tensor, scale: Tensor | None) -> None:
        scale = (_own_scale(x) if scale is None else _checked_scale(scale)).reshape(1, 1)
        cast(as_rows(x), Prologue(fused, clamp, tensor_scale=scale), Quantized(out[0], out[1], NVFP4, out[2], swizzle))

    return fill


def _cast(x: Tensor, scale: Tensor | float | None, swizzle: bool, fused: str | None, clamp: float | None) -> NVFP4Cast:
    checks.one_of("swizzle", swizzle, (False, True))
    x, swizzle = x.detach(), bool(swizzle)
    if isinstance(scale, Tensor):
        checks.tensor("tensor_scale", scale, (torch.float32,), beside=x)
        if scale.numel() != 1:
            raise FuseQuantError(f"tensor_scale must hold one value, not shape {tuple(scale.shape)}")
        scale = scale.detach().reshape(())
    if scale is None or isinstance(scale, Tensor):
        data, sf, row_scales = _cast_op(x, scale, swizzle, fused, clamp)
    else:
        data, sf, row_scales = prologue(x, None, None, _FORMAT, swizzle, fused, clamp, 0.0, checks.tensor_scale(scale))
    if x.shape[0]:
        scale = row_scales[0, 0]
    elif not isinstance(scale, Tensor):
        scale = row_scales.new_full((), scale or LEAST_TENSOR_SCALE)
    return NVFP4Cast(data, sf, scale, swizzle)


def _check_input(x: Tensor, multiple: int, why: str) -> None:
    checks.tensor("x", x, FLOAT_DTYPES)
    if x.ndim != 2 or x.shape[1] == 0 or x.shape[1] % multiple:
        raise FuseQuantError(
            f"x must be a matrix whose width is a positive multiple of {multiple}, since {why}; "
            f"not of shape {tuple(x.shape)}"
        )


def nvfp4_cast(x: Tensor, tensor_scale: Tensor | float | None = None, swizzle: bool = False) -> NVFP4Cast:
    """`(data, sf, tensor_scale)`: E2M1 codes, an E4M3 scale for each 16, and an FP32 one, by default amax / 2688."""
    _check_input(x, 2, "a byte holds two values")
    return _cast(x, tensor_scale, swizzle, None, None)


def swiglu_forward_and_nvfp4_cast(
    x: Tensor, tensor_scale: Tensor | float | None = None, swizzle: bool = False, clamp_value: float | None = None
) -> NVFP4Cast:
    """`nvfp4_cast` of the FP32 `swiglu_forward`. With a `tensor_scale` it takes one pass over memory."""
    _check_input(x, 4, "it has a gate half and an up half, and a byte holds two values")
    clamp = None if clamp_value is None else checks.number("clamp_value", clamp_value, 0)
    if tensor_scale is None:  # no code can be written before the largest value is known
        return _cast(swiglu_forward(x.detach(), "fp32", clamp_value=clamp), None, swizzle, None, None)
    return _cast(x, tensor_scale, swizzle, "swiglu", clamp)
