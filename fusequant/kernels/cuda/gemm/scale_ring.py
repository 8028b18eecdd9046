"""The scales of MXFP4 weights and of 1×128 tokens in shared memory, for widths that are multiples of 128.

A stage needs only a word of each row. So the scales have a longer ring than the stages, and two warps fill it a whole
32-byte sector of each row at a time.
"""

from typing import Any

import tilelang.language as T

from fusequant.kernels.cuda.common.chunks import extern, pinned
from fusequant.kernels.cuda.gemm.pipeline import Ring, Work
from fusequant.kernels.cuda.gemm.weights import Weights

WARPS, _WORDS_A_SECTOR = 2, 8


class ScaleRing:
    """A slot holds one stage's four exponents of each weight row, and each token's FP32 scale."""

    def __init__(self, ring: Ring, weights: Weights, x_sf: Any) -> None:
        self.ring, self.weights, self.x_sf = ring, weights, x_sf
        self.slots = ring.stages + _WORDS_A_SECTOR - 1
        # The padding spreads the slots over the banks.
        self.w = T.alloc_shared((self.slots, ring.tiling.weight_rows + 4), T.uint32)
        self.x = T.alloc_shared((self.slots, ring.tiling.tokens + 4), T.float32)
        self.place = T.alloc_local((1,), T.int32)

    @T.inline
    def start(self) -> None:
        self.place[0] = 0

    @T.inline
    def take(self) -> Any:
        slot = pinned(self.place[0])
        self.place[0] = T.Select(slot == self.slots - 1, 0, slot + 1)
        return slot

    @T.inline
    def _copy(self, work: Work, slot: Any, k: Any) -> None:
        tiling, weights = self.ring.tiling, self.weights
        extern(
            f"copy_column<{tiling.weight_rows}>", T.address_of(self.w[slot, 0]),
            T.address_of(weights.scales[work.matrix, work.weight_row, 4 * k]),
            weights.scales.shape[2], weights.rows - work.weight_row,
        )  # fmt: skip
        extern(
            f"copy_column<{tiling.tokens}>", T.address_of(self.x[slot, 0]),
            T.address_of(self.x_sf[work.first_token, k]), 4 * self.x_sf.strides[0], work.token_count,
        )  # fmt: skip

    @T.inline
    def produce(self, work: Work) -> None:
        ahead = T.get_thread_binding() % _WORDS_A_SECTOR
        for k in T.unroll(work.k_count, unroll_factor=1):
            stage, slot = self.ring.claim(), self.take()
            if k % _WORDS_A_SECTOR == 0 and k + ahead < work.k_count:
                self._copy(work, pinned(T.truncmod(slot + ahead, self.slots)), pinned(k + ahead))
            T.cp_async_barrier_noinc(self.ring.full[stage])
            self.ring.advance()
