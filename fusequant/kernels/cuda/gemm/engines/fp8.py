"""The engines whose tokens are E4M3 in blocks of 128."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fusequant.kernels.cuda.gemm.engines.base import Job, Problem, finish
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.cuda.moe import routes
from fusequant.kernels.cuda.quant import elementwise
from fusequant.kernels.cuda.specs import GemmTiling, SkinnyTiling
from fusequant.kernels.formats import AMAX_FLOORS, Quantized, ceil_div
from fusequant.kernels.options import SwiGLU
from fusequant.kernels.replay import scratch

_FLOOR = AMAX_FLOORS["e4m3"]
_GEMM = "cuda.gemm.fp8:fp8_gemm"


def cast_tokens(job: Job, row_multiple: int = 1) -> Quantized:
    """With column-major scales, which make each stage's copy contiguous. Added rows are not written."""
    x, fmt, width = job.x, job.problem.activations, job.problem.width
    if not isinstance(x, Tensor) or fmt is None:
        return x  # type: ignore[return-value]
    rows = ceil_div(job.rows, row_multiple) * row_multiple
    sf = torch.empty_strided((rows, ceil_div(width, 128)), (1, rows), dtype=torch.float32, device=x.device)
    padded = Quantized(job.empty(rows, width, dtype=torch.float8_e4m3fn), scratch(sf), fmt)
    out = padded if rows == job.rows else Quantized(padded.data[: job.rows], padded.sf[: job.rows], fmt)
    if job.problem.source == "swiglu":
        elementwise.swiglu(x, SwiGLU(job.clamp), out, _FLOOR)
    elif job.routes is None:
        elementwise.cast(elementwise.realigned(x), fmt, _FLOOR, *out)
    else:
        routes.dispatch(x, job.routes.route_rows, out)
    return padded


@dataclass(frozen=True)
class BlockFP8:
    tiling: GemmTiling

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    def tokens(self, job: Job) -> Quantized:
        return cast_tokens(job)

    def gemm(self, job: Job, x: Quantized) -> Tensor:
        problem, out = job.problem, job.empty_result()
        program = _GEMM, self.tiling, out.dtype, bool(problem.experts), problem.with_bias
        launch(program, *x, *job.weight_stack()[:2], job.bias, job.tiles, out, problem.parts, job.blocks(self.tiling))
        return out

    def multiply(self, job: Job) -> Tensor:
        return self.gemm(job, self.tokens(job))


@dataclass(frozen=True)
class SplitFP8(BlockFP8):
    """Wide tiles over shares of K, where narrow ones would read the same tokens from L2 too often."""

    def gemm(self, job: Job, x: Quantized) -> Tensor:
        splits = job.splits(self.tiling)
        shares = job.empty(splits * job.rows, job.problem.columns, dtype=torch.float32)
        launch(
            (_GEMM, self.tiling, torch.float32, False, False, True),
            *x, *job.weight_stack()[:2], None, None, shares, job.problem.parts, job.blocks(self.tiling, splits),
        )  # fmt: skip
        return finish(job, shares)


@dataclass(frozen=True)
class CastingFP8:
    tiling: SkinnyTiling

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    @staticmethod
    def fits(problem: Problem) -> bool:
        return problem.source in ("plain", "swiglu") and not problem.experts and problem.width % 32 == 0

    def multiply(self, job: Job) -> Tensor:
        problem, out = job.problem, job.empty_result()
        choices = problem.activations, problem.dtype, problem.source == "swiglu", problem.with_bias
        launch(
            ("cuda.gemm.casting:casting_gemm", self.tiling, *choices),
            elementwise.realigned(job.x), *job.weight_stack()[:2], job.bias, out,  # type: ignore[arg-type]
            math.inf if job.clamp is None else job.clamp,
        )  # fmt: skip
        return out
