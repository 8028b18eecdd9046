"""The block-scaled GEMM for sm_12x, in tiles of 128 by 128. x holds codes, with swizzled scales."""

from pathlib import Path
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.blackwell.kernels.scale_tiles import Atoms
from fusequant.kernels.cuda.common.chunks import extern, held, matrix, vector
from fusequant.kernels.cuda.gemm import pipeline, totals
from fusequant.kernels.cuda.gemm.pipeline import Ring, Work
from fusequant.kernels.cuda.gemm.weights import Weights
from fusequant.kernels.cuda.specs import GemmTiling, Product
from fusequant.kernels.formats import SCALE_DTYPES

HEADER = pipeline.HEADER + Path(__file__).with_name("block_scaled.cuh").read_text(encoding="utf-8")


@T.macro
def _consume(ring: Ring, atoms: Atoms, name: str, work: Work, group: Any, result: totals.Result) -> None:
    total = totals.zeroed(ring.tiling)
    for _ in T.unroll(work.k_count, unroll_factor=1):
        stage = ring.await_filled()
        ring.advance()
        extern(
            f"add_scaled_stage<fq::{name}>", held(total),
            T.address_of(ring.w[stage, 0, 0]), T.address_of(ring.x[stage, 0, 0]),
            T.address_of(atoms.w[stage * atoms.count, 0]), T.address_of(atoms.x[stage * atoms.count, 0]),
            totals.tile_row(ring.tiling, group, 0),
        )  # fmt: skip
        T.mbarrier_arrive(ring.empty[stage])
    result.store(ring.tiling, work, group, total)


def warp_gemm(tiling: GemmTiling, product: Product) -> Any:
    tokens, x_bytes = T.dynamic("tokens"), T.dynamic("x_bytes")
    w_type, w_sf_type = Weights.types(product.weights)

    @T.prim_func
    def warp_gemm(
        x: T.Tensor((tokens, x_bytes), T.dtype(product.operand)),
        x_sf: matrix("x_sf", SCALE_DTYPES[product.weights.scale]),
        row_scales: vector("row_scales", torch.float32),
        w: w_type,
        w_sf: w_sf_type,
        tensor_scales: vector("tensor_scales", torch.float32),
        bias: vector("bias", product.dtype),
        tiles: matrix("tiles", torch.int32),
        out: matrix("out", product.dtype),
        parts: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=tiling.threads):
            weights = Weights(product.weights, w, w_sf)
            ring = Ring(tiling, weights.dtype, product.operand, with_scales=False, swizzled_w=True)
            atoms = Atoms(tiling.stages, weights.scales_a_run)
            result = weights.result(product, out, bias, tensor_scales, row_scales, decoded=False)
            k_blocks = w.shape[2] // ring.w_bytes
            pipeline.run(
                ring,
                pipeline.Schedule(tiling, tiles if product.grouped else None, tokens, w.shape[1], parts, k_blocks),
                blocks,
                lambda work: pipeline.produce_codes(ring, work, x, w),
                lambda work: atoms.produce(ring, work, x_sf, w_sf),
                lambda work, group: _consume(ring, atoms, weights.name, work, group, result),
                HEADER,
            )

    return warp_gemm
