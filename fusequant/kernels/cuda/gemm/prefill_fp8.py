"""Hopper's FP8 GEMM for many tokens, with FP32 scales: 1×128 on x and 128×128 on w, or one a row. INT8 takes it too.

Unlike in the other GEMMs, tokens take the matrix unit's 64 rows. So a thread scales a stage's product by only two
numbers, and 128 results of a token lie in one warp, which can apply SwiGLU and cast them. In a cluster, two thread
blocks with tokens of one expert each load half of the weights for both.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import KINDS, extern, matrix
from fusequant.kernels.cuda.gemm import pipeline
from fusequant.kernels.cuda.gemm.backends.prefill_fp8 import PrefillFP8Tiling, PrefillProduct
from fusequant.kernels.cuda.gemm.cpp_bodies import nothing, sources, tensor_map
from fusequant.kernels.formats import AMAX_FLOORS, DATA_DTYPES

_HEADER = pipeline.HEADER + sources("cpp_bodies", "casting", "swiglu", "prefill_fp8")


def _flavor(product: PrefillProduct) -> str:
    if product.cast is not None:
        return "to_swiglu_pow2_codes" if product.cast.scale == "pow2" else "to_swiglu_codes"
    if product.rows is not None:
        return "in_int8_rows" if product.rows.is_integer else "in_rows"
    return "in_blocks"


def prefill_fp8_gemm(tiling: PrefillFP8Tiling, product: PrefillProduct) -> Any:
    rows, width, matrices, outputs = map(T.dynamic, ("rows", "width", "matrices", "outputs"))
    gated, codes = product.cast is not None, T.dtype(DATA_DTYPES[product.rows.element if product.rows else "e4m3"])
    choices = ", ".join(map(str, (*tiling, f"fq::{KINDS[product.dtype][0]}", product.grouped)))
    body, shared_bytes = f"PrefillGemm<{choices.lower()}, fq::{_flavor(product)}>", tiling.shared_bytes(gated)
    w_box = 128, tiling.weight_rows // 2, 1

    @T.prim_func
    def prefill_fp8_gemm(
        x: T.Tensor((rows, width), codes),
        x_sf: matrix("x_sf", torch.float32, any_strides=True),
        w: T.Tensor((matrices, outputs, width), codes),
        w_sf: T.Tensor((matrices, T.dynamic("scale_rows"), T.dynamic("k_blocks")), T.float32),
        tiles: matrix("tiles", torch.int32),
        out: T.Tensor((rows, outputs), codes if gated else T.dtype(product.dtype)),
        out_sf: matrix("out_sf", torch.float32, any_strides=True),
        limit: T.float32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=128 * (tiling.consumers + 1), cluster_dims=tiling.cluster):
            T.import_source(_HEADER)
            T.annotate_min_blocks_per_sm(1)
            shared = T.alloc_shared((shared_bytes,), T.uint8)
            extern(f"{body}::prepare<{shared_bytes}>", T.address_of(shared[0]))
            extern(f"{body}::prefetch", tensor_map(w, w_box), rows, width, outputs)
            T.pdl_sync()
            T.pdl_trigger()
            extern(
                f"{body}::run", T.address_of(shared[0]), tensor_map(x, (128, tiling.tokens)),
                tensor_map(w, w_box), tensor_map(out, (128, 16)),
                T.address_of(x_sf[0, 0]), T.address_of(w_sf[0, 0, 0]),
                T.address_of(tiles[0, 0]) if product.grouped else nothing(),
                T.address_of(out[0, 0]), T.address_of(out_sf[0, 0]) if gated else nothing(),
                rows, width, outputs, x_sf.strides[0], x_sf.strides[1] * T.int32(x_sf.shape[1] > 1),
                *(out_sf.strides if gated else (0, 0)), limit, T.float32(AMAX_FLOORS["e4m3"]),
            )  # fmt: skip

    return prefill_fp8_gemm
