"""Residual sum, RMSNorm and per-token cast in one pass. A thread block holds one row in registers."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common import scaling
from fusequant.kernels.cuda.common.chunks import Chunks, begin, launch, matrix, position, vector
from fusequant.kernels.cuda.specs import WHOLE_ROW, Operand, Tiling


def rms_norm_cast(dtype: torch.dtype, target: Operand, tiling: Tiling, aligned: bool, with_residual: bool) -> Any:
    chunk, depth = tiling.chunk, tiling.depth

    @T.prim_func
    def rms_norm_cast(
        x: matrix("x", dtype),
        weight: vector("weight", dtype),
        residual: matrix("residual", dtype),
        summed: matrix("summed", dtype),
        data: matrix("data", target.dtype),
        sf: matrix("sf", target.sf_dtype, any_strides=True),
        rows: T.int32,
        width: T.int32,
        eps: T.float32,
        floor: T.float32,
    ) -> None:
        with launch(tiling, rows, width):
            inputs = Chunks(dtype, chunk, aligned, depth)
            others = Chunks(dtype, chunk, aligned, depth)
            codes = Chunks(target.dtype, chunk, aligned)
            values = T.alloc_local((chunk,), T.float32)
            other = T.alloc_local((chunk,), T.float32)
            squares = T.alloc_local((1,), T.float64)
            begin()
            for d in T.unroll(depth):
                row, column = position(tiling, d)
                inputs.load(d, x, row, column, width, True)
                if with_residual:
                    others.load(d, residual, row, column, width, True)

            squares[0] = 0.0
            for d in T.unroll(depth):
                row, column = position(tiling, d)
                if with_residual:
                    inputs.unpack(d, values)
                    others.unpack(d, other)
                    for i in T.unroll(chunk):
                        values[i] += other[i]
                    inputs.pack(d, values)
                    inputs.store(d, summed, row, column, width, True)
                others.load(d, weight, None, column, width, True)
                inputs.unpack(d, values)
                for i in T.unroll(chunk):
                    squares[0] += T.float64(values[i]) * T.float64(values[i])
            scaling.block_reduce(squares, tiling, (1, WHOLE_ROW), scaling.add)
            inputs.keep_packed()
            inverse_rms = T.float32(1) / T.sqrt(T.float32(squares[0] / T.float64(width)) + eps)

            for d in T.unroll(depth):
                row, column = position(tiling, d)
                inputs.unpack(d, values)
                for i in T.unroll(chunk):
                    values[i] *= inverse_rms
                # Packing rounds to the input's dtype, as the unfused module does before and after its weight.
                inputs.pack(d, values)
                inputs.unpack(d, values)
                others.unpack(d, other)
                for i in T.unroll(chunk):
                    values[i] *= other[i]
                inputs.pack(d, values)
                inputs.unpack(d, values)
                scale = scaling.quantize_chunk(values, codes, tiling, target.format, floor)
                scaling.store_scale(sf, target, row, column, rows, width, scale)
                codes.store(0, data, row, column, width, True)

    return rms_norm_cast
