"""GEMM tile shapes, and the rule that picks one."""

import functools

from fusequant.kernels.cuda.specs import GemmTiling
from fusequant.kernels.formats import ceil_div


DENSE = (
    GemmTiling(8, 1, 1, 11, 2, 2),
    GemmTiling(16, 1, 1, 10, 2, 2),
    GemmTiling(32, 1, 1, 8, 2, 2),
    GemmTiling(64, 1, 1, 6, 2),
    GemmTiling(128, 2, 1, 6, 1, 2),
    GemmTiling(128, 2, 2, 4),
)
GROUPED = (
    GemmTiling(16, 1, 1, 10, 2, 4),
    GemmTiling(32, 2, 1, 10),
    GemmTiling(64, 2, 1, 8),
    GemmTiling(96, 2, 2, 5),
    GemmTiling(144, 2, 2, 4),
)


@functools.lru_cache(4096)
def dense_tiling(tokens: int, outputs: int, multiprocessors: int) -> GemmTiling:
    """The narrowest tile with which the GPU finishes in one wave: a tile's time grows with its width."""

    def count(tiling: GemmTiling) -> int:
        return ceil_div(tokens, tiling.tokens) * ceil_div(outputs, tiling.weight_rows)

    for tiling in DENSE[:4]:
        if tokens <= tiling.tokens or count(tiling) <= multiprocessors * (2 if tiling.tokens == 64 else 1):
            return tiling
    return DENSE[4] if count(DENSE[4]) <= multiprocessors else DENSE[5]


def grouped_tiling(routes: int, experts: int) -> GemmTiling:
    """The narrowest tile that holds nearly every expert's rows, so that each weight is read once."""
    rows = routes / experts
    return next((tiling for tiling in GROUPED if rows + 2 * rows**0.5 <= tiling.tokens), GROUPED[-1])
