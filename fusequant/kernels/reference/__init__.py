"""The PyTorch back end. It defines every kernel's result, and is what runs on a CPU."""

from fusequant.kernels.reference.activations import prologue
from fusequant.kernels.reference.casts import (
    cast,
    cast_and_back,
    cast_back,
    cast_lossless,
    cast_with_scales,
    unpack_e2m1,
)
from fusequant.kernels.reference.fused import rms_norm_cast, swiglu, swiglu_backward
from fusequant.kernels.reference.layers import experts, linear, linear_of_codes, mlp

__all__ = [
    "cast",
    "cast_and_back",
    "cast_back",
    "cast_lossless",
    "cast_with_scales",
    "experts",
    "linear",
    "linear_of_codes",
    "mlp",
    "prologue",
    "rms_norm_cast",
    "swiglu",
    "swiglu_backward",
    "unpack_e2m1",
]
