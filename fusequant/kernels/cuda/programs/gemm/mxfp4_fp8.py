"""The roles for MXFP4 weights on Hopper's FP8 tensor cores. A consumer has one slab, since it needs two accumulators.

Weights become E4M3 under a base exponent of their row, in whose units the row's totals are kept. A block too far
below the base to be exact is left out, and added alone.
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


class _Stored:
    """A thread's two rows of one stage, as they lie in it."""

    def __init__(self, ring: Ring, exponents: Any, weights: Weights, group: Any) -> None:
        self.ring, self.all_exponents, self.weights = ring, exponents, weights
        self.first_row = totals.tile_row(ring.tiling, group, 0)
        self.rows, self.exponents = T.alloc_local((2, weights.words), T.uint32), T.alloc_local((2,), T.uint32)

    @T.inline
    def load(self, stage: Any) -> None:
        for r in T.unroll(2):
            self.exponents[r] = self.all_exponents[stage, self.first_row + r * 8 + T.get_thread_binding() % 32 // 4]
        load_rows(self.ring, self.weights, stage, self.first_row, self.rows)

    def decode(self, a: Any, bases: Any, careful: bool) -> Any:
        function = f"decode_near_base<{str(careful).lower()}>"
        return extern_value("bool", function, a, held(self.rows), held(self.exponents), held(bases))


class _Consumer:
    """While a stage multiplies, the next is decoded and the one after is fetched, so that no load is waited for."""

    def __init__(self, ring: Ring, exponents: Any, weights: Weights, group: Any) -> None:
        self.ring, self.size = ring, ring.tiling.tokens // 2
        self.fetched, self.again = (_Stored(ring, exponents, weights, group) for _ in range(2))
        self.a, self.stage = T.alloc_local((2, 16), T.uint32), T.alloc_local((2,), T.int32)
        self.bases, self.unusual = T.alloc_local((2,), T.int32), T.alloc_local((1,), T.bool)
        self.total = totals.zeroed(ring.tiling)

    @T.inline
    def fetch(self, at: int, exists: Any) -> None:
        if exists:
            self.stage[at] = self.ring.await_filled()
            self.ring.advance()
            self.fetched.load(self.stage[at])

    @T.inline
    def scale_row(self, r: Any, factor: Any) -> None:
        for i in T.unroll(self.size // 2):
            self.total[0, i // 2 * 4 + r * 2 + i % 2] *= factor

    @T.inline
    def catch_up(self, stage: Any, at: int) -> None:
        """Lift the bases, add what lies too far below them, and decode again. Rare, so each warp does it alone."""
        self.again.load(stage)
        for r in T.unroll(2):
            base = extern_value("int32", "lifted", self.bases[r], self.again.exponents[r])
            self.scale_row(r, extern_value("float32", "power_of_two", self.bases[r] - base))
            self.bases[r] = base
        for block in T.unroll(4, unroll_factor=1):
            self.again.load(stage)  # held instead, it would cost the usual path its registers
            extern(
                f"add_far_block<{self.ring.tiling.tokens}>",
                held(self.total), held(self.a, at, 0), held(self.again.rows), held(self.again.exponents),
                held(self.bases), block,
                T.address_of(self.ring.x[stage, 0, 0]), T.address_of(self.ring.scales[stage, 0]),
            )  # fmt: skip
        self.again.load(stage)
        T.evaluate(self.again.decode(held(self.a, at, 0), self.bases, careful=True))

    @T.inline
    def step(self, at: int, later: Any) -> None:
        """`later` stages follow this one."""
        ring, stage = self.ring, self.stage[at]
        partial = T.alloc_local((self.size,), T.float32)
        x_scales = T.alloc_local((self.size // 2,), T.float32)
        if T.call_pure_extern("bool", "__builtin_expect", self.unusual[0], 0):
            self.catch_up(stage, at)
        T.warpgroup_fence_operand(partial, 0, self.size)
        start_wgmma(ring, "e4m3", self.a, at, stage, partial, 0, True)
        if later > 0:  # as a branch, it also keeps the compiler from spreading the WGMMAs over the decoding
            self.unusual[0] = self.fetched.decode(held(self.a, 1 - at, 0), self.bases, careful=False)
        # Any earlier, these loads would queue behind the WGMMAs and hold up the decoding.
        T.sync_warp()
        for j in T.unroll(self.size // 8):
            for i in T.vectorized(4):
                x_scales[j * 4 + i] = ring.scales[stage, j * 16 + T.get_thread_binding() % 4 * 4 + i]
        self.fetch(at, later > 1)
        T.warpgroup_wait(0)
        T.warpgroup_fence_operand(partial, 0, self.size)
        T.mbarrier_arrive(ring.empty[stage])
        for i in T.unroll(self.size):
            self.total[0, i] += partial[i] * x_scales[i // 4 * 2 + i % 2]


@T.macro
def consume(ring: Ring, exponents: Any, weights: Weights, result: totals.Result, work: Work, group: Any) -> None:
    consumer = _Consumer(ring, exponents, weights, group)
    for r in T.unroll(2):
        consumer.bases[r] = 0
    consumer.fetch(0, True)
    consumer.unusual[0] = True  # the first stage sets the bases
    consumer.fetch(1, work.k_count > 1)
    for pair in T.unroll(T.ceildiv(work.k_count, 2), unroll_factor=1):
        consumer.step(0, work.k_count - 2 * pair - 1)
        if 2 * pair + 1 < work.k_count:
            consumer.step(1, work.k_count - 2 * pair - 2)
    for r in T.unroll(2):
        consumer.scale_row(r, extern_value("float32", "e8m0_value", consumer.bases[r]))
    result.store(ring.tiling, work, group, consumer.total)
