"""Modules that cast activations, for a quantized layer or another GEMM to read."""

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.kernels.formats import FLOAT_DTYPES, MXFP4, MXFP8, NVFP4, Format, Quantized
from fusequant.kernels.ops import checks
from fusequant.kernels.ops.prologue import prologue
from fusequant.kernels.options import Prologue
from fusequant.runtime.modules.base import checked_clamp
from fusequant.runtime.recipes import Scheme, as_scheme, checked_format

_NAMED = {"nvfp4": NVFP4, "nvfp4-a4": NVFP4, "mxfp4": MXFP4, "mxfp8": MXFP8}


def _activation_format(format: Format | Scheme | str, module: str) -> Format:
    fmt = format if isinstance(format, Format) else as_scheme(format).activations
    if fmt is None:
        raise FuseQuantError(f"{format} doesn't quantize activations, so {module} has no format to cast to")
    return checked_format("format", fmt)


def _cast(x: Tensor, fmt: Format, name: str, swizzled: bool, options: Prologue[Tensor]) -> Quantized:
    if options.fused == "swiglu" and (x.ndim == 0 or x.shape[-1] % 2 or x.shape[-1] == 0):
        raise FuseQuantError(f"x holds a gate half and an up half, so it can't have shape {tuple(x.shape)}")
    if x.ndim == 0 or x.shape[-1] == 0:
        raise FuseQuantError(f"x must have rows of at least one value, not shape {tuple(x.shape)}")
    fused, clamp, weight, eps, scale, ends = options
    results = prologue(x.detach().reshape(-1, x.shape[-1]), weight, ends, name, swizzled, fused, clamp, eps, scale)
    data, sf, *tensor_scale = (
        result if swizzled and i == 1 else result.view(*x.shape[:-1], result.shape[-1])
        for i, result in enumerate(results)
    )
    return Quantized(data, sf, fmt, tensor_scale[0] if tensor_scale else None, swizzled, ends)


class SwiGLUCast(nn.Module):
    """silu(gate) · up for x = [gate, up], cast to `format`, or to the activation format of a recipe or scheme."""

    def __init__(self, format: Format | Scheme | str = "fp8", *, clamp: float | None = None) -> None:
        super().__init__()
        self.format, self.clamp = _activation_format(format, "SwiGLUCast"), checked_clamp(clamp)
        self._format_name = str(self.format)

    def extra_repr(self) -> str:
        return self._format_name

    def forward(self, x: Tensor) -> Quantized:
        checks.tensor("x", x, FLOAT_DTYPES)
        return _cast(x, self.format, self._format_name, False, Prologue("swiglu", self.clamp))


class FP4Prologue(nn.Module):
    """Casts x to NVFP4 or an MX format in one kernel: alone, or `fused` after "swiglu" or "rms_norm".

    `format` is "nvfp4", "mxfp4" or "mxfp8", a `Format`, or a `Scheme` whose activation format is wanted. NVFP4 uses
    `tensor_scale` for every row if it is given, and else finds each row's own.
    """

    weight: nn.Parameter | None

    def __init__(
        self,
        format: Format | Scheme | str = "nvfp4",
        fused: str | None = None,
        *,
        swizzled: bool = False,
        tensor_scale: float | None = None,
        clamp: float | None = None,
        weight: Tensor | None = None,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        if isinstance(format, str) and format not in _NAMED:
            raise FuseQuantError(f"format must be one of {', '.join(_NAMED)}, a Format or a Scheme; not {format!r}")
        self.format = _activation_format(_NAMED[format] if isinstance(format, str) else format, "FP4Prologue")
        self._format_name = str(self.format)
        if self.format.scale == "fp32":
            raise FuseQuantError(f"{self.format} has FP32 scales, so it is neither NVFP4 nor MX; use fusequant.ops")
        if fused not in (None, "swiglu", "rms_norm"):
            raise FuseQuantError(f"fused must be None, 'swiglu' or 'rms_norm', not {fused!r}")
        if clamp is not None and fused != "swiglu":
            raise FuseQuantError("clamp goes with fused='swiglu'")
        if (weight is None) == (fused == "rms_norm"):
            raise FuseQuantError("fused='rms_norm' needs the norm's weight, and nothing else takes one")
        if weight is not None:
            checks.tensor("weight", weight, FLOAT_DTYPES)
        if tensor_scale is not None and self.format.scale != "e4m3":
            raise FuseQuantError(f"tensor_scale goes with NVFP4, not with {self.format}")
        if tensor_scale is not None:
            checks.tensor_scale(tensor_scale)
        self.fused, self.swizzled, self.tensor_scale = fused, bool(swizzled), tensor_scale
        self.clamp, self.eps = checked_clamp(clamp), checks.number("eps", eps, 0)
        self.register_parameter("weight", None if weight is None else nn.Parameter(weight.detach().clone(), False))

    def extra_repr(self) -> str:
        return f"{self.format}, fused={self.fused}, swizzled={self.swizzled}"

    def forward(self, x: Tensor, expert_ends: Tensor | None = None) -> Quantized:
        """With `expert_ends`, rows are sorted by expert, and each expert's swizzled scales are padded on their own."""
        checks.tensor("x", x, FLOAT_DTYPES)
        if self.weight is not None:
            checks.tensor("weight", self.weight, (x.dtype,), x.shape[-1:], x)
        if expert_ends is not None:
            checks.tensor("expert_ends", expert_ends, (torch.int32,), beside=x)
            if expert_ends.ndim != 1 or not len(expert_ends) or not self.swizzled:
                raise FuseQuantError(
                    "expert_ends must be a vector with an end for each expert, and needs swizzled=True"
                )
            expert_ends = expert_ends.contiguous()
        weight = None if self.weight is None else self.weight.detach().contiguous()
        options = Prologue(self.fused, self.clamp, weight, self.eps, self.tensor_scale, expert_ends)
        return _cast(x, self.format, self._format_name, self.swizzled, options)
