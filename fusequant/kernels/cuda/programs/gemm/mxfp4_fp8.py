"""The consumer for MXFP4 weights on Hopper's FP8 tensor cores. It has one slab, since it needs two accumulators.

A row's 128 weights become E4M3 under one base exponent, and each stage's product is scaled into the total. The next
stage is decoded while this one multiplies. A block too far below the base to be exact is left out and added alone.
"""

from typing import Any

import tilelang.language as T

from fusequant.kernels.cuda.programs.chunks import extern, extern_value, held
from fusequant.kernels.cuda.programs.gemm import totals
from fusequant.kernels.cuda.programs.gemm.operands import load_rows, load_scales, start_wgmma
from fusequant.kernels.cuda.programs.gemm.pipeline import Ring, Work
from fusequant.kernels.cuda.programs.gemm.weights import Weights


class _Decoded:
    """Two stages' operands, and what is known of their exponents."""

    def __init__(self) -> None:
        self.a = T.alloc_local((2, 16), T.uint32)
        self.bases = T.alloc_local((2,), T.uint32)
        self.incomplete = T.alloc_local((2,), T.bool)
        self.stage = T.alloc_local((2,), T.int32)
        self.coming = T.alloc_local((2,), T.uint32)


@T.macro
def _decode(ring: Ring, weights: Weights, work: Work, group: Any, k: Any, decoded: _Decoded, at: int) -> None:
    rows = T.alloc_local((2, weights.words), T.uint32)
    exponents = T.alloc_local((2,), T.uint32)
    for r in T.unroll(2):
        exponents[r] = decoded.coming[r]
    load_scales(ring.tiling, weights, work, group, k + 1, decoded.coming)
    decoded.bases[at] = extern_value("uint32", "largest_exponents", held(exponents))
    decoded.stage[at] = ring.await_filled()
    ring.advance()
    load_rows(ring, weights, decoded.stage[at], totals.tile_row(ring.tiling, group, 0), rows)
    decoded.incomplete[at] = extern_value(
        "bool", "decode_near_base", held(decoded.a, at, 0), held(rows), held(exponents), decoded.bases[at]
    )


@T.macro
def _add_scaled(ring: Ring, stage: Any, bases: Any, partial: Any, total: Any) -> None:
    x_scales = T.alloc_local((4,), T.float32)
    w_scales = T.alloc_local((2,), T.float32)
    for r in T.unroll(2):
        w_scales[r] = extern_value("float32", "base_scale", bases, r)
    for j in T.unroll(ring.tiling.tokens // 16):
        for i in T.vectorized(4):
            x_scales[i] = ring.scales[stage, j * 16 + T.get_thread_binding() % 4 * 4 + i]
        for i in T.unroll(8):
            total[0, j * 8 + i] += partial[j * 8 + i] * (x_scales[i // 4 * 2 + i % 2] * w_scales[i // 2 % 2])


@T.macro
def _add_left_out(ring: Ring, weights: Weights, work: Work, group: Any, k: Any, stage: Any, total: Any) -> None:
    """Rare, so each warp does it alone, with no WGMMA for the other three to join."""
    rows = T.alloc_local((2, weights.words), T.uint32)
    exponents = T.alloc_local((2,), T.uint32)
    a = T.alloc_local((16,), T.uint32)
    for block in T.unroll(4, unroll_factor=1):
        load_scales(ring.tiling, weights, work, group, k, exponents)
        load_rows(ring, weights, stage, totals.tile_row(ring.tiling, group, 0), rows)
        if extern_value("bool", "decode_far_block", held(a), held(rows), held(exponents), block):
            extern(
                f"add_far_block<{ring.tiling.tokens}>", held(total), held(a), held(exponents), block,
                T.address_of(ring.x[stage, 0, 0]), T.address_of(ring.scales[stage, 0]),
            )  # fmt: skip


@T.macro
def _step(ring: Ring, weights: Weights, work: Work, group: Any, k: Any, decoded: _Decoded, at: int, total: Any) -> None:
    size, stage = ring.tiling.tokens // 2, decoded.stage[at]
    partial = T.alloc_local((size,), T.float32)
    T.warpgroup_fence_operand(partial, 0, size)
    start_wgmma(ring, "e4m3", decoded.a, at, stage, partial, 0, True)
    if k + 1 < work.k_count:
        _decode(ring, weights, work, group, k + 1, decoded, 1 - at)
    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(partial, 0, size)
    _add_scaled(ring, stage, decoded.bases[at], partial, total)
    if decoded.incomplete[at]:
        _add_left_out(ring, weights, work, group, k, stage, total)
    T.mbarrier_arrive(ring.empty[stage])


@T.macro
def consume(ring: Ring, weights: Weights, work: Work, group: Any, result: totals.Result) -> None:
    total, decoded = totals.zeroed(ring.tiling), _Decoded()
    load_scales(ring.tiling, weights, work, group, 0, decoded.coming)
    _decode(ring, weights, work, group, 0, decoded, 0)
    for pair in T.unroll(T.ceildiv(work.k_count, 2), unroll_factor=1):
        _step(ring, weights, work, group, 2 * pair, decoded, 0, total)
        if 2 * pair + 1 < work.k_count:
            _step(ring, weights, work, group, 2 * pair + 1, decoded, 1, total)
    result.store(ring.tiling, work, group, total)
