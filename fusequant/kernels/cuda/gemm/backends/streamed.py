"""The back end of Hopper's grouped GEMM for four-bit weights and few tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels import plans, settings
from fusequant.kernels.backend import WeightTensors
from fusequant.kernels.cuda.gemm.backends.base import (
    Gated,
    GatedPlan,
    GemmPlan,
    Job,
    Problem,
    Tokens,
    TokensPlan,
    plan_tokens,
)
from fusequant.kernels.cuda.gemm.backends.decoding import operand_of, product_of, tables_of
from fusequant.kernels.cuda.moe.routes import Routes
from fusequant.kernels.formats import MXFP4, SCALE_DTYPES, Format

_LEAST_DEPTH = 512
_MXFP4_IN_FP8 = MXFP4, Format("e4m3", (1, 128), "pow2")


class StreamedTiling(NamedTuple):
    """The kernel is written for these `tokens`, and for 64 or 128 `weight_rows`."""

    stages: int
    weight_rows: int
    tokens: int = 16

    @property
    def depth(self) -> int:
        """Of a stage, along K."""
        return 65536 // self.weight_rows


def scale_bytes(fmt: Format, width: int) -> int:
    return fmt.scales_shape(1, width)[1] * SCALE_DTYPES[fmt.scale].itemsize


def _gathers(problem: Problem) -> bool:
    """Tokens that are cast are gathered by that launch."""
    return problem.gathers and problem.activations is None


@dataclass(frozen=True)
class Streamed(Gated):
    tiling: StreamedTiling

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    @staticmethod
    def fits(problem: Problem) -> bool:
        """TMA wants a row's scales, and a stage's, in whole pieces of 16 bytes."""
        fmt = problem.weights
        if not problem.experts or fmt.data_columns(_LEAST_DEPTH) != _LEAST_DEPTH // 2 or problem.width % 64:
            return False
        return scale_bytes(fmt, problem.width) % 16 == scale_bytes(fmt, _LEAST_DEPTH) % 16 == 0

    def fuses(self, problem: Problem) -> bool:
        return problem.activations is None

    def plan_tokens(self, job: Job) -> TokensPlan:
        if _gathers(job.problem):
            if job.values.strides[0] == 0:  # one token, expanded, for which there is no tensor map
                return lambda x, *_: (x.clone(memory_format=torch.contiguous_format), None, None)
            job = job._replace(problem=job.problem._replace(experts=0))
        return plan_tokens(job, "plain", operand_of(job.problem))

    def _operand(self, problem: Problem) -> torch.dtype:
        return operand_of(problem)

    def _plan_launch(self, job: Job, gated: bool) -> Callable[[Tokens, WeightTensors, Routes | None], Tensor]:
        problem, limit = job.problem, math.inf if job.clamp is None else job.clamp
        choices = product_of(problem, self._operand(problem)), _gathers(problem), gated
        kernel, stack = job.kernel("cuda.gemm.streamed:streamed_gemm", self.tiling, *choices), job.weight_stack()
        empty = job.allocator(job.rows, problem.outputs if gated else problem.columns, dtype=problem.dtype)
        # The product after SwiGLU follows another, which lets nothing start until the routes are sorted.
        tiles_are_ready = int(problem.source == "swiglu")
        numbers = limit, problem.parts, tiles_are_ready, settings.usable_multiprocessors(job.values.device)

        def launch(x: Tokens, weight: WeightTensors, routes: Routes | None) -> Tensor:
            kernel(*x, *stack(weight), *tables_of(routes), out := empty(), *numbers)
            return out

        return launch

    def plan_gemm(self, job: Job) -> GemmPlan:
        launch = self._plan_launch(job, False)
        return lambda x, weight, _, routes: launch(x, weight, routes)

    def plan_gated(self, job: Job) -> GatedPlan:
        launch = self._plan_launch(job, True)
        return lambda x, weight, routes: (launch(x, weight, routes), None, None)


@dataclass(frozen=True)
class StreamedInFP8(Streamed):
    """MXFP4 against 1×128 E4M3 tokens, which takes a fifth fewer instructions on the FP8 tensor cores."""

    @staticmethod
    def fits(problem: Problem) -> bool:
        reads_values = problem.source in ("plain", "swiglu") and problem.dtype.itemsize == 2
        return (problem.weights, problem.activations) == _MXFP4_IN_FP8 and reads_values and Streamed.fits(problem)

    def _operand(self, problem: Problem) -> torch.dtype:
        return torch.float8_e4m3fn

    def plan_tokens(self, job: Job) -> TokensPlan:
        (_, as_aligned), width = plans.aligned(job.values), job.problem.width
        kernel = job.kernel("cuda.gemm.streamed:cast_for_streaming", job.values.dtype, job.problem.source == "swiglu")
        new_codes = job.allocator(job.rows, width, dtype=torch.float8_e4m3fn)
        new_sf = job.allocator(job.rows, width // 128, dtype=torch.float32)
        limit = math.inf if job.clamp is None else job.clamp

        def tokens(x: Tensor, weight: WeightTensors, routes: Routes | None) -> Tokens:
            kernel(as_aligned(x), routes and routes.row_tokens, codes := new_codes(), sf := new_sf(), limit)
            return codes, sf, None

        return tokens
