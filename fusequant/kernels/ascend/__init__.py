"""The Ascend 950 back end. It was never compiled with CANN nor run on an NPU, so each kernel is tried at first use."""

from fusequant.kernels.ascend import elementwise, layers
from fusequant.kernels.ascend.first_use import checked

cast = checked(elementwise.cast)
cast_and_back = checked(elementwise.cast_and_back)
cast_back = checked(elementwise.cast_back)
cast_lossless = checked(elementwise.cast_lossless)
cast_with_scales = checked(elementwise.cast_with_scales)
prologue = checked(elementwise.prologue)
rms_norm_cast = checked(elementwise.rms_norm_cast)
swiglu = checked(elementwise.swiglu)
swiglu_backward = checked(elementwise.swiglu_backward)
unpack_e2m1 = checked(elementwise.unpack_e2m1)

linear, linear_of_codes, mlp, experts = layers.linear, layers.linear_of_codes, layers.mlp, layers.experts
