"""Blackwell's engines, and the rule that picks one."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fusequant.kernels.cuda.blackwell import torch_gemms
from fusequant.kernels.cuda.gemm.engines.base import Engine, Job, Problem, tokens_for
from fusequant.kernels.cuda.gemm.engines.decoding import SKINNY_DENSE, SKINNY_GROUPED, Decoding, product_of
from fusequant.kernels.cuda.gemm.engines.fp8 import BlockFP8
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.cuda.layers import narrowest
from fusequant.kernels.cuda.specs import WEIGHT_NAMES, GemmTiling
from fusequant.kernels.formats import MXFP4, MXFP8, NVFP4

_SHARED_BYTES = 98 * 1024  # what sm_120a gives a thread block, less the barriers

# These multiply a warp at a time, and so also run on Hopper.
FP8 = (
    BlockFP8(GemmTiling(16, 1, 1, 9, wgmma=False)),
    BlockFP8(GemmTiling(128, 2, 1, 3, wgmma=False)),
)
DECODING = Decoding(GemmTiling(64, 2, 1, wgmma=False), _SHARED_BYTES)


def _by_token_tile(sf: Tensor | None) -> Tensor | None:
    return None if sf is None else sf.view(len(sf) // 128, -1)


@dataclass(frozen=True)
class WarpScaled:
    tile_rows: int = 128

    def multiply(self, job: Job) -> Tensor:
        x, out = tokens_for(job, "swizzled"), job.empty_result()
        tiling = GemmTiling(128, 2, 1, {NVFP4: 5, MXFP4: 3, MXFP8: 2}[job.problem.weights], wgmma=False)
        launch(
            ("cuda.blackwell.programs.warp_gemm:warp_gemm", tiling, product_of(job.problem, x.data.dtype)),
            x.data, _by_token_tile(x.sf), x.row_scales, *job.weight_stack(), job.bias, job.tiles, out,
            job.problem.parts, job.blocks(tiling),
        )  # fmt: skip
        return out


@dataclass(frozen=True)
class TensorMemory:
    tile_rows: int = 128

    def multiply(self, job: Job) -> Tensor:
        x, out, (w, w_sf, _) = tokens_for(job, "swizzled"), job.empty_result(), job.weight_stack()
        tiling = GemmTiling(128, 2, 1, 3, wgmma=False)  # two thread blocks fit, so one writes while one multiplies
        program = "cuda.blackwell.programs.tensor_memory_gemm:tensor_memory_gemm"
        launch(
            (program, tiling, product_of(job.problem, x.data.dtype)),
            x.data, _by_token_tile(x.sf), w, w_sf,
            job.bias, job.tiles, out, job.problem.parts, job.tile_count(128, 128),
        )  # fmt: skip
        return out


def _block_scaled(problem: Problem, arch: str) -> Engine | None:
    """The engine for the block-scaled tensor cores, if they have this arithmetic."""
    fmt = problem.activations
    if torch_gemms.fits(problem, arch):
        return torch_gemms.TorchScaled()
    if fmt is None or problem.width % 128:
        return None
    is_mx = problem.weights != NVFP4 and fmt.element == "e4m3" and fmt.block[1] >= 32
    if arch == "sm_120a" and (is_mx or problem.weights == fmt == NVFP4):
        return WarpScaled()
    return TensorMemory() if arch == "sm_100a" and is_mx else None


def engines(problems: Sequence[Problem], arch: str) -> Sequence[Engine]:
    if problems[0].weights not in WEIGHT_NAMES:
        return FP8
    portable = (*(SKINNY_GROUPED if problems[0].experts else SKINNY_DENSE), DECODING)
    native, *others = {_block_scaled(problem, arch) for problem in problems}
    return portable if native is None or others else (*portable, native)


def pick(offered: Sequence[Engine], problem: Problem, rows: int, multiprocessors: int) -> Engine:
    return narrowest(offered, problem, rows)
