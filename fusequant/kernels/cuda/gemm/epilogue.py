"""What is left to do after a GEMM that splits K, or that can't apply NVFP4's outer scales or a bias itself."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import Chunks, begin, launch, matrix, pinned, position, vector
from fusequant.kernels.cuda.specs import Epilogue, Tiling

_AT_ONCE = 4  # independent loads in flight


@T.macro
def _expert_of(row: Any, ends: Any) -> Any:
    """Rows past the last end count as the last expert's."""
    low = T.alloc_var(T.int32, init=0)
    high = T.alloc_var(T.int32, init=ends.shape[0] - 1)
    while low < high:
        middle = (low + high) >> 1
        if ends[middle] > row:
            high = middle
        else:
            low = middle + 1
    return low


def epilogue(spec: Epilogue, tiling: Tiling) -> Any:
    """out = (the sum of `partials`, which lie one below the other) · tensor_scales[matrix] · row_scales[row] + bias"""

    @T.prim_func
    def epilogue(
        partials: matrix("partials", spec.source),
        tensor_scales: vector("tensor_scales", torch.float32),
        row_scales: vector("row_scales", torch.float32),
        ends: vector("ends", torch.int32),
        bias: vector("bias", spec.dtype),
        out: matrix("out", spec.dtype),
        parts: T.int32,
        splits: T.int32,
    ) -> None:
        rows, width = out.shape
        with launch(tiling, rows, width):
            inputs = Chunks(spec.source, tiling.chunk, spec.aligned, _AT_ONCE)
            outputs = Chunks(spec.dtype, tiling.chunk, spec.aligned)
            values = T.alloc_local((tiling.chunk,), T.float32)
            total = T.alloc_local((tiling.chunk,), T.float32)
            begin()
            row, column = position(tiling, 0)
            if row < rows and column < width:
                for j in T.unroll(tiling.chunk):
                    total[j] = 0.0
                for first in T.serial(0, splits, _AT_ONCE):
                    for i in T.unroll(_AT_ONCE):
                        inputs.load(i, partials, pinned((first + i) * rows + row), column, width, first + i < splits)
                    for i in T.unroll(_AT_ONCE):
                        inputs.unpack(i, values)
                        for j in T.unroll(tiling.chunk):
                            total[j] += values[j]
                if spec.scaled:
                    expert = _expert_of(row, ends) if spec.grouped else 0
                    factor = tensor_scales[expert * parts + T.truncdiv(column, T.truncdiv(width, parts))]
                    for j in T.unroll(tiling.chunk):
                        total[j] *= factor * row_scales[row]
                if spec.with_bias:
                    for j in T.unroll(tiling.chunk):
                        total[j] += T.float32(bias[T.min(column + j, width - 1)])
                outputs.pack(0, total)
                outputs.store(0, out, row, column, width, True)

    return epilogue
