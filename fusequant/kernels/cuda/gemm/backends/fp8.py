"""The GEMM back ends whose tokens are E4M3 in blocks of 128, or E4M3 or INT8 with a scale each."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels import plans
from fusequant.kernels.backend import WeightTensors
from fusequant.kernels.cuda.gemm.backends.base import (
    GemmPlan,
    Job,
    Problem,
    ProductPlan,
    Tokens,
    TokensPlan,
    TwoSteps,
    plan_epilogue,
    plan_tokens,
)
from fusequant.kernels.cuda.moe.routes import Routes, plan_dispatch
from fusequant.kernels.cuda.quant import elementwise
from fusequant.kernels.cuda.specs import GemmTiling, SkinnyTiling
from fusequant.kernels.formats import AMAX_FLOORS, DATA_DTYPES, Format, Quantized, ceil_div
from fusequant.kernels.options import SwiGLU
from fusequant.kernels.plans import QuantizedSpec, TensorSpec

_FLOOR = AMAX_FLOORS["e4m3"]
_GEMM = "cuda.gemm.fp8:fp8_gemm"


def _plan_rows(job: Job, x: TensorSpec, fmt: Format) -> TokensPlan:
    problem, limit, (_, as_aligned) = job.problem, math.inf if job.clamp is None else job.clamp, plans.aligned(x)
    choices = x.dtype, fmt, problem.source == "swiglu", bool(problem.experts), problem.with_input_scales
    kernel, parts = job.kernel("cuda.quant.rows:cast_rows", *choices), problem.parts
    new_data = job.allocator(job.rows, problem.width, dtype=DATA_DTYPES[fmt.element])
    new_sf = job.allocator(job.rows, 1, dtype=torch.float32)

    def tokens(x: Tensor, weight: WeightTensors, routes: Routes | None) -> Tokens:
        data, sf, given = new_data(), new_sf(), None if weight[3] is None else weight[3].view(-1, parts)
        kernel(as_aligned(x), routes and routes.row_tokens, routes and routes.row_experts, given, data, sf, limit)
        return data, sf, None

    return tokens


def plan_fp8_tokens(job: Job) -> TokensPlan:
    """With column-major scales, which make each stage's copy contiguous."""
    x, fmt, width, rows = job.x, job.problem.activations, job.problem.width, job.rows
    if job.problem.source == "swizzled":
        return plan_tokens(job, "linear")
    if not isinstance(x, TensorSpec) or fmt is None:
        return lambda x, *_: (x[0], x[1], None)
    if fmt.is_per_row:
        return _plan_rows(job, x, fmt)
    data = x.new(rows, width, dtype=torch.float8_e4m3fn)
    sf = TensorSpec((rows, ceil_div(width, 128)), (1, rows), torch.float32, x.device)
    if job.problem.gathers:
        return plan_dispatch(x, fmt, data, sf)
    new_data, new_sf = plans.allocator(data), plans.allocator(sf)
    if job.problem.source == "swiglu":
        options: SwiGLU[Any] = SwiGLU(job.clamp)
        swiglu = elementwise.plan_swiglu(x, options, QuantizedSpec(data, sf, fmt), _FLOOR)

        def fill(x: Tensor, data: Tensor, sf: Tensor) -> None:
            swiglu(x, options, Quantized(data, sf, fmt), _FLOOR)
    else:
        x, as_aligned = plans.aligned(x)
        cast = elementwise.plan_cast(x, fmt, _FLOOR, data, sf, None)

        def fill(x: Tensor, data: Tensor, sf: Tensor) -> None:
            cast(as_aligned(x), fmt, _FLOOR, data, sf, None)

    def tokens(x: Tensor, weight: WeightTensors, routes: Routes | None) -> Tokens:
        data, sf = new_data(), new_sf()
        fill(x, data, sf)
        return data, sf, None

    return tokens


def plan_fp8_gemm(job: Job, name: str, tiling: GemmTiling, *choices: Hashable) -> GemmPlan:
    problem = job.problem
    kernel = job.kernel(name, tiling, problem.dtype, bool(problem.experts), problem.with_bias, *choices)
    empty, stack, parts, blocks = plans.allocator(job.result), job.weight_stack(), problem.parts, job.blocks(tiling)

    def gemm(x: Tokens, weight: WeightTensors, bias: Tensor | None, routes: Routes | None) -> Tensor:
        out, (w, w_sf, _) = empty(), stack(weight)
        kernel(x[0], x[1], w, w_sf, bias, routes and routes.tiles, out, parts, blocks)
        return out

    return gemm


@dataclass(frozen=True)
class BlockFP8(TwoSteps):
    tiling: GemmTiling
    scatters = True

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    def plan_tokens(self, job: Job) -> TokensPlan:
        return plan_fp8_tokens(job)

    def plan_gemm(self, job: Job) -> GemmPlan:
        rows = job.problem.rows_format
        return plan_fp8_gemm(job, _GEMM, self.tiling, *((False, rows) if rows else ()))


@dataclass(frozen=True)
class SplitFP8(BlockFP8):
    """Wide tiles and a split K, where narrow tiles would read the same tokens from L2 too often."""

    def plan_gemm(self, job: Job) -> GemmPlan:
        splits, kernel = job.splits(self.tiling), job.kernel(_GEMM, self.tiling, torch.float32, False, False, True)
        empty = job.allocator(splits * job.rows, job.problem.columns, dtype=torch.float32)
        stack, parts, blocks = job.weight_stack(), job.problem.parts, job.blocks(self.tiling, splits)
        epilogue = plan_epilogue(job, torch.float32, splits)

        def gemm(x: Tokens, weight: WeightTensors, bias: Tensor | None, routes: Routes | None) -> Tensor:
            partials, (w, w_sf, _) = empty(), stack(weight)
            kernel(x[0], x[1], w, w_sf, None, None, partials, parts, blocks)
            return epilogue(partials, bias)

        return gemm


@dataclass(frozen=True)
class CastingFP8:
    tiling: SkinnyTiling
    scatters = False

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    @staticmethod
    def fits(problem: Problem) -> bool:
        return problem.source in ("plain", "swiglu") and not problem.experts and problem.width % 32 == 0

    def plan(self, job: Job) -> ProductPlan:
        problem, limit = job.problem, math.inf if job.clamp is None else job.clamp
        choices = problem.activations, problem.dtype, problem.source == "swiglu", problem.with_bias
        kernel = job.kernel("cuda.gemm.casting:casting_gemm", self.tiling, *choices)
        empty, stack, (_, as_aligned) = plans.allocator(job.result), job.weight_stack(), plans.aligned(job.values)

        def product(x: Any, weight: WeightTensors, bias: Tensor | None, routes: Routes | None) -> Tensor:
            out, (w, w_sf, _) = empty(), stack(weight)
            kernel(as_aligned(x), w, w_sf, bias, out, limit)
            return out

        return product
