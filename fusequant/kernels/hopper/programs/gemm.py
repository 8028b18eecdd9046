"""Block-scaled FP8 GEMM, dense and grouped: out = x @ w.T, with 1×128 scales on x and 128×128 on w.

Weights take the matrix unit's 64-row side and tokens its flexible side, so one program serves any token count.
Thread blocks are persistent. Two producer warps fill a ring of stages, each 128 of K deep: one with codes by TMA,
which reads zeros past a ragged edge, and one with scales by cp.async, which needs no padding between experts. Consumer
warpgroups run WGMMA on a stage and scale the partial sum into an FP32 total.

`w` is a stack of matrices, `parts` of them for each expert (gate and up), whose products lie side by side in `out`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilelang.language as T
import torch
from tilelang.layout import make_full_bank_swizzled_layout

from fusequant.kernels.cuda.programs.chunks import HEADER, KINDS, extern, matrix, pinned, vector
from fusequant.kernels.hopper.tilings import GemmTiling

_HEADER = HEADER + Path(__file__).with_name("fragments.cuh").read_text(encoding="utf-8")
_BLOCK = 128
_WGMMA_K = 32
_BAND = 8  # token tiles that run together, and so share a weight tile through L2


@dataclass
class _Work:
    matrix: Any
    weight_row: Any
    out_column: Any
    first_token: Any
    token_count: Any


@T.macro
def _divide(a: Any, b: Any) -> tuple[Any, Any]:
    quotient = pinned(T.truncdiv(a, b))
    return quotient, pinned(a - quotient * b)


class _Schedule:
    """Numbers the output tiles. Producer and consumers each walk the same list."""

    def __init__(self, tiling: GemmTiling, tiles: Any, tokens: Any, outputs: Any, parts: Any) -> None:
        self.tiling, self.tiles, self.tokens, self.outputs, self.parts = tiling, tiles, tokens, outputs, parts
        self.per_part = T.ceildiv(outputs, tiling.weight_rows)

    @T.inline
    def token_tiles(self) -> Any:
        return T.ceildiv(self.tokens, self.tiling.tokens) if self.tiles is None else self.tiles[0, 0]

    @T.inline
    def work(self, index: Any, token_tiles: Any) -> _Work:
        per_band = self.per_part * self.parts * _BAND
        band, within = _divide(index, per_band)
        weight_tile, in_band = _divide(within, T.min(token_tiles - band * _BAND, _BAND))
        part, in_part = _divide(weight_tile, self.per_part)
        token_tile, weight_row = band * _BAND + in_band, in_part * self.tiling.weight_rows
        if self.tiles is None:
            expert, first = 0, token_tile * self.tiling.tokens
            count = T.min(self.tokens - first, self.tiling.tokens)
        else:
            expert, first = self.tiles[1 + token_tile, 0], self.tiles[1 + token_tile, 1]
            count = self.tiles[1 + token_tile, 2]
        return _Work(expert * self.parts + part, weight_row, part * self.outputs, first, count)


class _Ring:
    """The stages in shared memory, and this thread's place in them."""

    def __init__(self, tiling: GemmTiling) -> None:
        self.stages = stages = tiling.stages
        self.w = T.alloc_shared((stages, tiling.weight_rows, _BLOCK), T.float8_e4m3fn)
        self.x = T.alloc_shared((stages, tiling.tokens, _BLOCK), T.float8_e4m3fn)
        self.scales = T.alloc_shared((stages, tiling.tokens + 4), T.float32)  # for tokens, then for consumers' weights
        self.full = T.alloc_barrier([1 + 32] * stages)  # the codes' warp, and each lane of the scales' warp
        self.empty = T.alloc_barrier([128 * tiling.consumers] * stages)
        self.place = T.alloc_local((2,), T.int32)  # stage, phase
        self.w_descriptor, self.x_descriptor = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
        T.annotate_layout({tile: make_full_bank_swizzled_layout(tile) for tile in (self.w, self.x)})

    @T.inline
    def start(self) -> None:
        self.place[0] = 0
        self.place[1] = 0

    @T.inline
    def describe(self) -> None:
        """128-byte swizzle, with groups of eight rows 64 × 16 bytes apart."""
        T.initialize_wgmma_descriptor(self.w_descriptor, T.address_of(self.w[0, 0, 0]), 1, 1, 64)
        T.initialize_wgmma_descriptor(self.x_descriptor, T.address_of(self.x[0, 0, 0]), 1, 1, 64)

    @T.inline
    def claim(self) -> Any:
        stage = self.place[0]
        T.assume(stage >= 0 and stage < self.stages)
        T.mbarrier_wait_parity(self.empty[stage], self.place[1] ^ 1)
        return stage

    @T.inline
    def await_filled(self) -> Any:
        stage = self.place[0]
        T.mbarrier_wait_parity(self.full[stage], self.place[1])
        return stage

    @T.inline
    def advance(self) -> None:
        self.place[0] += 1
        if self.place[0] == self.stages:
            self.place[0] = 0
            self.place[1] ^= 1


def _copy_scale(to: Any, source: Any) -> Any:
    return T.call_extern("handle", "tl::cp_async_gs<4>", T.address_of(to), T.address_of(source))


@T.macro
def _produce_codes(tiling: GemmTiling, ring: _Ring, work: _Work, x: Any, w: Any, k_blocks: Any) -> None:
    row, token = work.weight_row, work.first_token
    for k in T.serial(k_blocks):
        stage, depth = ring.claim(), k * _BLOCK
        T.tma_copy(
            w[work.matrix, row : row + tiling.weight_rows, depth : depth + _BLOCK],
            ring.w[stage, :, :],
            barrier=ring.full[stage],
        )
        T.tma_copy(
            x[token : token + tiling.tokens, depth : depth + _BLOCK], ring.x[stage, :, :], barrier=ring.full[stage]
        )
        _arrive_once(ring.full, stage)
        ring.advance()


@T.macro
def _produce_scales(tiling: GemmTiling, ring: _Ring, work: _Work, x_sf: Any, w_sf: Any, k_blocks: Any) -> None:
    lane = T.get_thread_binding() % 32
    scale_row = pinned(T.min((work.weight_row + lane * tiling.slabs * 64) // _BLOCK, w_sf.shape[1] - 1))
    for k in T.unroll(k_blocks, unroll_factor=1):  # unrolled, its addresses overflow the producer's registers
        stage = ring.claim()
        for i in T.unroll(T.ceildiv(tiling.tokens, 32)):
            token = i * 32 + lane
            if token < tiling.tokens:
                row = pinned(work.first_token + T.min(token, work.token_count - 1))
                _copy_scale(ring.scales[stage, _scale_slot(tiling, token)], x_sf[row, k])
        if lane < tiling.consumers:
            _copy_scale(ring.scales[stage, tiling.tokens + lane], w_sf[work.matrix, scale_row, k])
        T.cp_async_barrier_noinc(ring.full[stage])
        ring.advance()


@T.macro
def _arrive_once(barriers: Any, stage: Any) -> None:
    """One arrival for the whole warp."""
    T.sync_warp()
    if T.get_thread_binding() % 32 == 0:
        T.mbarrier_arrive(barriers[stage])


@T.macro
def _start_wgmma(tiling: GemmTiling, ring: _Ring, stage: Any, slab: Any, partial: Any, d: Any) -> None:
    # Descriptors count in units of 16 bytes.
    w_start, x_start = (stage * tiling.weight_rows + slab * 64) * (_BLOCK // 16), stage * tiling.tokens * (_BLOCK // 16)
    size = tiling.tokens // 2
    T.warpgroup_fence_operand(partial, d * size, size)
    T.warpgroup_arrive()
    for k in T.unroll(_BLOCK // _WGMMA_K):
        offset, accumulate = k * _WGMMA_K // 16, T.Select(k > 0, 1, 0)
        T.ptx_wgmma_ss(
            "float32", f"m64n{tiling.tokens}k{_WGMMA_K}", True, True, "e4m3", "e4m3", "fp32",
            ring.w_descriptor.data, w_start + offset, ring.x_descriptor.data, x_start + offset,
            partial.data, d * size, accumulate, 1, 1,
        )  # fmt: skip
    T.warpgroup_commit_batch()


def _scale_slot(tiling: GemmTiling, token: Any) -> Any:
    """Where a token's scale lies in its stage: the scales that one consumer thread needs are adjacent, in fours."""
    return token if tiling.tokens == 8 else token // 16 * 16 + token % 8 // 2 * 4 + token % 16 // 8 * 2 + token % 2


@T.macro
def _load_scales(tiling: GemmTiling, ring: _Ring, stage: Any, w_scale: Any, scales: Any, d: Any, j: Any) -> None:
    width = min(tiling.tokens // 4, 4)
    for i in T.vectorized(width):
        scales[d, j * width + i] = ring.scales[stage, (j * 4 + T.get_thread_binding() % 4) * width + i] * w_scale


@T.macro
def _consume_stages(tiling: GemmTiling, ring: _Ring, group: Any, total: Any, count: int) -> None:
    """Add the next `count` stages to the total. Their WGMMAs start together, so scaling one hides behind the next.

    Accumulator i is row lane / 4 + i / 2 % 2 * 8 of the warp's 16, and token i / 4 * 8 + lane % 4 * 2 + i % 2.
    """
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
            _start_wgmma(tiling, ring, stages[d], group * tiling.slabs + slab, partial, d)
        if slab == 0:
            for d in T.unroll(count):
                w_scales[d] = ring.scales[stages[d], tiling.tokens + group]
                if prefetch:
                    for j in T.unroll(loads):
                        _load_scales(tiling, ring, stages[d], w_scales[d], scales, d, j)
        for d in T.unroll(count, explicit=True):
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
def _consume(tiling: GemmTiling, ring: _Ring, group: Any, k_blocks: Any, total: Any) -> None:
    size = tiling.tokens // 2
    for i in T.unroll(tiling.slabs * size):
        total[i // size, i % size] = 0.0
    for _ in T.serial(k_blocks // tiling.in_flight):
        _consume_stages(tiling, ring, group, total, tiling.in_flight)
    if tiling.in_flight > 1:
        for _ in T.serial(k_blocks % tiling.in_flight):
            _consume_stages(tiling, ring, group, total, 1)


@T.macro
def _store(
    tiling: GemmTiling, work: _Work, group: Any, total: Any, bias: Any, out: Any, outputs: Any, dtype: torch.dtype
) -> None:
    thread = T.get_thread_binding()
    lane = thread % 32
    words = T.alloc_local((2,), T.uint32)
    transpose = f"transpose_fragment<fq::{KINDS[dtype][0]}>"
    for slab in T.unroll(tiling.slabs):
        warp_row = pinned(work.weight_row + (group * tiling.slabs + slab) * 64 + thread % 128 // 32 * 16)
        if bias is not None:
            for half in T.unroll(2):
                addend = T.float32(bias[work.out_column + T.min(warp_row + half * 8 + lane // 4, outputs - 1)])
                for j in T.unroll(tiling.tokens // 4):
                    total[slab, j // 2 * 4 + half * 2 + j % 2] += addend
        if dtype != torch.float32 and outputs % 4 == 0:
            row = warp_row + lane % 2 * 8 + lane % 4 // 2 * 4
            for j in T.unroll(tiling.tokens // 8):
                extern(transpose, T.access_ptr(words, "w"), T.access_ptr(total[slab, 4 * j], "r", 4))
                token = 8 * j + lane // 4
                if token < work.token_count and row < outputs:
                    out_row, column = work.first_token + token, work.out_column + row
                    extern("store<8>", T.address_of(out[out_row, column]), T.access_ptr(words, "r"))
        else:
            for i in T.unroll(tiling.tokens // 2):
                row, token = warp_row + i // 2 % 2 * 8 + lane // 4, i // 4 * 8 + lane % 4 * 2 + i % 2
                if token < work.token_count and row < outputs:
                    out[work.first_token + token, work.out_column + row] = total[slab, i]


def gemm(tiling: GemmTiling, dtype: torch.dtype, grouped: bool, with_bias: bool) -> Any:
    """When `grouped`, the rows of x are sorted by expert, and `tiles` comes from `routing.sort_routes`."""
    tokens, width, matrices, outputs = (T.dynamic(name) for name in ("tokens", "width", "matrices", "outputs"))
    scale_rows, k_blocks = T.dynamic("scale_rows"), T.dynamic("k_blocks")
    consumer_threads = 128 * tiling.consumers

    @T.prim_func
    def gemm(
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
        with T.Kernel(blocks, threads=consumer_threads + 128) as block:
            T.import_source(_HEADER)
            T.annotate_min_blocks_per_sm(tiling.blocks_per_sm)
            ring = _Ring(tiling)
            total = T.alloc_local((tiling.slabs, tiling.tokens // 2), T.float32)
            thread = T.get_thread_binding()
            ring.start()
            T.pdl_sync()
            T.pdl_trigger()
            schedule = _Schedule(tiling, tiles if grouped else None, tokens, outputs, parts)
            token_tiles = schedule.token_tiles()
            rounds = pinned(T.truncdiv(token_tiles * schedule.per_part * parts - block + blocks - 1, blocks))

            if thread >= consumer_threads:
                if tiling.consumers > 1:
                    T.dec_max_nreg(40)
                if thread < consumer_threads + 32:
                    for i in T.serial(rounds):
                        work = schedule.work(i * blocks + block, token_tiles)
                        _produce_codes(tiling, ring, work, x, w, k_blocks)
                elif thread < consumer_threads + 64:
                    for i in T.serial(rounds):
                        work = schedule.work(i * blocks + block, token_tiles)
                        _produce_scales(tiling, ring, work, x_sf, w_sf, k_blocks)
                    T.ptx_commit_group()
                    T.ptx_wait_group(0)
            else:
                if tiling.consumers > 1:
                    T.inc_max_nreg(232)
                ring.describe()
                # Read through a shuffle, the compiler knows that a warp agrees on it.
                group = T.shfl_sync(thread // 128, 0) if tiling.consumers > 1 else 0
                for i in T.serial(rounds):
                    work = schedule.work(i * blocks + block, token_tiles)
                    _consume(tiling, ring, group, k_blocks, total)
                    _store(tiling, work, group, total, bias if with_bias else None, out, outputs, dtype)

    return gemm
