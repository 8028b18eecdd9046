"""MXFP4 weights against 1×128 E4M3 tokens, on Hopper's FP8 tensor cores.

A warpgroup decodes each stage's weights to E4M3 in shared memory, under the largest exponent of their row. Tokens are
the WGMMAs' rows, so a consumer thread needs only two of their scales a slab. Blocks too far below their row's largest
to be exact are left to further passes over K, which trained weights hardly ever need.

Each pass ends with a closing stage, whose scales hold each weight row's exponent as a factor, then whether a pass
follows.
"""

from functools import partial
from pathlib import Path
from typing import Any

import tilelang.language as T
import torch
from tilelang.layout import make_full_bank_swizzled_layout

from fusequant.kernels.cuda.programs.chunks import KINDS, extern, extern_value, held, matrix, pinned, vector
from fusequant.kernels.cuda.programs.gemm import pipeline
from fusequant.kernels.cuda.programs.gemm.pipeline import BLOCK, Work
from fusequant.kernels.cuda.programs.gemm.weights import Weights
from fusequant.kernels.cuda.specs import GemmTiling
from fusequant.kernels.formats import MXFP4

_HEADER = pipeline.HEADER + Path(__file__).with_suffix(".cuh").read_text(encoding="utf-8")
_SPAN = 12  # exponents under which every E2M1 value is a normal E4M3 one
_SLAB, _STAGES_AHEAD = 64, 8


class _Ring(pipeline.Stages):
    def __init__(self, tiling: GemmTiling) -> None:
        super().__init__(tiling.stages, readers=128 * tiling.consumers, writers=128)
        self.tiling, self.slabs = tiling, tiling.tokens // _SLAB
        self.w = T.alloc_shared((self.stages, BLOCK, BLOCK), T.float8_e4m3fn)
        self.x = T.alloc_shared((self.stages * self.slabs, _SLAB, BLOCK), T.float8_e4m3fn)
        self.scales = T.alloc_shared((self.stages, tiling.tokens), T.float32)
        self.w_descriptor, self.x_descriptor = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
        T.annotate_layout({tile: make_full_bank_swizzled_layout(tile) for tile in (self.w, self.x)})

    @T.inline
    def describe(self) -> None:
        T.initialize_wgmma_descriptor(self.w_descriptor, T.address_of(self.w[0, 0, 0]), 1, 1, 64)
        T.initialize_wgmma_descriptor(self.x_descriptor, T.address_of(self.x[0, 0, 0]), 1, 1, 64)


def _weight_row(place: Any) -> Any:
    """The weight row at a place in the tile. This order gives each consumer thread eight adjacent outputs."""
    return place // 32 * 32 + place % 8 // 2 * 8 + place % 32 // 8 * 2 + place % 2


class _Decoder:
    """A thread decodes one block of four rows a stage, and fetches the next stage's before it starts."""

    def __init__(self, ring: _Ring, weights: Weights, x: Any, x_sf: Any, work: Work) -> None:
        self.ring, self.weights, self.x, self.x_sf, self.work = ring, weights, x, x_sf, work
        self.thread = T.get_thread_binding() % 128
        self.slab = pinned(T.shfl_sync(self.thread // 32, 0))  # whose tokens this warp copies
        # The index of this thread's first block in each of its rows, and the row's largest exponent.
        self.blocks, self.bases = T.alloc_local((4,), T.int32), T.alloc_local((4,), T.int32)
        self.codes, self.exponents = T.alloc_local((2, 4, 4), T.uint32), T.alloc_local((2, 4), T.int32)
        self.x_scales = T.alloc_local((2, ring.tiling.tokens // 128), T.float32)
        self.left_over = T.alloc_local((1,), T.uint32)

    def row(self, place: Any) -> Any:
        return T.min(self.work.weight_row + _weight_row(place), self.weights.rows - 1)

    @T.inline
    def fetch(self, to: int, k: Any) -> None:
        work, weights = self.work, self.weights
        at = pinned(T.min(k, work.k_count - 1))
        extern(
            "fetch_blocks", held(self.codes, to, 0, 0), held(self.exponents, to, 0),
            T.address_of(weights.codes[work.matrix, 0, 0]), T.address_of(weights.scales[work.matrix, 0, 0]),
            held(self.blocks), at,
        )  # fmt: skip
        for i in T.unroll(self.x_scales.shape[1]):
            token = pinned(work.first_token + T.min(i * 128 + self.thread, work.token_count - 1))
            index = token * self.x_sf.strides[0] + at * self.x_sf.strides[1]
            self.x_scales[to, i] = extern_value("float32", "fetch_scale", T.address_of(self.x_sf[0, 0]), index)

    @T.inline
    def prefetch(self, k: Any) -> None:
        if k < self.work.k_count:
            extern("prefetch", T.address_of(self.weights.codes[self.work.matrix, self.row(self.thread), k * 64]))

    @T.inline
    def fill(self, source: int, k: Any, drop: Any, gain: Any) -> None:
        ring, work = self.ring, self.work
        following = extern_value(
            "int32", "once_fetched", k + 1,
            held(self.codes, source, 0, 0), held(self.exponents, source, 0), held(self.x_scales, source, 0),
        )  # fmt: skip
        self.fetch(1 - source, following)
        stage = ring.claim()
        T.assume(self.slab >= 0 and self.slab < ring.slabs)
        if self.slab * _SLAB < work.token_count:
            token = work.first_token + self.slab * _SLAB
            T.tma_copy(
                self.x[token : token + _SLAB, k * BLOCK : (k + 1) * BLOCK],
                ring.x[stage * ring.slabs + self.slab, :, :],
                barrier=ring.full[stage],
                leader_scope_threads=32,
            )
        for r in T.unroll(4):
            self.left_over[0] |= extern_value(
                "uint32", f"decode_block<{_SPAN}>", T.address_of(ring.w[stage, 0, 0]), r * 32 + self.thread // 4,
                held(self.codes, source, r, 0), self.bases[r] - drop - self.exponents[source, r],
            )  # fmt: skip
        for i in T.unroll(self.x_scales.shape[1]):
            ring.scales[stage, i * 128 + self.thread] = self.x_scales[source, i] * gain
        extern("publish_to_async_units")
        T.mbarrier_arrive(ring.full[stage])
        ring.advance()

    @T.inline
    def close(self, again: Any) -> None:
        stage = self.ring.claim()
        if self.thread % 4 == 0:
            for r in T.unroll(4):
                factor = extern_value("float32", "e8m0_value", self.bases[r])
                self.ring.scales[stage, _weight_row(r * 32 + self.thread // 4)] = factor
        if self.thread == 0:
            self.ring.scales[stage, BLOCK] = T.float32(again)
        T.mbarrier_arrive(self.ring.full[stage])
        self.ring.advance()


@T.macro
def _decode(ring: _Ring, weights: Weights, x: Any, x_sf: Any, work: Work) -> None:
    decoder = _Decoder(ring, weights, x, x_sf, work)
    for r in T.unroll(4):
        decoder.blocks[r] = decoder.row(r * 32 + decoder.thread // 4) * 4 * work.k_count + decoder.thread % 4
    for k in T.unroll(_STAGES_AHEAD // 2, unroll_factor=1):
        decoder.prefetch(2 * k)
    extern(
        "largest_exponents",
        held(decoder.bases), T.address_of(weights.scales[work.matrix, 0, 0]), held(decoder.blocks), work.k_count,
    )  # fmt: skip
    drop = T.alloc_var(T.int32, init=0)
    gain = T.alloc_var(T.float32, init=2.0**-6)
    again = T.alloc_var(T.bool, init=True)
    while again:
        decoder.left_over[0] = T.uint32(0)
        decoder.fetch(0, 0)
        for pair in T.unroll(T.ceildiv(work.k_count, 2), unroll_factor=1):
            decoder.prefetch(2 * pair + _STAGES_AHEAD)
            decoder.fill(0, 2 * pair, drop, gain)
            if 2 * pair + 1 < work.k_count:
                decoder.fill(1, 2 * pair + 1, drop, gain)
        again = extern_value("bool", "any_in_warpgroup", decoder.left_over[0])
        decoder.close(again)
        drop += _SPAN
        gain *= 2.0**-_SPAN


def _first_token(ring: _Ring, group: Any, own_slab: Any) -> Any:
    """Consumers take slabs in turn, so that they share a short tile evenly."""
    return (own_slab * ring.tiling.consumers + group) * _SLAB


def _token_in_slab(half: Any) -> Any:
    return T.get_thread_binding() % 128 // 32 * 16 + half * 8 + T.get_thread_binding() % 32 // 4


@T.macro
def _add_slab(ring: _Ring, stage: Any, first: Any, total: Any, own_slab: int) -> None:
    partial, scales = T.alloc_local((64,), T.float32), T.alloc_local((2,), T.float32)
    for half in T.unroll(2):
        scales[half] = ring.scales[stage, first + _token_in_slab(half)]
    T.warpgroup_fence_operand(partial, 0, 64)
    T.warpgroup_arrive()
    for step in T.unroll(4):
        # Descriptors count in units of 16 bytes.
        T.ptx_wgmma_ss(
            "float32", "m64n128k32", True, True, "e4m3", "e4m3", "fp32",
            ring.x_descriptor.data, (stage * ring.tiling.tokens + first) * 8 + step * 2,
            ring.w_descriptor.data, stage * BLOCK * 8 + step * 2,
            partial.data, 0, T.Select(step > 0, 1, 0), 1, 1,
        )  # fmt: skip
    T.warpgroup_commit_batch()
    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(partial, 0, 64)
    for i in T.unroll(64):
        total[own_slab, i] += partial[i] * scales[i // 2 % 2]


@T.macro
def _store(ring: _Ring, out: Any, bias: Any, outputs: Any, work: Work, group: Any, closing: Any, total: Any) -> None:
    dtype = out.dtype.as_torch()
    factors, values = T.alloc_local((8,), T.float32), T.alloc_local((8,), T.float32)
    words = T.alloc_local((2 * dtype.itemsize,), T.uint32)
    for eight in T.unroll(4):
        in_tile = eight * 32 + T.get_thread_binding() % 4 * 8
        column = pinned(work.weight_row + in_tile)
        for i in T.vectorized(8):
            factors[i] = ring.scales[closing, in_tile + i]
        for j in T.unroll(2 * total.shape[0]):
            token = _first_token(ring, group, j // 2) + _token_in_slab(j % 2)
            for i in T.unroll(8):
                values[i] = total[j // 2, eight * 16 + i // 2 * 4 + j % 2 * 2 + i % 2] * factors[i]
                if bias is not None:
                    values[i] += T.float32(bias[work.out_column + T.min(column + i, outputs - 1)])
            if token < work.token_count and column < outputs:
                row = pinned(work.out_row + token)
                if outputs % 8 == 0:
                    extern(f"pack<fq::{KINDS[dtype][0]}, 8>", held(words), held(values))
                    extern(
                        f"store<{8 * dtype.itemsize}>", T.address_of(out[row, work.out_column + column]), held(words)
                    )
                else:
                    for i in T.unroll(8):
                        if column + i < outputs:
                            out[row, work.out_column + column + i] = values[i]


@T.macro
def _consume(ring: _Ring, out: Any, bias: Any, outputs: Any, work: Work, group: Any) -> None:
    own_slabs = ring.slabs // ring.tiling.consumers
    total = T.alloc_local((own_slabs, 64), T.float32)
    for i in T.unroll(own_slabs * 64):
        total[i // 64, i % 64] = 0.0
    again = T.alloc_var(T.bool, init=True)
    closing = T.alloc_var(T.int32)
    while again:
        for _ in T.unroll(work.k_count, unroll_factor=1):
            stage = ring.await_filled()
            ring.advance()
            for own_slab in T.unroll(own_slabs, explicit=True):
                if _first_token(ring, group, own_slab) < work.token_count:
                    _add_slab(ring, stage, _first_token(ring, group, own_slab), total, own_slab)
            T.mbarrier_arrive(ring.empty[stage])
        closing = ring.await_filled()
        ring.advance()
        again = T.shfl_sync(ring.scales[closing, BLOCK], 0) != 0
        if again:
            T.mbarrier_arrive(ring.empty[closing])
    _store(ring, out, bias, outputs, work, group, closing, total)
    T.mbarrier_arrive(ring.empty[closing])


def mxfp4_fp8_gemm(tiling: GemmTiling, dtype: torch.dtype, grouped: bool, with_bias: bool) -> Any:
    """The width must be a multiple of 128, which makes each stage's four exponents of a row one aligned word."""
    tokens, width = T.dynamic("tokens"), T.dynamic("width")
    w_type, w_sf_type = Weights.types(MXFP4)

    @T.prim_func
    def mxfp4_fp8_gemm(
        x: T.Tensor((tokens, width), T.float8_e4m3fn),
        x_sf: matrix("x_sf", torch.float32, any_strides=True),
        w: w_type,
        w_sf: w_sf_type,
        bias: vector("bias", dtype),
        tiles: matrix("tiles", torch.int32),
        out: matrix("out", dtype),
        parts: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=tiling.threads):
            ring, outputs = _Ring(tiling), w.shape[1]
            pipeline.run(
                ring,
                pipeline.Schedule(tiling, tiles if grouped else None, tokens, outputs, parts, width // BLOCK),
                blocks,
                partial(_decode, ring, Weights(MXFP4, w, w_sf), x, x_sf),
                None,
                partial(_consume, ring, out, bias if with_bias else None, outputs),
                _HEADER,
            )

    return mxfp4_fp8_gemm
