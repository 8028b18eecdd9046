"""The Ascend 950 back end. It was never compiled with CANN nor run on an NPU, so each kernel is tried at first use."""

from fusequant.kernels.ascend import elementwise, first_use, layers, weights
from fusequant.kernels.ascend.first_use import checked
from fusequant.kernels.backend import LinearSpec, WeightTensors
from fusequant.kernels.formats import Quantized
from fusequant.kernels.reference import Reference, activations, casts, fused


class Ascend(Reference):
    plan_cast = checked(elementwise.cast, casts.cast)
    plan_cast_and_back = checked(elementwise.cast_and_back, casts.cast_and_back)
    plan_cast_back = checked(elementwise.cast_back, casts.cast_back)
    plan_cast_lossless = checked(elementwise.cast_lossless, casts.cast_lossless)
    plan_cast_with_scales = checked(elementwise.cast_with_scales, casts.cast_with_scales)
    plan_unpack_e2m1 = checked(elementwise.unpack_e2m1, casts.unpack_e2m1)
    plan_swiglu = checked(elementwise.swiglu, fused.swiglu)
    plan_swiglu_backward = checked(elementwise.swiglu_backward, fused.swiglu_backward)
    plan_rms_norm_cast = checked(elementwise.rms_norm_cast, fused.rms_norm_cast)
    plan_prologue = checked(elementwise.prologue, activations.prologue)

    linear = staticmethod(layers.linear)
    linear_of_codes = staticmethod(layers.linear_of_codes)
    mlp = staticmethod(layers.mlp)
    mlp_of_codes = staticmethod(layers.mlp_of_codes)
    experts = staticmethod(layers.experts)
    experts_of_codes = staticmethod(layers.experts_of_codes)

    def failures(self) -> str | None:
        return first_use.failures()


class ReferenceOnNpu(Reference):
    """Here weights may be in the cube's layouts."""

    def weight(self, tensors: WeightTensors, layer: LinearSpec) -> Quantized:
        return weights.plain(super().weight(tensors, layer))
