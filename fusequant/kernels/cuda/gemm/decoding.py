"""The tiled GEMM for weights that consumers decode in registers.

x is "interleaved": each 128 of its values are in the order in which threads decode the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import KINDS, extern, held, matrix, vector
from fusequant.kernels.cuda.gemm import pipeline, totals
from fusequant.kernels.cuda.gemm.cpp_bodies import sources
from fusequant.kernels.cuda.gemm.operands import load_rows, start_wgmma
from fusequant.kernels.cuda.gemm.pipeline import Ring, Work
from fusequant.kernels.cuda.gemm.weights import Weights
from fusequant.kernels.cuda.specs import GemmTiling, Product


@dataclass
class _Rows:
    """Which weight rows a consumer's thread multiplies.

    When `gated`, its first slab is of gate and its second the same rows of up. They are taken in the interleaved order,
    in which the next GEMM reads its tokens.
    """

    tiling: GemmTiling
    group: Any
    gated: bool

    def in_matrix(self, slab: Any, r: Any) -> Any:
        if not self.gated:
            return totals.own_row(self.tiling, self.group, slab, r)
        thread = T.get_thread_binding()
        return (
            thread % 32 // 8 * 32
            + (self.group * 2 + thread % 128 // 64) * 8
            + thread // 4 % 2 * 4
            + thread // 32 % 2 * 2
            + r
        )

    def in_stage(self, slab: Any, r: Any) -> Any:
        return self.in_matrix(slab, r) + (slab * pipeline.BLOCK if self.gated else 0)

    def matrix(self, work: Work, slab: Any) -> Any:
        return 2 * work.matrix + slab if self.gated else work.matrix


@T.macro
def _load_scales(own: _Rows, weights: Weights, work: Work, k: Any, to: Any) -> None:
    """Straight from global memory: rows of scales are too short and too ragged for TMA."""
    for i in T.unroll(2 * own.tiling.slabs):
        row, run = work.weight_row + own.in_matrix(i // 2, i % 2), (work.first_k + k) * 4 + T.get_thread_binding() % 4
        to[i] = weights.scale_bytes(own.matrix(work, i // 2), row, run)


@T.macro
def _add_stage(ring: Ring, weights: Weights, kind: str, own: _Rows, scales: Any, busy: Any, total: Any) -> None:
    """Half a slab is decoded while the half before it multiplies, so a stage stays `busy` into the next one."""
    tiling = ring.tiling
    rows = T.alloc_local((2, weights.words), T.uint32)
    a = T.alloc_local((2, 16), T.uint32)
    stage = ring.await_filled()
    ring.advance()
    for slab in T.unroll(tiling.slabs):
        load_rows(ring, weights, stage, partial(own.in_stage, slab), rows)
        for half in T.unroll(2):
            panel = 2 * stage + half
            weights.decode(kind, held(a, half, 0), held(rows), held(scales, 2 * slab), half)
            if tiling.wgmma:
                start_wgmma(ring, kind, a, half, panel, total, slab)
                T.warpgroup_wait(1)
            else:
                multiply = f"multiply_panel<fq::{kind}, {tiling.tokens}, false>"
                extern(multiply, held(total, slab, 0), held(a, half, 0), T.address_of(ring.x[panel, 0, 0]))
            if slab == 0 and half == 0:
                if busy[0] >= 0:
                    T.mbarrier_arrive(ring.empty[busy[0]])
                busy[0] = stage


@T.macro
def _consume(
    ring: Ring, weights: Weights, kind: str, result: totals.Result, limit: Any, work: Work, group: Any, tokens: int
) -> None:
    """With a `limit`, the product is gated."""
    tiling, own = ring.tiling._replace(tokens=tokens), _Rows(ring.tiling, group, limit is not None)
    total = totals.zeroed(tiling)
    scales = T.alloc_local((2 * tiling.slabs,), T.uint32)
    coming = T.alloc_local((2 * tiling.slabs,), T.uint32)
    busy = T.alloc_local((1,), T.int32)
    busy[0] = -1
    _load_scales(own, weights, work, 0, coming)
    if tiling.wgmma:
        T.warpgroup_fence_operand(total, 0, tiling.slabs * tiling.tokens // 2)
    for k in T.unroll(work.k_count, unroll_factor=1):
        for i in T.unroll(2 * tiling.slabs):
            scales[i] = coming[i]
        _load_scales(own, weights, work, k + 1, coming)
        _add_stage(ring, weights, kind, own, scales, busy, total)
    if tiling.wgmma:
        T.warpgroup_wait(0)
        T.warpgroup_fence_operand(total, 0, tiling.slabs * tiling.tokens // 2)
    T.mbarrier_arrive(ring.empty[busy[0]])
    if limit is None:
        result.store(tiling, work, group, total)
    else:
        extern(
            f"swiglu<fq::{kind}, {tiling.tokens // 2}>", held(total), result.factor(own.matrix(work, 0)),
            result.factor(own.matrix(work, 1)), limit,
        )  # fmt: skip
        totals.Result(result.out, result.dtype, result.outputs).store(tiling._replace(slabs=1), work, group, total)


@T.macro
def _prefetch_scales(ring: Ring, weights: Weights, gated: bool, work: Work) -> None:
    parts = 1 + gated
    for part in T.serial(parts):
        weights.prefetch_scales(work.matrix * parts + part, work.weight_row, ring.tiling.weight_rows // parts)


@T.macro
def _keep_in_step(ring: Ring, prefetch: Callable[[Work], None], work: Work) -> None:
    """With the ring, so that the next tile's scales aren't asked for too early."""
    prefetch(work)
    for _ in T.serial(work.k_count):
        T.evaluate(ring.claim())
        T.mbarrier_arrive(ring.full[ring.place[0]])
        ring.advance()


@T.macro
def _gather(ring: Ring, prefetch: Callable[[Work], None], x: Any, row_tokens: Any, work: Work) -> None:
    """A stage is announced once the next one's copies have started."""
    count = ring.tiling.tokens
    tokens, started = T.alloc_local((T.ceildiv(count, 12),), T.int32), T.alloc_local((1,), T.int32)
    extern(f"find_tokens<{count}>", held(tokens), T.address_of(row_tokens[work.first_token]), work.token_count)
    if T.get_thread_binding() >= ring.tiling.threads - 32:
        prefetch(work)
    for k in T.unroll(work.k_count, unroll_factor=1):
        stage = ring.claim()
        extern(
            f"start_gathering<{count}>",
            T.address_of(ring.x[2 * stage, 0, 0]), T.address_of(x[0, k * pipeline.BLOCK]), 2 * x.shape[1], held(tokens),
        )  # fmt: skip
        if k > 0:
            extern("end_gathering<1>")
            T.mbarrier_arrive(ring.full[started[0]])
        started[0] = stage
        ring.advance()
    extern("end_gathering<0>")
    T.mbarrier_arrive(ring.full[started[0]])


def decoding_gemm(tiling: GemmTiling, product: Product, split: bool, gated: bool, gathers: bool = False) -> Any:
    """When `split`, `out` gets `splits` FP32 partials, for the epilogue to add.

    When `gated`, it gets the SwiGLU of gate and up, interleaved. That takes two consumers of two slabs, and one part.
    One that `gathers` reads each row's token by a table.
    """
    walked = tiling._replace(slabs=1) if gated else tiling
    header = sources(*["swiglu"] * gated, *["gathering"] * gathers)
    tokens, x_width = T.dynamic("tokens"), T.dynamic("x_width")
    kind = KINDS[product.operand][0]
    w_type, w_sf_type = Weights.types(product.weights)

    @T.prim_func
    def decoding_gemm(
        x: T.Tensor((tokens, x_width), T.dtype(product.operand)),
        row_scales: vector("row_scales", torch.float32),
        w: w_type,
        w_sf: w_sf_type,
        tensor_scales: vector("tensor_scales", torch.float32),
        bias: vector("bias", product.dtype),
        tiles: matrix("tiles", torch.int32),
        row_tokens: vector("row_tokens", torch.int32),
        out: matrix("out", product.dtype),
        limit: T.float32,
        parts: T.int32,
        splits: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=tiling.threads):
            weights = Weights.of(product.weights, w, w_sf)
            ring = Ring(
                tiling,
                weights.dtype,
                product.operand,
                with_scales=False,
                swizzled_w=False,
                scale_warps=3 if gathers else 1,
            )
            prefetch = partial(_prefetch_scales, ring, weights, gated)
            result = weights.result(product, out, bias, tensor_scales, row_scales)
            consume = partial(_consume, ring, weights, kind, result, limit if gated else None)
            grouping, partials = tiles if product.grouped else None, splits if split else None
            pipeline.run(
                ring,
                pipeline.Schedule(walked, grouping, tokens, w.shape[1], parts, x_width // pipeline.BLOCK, partials),
                blocks,
                lambda work: pipeline.produce_codes(ring, work, None if gathers else x, w, gated=gated),
                partial(_gather, ring, prefetch, x, row_tokens) if gathers else partial(_keep_in_step, ring, prefetch),
                lambda work, group: pipeline.narrowed(tiling, work, partial(consume, work, group)),
                weights.header + header,
            )

    return decoding_gemm
