"""cuBLAS's block-scaled FP8 GEMM, which beats ours once 128×128 tiles fill the GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusequant.kernels import replay
from fusequant.kernels.cuda.gemm.engines.base import Job, Problem
from fusequant.kernels.cuda.gemm.engines.fp8 import cast_tokens
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.formats import Quantized

ROW_ALIGNMENT = 4
_AVAILABLE = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


def fits(problem: Problem) -> bool:
    # It reads weight scales in rows of whole fours, and takes gate and up only as one matrix.
    shaped = problem.width % 512 == 0 and problem.outputs % 128 == 0 and problem.source in ("plain", "swiglu")
    return _AVAILABLE and shaped and problem.dtype == torch.bfloat16 and not problem.with_bias and not problem.experts


def _gemm_into(x: Tensor, x_sf: Tensor, w: Tensor, w_sf: Tensor, out: Tensor) -> None:
    torch._scaled_mm(x, w.T, x_sf, w_sf.T, out_dtype=out.dtype, out=out)


def gemm(x: Quantized, weight: Quantized) -> Tensor:
    """`x` must have column-major scales and a multiple of `ROW_ALIGNMENT` rows."""
    data, sf = weight.data.flatten(0, -2), weight.sf.flatten(0, -2)
    out = replay.scratch(data.new_empty((len(x.data), len(data)), dtype=torch.bfloat16))
    replay.run(_gemm_into, *x, data, sf, out)
    return out


@dataclass(frozen=True)
class Cublas:
    tile_rows: int = 128

    def multiply(self, job: Job) -> Tensor:
        x = cast_tokens(job, ROW_ALIGNMENT)  # the extra rows reach only rows of the result that are cut off
        return job.empty_result() if compiler.is_listing() else gemm(x, job.weight)[: job.rows]
