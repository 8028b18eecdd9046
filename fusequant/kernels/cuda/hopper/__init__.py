"""The Hopper back end: the CUDA elementwise kernels and producers, and layers on TMA and WGMMA."""

from fusequant.kernels.cuda.hopper import engines
from fusequant.kernels.cuda.layers import Layers
from fusequant.kernels.cuda.quant.elementwise import (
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
from fusequant.kernels.cuda.quant.producers import prologue

LAYERS = Layers(engines.engines, engines.pick)
linear, linear_of_codes, mlp, experts = LAYERS.linear, LAYERS.linear_of_codes, LAYERS.mlp, LAYERS.experts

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
