"""Hopper's grouped GEMM for four-bit weights and up to eight tokens a tile, where reading the weights sets the time.

Thread blocks are persistent. One warp keeps 256 bytes of each of 128 rows coming by TMA, with their scales and their
tokens, several stages ahead of the sixteen warps that decode them. x holds 16-bit values in their plain order.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import KINDS, extern, matrix, vector
from fusequant.kernels.cuda.gemm.backends.streamed import DEPTH, StreamedTiling, scale_bytes
from fusequant.kernels.cuda.gemm.cpp_bodies import nothing, sources, tensor_map
from fusequant.kernels.cuda.gemm.weights import Weights, header_for
from fusequant.kernels.cuda.specs import WEIGHT_NAMES, Product
from fusequant.kernels.formats import NVFP4

_PARTIALS_BYTES = 32768


def _tokens_map(x: Any) -> Any:
    """A box is a stage of one token, in rows of 64 values. The stride of a single token can be anything."""
    tokens, width = x.shape
    stride = T.Select(tokens > 1, x.strides[0], width)
    return tensor_map(x, (128, DEPTH // 64, 1), (128, width // 64, tokens), 2 * stride)


def streamed_gemm(tiling: StreamedTiling, product: Product, gathers: bool, gated: bool) -> Any:
    """One that `gathers` reads each row's token by a table. When `gated`, `out` gets the SwiGLU of gate and up."""
    fmt, (w_type, w_sf_type) = product.weights, Weights.types(product.weights)
    runs, box = max(fmt.block[1] // 32, 1), (scale_bytes(fmt, DEPTH), 64, 1)
    choices = KINDS[product.operand][0], runs, scale_bytes(fmt, 32 * runs), tiling.stages, str(gated).lower()
    body = f"StreamedGemm<fq::{WEIGHT_NAMES[fmt]}, fq::{', '.join(map(str, choices))}>"
    shared_bytes = tiling.stages * (128 * (DEPTH // 2 + box[0]) + tiling.tokens * 2 * DEPTH + 16) + _PARTIALS_BYTES

    @T.prim_func
    def streamed_gemm(
        x: matrix("x", product.operand),
        row_scales: vector("row_scales", torch.float32),
        w: w_type,
        w_sf: w_sf_type,
        tensor_scales: vector("tensor_scales", torch.float32),
        tiles: matrix("tiles", torch.int32),
        row_tokens: vector("row_tokens", torch.int32),
        out: matrix("out", product.dtype),
        limit: T.float32,
        parts: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=17 * 32):
            T.import_source(header_for(fmt) + sources("cpp_bodies", "swiglu", "streamed"))
            T.annotate_min_blocks_per_sm(1)
            shared = T.alloc_shared((shared_bytes,), T.uint8)
            extern(f"{body}::prepare<{shared_bytes}>", T.address_of(shared[0]))
            T.pdl_sync()
            T.pdl_trigger()
            extern(
                f"{body}::run", T.address_of(shared[0]),
                _tokens_map(x),
                tensor_map(w, (128, 64, 1)), tensor_map(w_sf, box), T.address_of(tiles[0, 0]),
                T.address_of(row_tokens[0]) if gathers else nothing(),
                T.address_of(row_scales[0]) if product.with_row_scales else nothing(),
                T.address_of(tensor_scales[0]) if fmt == NVFP4 else nothing(),
                T.address_of(out[0, 0]), out.strides[0], x.shape[1], w.shape[1], parts,
                T.float32(Weights.of(fmt, w, w_sf).gain(product.operand)), limit,
            )  # fmt: skip

    return streamed_gemm
