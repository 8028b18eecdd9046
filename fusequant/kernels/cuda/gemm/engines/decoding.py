"""The engines that decode NVFP4, MXFP4 and MXFP8 weights on chip."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusequant.kernels.cuda.gemm.engines.base import Job, Problem, Tokens, finish, tokens_for
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.cuda.moe.routes import dispatch
from fusequant.kernels.cuda.specs import GemmTiling, Product, SkinnyTiling
from fusequant.kernels.formats import Quantized

_MOST_STAGES = 8


def _operand(problem: Problem) -> torch.dtype:
    """A quantized token's values are exact in BF16, whatever the model's dtype."""
    return problem.dtype if problem.activations is None else torch.bfloat16


def product_of(problem: Problem, operand: torch.dtype) -> Product:
    grouped = bool(problem.experts)
    return Product(problem.weights, operand, problem.dtype, grouped, problem.with_bias, problem.with_row_scales)


@dataclass(frozen=True)
class Skinny:
    tiling: SkinnyTiling

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    def tokens(self, job: Job) -> Tokens:
        return tokens_for(job, "plain", _operand(job.problem))

    def gemm(self, job: Job, x: Tokens) -> Tensor:
        out = job.empty_result()
        token_tiles = job.token_tiles(self.tile_rows)
        launch(
            ("cuda.gemm.skinny:skinny_gemm", self.tiling, product_of(job.problem, x.data.dtype)),
            x.data, x.row_scales, *job.weight_stack(), job.bias, job.tiles, out, job.problem.parts, token_tiles,
        )  # fmt: skip
        return out

    def multiply(self, job: Job) -> Tensor:
        return self.gemm(job, self.tokens(job))


@dataclass(frozen=True)
class Decoding:
    """The tiling gets as many stages as fit in `shared_bytes`. With `split`, K is shared out until the GPU is full."""

    tiling: GemmTiling
    shared_bytes: int
    split: bool = False

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    def tokens(self, job: Job) -> Tokens:
        return tokens_for(job, "arranged", _operand(job.problem))

    def gemm(self, job: Job, x: Tokens) -> Tensor:
        problem, tiling, product = job.problem, self.tiling, product_of(job.problem, x.data.dtype)
        stage = tiling.weight_rows * problem.weights.data_columns(128) + tiling.tokens * (128 * x.data.itemsize + 12)
        tiling = tiling._replace(stages=min(self.shared_bytes // stage, _MOST_STAGES))
        if self.split:
            splits, product = job.splits(tiling), product._replace(dtype=torch.float32, with_bias=False)
            out, bias = job.empty(splits * job.rows, problem.columns, dtype=torch.float32), None
        else:
            splits, out, bias = 1, job.empty_result(), job.bias
        launch(
            ("cuda.gemm.decoding:decoding_gemm", tiling, product, self.split),
            x.data, x.row_scales, *job.weight_stack(), bias, job.tiles, out,
            problem.parts, splits, job.blocks(tiling, splits),
        )  # fmt: skip
        return finish(job, out) if self.split else out

    def multiply(self, job: Job) -> Tensor:
        return self.gemm(job, self.tokens(job))


@dataclass(frozen=True)
class MXFP4InFP8:
    """For 1×128 E4M3 tokens, and widths that are multiples of 128. It casts a token once for all its routes."""

    tiling: GemmTiling

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    def tokens(self, job: Job) -> Tokens:
        x, fmt, width = job.x, job.problem.activations, job.problem.width
        if job.routes is None or not job.gathers or not isinstance(x, Tensor) or fmt is None:
            return tokens_for(job, "arranged_codes")
        codes = job.empty(job.rows, width, dtype=torch.float8_e4m3fn)
        cast = Quantized(codes, job.empty(*fmt.grid(job.rows, width), dtype=torch.float32), fmt)
        dispatch(x, job.routes.route_rows, cast, arranged=True)
        return Tokens(cast.data, cast.sf, None)

    def gemm(self, job: Job, x: Tokens) -> Tensor:
        problem, out = job.problem, job.empty_result()
        choices = self.tiling, out.dtype, bool(problem.experts), problem.with_bias
        launch(
            ("cuda.gemm.mxfp4_fp8:mxfp4_fp8_gemm", *choices),
            x.data, x.sf, *job.weight_stack()[:2], job.bias, job.tiles, out, problem.parts, job.blocks(self.tiling),
        )  # fmt: skip
        return out

    def multiply(self, job: Job) -> Tensor:
        return self.gemm(job, self.tokens(job))


# Any NVIDIA GPU with TMA runs these. Each back end picks those that beat its tiled GEMMs.
SKINNY_DENSE = (Skinny(SkinnyTiling(8, 1, 8, 1, 4, 2)), Skinny(SkinnyTiling(16, 2, 16, 1, 1, 1)))
SKINNY_GROUPED = (Skinny(SkinnyTiling(8, 2, 4, 1, 1, 6)), Skinny(SkinnyTiling(16, 4, 4, 1, 1, 3)))
