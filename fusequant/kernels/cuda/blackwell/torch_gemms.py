"""The engine that calls torch's block-scaled GEMMs, for NVFP4 and MXFP8 on both sides."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels import layouts
from fusequant.kernels.cuda.gemm.engines.base import Job, Problem, finish, tokens_for
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.formats import MXFP8, NVFP4, ceil_div

_TORCH_DTYPES = {torch.int8: torch.float4_e2m1fn_x2, torch.uint8: torch.float8_e8m0fnu}


def fits(problem: Problem, arch: str) -> bool:
    if problem.weights != problem.activations or problem.weights not in (NVFP4, MXFP8) or problem.outputs % 16:
        return False
    # The grouped call is for sm_100a alone, and gives BF16 alone.
    return not problem.experts or (arch == "sm_100a" and problem.dtype == torch.bfloat16)


def _typed(tensor: Tensor) -> Tensor:
    return tensor.view(_TORCH_DTYPES.get(tensor.dtype, tensor.dtype))


def dense(x: Tensor, x_sf: Tensor, w: Tensor, w_sf: Tensor, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(x, w.T, x_sf.flatten(), w_sf.flatten(), out_dtype=dtype)


def grouped(x: Tensor, x_sf: Tensor, w: Tensor, w_sf: Tensor, ends: Tensor) -> Tensor:
    if x.dtype == torch.float8_e4m3fn:
        return torch._scaled_grouped_mm(x, w.mT, x_sf, w_sf, ends, out_dtype=torch.bfloat16)
    # Its outer scales are one an expert. Ours differ by token, and between gate and up, so `finish` applies them.
    ones = x_sf.new_ones(len(w), dtype=torch.float32)
    recipe, swizzle = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise], F.SwizzleType.SWIZZLE_32_4_4
    scales = [x_sf, ones], recipe, [w_sf, ones], recipe, swizzle, swizzle
    return F.scaled_grouped_mm(x, w.mT, *scales, offs=ends)  # type: ignore[attr-defined]


def _swizzled_weight_scales(job: Job) -> Tensor:
    """A row for each expert. Swizzling at each call keeps one copy of the scales, in the layout that all else reads."""
    problem, sf = job.problem, job.weight.sf
    rows, count = layouts.swizzled_shape(problem.weights, ceil_div(problem.columns, 128), problem.width)
    out = job.empty(problem.experts or 1, rows * count // 4, dtype=torch.int32)
    program = "cuda.blackwell.programs.scale_tiles:swizzle_scales", sf.dtype
    compiler.launch(program, sf.view(len(out), problem.columns, -1), out)
    return out.view(sf.dtype)


@dataclass(frozen=True)
class TorchScaled:
    tile_rows: int = layouts.SWIZZLED_ROWS

    def multiply(self, job: Job) -> Tensor:
        problem, (x, x_sf, row_scales) = job.problem, tokens_for(job, "swizzled")
        w = job.weight.data.view(-1, problem.columns, x.shape[1])
        x, x_sf, w, w_sf = map(_typed, (x, x_sf, w, _swizzled_weight_scales(job)))  # type: ignore[arg-type]
        unfinished = problem.with_row_scales or problem.with_bias
        dtype = torch.float32 if unfinished and not problem.experts else problem.dtype
        if compiler.is_listing():
            out = job.empty(job.rows, problem.columns, dtype=dtype)
        elif job.routes is None:
            out = dense(x, x_sf, w[0], w_sf, dtype)
        else:
            out = grouped(x, x_sf, w, w_sf, job.routes.ends)  # type: ignore[arg-type]
        return finish(job, out, row_scales) if unfinished else out
