"""GEMM tile shapes, and the rule that picks one."""

from typing import NamedTuple

from fusequant.kernels.formats import ceil_div


class GemmTiling(NamedTuple):
    """`consumers` warpgroups each multiply `slabs` times 64 weight rows by `tokens` tokens."""

    tokens: int
    consumers: int
    slabs: int
    stages: int
    blocks_per_sm: int = 1

    @property
    def weight_rows(self) -> int:
        return 64 * self.consumers * self.slabs


FEW = GemmTiling(16, 1, 1, 10, 2)
SOME = GemmTiling(64, 1, 1, 6, 2)
MANY = GemmTiling(128, 2, 1, 6)
MOST = GemmTiling(128, 2, 2, 4)
DENSE = GROUPED = (FEW, SOME, MANY, MOST)


def dense_tiling(tokens: int, outputs: int, multiprocessors: int) -> GemmTiling:
    if tokens <= 16:
        return FEW
    for tiling in (MOST, MANY):
        if tokens > 64 and ceil_div(tokens, 128) * ceil_div(outputs, tiling.weight_rows) >= 0.7 * multiprocessors:
            return tiling
    return SOME


def grouped_tiling(routes: int, experts: int) -> GemmTiling:
    rows = routes / experts
    return FEW if rows <= 10 else SOME if rows <= 48 else MOST
