"""The FP8 GEMM, with 1×128 FP32 scales on x and 128×128 on w. Each stage's product is scaled into an FP32 total."""

import functools
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import extern, held, matrix, pinned, vector
from fusequant.kernels.cuda.gemm import pipeline, totals
from fusequant.kernels.cuda.gemm.pipeline import BLOCK, Ring, Work
from fusequant.kernels.cuda.specs import GemmTiling

_WGMMA_K = 32


@T.macro
def _copy_w_scales(ring: Ring, work: Work, w_sf: Any, scale_row: Any, stage: Any, k: Any) -> None:
    lane = T.get_thread_binding() % 32
    if lane < ring.tiling.consumers:
        pipeline.copy_word(ring.scales[stage, ring.tiling.tokens + lane], w_sf[work.matrix, scale_row, k])


def _produce_scales(ring: Ring, work: Work, x_sf: Any, w_sf: Any) -> None:
    first_row = work.weight_row + T.get_thread_binding() % 32 * ring.tiling.slabs * 64
    scale_row = pinned(T.min(first_row // BLOCK, w_sf.shape[1] - 1))
    copy_w_scales = functools.partial(_copy_w_scales, ring, work, w_sf, scale_row)
    pipeline.produce_scales(ring, work, lambda row, k: x_sf[row, k], copy_w_scales)


@T.macro
def _start_wgmma(tiling: GemmTiling, ring: Ring, stage: Any, slab: Any, partial: Any, d: Any) -> None:
    # Descriptors count in units of 16 bytes.
    w_start, x_start = (stage * tiling.weight_rows + slab * 64) * (BLOCK // 16), stage * tiling.tokens * (BLOCK // 16)
    size = tiling.tokens // 2
    T.warpgroup_fence_operand(partial, d * size, size)
    T.warpgroup_arrive()
    for k in T.unroll(BLOCK // _WGMMA_K):
        offset, accumulate = k * _WGMMA_K // 16, T.Select(k > 0, 1, 0)
        T.ptx_wgmma_ss(
            "float32", f"m64n{tiling.tokens}k{_WGMMA_K}", True, True, "e4m3", "e4m3", "fp32",
            ring.w_descriptor.data, w_start + offset, ring.x_descriptor.data, x_start + offset,
            partial.data, d * size, accumulate, 1, 1,
        )  # fmt: skip
    T.warpgroup_commit_batch()


@T.macro
def _multiply_by_warp(ring: Ring, stage: Any, row: Any, partial: Any, d: Any) -> None:
    fragments = T.alloc_local((16,), T.uint32)
    extern("load_fragments", held(fragments), T.address_of(ring.w[stage, 0, 0]), row)
    multiply = f"multiply_panel<fq::e4m3, {ring.tiling.tokens}, true>"
    extern(multiply, held(partial, d, 0), held(fragments), T.address_of(ring.x[stage, 0, 0]))


@T.macro
def _load_scales(tiling: GemmTiling, ring: Ring, stage: Any, w_scale: Any, scales: Any, d: Any, j: Any) -> None:
    width = min(tiling.tokens // 4, 4)
    for i in T.vectorized(width):
        scales[d, j * width + i] = ring.scales[stage, (j * 4 + T.get_thread_binding() % 4) * width + i] * w_scale


@T.macro
def _consume_stages(tiling: GemmTiling, ring: Ring, group: Any, total: Any, count: int) -> None:
    """Add the next `count` stages to the total. Their WGMMAs start together, so scaling one hides behind the next."""
    size, loads = tiling.tokens // 2, max(tiling.tokens // 16, 1)
    partial = T.alloc_local((count, size), T.float32)
    scales = T.alloc_local((count, size // 2), T.float32)
    stages = T.alloc_local((count,), T.int32)
    w_scales = T.alloc_local((count,), T.float32)
    # Scales are fetched behind the WGMMAs where the registers allow it.
    prefetch = (tiling.slabs + 1.5 * count) * size <= 200
    for slab in T.unroll(tiling.slabs):
        for d in T.unroll(count):
            if slab == 0:
                stages[d] = ring.await_filled()
                ring.advance()
            if tiling.wgmma:
                _start_wgmma(tiling, ring, stages[d], group * tiling.slabs + slab, partial, d)
            else:
                _multiply_by_warp(ring, stages[d], totals.tile_row(tiling, group, slab), partial, d)
        if slab == 0:
            for d in T.unroll(count):
                w_scales[d] = ring.scales[stages[d], tiling.tokens + group]
                if prefetch:
                    for j in T.unroll(loads):
                        _load_scales(tiling, ring, stages[d], w_scales[d], scales, d, j)
        for d in T.unroll(count, explicit=True):
            if tiling.wgmma:
                T.warpgroup_wait(count - 1 - d)
                T.warpgroup_fence_operand(partial, d * size, size)
            if prefetch and slab == tiling.slabs - 1:
                T.mbarrier_arrive(ring.empty[stages[d]])
            for j in T.unroll(loads):
                if not prefetch:
                    _load_scales(tiling, ring, stages[d], w_scales[d], scales, d, j)
                for i in T.unroll(size // loads):
                    at = j * (size // loads) + i
                    total[slab, at] += partial[d, at] * scales[d, at // 4 * 2 + at % 2]
            if not prefetch and slab == tiling.slabs - 1:
                T.mbarrier_arrive(ring.empty[stages[d]])


@T.macro
def _consume(tiling: GemmTiling, ring: Ring, work: Work, group: Any, result: totals.Result) -> None:
    total = totals.zeroed(tiling)
    for _ in T.serial(work.k_count // tiling.in_flight):
        _consume_stages(tiling, ring, group, total, tiling.in_flight)
    if tiling.in_flight > 1:
        for _ in T.serial(work.k_count % tiling.in_flight):
            _consume_stages(tiling, ring, group, total, 1)
    result.store(tiling, work, group, total)


@T.macro
def _prefetch_weights(schedule: pipeline.Schedule, w: Any) -> None:
    """Ask L2 for this thread block's first stages, while the kernel before still prepares the tokens."""
    tiling, work = schedule.tiling, schedule.work(T.get_block_binding(0), schedule.token_tiles())
    for i in T.unroll(T.ceildiv(tiling.weight_rows * tiling.stages, tiling.threads)):
        line = i * tiling.threads + T.get_thread_binding()
        row, k = pinned(work.weight_row + line // tiling.stages), line % tiling.stages
        if line < tiling.weight_rows * tiling.stages and row < w.shape[1] and k < work.k_count:
            extern("prefetch", T.address_of(w[work.matrix, row, (work.first_k + k) * BLOCK]))


def fp8_gemm(tiling: GemmTiling, dtype: torch.dtype, grouped: bool, with_bias: bool, split: bool = False) -> Any:
    """When `split`, `out` holds split-K partials, for the epilogue to add."""
    tokens, width, matrices, outputs = (T.dynamic(name) for name in ("tokens", "width", "matrices", "outputs"))
    scale_rows, k_blocks = T.dynamic("scale_rows"), T.dynamic("k_blocks")

    @T.prim_func
    def fp8_gemm(
        x: T.Tensor((tokens, width), T.float8_e4m3fn),
        x_sf: matrix("x_sf", torch.float32, any_strides=True),
        w: T.Tensor((matrices, outputs, width), T.float8_e4m3fn),
        w_sf: T.Tensor((matrices, scale_rows, k_blocks), T.float32),
        bias: vector("bias", dtype),
        tiles: matrix("tiles", torch.int32),
        out: matrix("out", dtype),
        parts: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=tiling.threads):
            ring = Ring(tiling, torch.float8_e4m3fn, torch.float8_e4m3fn, with_scales=True, swizzled_w=True)
            result = totals.Result(out, dtype, outputs, bias if with_bias else None)
            splits = pinned(T.truncdiv(out.shape[0], tokens)) if split else None
            schedule = pipeline.Schedule(tiling, tiles if grouped else None, tokens, outputs, parts, k_blocks, splits)
            if split:  # the products that don't split were slower with it
                _prefetch_weights(schedule, w)
            pipeline.run(
                ring,
                schedule,
                blocks,
                lambda work: pipeline.produce_codes(ring, work, x, w),
                lambda work: _produce_scales(ring, work, x_sf, w_sf),
                lambda work, group: _consume(tiling, ring, work, group, result),
            )

    return fp8_gemm
