"""MXFP4 weights as E4M3 with a scale a row, for the FP8 GEMM. A warp takes a row.

That is exact, but for blocks whose exponent lies far below their row's largest. Those are left out, and added to the
GEMM's result afterwards. Trained weights have hardly any.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import extern, matrix, pinned
from fusequant.kernels.cuda.gemm import pipeline
from fusequant.kernels.cuda.gemm.cpp_bodies import sources
from fusequant.kernels.cuda.gemm.weights import Weights
from fusequant.kernels.formats import MXFP4

_HEADER = pipeline.HEADER + sources("mxfp4_fp8", "widening")
_WARPS = 4


@T.macro
def _own_row(w: Any, w_sf: Any) -> tuple[Any, Any]:
    """Its number among those of all matrices, and the arguments that name its blocks."""
    T.import_source(_HEADER)
    T.pdl_trigger()
    T.pdl_sync()
    row = pinned(T.get_block_binding(0) * _WARPS + T.get_thread_binding() // 32)
    return row, (T.address_of(w[0, 0, 0]), T.address_of(w_sf[0, 0, 0]), w_sf.shape[2], row)


def widen_mxfp4() -> Any:
    """`bases` gets the largest exponent of a row that has blocks left out, and zero for any other."""
    w_type, w_sf_type = Weights.types(MXFP4)

    @T.prim_func
    def widen_mxfp4(
        w: w_type,
        w_sf: w_sf_type,
        codes: matrix("codes", torch.float8_e4m3fn),
        scales: matrix("scales", torch.float32),
        bases: matrix("bases", torch.int32),
    ) -> None:
        with T.Kernel(T.ceildiv(codes.shape[0], _WARPS), threads=32 * _WARPS):
            row, blocks = _own_row(w, w_sf)
            if row < codes.shape[0]:
                results = T.address_of(codes[row, 0]), T.address_of(scales[row, 0]), T.address_of(bases[row, 0])
                extern("widen_row", *blocks, *results)

    return widen_mxfp4


def add_far_blocks(dtype: torch.dtype) -> Any:
    w_type, w_sf_type = Weights.types(MXFP4)

    @T.prim_func
    def add_far_blocks(
        x: matrix("x", torch.float8_e4m3fn),
        x_sf: matrix("x_sf", torch.float32, any_strides=True),
        w: w_type,
        w_sf: w_sf_type,
        bases: matrix("bases", torch.int32),
        out: matrix("out", dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(out.shape[1], _WARPS), threads=32 * _WARPS):
            row, blocks = _own_row(w, w_sf)
            if row < out.shape[1] and bases[row, 0] > 0:
                extern(
                    "add_far_row", *blocks, bases[row, 0], T.address_of(x[0, 0]), T.address_of(x_sf[0, 0]),
                    *x_sf.strides, T.address_of(out[0, row]), out.strides[0], out.shape[0],
                )  # fmt: skip

    return add_far_blocks
