"""SwiGLU, alone or fused with a per-token cast, and its gradient."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common import scaling
from fusequant.kernels.cuda.common.chunks import (
    Chunks,
    begin,
    extern,
    launch,
    matrix,
    max_nan,
    min_nan,
    position,
    vector,
)
from fusequant.kernels.cuda.specs import WHOLE_ROW, Operand, SwiGLUParts, Tiling


@T.macro
def _is_live(row: Any, rows: Any, ends: Any, alignment: Any, parts: SwiGLUParts) -> Any:
    """Whether the row exists and an expert owns it."""
    if parts.padded:
        low = T.alloc_var(T.int32, init=0)
        high = T.alloc_var(T.int32, init=ends.shape[0])
        start = T.alloc_var(T.int32, init=0)
        while low < high:
            middle = (low + high) >> 1
            end = ends[middle]
            if end > row:
                high = middle
            else:
                low = middle + 1
                start = end
        live = row < rows and low < ends.shape[0] and row - T.truncmod(row, alignment) >= start
    else:
        live = row < rows
    return live


@T.macro
def _row_factor(row_weights: Any, weight_factor: Any, row: Any, live: Any, parts: SwiGLUParts) -> Any:
    return T.if_then_else(live, row_weights[row] * weight_factor, T.float32(0)) if parts.weighted else 1.0


def clamped(gate: Any, up: Any, limit: Any, parts: SwiGLUParts) -> tuple[Any, Any]:
    return (min_nan(gate, limit), max_nan(min_nan(up, limit), -limit)) if parts.clamp else (gate, up)


def sigmoid(x: Any) -> Any:
    return T.call_pure_extern("float32", "__fdividef", T.float32(1), 1 + T.call_pure_extern("float32", "__expf", -x))


def swiglu(dtype: torch.dtype, target: Operand, tiling: Tiling, aligned: bool, parts: SwiGLUParts) -> Any:
    chunk, depth = tiling.chunk, tiling.depth

    @T.prim_func
    def swiglu(
        x: matrix("x", dtype),
        out: matrix("out", target.dtype),
        sf: matrix("sf", target.sf_dtype, any_strides=True),
        row_weights: vector("row_weights", torch.float32),
        ends: vector("ends", torch.int32),
        clamp_counts: vector("clamp_counts", torch.int64),
        rows: T.int32,
        width: T.int32,
        alignment: T.int32,
        limit: T.float32,
        weight_factor: T.float32,
        floor: T.float32,
    ) -> None:
        with launch(tiling, rows, width):
            gates = Chunks(dtype, chunk, aligned, depth)
            ups = Chunks(dtype, chunk, aligned, depth)
            result = Chunks(target.dtype, chunk, aligned)
            gate = T.alloc_local((chunk,), T.float32)
            up = T.alloc_local((chunk,), T.float32)
            factors = T.alloc_local((depth,), T.float32)
            counts = T.alloc_local((4,), T.int32)
            begin()
            for i in T.unroll(4):
                counts[i] = 0
            for d in T.unroll(depth):
                row, column = position(tiling, d)
                live = _is_live(row, rows, ends, alignment, parts)
                gates.load(d, x, row, column, width, live)
                ups.load(d, x, row, width + column, 2 * width, live)
                factors[d] = _row_factor(row_weights, weight_factor, row, live, parts)
                counts[3] += T.Select(live, T.max(T.min(width - column, chunk), 0), 0)

            for d in T.unroll(depth):
                row, column = position(tiling, d)
                gates.unpack(d, gate)
                ups.unpack(d, up)
                for i in T.unroll(chunk):
                    if parts.counted:
                        counts[0] += T.int32(gate[i] > limit)
                        counts[1] += T.int32(up[i] > limit)
                        counts[2] += T.int32(up[i] < -limit)
                    g, u = clamped(gate[i], up[i], limit, parts)
                    gate[i] = g * sigmoid(g) * u * factors[d]
                if target.format is None:
                    result.pack(0, gate)
                else:
                    scale = scaling.quantize_chunk(gate, result, tiling, target.format, floor)
                    scaling.store_scale(sf, target, row, column, rows, width, scale)
                result.store(0, out, row, column, width, row < rows)

            if parts.counted:
                scaling.block_reduce(counts, tiling, (1, WHOLE_ROW), scaling.add)
                for i in T.unroll(4):
                    if T.get_thread_binding() == 0 and counts[i] != 0:
                        extern("add_count", T.address_of(clamp_counts[i]), counts[i])

    return swiglu


def swiglu_backward(
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    out_dtype: torch.dtype,
    tiling: Tiling,
    aligned: bool,
    parts: SwiGLUParts,
    recompute: bool,
) -> Any:
    """With routing weights, whose gradient sums over a row, `tiling` must give each thread block one row."""
    chunk = tiling.chunk

    @T.prim_func
    def swiglu_backward(
        x: matrix("x", dtype),
        grad: matrix("grad", grad_dtype),
        x_grad: matrix("x_grad", out_dtype),
        forward: matrix("forward", out_dtype),
        weight_grad: vector("weight_grad", torch.float32),
        row_weights: vector("row_weights", torch.float32),
        ends: vector("ends", torch.int32),
        rows: T.int32,
        width: T.int32,
        alignment: T.int32,
        limit: T.float32,
        weight_factor: T.float32,
    ) -> None:
        with launch(tiling, rows, width):
            halves = Chunks(dtype, chunk, aligned, 2)
            grads = Chunks(grad_dtype, chunk, aligned)
            result = Chunks(out_dtype, chunk, aligned)
            gate = T.alloc_local((chunk,), T.float32)
            up = T.alloc_local((chunk,), T.float32)
            values = T.alloc_local((chunk,), T.float32)
            dot = T.alloc_local((1,), T.float32)
            begin()
            dot[0] = 0.0
            for d in T.serial(tiling.depth):
                row, column = position(tiling, d)
                live = _is_live(row, rows, ends, alignment, parts)
                halves.load(0, x, row, column, width, live)
                halves.load(1, x, row, width + column, 2 * width, live)
                grads.load(0, grad, row, column, width, live)
                factor = _row_factor(row_weights, weight_factor, row, live, parts)
                halves.unpack(0, gate)
                halves.unpack(1, up)
                grads.unpack(0, values)
                for i in T.unroll(chunk):
                    g, u = clamped(gate[i], up[i], limit, parts)
                    opening = sigmoid(g)
                    shared = values[i] * factor * opening
                    gate_grad, up_grad = shared * u * (g * (1 - opening) + 1), shared * g
                    activated = g * opening * u
                    dot[0] += values[i] * activated
                    values[i] = activated * factor
                    gate[i] = T.Select(gate[i] > limit, T.float32(0), gate_grad) if parts.clamp else gate_grad
                    up[i] = T.Select(T.abs(up[i]) > limit, T.float32(0), up_grad) if parts.clamp else up_grad
                result.pack(0, gate)
                result.store(0, x_grad, row, column, width, row < rows)
                result.pack(0, up)
                result.store(0, x_grad, row, width + column, 2 * width, row < rows)
                if recompute:
                    result.pack(0, values)
                    result.store(0, forward, row, column, width, row < rows)

            if parts.weighted:
                scaling.block_reduce(dot, tiling, (1, WHOLE_ROW), scaling.add)
                if T.get_thread_binding() == 0:
                    weight_grad[T.get_block_binding(0)] = dot[0] * weight_factor

    return swiglu_backward
