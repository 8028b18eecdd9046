"""The roles for MXFP4 weights on Hopper's FP8 tensor cores. A consumer has one slab, since it needs two accumulators.

A row's 128 weights become E4M3 under one base exponent, and each stage's product is scaled into the total. The next
stage is decoded while this one multiplies. A block too far below the base to be exact is left out and added alone.
"""

import functools
from typing import Any

import tilelang.language as T

from fusequant.kernels.cuda.programs.chunks import extern, extern_value, held, pinned
from fusequant.kernels.cuda.programs.gemm import pipeline, totals
from fusequant.kernels.cuda.programs.gemm.operands import load_rows, start_wgmma
from fusequant.kernels.cuda.programs.gemm.pipeline import Ring, Work
from fusequant.kernels.cuda.programs.gemm.weights import Weights


@T.macro
def _copy_exponents(exponents: Any, weights: Weights, work: Work, stage: Any, k: Any) -> None:
    """A row's four exponents are one aligned word, since the width is a multiple of 128."""
    for i in T.unroll(exponents.shape[1] // 32):
        row = i * 32 + T.get_thread_binding() % 32
        source_row = pinned(T.min(work.weight_row + row, weights.rows - 1))
        pipeline.copy_word(exponents[stage, row], weights.scales[work.matrix, source_row, 4 * k])


def produce_scales(ring: Ring, exponents: Any, weights: Weights, x_sf: Any, work: Work) -> None:
    copy_exponents = functools.partial(_copy_exponents, exponents, weights, work)
    pipeline.produce_scales(ring, work, lambda row, k: x_sf[k, row], copy_exponents)


class _Consumer:
    """A thread's two rows of one stage as they are stored, and of two stages as operands."""

    def __init__(self, ring: Ring, exponents: Any, weights: Weights, group: Any) -> None:
        self.ring, self.all_exponents, self.weights = ring, exponents, weights
        self.first_row = totals.tile_row(ring.tiling, group, 0)
        self.rows, self.exponents = T.alloc_local((2, weights.words), T.uint32), T.alloc_local((2,), T.uint32)
        self.a, self.w_scales = T.alloc_local((2, 16), T.uint32), T.alloc_local((2, 2), T.float32)
        self.stage, self.incomplete = T.alloc_local((2,), T.int32), T.alloc_local((2,), T.bool)
        self.total = totals.zeroed(ring.tiling)

    @T.inline
    def load(self, stage: Any) -> None:
        load_rows(self.ring, self.weights, stage, self.first_row, self.rows)
        for r in T.unroll(2):
            self.exponents[r] = self.all_exponents[stage, self.first_row + r * 8 + T.get_thread_binding() % 32 // 4]

    @T.inline
    def decode(self, at: int) -> None:
        self.stage[at] = self.ring.await_filled()
        self.ring.advance()
        self.load(self.stage[at])
        self.incomplete[at] = extern_value(
            "bool", "decode_near_base",
            held(self.a, at, 0), held(self.w_scales, at, 0), held(self.rows), held(self.exponents),
        )  # fmt: skip

    @T.inline
    def add_left_out(self, stage: Any, at: int) -> None:
        """Rare, so each warp does it alone, with no WGMMA for the other three to join."""
        for block in T.unroll(4, unroll_factor=1):
            self.load(stage)
            extern(
                f"add_far_block<{self.ring.tiling.tokens}>",
                held(self.total), held(self.a, at, 0), held(self.rows), held(self.exponents), block,
                T.address_of(self.ring.x[stage, 0, 0]), T.address_of(self.ring.scales[stage, 0]),
            )  # fmt: skip

    @T.inline
    def step(self, at: int, more: Any) -> None:
        ring, stage, size = self.ring, self.stage[at], self.ring.tiling.tokens // 2
        partial = T.alloc_local((size,), T.float32)
        x_scales = T.alloc_local((4,), T.float32)
        T.warpgroup_fence_operand(partial, 0, size)
        start_wgmma(ring, "e4m3", self.a, at, stage, partial, 0, True)
        if more:
            self.decode(1 - at)
        T.warpgroup_wait(0)
        T.warpgroup_fence_operand(partial, 0, size)
        for j in T.unroll(size // 8):
            for i in T.vectorized(4):
                x_scales[i] = ring.scales[stage, j * 16 + T.get_thread_binding() % 4 * 4 + i]
            for i in T.unroll(8):
                scale = x_scales[i // 4 * 2 + i % 2] * self.w_scales[at, i // 2 % 2]
                self.total[0, j * 8 + i] += partial[j * 8 + i] * scale
        if self.incomplete[at]:
            self.add_left_out(stage, at)
        T.mbarrier_arrive(ring.empty[stage])


@T.macro
def consume(ring: Ring, exponents: Any, weights: Weights, result: totals.Result, work: Work, group: Any) -> None:
    consumer = _Consumer(ring, exponents, weights, group)
    consumer.decode(0)
    for pair in T.unroll(T.ceildiv(work.k_count, 2), unroll_factor=1):
        consumer.step(0, 2 * pair + 1 < work.k_count)
        if 2 * pair + 1 < work.k_count:
            consumer.step(1, 2 * pair + 2 < work.k_count)
    result.store(ring.tiling, work, group, consumer.total)
