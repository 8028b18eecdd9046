"""The back end of Hopper's grouped GEMM for four-bit weights and few tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels import settings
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
from fusequant.kernels.cuda.gemm.backends.decoding import operand_of, product_of
from fusequant.kernels.cuda.moe.routes import Routes
from fusequant.kernels.formats import SCALE_DTYPES, Format

DEPTH = 512  # of a stage, along K


class StreamedTiling(NamedTuple):
    """The kernel is written for these `tokens` and `weight_rows`."""

    stages: int
    tokens: int = 8
    weight_rows: int = 128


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
        if not problem.experts or fmt.data_columns(DEPTH) != DEPTH // 2 or problem.width % 64:
            return False
        return scale_bytes(fmt, problem.width) % 16 == scale_bytes(fmt, DEPTH) % 16 == 0

    def fuses(self, problem: Problem) -> bool:
        return problem.activations is None

    def plan_tokens(self, job: Job) -> TokensPlan:
        if _gathers(job.problem):
            if job.values.strides[0] == 0:  # one token, expanded, for which there is no tensor map
                return lambda x, *_: (x.clone(memory_format=torch.contiguous_format), None, None)
            job = job._replace(problem=job.problem._replace(experts=0))
        return plan_tokens(job, "plain", operand_of(job.problem))

    def _plan_launch(self, job: Job, gated: bool) -> Callable[[Tokens, WeightTensors, Routes | None], Tensor]:
        problem, limit = job.problem, math.inf if job.clamp is None else job.clamp
        choices = product_of(problem, operand_of(problem)), _gathers(problem), gated
        kernel, stack = job.kernel("cuda.gemm.streamed:streamed_gemm", self.tiling, *choices), job.weight_stack()
        empty = job.allocator(job.rows, problem.outputs if gated else problem.columns, dtype=problem.dtype)
        numbers = limit, problem.parts, settings.usable_multiprocessors(job.values.device)

        def launch(x: Tokens, weight: WeightTensors, routes: Routes | None) -> Tensor:
            tables = routes and routes.tiles, routes and routes.row_tokens
            kernel(x[0], x[2], *stack(weight), *tables, out := empty(), *numbers)
            return out

        return launch

    def plan_gemm(self, job: Job) -> GemmPlan:
        launch = self._plan_launch(job, False)
        return lambda x, weight, _, routes: launch(x, weight, routes)

    def plan_gated(self, job: Job) -> GatedPlan:
        launch = self._plan_launch(job, True)
        return lambda x, weight, routes: (launch(x, weight, routes), None, None)
