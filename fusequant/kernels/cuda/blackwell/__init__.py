"""The Blackwell back end. It is compiled and checked but has never run on one, so each kernel is tried at first use."""

import functools
from collections.abc import Callable, Sequence

import torch

from fusequant.kernels import first_use, plans
from fusequant.kernels.cuda.backend import Cuda, Gemm
from fusequant.kernels.cuda.blackwell import gemms
from fusequant.kernels.cuda.gemm import samples
from fusequant.kernels.cuda.gemm.backends.base import Problem
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.reference import activations, casts, fused

_Operator = Callable[..., None]
_faults: first_use.Faults = {}


def checked(planner: Callable[..., _Operator], twin: _Operator) -> Callable[..., _Operator]:
    """A method whose plans run the operator's `twin` in the reference if one of its kernels is faulty."""

    def plan(self: object, *specs: object) -> _Operator:
        if compiler.is_listing():
            return planner(*specs)
        with compiler.listing() as kernel_ids:
            planner(*specs)
        key, on_sample = tuple(kernel_ids), functools.partial(plans.run, planner)
        built = functools.cache(lambda: planner(*specs))

        def run(*arguments: object) -> None:
            (built() if first_use.operator_passes(_faults, key, on_sample, twin, arguments) else twin)(*arguments)

        return run

    return plan


class Blackwell(Cuda):
    plan_cast = checked(Cuda.plan_cast, casts.cast)
    plan_cast_and_back = checked(Cuda.plan_cast_and_back, casts.cast_and_back)
    plan_cast_back = checked(Cuda.plan_cast_back, casts.cast_back)
    plan_cast_lossless = checked(Cuda.plan_cast_lossless, casts.cast_lossless)
    plan_cast_with_scales = checked(Cuda.plan_cast_with_scales, casts.cast_with_scales)
    plan_unpack_e2m1 = checked(Cuda.plan_unpack_e2m1, casts.unpack_e2m1)
    plan_swiglu = checked(Cuda.plan_swiglu, fused.swiglu)
    plan_swiglu_backward = checked(Cuda.plan_swiglu_backward, fused.swiglu_backward)
    plan_rms_norm_cast = checked(Cuda.plan_rms_norm_cast, fused.rms_norm_cast)
    plan_prologue = checked(Cuda.plan_prologue, activations.prologue)

    def failures(self) -> str | None:
        return first_use.summary(_faults)

    def gemms(self, problems: Sequence[Problem], arch: str) -> Sequence[Gemm]:
        return gemms.offered(problems, arch)

    def is_sound(self, gemm: Gemm, problems: tuple[Problem, ...], device: torch.device) -> bool:
        def agrees() -> bool:
            return all(first_use.is_close(*pair) for pair in samples.results_of(gemm, problems, device))

        name = f"{type(gemm).__name__} for {problems[0].weights}"
        return first_use.passes(_faults, (gemm, problems), name, device, agrees)
