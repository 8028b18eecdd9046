"""The back end of Hopper's FP8 GEMM for many tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels import plans, settings
from fusequant.kernels.backend import WeightTensors
from fusequant.kernels.cuda.gemm.backends.base import Gated, GatedPlan, GemmPlan, Job, Problem, Tokens, TokensPlan
from fusequant.kernels.cuda.gemm.backends.fp8 import plan_fp8_tokens
from fusequant.kernels.cuda.moe.routes import Routes
from fusequant.kernels.formats import FP8_CHANNEL, Format, ceil_div
from fusequant.kernels.plans import TensorSpec

_MOST_WIDENED_BYTES = 1 << 28


class PrefillFP8Tiling(NamedTuple):
    """`consumers` warpgroups each multiply 64 tokens by all `weight_rows`, `in_flight` of the `stages` at a time.

    The one or two thread blocks of a `cluster` share their weights. The loop over K unrolls `laps` of the ring.
    """

    consumers: int
    weight_rows: int
    stages: int
    in_flight: int
    cluster: int
    laps: int

    @property
    def tokens(self) -> int:
        return 64 * self.consumers

    def shared_bytes(self, gated: bool) -> int:
        stage = (self.tokens + self.weight_rows) * 128 + 4 * self.tokens + 48
        return self.stages * stage + self.tokens * (128 if gated or self.weight_rows < 256 else 256)


class PrefillProduct(NamedTuple):
    """With `rows`, weights have that format: a scale a row.

    With a `cast`, matrices 2e and 2e + 1 are an expert's gate and up, and the result is their SwiGLU in that format.
    """

    dtype: torch.dtype
    grouped: bool = False
    rows: Format | None = None
    cast: Format | None = None


@dataclass(frozen=True)
class PrefillFP8(Gated):
    tiling: PrefillFP8Tiling
    scatters = True

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens

    @staticmethod
    def fits(problem: Problem) -> bool:
        """Its results leave in pieces of 16 bytes, and it takes gate and up as one matrix."""
        shaped = problem.outputs % (128 if problem.parts > 1 and problem.weights.block[0] > 1 else 8) == 0
        return shaped and problem.dtype.itemsize == 2 and not problem.with_bias

    def fuses(self, problem: Problem) -> bool:
        return self.tiling.weight_rows == 256 and problem.weights.block == (128, 128)

    def plan_tokens(self, job: Job) -> TokensPlan:
        return plan_fp8_tokens(job)

    def _plan_launch(self, job: Job, cast: Format | None) -> Callable[..., None]:
        problem, tiling, limit = job.problem, self.tiling, math.inf if job.clamp is None else job.clamp
        product = PrefillProduct(problem.dtype, bool(problem.experts), problem.rows_format, cast)
        kernel, stack = job.kernel("cuda.gemm.prefill_fp8:prefill_fp8_gemm", tiling, product), job.weight_stack()
        clusters = ceil_div(job.token_tiles(tiling.tokens), tiling.cluster) * ceil_div(
            problem.columns, tiling.weight_rows
        )
        room = max(settings.usable_multiprocessors(job.values.device) // tiling.cluster, 1)
        blocks, is_joined = tiling.cluster * min(clusters, room), problem.parts > 1 and cast is None

        def launch(x: Tokens, weight: WeightTensors, routes: Routes | None, out: Tensor, sf: Tensor | None) -> None:
            w, w_sf, _ = stack(weight)
            if is_joined:
                w, w_sf = (part.view(len(part) // 2, -1, part.shape[2]) for part in (w, w_sf))
            kernel(x[0], x[1], w, w_sf, routes and routes.tiles, out, sf, limit, blocks)

        return launch

    def plan_gemm(self, job: Job) -> GemmPlan:
        launch, empty = self._plan_launch(job, None), plans.allocator(job.result)

        def gemm(x: Tokens, weight: WeightTensors, bias: Tensor | None, routes: Routes | None) -> Tensor:
            launch(x, weight, routes, out := empty(), None)
            return out

        return gemm

    def plan_gated(self, job: Job) -> GatedPlan:
        rows, outputs = job.rows, job.problem.outputs
        launch = self._plan_launch(job, job.problem.activations)
        new_data = job.allocator(rows, outputs, dtype=torch.float8_e4m3fn)
        new_sf = plans.allocator(TensorSpec((rows, outputs // 128), (1, rows), torch.float32, job.values.device))

        def gated(x: Tokens, weight: WeightTensors, routes: Routes | None) -> Tokens:
            launch(x, weight, routes, data := new_data(), sf := new_sf())
            return data, sf, None

        return gated


@dataclass(frozen=True)
class WidenedMXFP4(PrefillFP8):
    """For 1×128 E4M3 tokens, and so many that it pays to turn the weights into E4M3 once, in a launch of their own."""

    @staticmethod
    def fits(problem: Problem) -> bool:
        return PrefillFP8.fits(problem) and problem.columns * problem.width <= _MOST_WIDENED_BYTES

    def plan_gemm(self, job: Job) -> GemmPlan:
        problem, shape = job.problem, (job.problem.columns, job.problem.width)
        in_rows = job._replace(problem=problem._replace(weights=FP8_CHANNEL, shape=shape))
        product, stack = super().plan_gemm(in_rows), job.weight_stack()
        widen = job.kernel("cuda.gemm.widening:widen_mxfp4")
        add_far_blocks = job.kernel("cuda.gemm.widening:add_far_blocks", problem.dtype)
        new_codes = job.allocator(*shape, dtype=torch.float8_e4m3fn)
        new_scales, new_bases = (job.allocator(shape[0], 1, dtype=dtype) for dtype in (torch.float32, torch.int32))

        def gemm(x: Tokens, weight: WeightTensors, bias: Tensor | None, routes: Routes | None) -> Tensor:
            w, w_sf, _ = stack(weight)
            widen(w, w_sf, codes := new_codes(), scales := new_scales(), bases := new_bases())
            add_far_blocks(x[0], x[1], w, w_sf, bases, out := product(x, (codes, scales, None, None), None, None))
            return out

        return gemm
