"""The Blackwell back end. It is compiled and checked but has never run on one, so each kernel is tried at first use."""

from fusequant.kernels.cuda.blackwell import engines, first_use
from fusequant.kernels.cuda.blackwell.first_use import checked
from fusequant.kernels.cuda.layers import Layers
from fusequant.kernels.cuda.quant import elementwise, producers

cast = checked(elementwise.cast)
cast_and_back = checked(elementwise.cast_and_back)
cast_back = checked(elementwise.cast_back)
cast_lossless = checked(elementwise.cast_lossless)
cast_with_scales = checked(elementwise.cast_with_scales)
prologue = checked(producers.prologue)
rms_norm_cast = checked(elementwise.rms_norm_cast)
swiglu = checked(elementwise.swiglu)
swiglu_backward = checked(elementwise.swiglu_backward)
unpack_e2m1 = checked(elementwise.unpack_e2m1)

LAYERS = Layers(engines.engines, engines.pick, first_use.engine_is_sound)
linear, linear_of_codes, mlp, experts = LAYERS.linear, LAYERS.linear_of_codes, LAYERS.mlp, LAYERS.experts
