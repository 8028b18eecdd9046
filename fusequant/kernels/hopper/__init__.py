"""The Hopper back end: the CUDA elementwise kernels, and FP8 layers on TMA and WGMMA."""

from fusequant.kernels.cuda.elementwise import (
    cast,
    cast_and_back,
    cast_back,
    cast_lossless,
    cast_with_scales,
    rms_norm_cast,
    swiglu,
    swiglu_backward,
    unpack_e2m1,
)
from fusequant.kernels.hopper.layers import experts, linear, mlp

__all__ = [
    "cast",
    "cast_and_back",
    "cast_back",
    "cast_lossless",
    "cast_with_scales",
    "experts",
    "linear",
    "mlp",
    "rms_norm_cast",
    "swiglu",
    "swiglu_backward",
    "unpack_e2m1",
]
