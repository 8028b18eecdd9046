"""The tiled GEMM for NVFP4, MXFP4 and MXFP8 weights, which consumers decode in registers.

x is "arranged": each 128 of its values are in the order in which threads decode the weights. It holds 16-bit values,
or, against MXFP4, E4M3 codes with one FP32 scale for each 128.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.programs.chunks import KINDS, extern, extern_value, held, matrix, pinned, vector
from fusequant.kernels.cuda.programs.gemm import pipeline, totals
from fusequant.kernels.cuda.programs.gemm.pipeline import Ring, Work
from fusequant.kernels.cuda.programs.gemm.weights import Weights
from fusequant.kernels.cuda.specs import GemmTiling, Product


@T.macro
def _load_scales(tiling: GemmTiling, weights: Weights, work: Work, group: Any, k: Any, to: Any) -> None:
    """Straight from global memory: rows of scales are too short and too ragged for TMA."""
    thread = T.get_thread_binding()
    for i in T.unroll(2 * tiling.slabs):
        row = work.weight_row + totals.tile_row(tiling, group, i // 2) + i % 2 * 8 + thread % 32 // 4
        to[i] = weights.scale_bytes(work.matrix, row, (work.first_k + k) * 4 + thread % 4)


@T.macro
def _load_rows(ring: Ring, weights: Weights, stage: Any, first_row: Any, rows: Any) -> None:
    lane, size = T.get_thread_binding() % 32, 4 * weights.words
    for r in T.unroll(2):
        row = first_row + r * 8 + lane // 4
        extern(f"load<{size}>", held(rows, r, 0), T.address_of(ring.w[stage, row, lane % 4 * size]))


@T.macro
def _start_wgmma(ring: Ring, kind: str, a: Any, at: Any, row: Any, tokens: int, to: Any, d: Any, clear: bool) -> None:
    """to[d] gets, or gains, the product of a[at] and `tokens` rows of the ring's panels, from `row` on."""
    name, k = {"bf16": ("bf16", 16), "f16": ("fp16", 16), "e4m3": ("e4m3", 32)}[kind]
    T.warpgroup_arrive()
    for step in T.unroll(4):
        # Descriptors count in units of 16 bytes.
        T.ptx_wgmma_rs(
            "float32", f"m64n{tokens}k{k}", True, name, name, "fp32",
            a.data, at * 16 + step * 4, ring.x_descriptor.data, row * 8 + step * 2,
            to.data, d * (tokens // 2), T.Select(step > 0, 1, 0) if clear else 1, 1, 1,
        )  # fmt: skip
    T.warpgroup_commit_batch()


@T.macro
def _add_16_bit_stage(ring: Ring, weights: Weights, kind: str, group: Any, scales: Any, busy: Any, total: Any) -> None:
    """Half a slab is decoded while the half before it multiplies, so a stage stays `busy` into the next one."""
    tiling = ring.tiling
    rows = T.alloc_local((2, weights.words), T.uint32)
    a = T.alloc_local((2, 16), T.uint32)
    stage = ring.await_filled()
    ring.advance()
    for slab in T.unroll(tiling.slabs):
        _load_rows(ring, weights, stage, totals.tile_row(tiling, group, slab), rows)
        for half in T.unroll(2):
            panel = 2 * stage + half
            weights.decode(kind, held(a, half, 0), held(rows), held(scales, 2 * slab), half)
            if tiling.wgmma:
                T.warpgroup_fence_operand(a, half * 16, 16)
                _start_wgmma(ring, kind, a, half, panel * tiling.tokens, tiling.tokens, total, slab, False)
                T.warpgroup_wait(1)
            else:
                multiply = f"multiply_panel<fq::{kind}, {tiling.tokens}, false>"
                extern(multiply, held(total, slab, 0), held(a, half, 0), T.address_of(ring.x[panel, 0, 0]))
            if slab == 0 and half == 0:
                if busy[0] >= 0:
                    T.mbarrier_arrive(ring.empty[busy[0]])
                busy[0] = stage


@T.macro
def _add_scaled_product(ring: Ring, stage: Any, a: Any, bases: Any, total: Any, slab: Any) -> None:
    """The tokens go piece by piece, `in_flight` at once, since a second accumulator wouldn't fit the registers."""
    tiling, in_flight = ring.tiling, ring.tiling.in_flight
    tokens = min(tiling.tokens, 128 // tiling.slabs) // in_flight
    pieces, size = tiling.tokens // tokens, tokens // 2
    partial = T.alloc_local((in_flight, size), T.float32)
    x_scales = T.alloc_local((4,), T.float32)
    w_scales = T.alloc_local((2,), T.float32)
    for r in T.unroll(2):
        w_scales[r] = extern_value("float32", "base_scale", bases, r)
    for step in T.unroll(pieces + in_flight - 1, explicit=True):
        if step < pieces:
            T.warpgroup_fence_operand(partial, step % in_flight * size, size)
            first = stage * tiling.tokens + step * tokens
            _start_wgmma(ring, "e4m3", a, 0, first, tokens, partial, step % in_flight, True)
        if step >= in_flight - 1:
            T.warpgroup_wait(T.min(in_flight - 1, pieces + in_flight - 2 - step))
            T.warpgroup_fence_operand(partial, (step + 1) % in_flight * size, size)
            for j in T.unroll(tokens // 16):
                at = (step + 1 - in_flight) * tokens + j * 16
                for i in T.vectorized(4):
                    x_scales[i] = ring.scales[stage, at + T.get_thread_binding() % 4 * 4 + i]
                for i in T.unroll(8):
                    scale = x_scales[i // 4 * 2 + i % 2] * w_scales[i // 2 % 2]
                    total[slab, at // 2 + i] += partial[(step + 1) % in_flight, j * 8 + i] * scale


@T.macro
def _add_8_bit_stage(ring: Ring, weights: Weights, group: Any, scales: Any, total: Any) -> None:
    """Where a row's four exponents lie too far apart for E4M3, each of its blocks gets a pass of its own."""
    tiling = ring.tiling
    rows = T.alloc_local((2, weights.words), T.uint32)
    a = T.alloc_local((1, 16), T.uint32)
    bases = T.alloc_local((1,), T.uint32)
    stage = ring.await_filled()
    ring.advance()
    for slab in T.unroll(tiling.slabs):
        _load_rows(ring, weights, stage, totals.tile_row(tiling, group, slab), rows)
        bases[0] = extern_value("uint32", "largest_exponents", held(scales, 2 * slab))
        lost = extern_value("bool", "too_far_below", held(rows), held(scales, 2 * slab), bases[0])
        passes = pinned(T.Select(extern_value("bool", "any_in_warpgroup", lost, group), 4, 1))
        for block in T.unroll(passes, unroll_factor=1):
            if passes > 1:
                bases[0] = extern_value("uint32", "exponents_of", held(scales, 2 * slab), block)
            active = passes == 1 or T.get_thread_binding() % 4 == block
            extern("decode_to_e4m3", held(a), held(rows), held(scales, 2 * slab), bases[0], active)
            T.warpgroup_fence_operand(a, 0, 16)
            _add_scaled_product(ring, stage, a, bases[0], total, slab)
    T.mbarrier_arrive(ring.empty[stage])


@T.macro
def _consume(ring: Ring, weights: Weights, kind: str, work: Work, group: Any, result: totals.Result) -> None:
    tiling = ring.tiling
    total = totals.zeroed(tiling)
    scales = T.alloc_local((2 * tiling.slabs,), T.uint32)
    coming = T.alloc_local((2 * tiling.slabs,), T.uint32)
    busy = T.alloc_local((1,), T.int32)
    busy[0] = -1
    _load_scales(tiling, weights, work, group, 0, coming)
    if tiling.wgmma:
        T.warpgroup_fence_operand(total, 0, tiling.slabs * tiling.tokens // 2)
    for k in T.unroll(work.k_count, unroll_factor=1):
        for i in T.unroll(2 * tiling.slabs):
            scales[i] = coming[i]
        _load_scales(tiling, weights, work, group, k + 1, coming)
        if kind == "e4m3":
            _add_8_bit_stage(ring, weights, group, scales, total)
        else:
            _add_16_bit_stage(ring, weights, kind, group, scales, busy, total)
    if kind != "e4m3":
        if tiling.wgmma:
            T.warpgroup_wait(0)
            T.warpgroup_fence_operand(total, 0, tiling.slabs * tiling.tokens // 2)
        T.mbarrier_arrive(ring.empty[busy[0]])
    result.store(tiling, work, group, total)


@T.macro
def _produce_scales(ring: Ring, weights: Weights, work: Work, x_sf: Any) -> None:
    weights.prefetch_scales(work.matrix, work.weight_row, ring.tiling.weight_rows)
    if ring.scales is not None:
        pipeline.produce_scales(ring, work, x_sf, None)
    else:  # only to keep in step, so that prefetched scales are still in L2 when their tile starts
        for _ in T.serial(work.k_count):
            T.evaluate(ring.claim())
            T.mbarrier_arrive(ring.full[ring.place[0]])
            ring.advance()


def decoding_gemm(tiling: GemmTiling, product: Product, split: bool) -> Any:
    """When `split`, `out` gets `splits` FP32 products, each of a share of K, for `finish` to add."""
    tokens, x_width = T.dynamic("tokens"), T.dynamic("x_width")
    kind = KINDS[product.operand][0]
    w_type, w_sf_type = Weights.types(product.weights)

    @T.prim_func
    def decoding_gemm(
        x: T.Tensor((tokens, x_width), T.dtype(product.operand)),
        x_sf: matrix("x_sf", torch.float32, any_strides=True),
        row_scales: vector("row_scales", torch.float32),
        w: w_type,
        w_sf: w_sf_type,
        tensor_scales: vector("tensor_scales", torch.float32),
        bias: vector("bias", product.dtype),
        tiles: matrix("tiles", torch.int32),
        out: matrix("out", product.dtype),
        parts: T.int32,
        splits: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=tiling.threads):
            weights = Weights(product.weights, w, w_sf)
            ring = Ring(tiling, weights.dtype, product.operand, with_scales=kind == "e4m3", swizzled_w=False)
            result = weights.result(product, out, bias, tensor_scales, row_scales)
            grouping, shares = tiles if product.grouped else None, splits if split else None
            pipeline.run(
                ring,
                pipeline.Schedule(tiling, grouping, tokens, w.shape[1], parts, x_width // pipeline.BLOCK, shares),
                blocks,
                lambda work: pipeline.produce_codes(ring, work, x, w),
                lambda work: _produce_scales(ring, weights, work, x_sf),
                lambda work, group: _consume(ring, weights, kind, work, group, result),
            )

    return decoding_gemm
