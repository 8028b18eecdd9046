"""MXFP4 weights against 1×128 E4M3 tokens, on Hopper's FP8 tensor cores.

Consumers decode the weights to E4M3 in registers, under a base exponent that follows the largest of each row so far.
The tokens' codes are "interleaved" to match, and their scales multiply each stage's product.
"""

from functools import cache, partial
from pathlib import Path
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import extern, held, matrix, pinned, vector
from fusequant.kernels.cuda.gemm import pipeline, totals
from fusequant.kernels.cuda.gemm.operands import load_rows
from fusequant.kernels.cuda.gemm.pipeline import BLOCK, Ring, Work
from fusequant.kernels.cuda.gemm.scale_ring import WARPS, ScaleRing
from fusequant.kernels.cuda.gemm.weights import Weights
from fusequant.kernels.cuda.specs import GemmTiling
from fusequant.kernels.formats import MXFP4, ceil_div

_HEADER = pipeline.HEADER + Path(__file__).with_suffix(".cuh").read_text(encoding="utf-8")


@T.macro
def _start_piece(ring: Ring, a: Any, stage: Any, piece: range, product: Any) -> None:
    T.warpgroup_fence_operand(product, 0, len(piece) // 2)
    T.warpgroup_arrive()
    for step in T.unroll(4):
        # Descriptors count in units of 16 bytes.
        T.ptx_wgmma_rs(
            "float32", f"m64n{len(piece)}k32", True, "e4m3", "e4m3", "fp32", a.data, step * 4,
            ring.x_descriptor.data, (stage * ring.tiling.tokens + piece.start) * 8 + step * 2,
            product.data, 0, T.Select(step > 0, 1, 0), 1, 1,
        )  # fmt: skip
    T.warpgroup_commit_batch()


class _Sums:
    """A thread's totals in units of their rows' bases, and whether any block lay too far below to be in them."""

    def __init__(self, tiling: GemmTiling) -> None:
        self.total, self.bases = totals.zeroed(tiling), T.alloc_local((tiling.slabs, 2), T.int32)
        self.left_out = T.alloc_local((1,), T.uint32)


@T.macro
def _add_piece(scales: ScaleRing, slot: Any, piece: range, product: Any, later: int, total: Any, slab: Any) -> None:
    own = T.alloc_local((len(piece) // 4,), T.float32)
    extern(f"load_token_scales<{len(piece)}>", held(own), T.address_of(scales.x[slot, piece.start]))
    T.warpgroup_wait(later)
    T.warpgroup_fence_operand(product, 0, len(piece) // 2)
    extern(f"add_scaled<{len(piece)}>", held(total, slab, piece.start // 2), held(product), held(own))


def _add_pieces(scales: ScaleRing, a: Any, stage: Any, slot: Any, tokens: int, total: Any, slab: Any) -> None:
    """The tokens are multiplied in pieces, since the registers can't hold all their products beside the totals."""
    ring, in_flight = scales.ring, scales.ring.tiling.in_flight
    size = 8 * ceil_div(tokens // 8, ceil_div(tokens, ring.tiling.piece_tokens))
    pieces = [range(first, min(first + size, tokens)) for first in range(0, tokens, size)]
    # With registers of its own for each piece, ptxas would start pieces early, and spill.
    registers = cache(lambda turn, count: T.alloc_local((count // 2,), T.float32))
    products = [(piece, registers(i % in_flight, len(piece))) for i, piece in enumerate(pieces)]
    for each in products[:in_flight]:
        _start_piece(ring, a, stage, *each)
    for i, each in enumerate(products):
        _add_piece(scales, slot, *each, len(pieces[i + 1 : i + in_flight]), total, slab)
        if i + in_flight < len(pieces):
            _start_piece(ring, a, stage, *products[i + in_flight])


@T.macro
def _add_stages(scales: ScaleRing, work: Work, group: Any, tokens: int, sums: _Sums) -> None:
    ring = scales.ring
    rows, a = T.alloc_local((2, 4), T.uint32), T.alloc_local((16,), T.uint32)
    for _ in T.unroll(work.k_count, unroll_factor=1):
        stage, slot = ring.await_filled(), scales.take()
        ring.advance()
        for slab in T.unroll(ring.tiling.slabs, explicit=True):
            row = totals.tile_row(ring.tiling, group, slab)
            load_rows(ring, scales.weights, stage, partial(totals.own_row, ring.tiling, group, slab), rows)
            extern(
                f"decode_near_blocks<{tokens}>", held(a), held(sums.total, slab, 0), held(sums.bases, slab, 0),
                held(sums.left_out), held(rows), T.address_of(scales.w[slot, row + T.get_thread_binding() % 32 // 4]),
            )  # fmt: skip
            T.warpgroup_fence_operand(a, 0, 16)
            _add_pieces(scales, a, stage, slot, tokens, sums.total, slab)
        T.mbarrier_arrive(ring.empty[stage])


@T.macro
def _add_far_blocks(scales: ScaleRing, x: Any, work: Work, group: Any, total: Any) -> None:
    tiling, weights = scales.ring.tiling, scales.weights
    for i in T.unroll(2 * tiling.slabs):
        in_tile = totals.tile_row(tiling, group, i // 2) + i % 2 * 8 + T.get_thread_binding() % 32 // 4
        row = pinned(T.min(work.weight_row + in_tile, weights.rows - 1))
        extern(
            f"add_far_blocks<{tiling.tokens}>", held(total, i // 2, i % 2 * 2),
            T.address_of(weights.codes[work.matrix, row, 0]), T.address_of(weights.scales[work.matrix, row, 0]),
            T.address_of(x[work.first_token, 0]), T.address_of(scales.x_sf[work.first_token, 0]),
            scales.x_sf.strides[0], work.token_count, work.k_count,
        )  # fmt: skip


@T.macro
def _consume(scales: ScaleRing, x: Any, result: totals.Result, work: Work, group: Any) -> None:
    tiling, sums = scales.ring.tiling, _Sums(scales.ring.tiling)
    sums.left_out[0] = T.uint32(0)
    for i in T.unroll(2 * tiling.slabs):
        sums.bases[i // 2, i % 2] = -1
    pipeline.narrowed(tiling, work, lambda tokens: _add_stages(scales, work, group, tokens, sums))
    for slab in T.unroll(tiling.slabs):
        extern(f"apply_bases<{tiling.tokens}>", held(sums.total, slab, 0), held(sums.bases, slab, 0))
    if T.any_sync(sums.left_out[0] != 0) != 0:
        _add_far_blocks(scales, x, work, group, sums.total)
        T.sync_warp()
    result.store(tiling, work, group, sums.total)


def mxfp4_fp8_gemm(tiling: GemmTiling, dtype: torch.dtype, grouped: bool, with_bias: bool) -> Any:
    """The width must be a multiple of 128, which makes each stage's four exponents of a row one aligned word."""
    tokens, width = T.dynamic("tokens"), T.dynamic("width")
    w_type, w_sf_type = Weights.types(MXFP4)

    @T.prim_func
    def mxfp4_fp8_gemm(
        x: T.Tensor((tokens, width), T.float8_e4m3fn),
        x_sf: matrix("x_sf", torch.float32),
        w: w_type,
        w_sf: w_sf_type,
        bias: vector("bias", dtype),
        tiles: matrix("tiles", torch.int32),
        out: matrix("out", dtype),
        parts: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=tiling.threads):
            ring = Ring(tiling, torch.int8, torch.float8_e4m3fn, with_scales=False, swizzled_w=False, scale_warps=WARPS)
            scales = ScaleRing(ring, Weights(MXFP4, w, w_sf), x_sf)
            result = totals.Result(out, dtype, w.shape[1], bias if with_bias else None)
            scales.start()
            pipeline.run(
                ring,
                pipeline.Schedule(tiling, tiles if grouped else None, tokens, w.shape[1], parts, width // BLOCK),
                blocks,
                lambda work: pipeline.produce_codes(ring, work, x, w, read_ahead=True),
                scales.produce,
                partial(_consume, scales, x, result),
                _HEADER,
            )

    return mxfp4_fp8_gemm
