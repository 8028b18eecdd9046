"""Hopper's engines, and the rule that picks one."""

from collections.abc import Sequence
from typing import Any

from fusequant.kernels.cuda.gemm.engines.base import Engine, Problem
from fusequant.kernels.cuda.gemm.engines.decoding import SKINNY_DENSE, SKINNY_GROUPED, Decoding, MXFP4InFP8, Skinny
from fusequant.kernels.cuda.gemm.engines.fp8 import BlockFP8, CastingFP8, SplitFP8
from fusequant.kernels.cuda.gemm.engines.unsorted import Unsorted
from fusequant.kernels.cuda.hopper import cublas
from fusequant.kernels.cuda.layers import narrowest
from fusequant.kernels.cuda.specs import WEIGHT_NAMES, GemmTiling, SkinnyTiling
from fusequant.kernels.formats import MXFP4, Format, ceil_div

_SHARED_BYTES = 225 * 1024
_MOST_CASTING_WEIGHTS = 1536 * 7168
_LEAST_SPLIT_WIDTH, _MOST_SPLIT_COLUMNS = 4096, 66 * 64

FP8_DENSE = (
    BlockFP8(GemmTiling(8, 1, 1, 11, 2, 2)),
    BlockFP8(GemmTiling(16, 1, 1, 10, 2, 2)),
    BlockFP8(GemmTiling(32, 1, 1, 8, 2, 2)),
    BlockFP8(GemmTiling(64, 1, 1, 6, 2)),
    BlockFP8(GemmTiling(128, 2, 1, 6, 1, 2)),
    BlockFP8(GemmTiling(128, 2, 2, 4)),
)
FP8_SPLIT = SplitFP8(FP8_DENSE[2].tiling), SplitFP8(GemmTiling(128, 1, 1, 8, 1, 2))
UNSORTED = Unsorted(16)
# For weights with at most a tile for each multiprocessor, and for taller ones.
CASTING = CastingFP8(SkinnyTiling(8, 1, 16, 1, 1, 1)), CastingFP8(SkinnyTiling(8, 1, 8, 1, 1, 2))
FP8_GROUPED = (
    BlockFP8(GemmTiling(16, 1, 1, 10, 2, 4)),
    BlockFP8(GemmTiling(32, 2, 1, 10)),
    BlockFP8(GemmTiling(64, 2, 1, 8)),
    BlockFP8(GemmTiling(96, 2, 2, 5)),
    BlockFP8(GemmTiling(144, 2, 2, 4)),
)
DECODING_DENSE = (
    *SKINNY_DENSE,
    Decoding(GemmTiling(64, 2, 1), _SHARED_BYTES, split=True),
    Decoding(GemmTiling(128, 2, 1), _SHARED_BYTES, split=True),
    Decoding(GemmTiling(128, 2, 2), _SHARED_BYTES),
)
# Tokens that a kernel casts anyway can be arranged for free, and then a tiled GEMM wins at 16 already.
CAST_DENSE = (SKINNY_DENSE[0], Decoding(GemmTiling(16, 2, 1), _SHARED_BYTES, split=True), *DECODING_DENSE[2:])
DECODING_GROUPED = (
    SKINNY_GROUPED[0],
    Decoding(GemmTiling(32, 2, 2), _SHARED_BYTES),
    Decoding(GemmTiling(64, 2, 2), _SHARED_BYTES),
    Decoding(GemmTiling(144, 2, 2), _SHARED_BYTES),
)
# With many tokens, MXFP4 takes the FP8 tensor cores, which are twice as fast and need half as much decoding.
MXFP4_DENSE = (*CAST_DENSE[:-1], MXFP4InFP8(GemmTiling(256, 2, 1, 4, in_flight=2, pieces=4)))
MXFP4_GROUPED = (
    Skinny(SkinnyTiling(8, 4, 4, 1, 1, 4)),
    MXFP4InFP8(GemmTiling(32, 4, 1, 8)),
    MXFP4InFP8(GemmTiling(64, 3, 1, 8)),
    MXFP4InFP8(GemmTiling(144, 2, 2, 5, in_flight=2, pieces=3)),
)


def _for_few_fp8_tokens(problem: Problem) -> Engine:
    if not CastingFP8.fits(problem) or problem.columns * problem.width > _MOST_CASTING_WEIGHTS:
        return FP8_DENSE[0]
    if problem.columns <= 132 * CASTING[0].tiling.weight_rows:
        return CASTING[0]
    return FP8_DENSE[0] if problem.source == "swiglu" else CASTING[1]  # every tile would repeat the exponentials


def _sorting_or_dense(problems: Sequence[Problem]) -> Sequence[Engine]:
    problem = problems[0]
    is_fp8 = problem.activations == Format("e4m3", (1, 128), "pow2") and problem.source != "swizzled"
    if problem.weights == MXFP4 and is_fp8 and all(each.width % 128 == 0 for each in problems):
        return MXFP4_GROUPED if problem.experts else MXFP4_DENSE
    if problem.weights in WEIGHT_NAMES:
        return DECODING_GROUPED if problem.experts else CAST_DENSE if problem.activations else DECODING_DENSE
    if problem.experts:
        return FP8_GROUPED
    splits = FP8_SPLIT if problem.width >= _LEAST_SPLIT_WIDTH and problem.columns <= _MOST_SPLIT_COLUMNS else ()
    return (_for_few_fp8_tokens(problem), *FP8_DENSE[1:], *splits, *[cublas.Cublas()] * cublas.fits(problem))


def engines(problems: Sequence[Problem], arch: str) -> Sequence[Any]:
    takes_routes_unsorted = bool(problems[0].experts) and all(map(Unsorted.fits, problems))
    return (*_sorting_or_dense(problems), *[UNSORTED] * takes_routes_unsorted)


def _dense_fp8(offered: Sequence[Engine], problem: Problem, tokens: int, multiprocessors: int) -> Engine:
    """The narrowest tile with which the GPU finishes in one wave: a tile's time grows with its width."""

    def load(engine: BlockFP8) -> float:
        tiles = ceil_div(tokens, engine.tile_rows) * ceil_div(problem.columns, engine.tiling.weight_rows)
        return tiles / multiprocessors

    split, most_load = (FP8_SPLIT[0], 3 / 8) if tokens <= 64 else (FP8_SPLIT[1], 1 / 2)
    if split in offered and load(split) <= most_load:
        return split
    least_load = 3 / 8 if problem.width >= _LEAST_SPLIT_WIDTH else 1 / 2
    if cublas.Cublas() in offered and tokens > 64 and load(FP8_DENSE[4]) > least_load:
        return cublas.Cublas()
    for engine, most_load in zip(FP8_DENSE[1:4], (1, 2, 2), strict=True):
        if tokens <= engine.tile_rows or load(engine) <= most_load:
            return engine
    return FP8_DENSE[4] if load(FP8_DENSE[4]) <= 1 else FP8_DENSE[5]


def pick(offered: Sequence[Any], problem: Problem, rows: int, multiprocessors: int) -> Any:
    if offered[-1] == UNSORTED:
        return UNSORTED if rows <= UNSORTED.most_routes else narrowest(offered[:-1], problem, rows)
    if problem.experts or rows <= 8:
        return narrowest(offered, problem, rows)
    if problem.weights not in WEIGHT_NAMES:
        return _dense_fp8(offered, problem, rows, multiprocessors)
    if rows > 64 and ceil_div(rows, 128) * ceil_div(problem.columns, 128) > multiprocessors:
        return offered[-1]
    return narrowest(offered, problem, rows)
