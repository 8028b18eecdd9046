"""Hopper's grouped GEMM for four-bit weights and up to 16 tokens a tile, where reading the weights sets the time.

Thread blocks are persistent. One warp keeps weights coming by TMA, and another their tokens, several stages ahead of
the sixteen warps that decode them. x holds 16-bit values in their plain order, or `cast_for_streaming`'s codes.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import KINDS, extern, matrix, pinned, vector
from fusequant.kernels.cuda.gemm import pipeline
from fusequant.kernels.cuda.gemm.backends.streamed import StreamedTiling, scale_bytes
from fusequant.kernels.cuda.gemm.cpp_bodies import nothing, sources, tensor_map
from fusequant.kernels.cuda.gemm.weights import Weights, header_for
from fusequant.kernels.cuda.specs import WEIGHT_NAMES, Product
from fusequant.kernels.formats import AMAX_FLOORS, NVFP4

_DECODING_WARPS, _CASTING_THREADS = 16, 64


def _token_maps(tiling: StreamedTiling, x: Any, x_sf: Any) -> tuple[Any, Any]:
    """A box is a stage of one token's values, or of eight tokens' codes. A single token's stride can be anything."""
    (tokens, width), depth = x.shape, tiling.depth
    if x.dtype.bytes == 1:
        codes = tensor_map(x, (128, 8, depth // 128), (128, tokens, width // 128), (width, 128))
        return codes, tensor_map(x_sf, (depth // 32, 8))
    strides = 128, 2 * T.Select(tokens > 1, x.strides[0], width)
    values = tensor_map(x, (128, depth // 64, 1), (128, width // 64, tokens), strides)
    return values, values


def streamed_gemm(tiling: StreamedTiling, product: Product, gathers: bool, gated: bool) -> Any:
    """One that `gathers` reads each row's token by a table. When `gated`, `out` gets the SwiGLU of gate and up.

    With `tiles_are_ready`, weights start to load before the previous kernel has ended.
    """
    fmt, (w_type, w_sf_type), depth = product.weights, Weights.types(product.weights), tiling.depth
    runs, scale_columns, size = max(fmt.block[1] // 32, 1), scale_bytes(fmt, depth), product.operand.itemsize
    choices = KINDS[product.operand][0], runs, scale_bytes(fmt, 32 * runs), tiling.stages, tiling.weight_rows, gated
    body = f"StreamedGemm<fq::{WEIGHT_NAMES[fmt]}, fq::{', '.join(map(str, choices)).lower()}>"
    stage = tiling.weight_rows * (depth // 2 + scale_columns) + tiling.tokens * (size * depth + depth // 32) + 32
    shared_bytes, half = tiling.stages * stage + _DECODING_WARPS * 512 * size, tiling.weight_rows // 2

    @T.prim_func
    def streamed_gemm(
        x: matrix("x", product.operand),
        x_sf: matrix("x_sf", torch.float32),
        row_scales: vector("row_scales", torch.float32),
        w: w_type,
        w_sf: w_sf_type,
        tensor_scales: vector("tensor_scales", torch.float32),
        tiles: matrix("tiles", torch.int32),
        row_tokens: vector("row_tokens", torch.int32),
        out: matrix("out", product.dtype),
        limit: T.float32,
        parts: T.int32,
        tiles_are_ready: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=32 * (_DECODING_WARPS + 2)):
            T.import_source(header_for(fmt) + sources("cpp_bodies", "swiglu", "streamed"))
            T.annotate_min_blocks_per_sm(1)
            shared = T.alloc_shared((shared_bytes,), T.uint8)
            extern(f"{body}::prepare<{shared_bytes}>", T.address_of(shared[0]))
            if tiles_are_ready == 0 or T.get_thread_binding() // 32 != _DECODING_WARPS:
                T.pdl_sync()
            T.pdl_trigger()
            extern(
                f"{body}::run", T.address_of(shared[0]), *_token_maps(tiling, x, x_sf),
                tensor_map(w, (128, half, 1)), tensor_map(w_sf, (scale_columns, half, 1)), T.address_of(tiles[0, 0]),
                T.address_of(row_tokens[0]) if gathers else nothing(),
                T.address_of(row_scales[0]) if product.with_row_scales else nothing(),
                T.address_of(tensor_scales[0]) if fmt == NVFP4 else nothing(),
                T.address_of(out[0, 0]), out.strides[0], x.shape[1], w.shape[1], parts,
                T.float32(2.0**6 if size == 1 else Weights.of(fmt, w, w_sf).gain(product.operand)), limit,
            )  # fmt: skip

    return streamed_gemm


def cast_for_streaming(dtype: torch.dtype, gated: bool) -> Any:
    """To E4M3 under a power of two for each 128: the SwiGLU of x's rows if `gated`, or else each row's token."""

    @T.prim_func
    def cast_for_streaming(
        x: matrix("x", dtype),
        row_tokens: vector("row_tokens", torch.int32),
        codes: matrix("codes", torch.float8_e4m3fn),
        sf: matrix("sf", torch.float32),
        limit: T.float32,
    ) -> None:
        rows, width = codes.shape
        with T.Kernel(rows, T.ceildiv(width, 32 * _CASTING_THREADS), threads=_CASTING_THREADS) as (row, block):
            T.import_source(pipeline.HEADER + sources("casting", "swiglu", "streamed_cast"))
            T.pdl_trigger()
            T.pdl_sync()
            wanted = pinned(32 * (block * _CASTING_THREADS + T.get_thread_binding()))
            column = pinned(T.min(wanted, width - 32))
            extern(
                f"cast_for_streaming<fq::{KINDS[dtype][0]}, {str(gated).lower()}>",
                T.address_of(x[row if gated else row_tokens[row], column]), width, T.address_of(codes[row, column]),
                T.address_of(sf[row, column // 128]), wanted < width, limit, T.float32(AMAX_FLOORS["e4m3"]),
            )  # fmt: skip

    return cast_for_streaming
