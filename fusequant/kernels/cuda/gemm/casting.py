"""The FP8 product for up to eight tokens in one launch: every warp casts the tokens that it needs, after any SwiGLU.

That repeats the cast in each thread block, which costs a small weight less than a second launch does.
"""

from pathlib import Path
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import Chunks, extern, extern_value, held, matrix, pinned, vector
from fusequant.kernels.cuda.gemm import pipeline, skinny
from fusequant.kernels.cuda.gemm.pipeline import Work
from fusequant.kernels.cuda.gemm.totals import Result
from fusequant.kernels.cuda.quant.swiglu import clamped, sigmoid
from fusequant.kernels.cuda.specs import SkinnyTiling, SwiGLUParts
from fusequant.kernels.formats import AMAX_FLOORS, Format

_HEADER = pipeline.HEADER + Path(__file__).with_name("casting.cuh").read_text(encoding="utf-8")


@T.macro
def _load_token(x: Any, dtype: torch.dtype, width: Any, limit: Any, work: Work, run: Any, values: Any) -> None:
    """With a `limit`, x holds a gate half and an up half."""
    token = T.get_thread_binding() % 32 // 4
    row, live = pinned(work.first_token + token), token < work.token_count
    inputs = Chunks(dtype, 32, True, 1 if limit is None else 2)
    inputs.load(0, x, row, run * 32, width, live)
    inputs.unpack(0, values)
    if limit is not None:
        ups = T.alloc_local((32,), T.float32)
        inputs.load(1, x, row, width + run * 32, 2 * width, live)
        inputs.unpack(1, ups)
        for i in T.unroll(32):
            gate, up = clamped(values[i], ups[i], limit, SwiGLUParts(clamp=True))
            values[i] = gate * sigmoid(gate) * up


def casting_gemm(tiling: SkinnyTiling, activations: Format, dtype: torch.dtype, swiglu: bool, with_bias: bool) -> Any:
    """The tiling has eight tokens, one row of warps, and a depth of one."""
    matrices, outputs, width = (T.dynamic(name) for name in ("matrices", "outputs", "width"))
    cast = f"cast_run<{str(activations.scale == 'pow2').lower()}>"

    @T.macro
    def add_block(x: Any, w: Any, w_sf: Any, limit: Any, work: Work, block: Any, total: Any) -> None:
        rows = T.alloc_local((tiling.slabs * 16,), T.uint32)
        values = T.alloc_local((32,), T.float32)
        codes = T.alloc_local((8,), T.uint32)
        if block < work.k_count:
            lane = T.get_thread_binding() % 32
            run = pinned(block * 4 + lane % 4)
            skinny.clear(rows, tiling.slabs * 16)
            for r in T.unroll(2 * tiling.slabs):
                row = pinned(T.min(work.weight_row + r * 8 + lane // 4, outputs - 1))
                if run * 32 < width:
                    extern("stream<fq::mxfp8>", held(rows, r * 8), T.address_of(w[work.matrix, row, run * 32]))
            w_scale = w_sf[work.matrix, work.weight_row // 128, block]
            _load_token(x, dtype, width, limit, work, run, values)
            x_scale = extern_value("float32", cast, held(codes), held(values), T.float32(AMAX_FLOORS["e4m3"]))
            for slab in T.unroll(tiling.slabs):
                extern("add_fp8_block", held(total, slab * 4), held(rows, slab * 16), held(codes), x_scale, w_scale)

    @T.macro
    def add_all(x: Any, w: Any, w_sf: Any, limit: Any, work: Work, total: Any) -> None:
        for i in T.unroll(T.ceildiv(work.k_count, tiling.k_warps), unroll_factor=1):
            add_block(x, w, w_sf, limit, work, i * tiling.k_warps + T.get_thread_binding() // 32, total)

    @T.prim_func
    def casting_gemm(
        x: matrix("x", dtype),
        w: T.Tensor((matrices, outputs, width), T.float8_e4m3fn),
        w_sf: T.Tensor((matrices, T.dynamic("scale_rows"), T.dynamic("k_blocks")), T.float32),
        bias: vector("bias", dtype),
        out: matrix("out", dtype),
        limit: T.float32,
    ) -> None:
        with skinny.grid(tiling, outputs, matrices, T.ceildiv(x.shape[0], tiling.tokens)):
            T.import_source(_HEADER)
            result = Result(out, dtype, outputs, bias if with_bias else None)
            clamp = limit if swiglu else None
            skinny.run(tiling, None, matrices, width, result, lambda *step: add_all(x, w, w_sf, clamp, *step))

    return casting_gemm
