"""The experts' weighted sum, the residual, RMSNorm and the router's product. A thread block holds one token's row.

With a router, each token has a block for each few experts, and they all repeat the norm.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common import scaling
from fusequant.kernels.cuda.common.chunks import HEADER, Chunks, matrix, vector
from fusequant.kernels.cuda.common.rows import keep_shared_buffers_apart, normalize, round_to
from fusequant.kernels.cuda.common.scalars import start
from fusequant.kernels.cuda.residual.swizzled_cast import cast_row
from fusequant.kernels.cuda.specs import EXPERTS_A_BLOCK, WHOLE_ROW, NormCast, Tiling
from fusequant.kernels.formats import DATA_DTYPES

_ROUTES_AT_ONCE = 8


@T.macro
def _add_up(
    total: Any, addends: Chunks, first: Any, with_rows: bool, tensors: Any, top_k: Any, token: Any, column: Any
) -> None:
    """An `Update`'s chunk, whose two terms are `addends` from the `first` on."""
    rows, row_weights = tensors
    routes, scratch = (
        Chunks(rows.dtype.as_torch(), addends.size, True, _ROUTES_AT_ONCE),
        Chunks(rows.dtype.as_torch(), addends.size, True),
    )
    values, factors = T.alloc_local((addends.size,), T.float32), T.alloc_local((_ROUTES_AT_ONCE,), T.float32)
    for i in T.unroll(addends.size):
        total[i] = 0.0
    if with_rows:
        for route in T.serial(0, top_k, _ROUTES_AT_ONCE):
            for r in T.unroll(_ROUTES_AT_ONCE):
                routes.load(r, rows, token * top_k + route + r, column, rows.shape[1], route + r < top_k)
                factors[r] = T.if_then_else(route + r < top_k, row_weights[token, route + r], T.float32(0))
            for r in T.unroll(_ROUTES_AT_ONCE):
                routes.unpack(r, values)
                for i in T.unroll(addends.size):
                    total[i] += T.Select(factors[r] != 0, values[i], T.float32(0)) * factors[r]
    for term in T.unroll(2):
        round_to(scratch, total)
        addends.unpack(first + term, values)
        for i in T.unroll(addends.size):
            total[i] += values[i]
    round_to(scratch, total)


def total(dtype: torch.dtype) -> Any:
    """The update alone, which many thread blocks can share."""

    @T.prim_func
    def total(
        rows: matrix("rows", dtype),
        row_weights: matrix("row_weights", torch.float32),
        first_term: matrix("first_term", dtype),
        second_term: matrix("second_term", dtype),
        out: matrix("out", dtype),
        terms: T.int32,
    ) -> None:
        tokens, width = out.shape
        with T.Kernel(tokens, T.ceildiv(width, 256), threads=128) as (token, part):
            column = part * 256 + 2 * T.get_thread_binding()
            addends, values = Chunks(dtype, 2, True, 2), T.alloc_local((2,), T.float32)
            start(HEADER)
            addends.load(0, first_term, token, column, width, terms > 0)
            addends.load(1, second_term, token, column, width, terms > 1)
            _add_up(values, addends, 0, True, (rows, row_weights), row_weights.shape[1], token, column)
            addends.pack(0, values)
            addends.store(0, out, token, column, width, True)

    return total


def add_norm(
    dtype: torch.dtype, with_rows: bool, router_dtype: torch.dtype | None, tiling: Tiling, cast: NormCast | None = None
) -> Any:
    """`top_k`, `terms` and `experts` say how much of `rows`, the terms and `router` there is. Each may be zero.

    Rows and a router are compiled in only where needed, since their registers keep fewer tokens in flight.
    With a `cast`, it also writes the norm's codes, their swizzled scales, and any tensor scale of each row.
    """
    chunk, depth, with_router = tiling.chunk, tiling.depth, router_dtype is not None
    gates_dtype, holds_gates = router_dtype or dtype, with_router and depth <= (1 if with_rows else 2)
    codes_dtype = torch.int8 if cast is None else DATA_DTYPES[cast.format.element]

    @T.prim_func
    def add_norm(
        residual: matrix("residual", dtype),
        rows: matrix("rows", dtype),
        row_weights: matrix("row_weights", torch.float32),
        first_term: matrix("first_term", dtype),
        second_term: matrix("second_term", dtype),
        weight: vector("weight", dtype),
        router: matrix("router", gates_dtype),
        summed: matrix("summed", dtype),
        normed: matrix("normed", dtype),
        logits: matrix("logits", torch.float32),
        input_scales: vector("input_scales", torch.float32),
        data: matrix("data", codes_dtype),
        sf: vector("sf", torch.uint8),
        row_scales: vector("row_scales", torch.float32),
        top_k: T.int32,
        terms: T.int32,
        experts: T.int32,
        multiplier: T.float32,
        eps: T.float32,
    ) -> None:
        keep_shared_buffers_apart()
        tokens, width = residual.shape
        with T.Kernel(tokens, T.max(T.ceildiv(experts, EXPERTS_A_BLOCK), 1), threads=tiling.threads) as (token, part):
            T.import_source(HEADER)
            thread, first_expert = T.get_thread_binding(), part * EXPERTS_A_BLOCK
            inputs, weights = Chunks(dtype, chunk, True, depth), Chunks(dtype, chunk, True, depth)
            addends, scratch = Chunks(dtype, chunk, True, 2 * depth), Chunks(dtype, chunk, True)
            gates = Chunks(gates_dtype, chunk, True, EXPERTS_A_BLOCK * (depth if holds_gates else 1))
            values, other = T.alloc_local((chunk,), T.float32), T.alloc_local((chunk,), T.float32)
            squares, products = T.alloc_local((1,), T.float32), T.alloc_local((EXPERTS_A_BLOCK,), T.float32)
            T.pdl_trigger()
            for d in T.unroll(depth):
                column = (d * tiling.threads + thread) * chunk
                weights.load(d, weight, None, column, width, True)
                for e in T.unroll(EXPERTS_A_BLOCK):
                    if holds_gates:
                        place = d * EXPERTS_A_BLOCK + e
                        gates.load(place, router, first_expert + e, column, width, first_expert + e < experts)
                    elif with_router:
                        gates.prefetch(router, first_expert + e, column, width, first_expert + e < experts)
            T.pdl_sync()

            squares[0] = 0.0
            for d in T.unroll(depth):
                column = (d * tiling.threads + thread) * chunk
                inputs.load(d, residual, token, column, width, True)
                addends.load(2 * d, first_term, token, column, width, terms > 0)
                addends.load(2 * d + 1, second_term, token, column, width, terms > 1)
            for d in T.unroll(depth):
                column = (d * tiling.threads + thread) * chunk
                _add_up(values, addends, 2 * d, with_rows, (rows, row_weights), top_k, token, column)
                for i in T.unroll(chunk):
                    values[i] *= multiplier
                round_to(scratch, values)
                inputs.unpack(d, other)
                for i in T.unroll(chunk):
                    values[i] += other[i]
                inputs.pack(d, values)
                inputs.store(d, summed, token, column, width, part == 0)
                inputs.unpack(d, values)
                for i in T.unroll(chunk):
                    squares[0] += values[i] * values[i]
            scaling.block_reduce(squares, tiling, (1, WHOLE_ROW), scaling.add)
            inverse_rms = T.rsqrt(squares[0] / T.float32(width) + eps)

            for e in T.unroll(EXPERTS_A_BLOCK):
                products[e] = 0.0
            for d in T.unroll(depth):
                column = (d * tiling.threads + thread) * chunk
                inputs.unpack(d, values)
                weights.unpack(d, other)
                normalize(scratch, values, inverse_rms, other)
                scratch.store(0, normed, token, column, width, part == 0)
                if cast is not None:
                    inputs.pack(d, values)
                if with_router and experts > 0:
                    if not holds_gates:
                        for e in T.unroll(EXPERTS_A_BLOCK):
                            gates.load(e, router, first_expert + e, column, width, first_expert + e < experts)
                    for e in T.unroll(EXPERTS_A_BLOCK):
                        gates.unpack(d * EXPERTS_A_BLOCK + e if holds_gates else e, other)
                        for i in T.unroll(chunk):
                            products[e] += values[i] * other[i]
            if with_router and experts > 0:
                scaling.block_reduce(products, tiling, (1, WHOLE_ROW), scaling.add)
                for e in T.unroll(EXPERTS_A_BLOCK):
                    if thread == e and first_expert + e < experts:
                        logits[token, first_expert + e] = products[e]
            if cast is not None:
                if part == 0:
                    given = input_scales if cast.with_input_scales else None
                    cast_row(inputs, tiling, cast.format, token, width, given, (data, sf, row_scales))

    return add_norm
