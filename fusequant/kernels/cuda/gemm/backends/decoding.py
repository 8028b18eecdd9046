"""The GEMM back ends that decode their weights on chip."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fusequant.kernels import plans
from fusequant.kernels.backend import WeightTensors
from fusequant.kernels.cuda.gemm.backends.base import (
    Gated,
    GatedPlan,
    GemmPlan,
    Job,
    Problem,
    Tokens,
    TokensPlan,
    TwoSteps,
    plan_epilogue,
    plan_tokens,
)
from fusequant.kernels.cuda.gemm.backends.fp8 import plan_fp8_gemm
from fusequant.kernels.cuda.moe.routes import Routes, plan_dispatch
from fusequant.kernels.cuda.specs import GemmTiling, Product, SkinnyTiling

_MOST_STAGES = 8
_GEMM = "cuda.gemm.decoding:decoding_gemm"


def operand_of(problem: Problem) -> torch.dtype:
    """A quantized token's values are exact in BF16, whatever the model's dtype."""
    return problem.dtype if problem.activations is None else torch.bfloat16


def tables_of(routes: Routes | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if routes is None else (routes.tiles, routes.row_tokens)


def product_of(problem: Problem, operand: torch.dtype) -> Product:
    grouped = bool(problem.experts)
    return Product(problem.weights, operand, problem.dtype, grouped, problem.with_bias, problem.with_row_scales)


@dataclass(frozen=True)
class Skinny(TwoSteps):
    tiling: SkinnyTiling

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    def plan_tokens(self, job: Job) -> TokensPlan:
        return plan_tokens(job, "plain", operand_of(job.problem))

    def plan_gemm(self, job: Job) -> GemmPlan:
        kernel = job.kernel(
            "cuda.gemm.skinny:skinny_gemm", self.tiling, product_of(job.problem, operand_of(job.problem))
        )
        empty, stack = plans.allocator(job.result), job.weight_stack()
        parts, token_tiles = job.problem.parts, job.token_tiles(self.tile_rows)

        def gemm(x: Tokens, weight: WeightTensors, bias: Tensor | None, routes: Routes | None) -> Tensor:
            out = empty()
            kernel(x[0], x[2], *stack(weight), bias, routes and routes.tiles, out, parts, token_tiles)
            return out

        return gemm


@dataclass(frozen=True)
class Decoding(Gated):
    """The tiling gets as many stages as fit in `shared_bytes`. With `split`, K is split until the GPU is full.

    One that `gates` can apply SwiGLU, to tokens that are not cast. It needs two consumers of two slabs. One that
    `gathers` finds those tokens' rows itself, with WGMMA and two consumers.
    """

    tiling: GemmTiling
    shared_bytes: int
    split: bool = False
    gates: bool = False
    gathers: bool = False

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    def _gathers(self, problem: Problem) -> bool:
        return self.gathers and problem.gathers and problem.activations is None

    def plan_tokens(self, job: Job) -> TokensPlan:
        if not self._gathers(job.problem):
            return plan_tokens(job, "interleaved", operand_of(job.problem))
        each_once = Job(job.problem._replace(experts=0, shape=job.problem.shape[1:]), job.x, job.values.shape[0])
        interleave = self.plan_tokens(each_once)
        return lambda x, weight, _: interleave(x, weight, None)

    def _staged(self, problem: Problem) -> GemmTiling:
        tiling, token_bytes = self.tiling, 128 * operand_of(problem).itemsize + 12
        stage = tiling.weight_rows * problem.weights.data_columns(128) + tiling.tokens * token_bytes
        return tiling._replace(stages=min(self.shared_bytes // stage, _MOST_STAGES))

    def fuses(self, problem: Problem) -> bool:
        is_uncast = problem.activations is None and not problem.weights.is_per_row
        return self.gates and is_uncast and problem.outputs % 128 == 0 and not problem.with_bias

    def plan_gated(self, job: Job) -> GatedPlan:
        problem, limit, tiling = job.problem, math.inf if job.clamp is None else job.clamp, self._staged(job.problem)
        kernel = job.kernel(_GEMM, tiling, product_of(problem, problem.dtype), False, True, self._gathers(problem))
        empty, stack = job.allocator(job.rows, problem.outputs, dtype=problem.dtype), job.weight_stack()
        numbers = limit, 1, 1, job.blocks(tiling)

        def gated(x: Tokens, weight: WeightTensors, routes: Routes | None) -> Tokens:
            kernel(x[0], None, *stack(weight), None, *tables_of(routes), out := empty(), *numbers)
            return out, None, None

        return gated

    def plan_gemm(self, job: Job) -> GemmPlan:
        problem, tiling = job.problem, self._staged(job.problem)
        splits, product = 1, product_of(problem, operand_of(problem))
        if self.split:
            splits, product = job.splits(tiling), product._replace(dtype=torch.float32, with_bias=False)
        kernel = job.kernel(_GEMM, tiling, product, self.split, False, self._gathers(problem))
        epilogue = plan_epilogue(job, torch.float32, splits) if self.split else None
        empty, stack = job.allocator(splits * job.rows, problem.columns, dtype=product.dtype), job.weight_stack()
        sizes = math.inf, problem.parts, splits, job.blocks(tiling, splits)

        def gemm(x: Tokens, weight: WeightTensors, bias: Tensor | None, routes: Routes | None) -> Tensor:
            out = empty()
            kernel(x[0], x[2], *stack(weight), bias if epilogue is None else None, *tables_of(routes), out, *sizes)
            return out if epilogue is None else epilogue(out, bias)

        return gemm


@dataclass(frozen=True)
class MXFP4InFP8(TwoSteps):
    """For 1×128 E4M3 tokens, and widths that are multiples of 128. It casts a token once for all its routes."""

    tiling: GemmTiling
    scatters = True

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    def plan_tokens(self, job: Job) -> TokensPlan:
        fmt, width = job.problem.activations, job.problem.width
        if not job.problem.gathers or fmt is None:
            return plan_tokens(job, "interleaved_codes")
        data = job.values.new(job.rows, width, dtype=torch.float8_e4m3fn)
        return plan_dispatch(job.values, fmt, data, data.new(*fmt.grid(job.rows, width), dtype=torch.float32), True)

    def plan_gemm(self, job: Job) -> GemmPlan:
        return plan_fp8_gemm(job, "cuda.gemm.mxfp4_fp8:mxfp4_fp8_gemm", self.tiling)


# Every chip runs these. Each back end picks those that beat its tiled GEMMs.
SKINNY_DENSE = (Skinny(SkinnyTiling(8, 1, 8, 1, 4, 2)), Skinny(SkinnyTiling(16, 2, 16, 1, 1, 1)))
SKINNY_GROUPED = (Skinny(SkinnyTiling(8, 2, 4, 1, 1, 6)), Skinny(SkinnyTiling(16, 4, 4, 1, 1, 3)))
