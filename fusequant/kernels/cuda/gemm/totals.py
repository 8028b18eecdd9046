"""A consumer's FP32 totals, and their way to the result.

Total i of a slab is row lane / 4 + i / 2 % 2 * 8 of the warp's 16, and token i / 4 * 8 + lane % 4 * 2 + i % 2.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import KINDS, extern, extern_value, held, pinned
from fusequant.kernels.cuda.gemm.pipeline import Work
from fusequant.kernels.cuda.specs import GemmTiling


@T.macro
def zeroed(tiling: GemmTiling) -> Any:
    size = tiling.tokens // 2
    total = T.alloc_local((tiling.slabs, size), T.float32)
    for i in T.unroll(tiling.slabs * size):
        total[i // size, i % size] = 0.0
    return total


def tile_row(tiling: GemmTiling, group: Any, slab: Any) -> Any:
    """The first of this warp's 16 weight rows in a slab, counted from the top of the tile."""
    return (group * tiling.slabs + slab) * 64 + T.get_thread_binding() % 128 // 32 * 16


def own_row(tiling: GemmTiling, group: Any, slab: Any, r: Any) -> Any:
    """The first or second of this thread's two."""
    return tile_row(tiling, group, slab) + r * 8 + T.get_thread_binding() % 32 // 4


@dataclass
class Result:
    """out = total · gain · tensor_scales[matrix] · row_scales[token] · channel_scales[matrix, weight row] + bias.

    The parts that are None are left out.
    """

    out: Any
    dtype: torch.dtype
    outputs: Any
    bias: Any = None
    tensor_scales: Any = None
    row_scales: Any = None
    gain: float = 1.0
    channel_scales: Any = None

    def factor(self, matrix: Any) -> Any:
        return T.float32(self.gain) if self.tensor_scales is None else self.tensor_scales[matrix] * self.gain

    def _stride(self, tiling: GemmTiling) -> Any:
        """Hidden where there are several stores: the compiler would find all their addresses early, and spill."""
        stride = self.out.strides[0]
        return extern_value("uint32", "opaque", stride) if tiling.narrower else stride

    @T.inline
    def _scale(self, tiling: GemmTiling, work: Work, total: Any) -> None:
        factor = self.factor(work.matrix)
        for j in T.unroll(tiling.tokens // 4):
            if self.row_scales is None:
                both = factor
            else:
                token = j // 2 * 8 + T.get_thread_binding() % 4 * 2 + j % 2
                both = factor * self.row_scales[pinned(work.first_token + T.min(token, work.token_count - 1))]
            for i in T.unroll(2 * tiling.slabs):
                total[i // 2, j // 2 * 4 + i % 2 * 2 + j % 2] *= both

    @T.inline
    def store(self, tiling: GemmTiling, work: Work, group: Any, total: Any) -> None:
        lane = T.get_thread_binding() % 32
        if self.gain != 1 or self.tensor_scales is not None or self.row_scales is not None:
            self._scale(tiling, work, total)
        for slab in T.unroll(tiling.slabs):
            warp_row = pinned(work.weight_row + tile_row(tiling, group, slab))
            if self.channel_scales is not None:
                for half in T.unroll(2):
                    scale = self.channel_scales[
                        work.matrix, T.min(warp_row + half * 8 + lane // 4, self.outputs - 1), 0
                    ]
                    for j in T.unroll(tiling.tokens // 4):
                        total[slab, j // 2 * 4 + half * 2 + j % 2] *= scale
            if self.bias is not None:
                for half in T.unroll(2):
                    addend = T.float32(
                        self.bias[work.out_column + T.min(warp_row + half * 8 + lane // 4, self.outputs - 1)]
                    )
                    for j in T.unroll(tiling.tokens // 4):
                        total[slab, j // 2 * 4 + half * 2 + j % 2] += addend
            if self.dtype != torch.float32 and self.outputs % 4 == 0:
                row = warp_row + lane % 2 * 8 + lane % 4 // 2 * 4
                extern(
                    f"store_fragments<fq::{KINDS[self.dtype][0]}, {tiling.tokens}>",
                    T.address_of(self.out[work.out_row + lane // 4, work.out_column + row]), self._stride(tiling),
                    T.Select(row < self.outputs, work.token_count - lane // 4, 0), held(total, slab, 0),
                )  # fmt: skip
            else:
                row, token = warp_row + lane // 4, lane % 4 * 2
                extern(
                    f"store_values<{tiling.tokens}>",
                    T.address_of(self.out[work.out_row + token, work.out_column + row]), self._stride(tiling),
                    work.token_count - token, self.outputs - row, held(total, slab, 0),
                )  # fmt: skip
