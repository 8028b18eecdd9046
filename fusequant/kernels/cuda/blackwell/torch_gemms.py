"""The GEMM back end that calls torch's block-scaled GEMMs, for NVFP4 and MXFP8 on both sides."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels import layouts, plans
from fusequant.kernels.backend import WeightTensors
from fusequant.kernels.cuda.chips import chip_of
from fusequant.kernels.cuda.gemm.backends.base import (
    GemmPlan,
    Job,
    Problem,
    Tokens,
    TokensPlan,
    TwoSteps,
    plan_epilogue,
    plan_tokens,
)
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.moe.routes import Routes
from fusequant.kernels.formats import MXFP8, NVFP4, SCALE_DTYPES, ceil_div

_TORCH_DTYPES = {torch.int8: torch.float4_e2m1fn_x2, torch.uint8: torch.float8_e8m0fnu}


def fits(problem: Problem, arch: str) -> bool:
    if problem.weights != problem.activations or problem.weights not in (NVFP4, MXFP8) or problem.outputs % 16:
        return False
    if not problem.experts:
        return chip_of(arch).torch_scaled_mm
    return chip_of(arch).torch_grouped_mm and problem.dtype == torch.bfloat16  # it gives nothing else


def _typed(tensor: Tensor) -> Tensor:
    return tensor.view(_TORCH_DTYPES.get(tensor.dtype, tensor.dtype))


def dense(x: Tensor, x_sf: Tensor, w: Tensor, w_sf: Tensor, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(x, w.T, x_sf.flatten(), w_sf.flatten(), out_dtype=dtype)


def grouped(x: Tensor, x_sf: Tensor, w: Tensor, w_sf: Tensor, ends: Tensor | None) -> Tensor:
    if x.dtype == torch.float8_e4m3fn:
        return torch._scaled_grouped_mm(x, w.mT, x_sf, w_sf, ends, out_dtype=torch.bfloat16)
    # Its outer scales are one an expert. Ours differ by token, and between gate and up, so the epilogue applies them.
    ones = x_sf.new_ones(len(w), dtype=torch.float32)
    recipe, swizzle = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise], F.SwizzleType.SWIZZLE_32_4_4
    scales = [x_sf, ones], recipe, [w_sf, ones], recipe, swizzle, swizzle
    return F.scaled_grouped_mm(x, w.mT, *scales, offs=ends)  # type: ignore[attr-defined]


def _plan_swizzle(job: Job) -> Callable[[Tensor], Tensor]:
    """A row for each expert. Swizzling at each call keeps one copy of the scales, in the layout that all else reads."""
    problem, stack, dtype = job.problem, job.problem.experts or 1, SCALE_DTYPES[job.problem.weights.scale]
    rows, count = layouts.swizzled_shape(problem.weights, ceil_div(problem.columns, 128), problem.width)
    empty = job.allocator(stack, rows * count // 4, dtype=torch.int32)
    kernel = job.kernel("cuda.blackwell.kernels.scale_tiles:swizzle_scales", dtype)

    def swizzle(sf: Tensor) -> Tensor:
        out = empty()
        kernel(sf.view(stack, problem.columns, -1), out)
        return out.view(dtype)

    return swizzle


@dataclass(frozen=True)
class TorchScaled(TwoSteps):
    tile_rows: int = layouts.SWIZZLED_ROWS

    def plan_tokens(self, job: Job) -> TokensPlan:
        return plan_tokens(job, "swizzled")

    def plan_gemm(self, job: Job) -> GemmPlan:
        problem, swizzle, scaled = job.problem, _plan_swizzle(job), job.problem.with_row_scales
        dtype = torch.float32 if (scaled or problem.with_bias) and not problem.experts else problem.dtype
        epilogue = plan_epilogue(job, dtype, scaled=scaled) if scaled or problem.with_bias else None
        if compiler.is_listing():
            return lambda *_: plans.allocator(job.result)()

        def gemm(x: Tokens, weight: WeightTensors, bias: Tensor | None, routes: Routes | None) -> Tensor:
            w = weight[0].view(-1, problem.columns, x[0].shape[1])
            data, sf, w, w_sf = map(_typed, (x[0], x[1], w, swizzle(weight[1])))
            out = dense(data, sf, w[0], w_sf, dtype) if routes is None else grouped(data, sf, w, w_sf, routes.ends)
            if epilogue is None:
                return out
            if not scaled or weight[2] is None:
                return epilogue(out, bias)
            return epilogue(out, bias, (weight[2].view(-1), x[2], routes and routes.ends))

        return gemm
