"""The expert path for so few routes that sorting them would cost more than it saves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusequant.kernels.cuda import steps
from fusequant.kernels.cuda.gemm.engines.base import Job, Problem
from fusequant.kernels.cuda.moe import routes
from fusequant.kernels.cuda.quant import elementwise
from fusequant.kernels.steps import Projection


@dataclass(frozen=True)
class Unsorted:
    """Three launches: gate and up with their cast and SwiGLU, down with its cast, and the weighted sum."""

    most_routes: int

    @staticmethod
    def fits(problem: Problem) -> bool:
        casts = problem.activations is None or problem.activations.element == "e4m3"
        return casts and problem.width % 32 == 0 and problem.dtype != torch.float32

    def experts(self, first: Job, second: Job, indices: Tensor, weights: Tensor) -> Tensor:
        problem, x = first.problem, elementwise.realigned(first.x)  # type: ignore[arg-type]
        for job in (first, second):
            projection = Projection(x, job.weight, problem.activations, None, True)
            (x,) = steps.project([projection], problem.dtype, indices, job is first, job.clamp)
        return routes.combine(x, indices, weights, problem.experts)
