"""The experts' weighted sum, the residual, RMSNorm and the router's product. A thread block holds one token's row.

With a router, each token has a block for each few experts, and they all repeat the norm.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common import scaling
from fusequant.kernels.cuda.common.chunks import HEADER, Chunks, matrix, vector
from fusequant.kernels.cuda.common.rows import keep_shared_buffers_apart, normalize, round_to
from fusequant.kernels.cuda.residual.swizzled_cast import cast_row
from fusequant.kernels.cuda.specs import EXPERTS_A_BLOCK, WHOLE_ROW, NormCast, Tiling
from fusequant.kernels.formats import DATA_DTYPES

_ROUTES_AT_ONCE = 8


def add_norm(dtype: torch.dtype, router_dtype: torch.dtype | None, tiling: Tiling, cast: NormCast | None = None) -> Any:
    """`top_k`, `terms` and `experts` say how much of `rows`, the terms and `router` there is. Each may be zero.

    With no `router_dtype` there are neither rows nor a router, whose registers would keep fewer tokens in flight.
    With a `cast`, it also writes the norm's codes, their swizzled scales, and any tensor scale of each row.
    """
    chunk, depth, is_plain = tiling.chunk, tiling.depth, router_dtype is None
    gates_dtype, holds_gates = router_dtype or dtype, depth == 1 and not is_plain
    codes_dtype = torch.int8 if cast is None else DATA_DTYPES[cast.format.element]

    @T.macro
    def add_routes(total: Any, rows: Any, row_weights: Any, top_k: Any, token: Any, column: Any, width: Any) -> None:
        routes, values = Chunks(dtype, chunk, True, _ROUTES_AT_ONCE), T.alloc_local((chunk,), T.float32)
        factors = T.alloc_local((_ROUTES_AT_ONCE,), T.float32)
        for first in T.serial(0, top_k, _ROUTES_AT_ONCE):
            for r in T.unroll(_ROUTES_AT_ONCE):
                routes.load(r, rows, token * top_k + first + r, column, width, first + r < top_k)
                factors[r] = T.if_then_else(first + r < top_k, row_weights[token, first + r], T.float32(0))
            for r in T.unroll(_ROUTES_AT_ONCE):
                routes.unpack(r, values)
                for i in T.unroll(chunk):
                    total[i] += T.Select(factors[r] != 0, values[i], T.float32(0)) * factors[r]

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
            addends, scratch = Chunks(dtype, chunk, True, 2), Chunks(dtype, chunk, True)
            gates = Chunks(gates_dtype, chunk, True, EXPERTS_A_BLOCK)
            values, other = T.alloc_local((chunk,), T.float32), T.alloc_local((chunk,), T.float32)
            squares, products = T.alloc_local((1,), T.float32), T.alloc_local((EXPERTS_A_BLOCK,), T.float32)
            T.pdl_trigger()
            for d in T.unroll(depth):
                column = (d * tiling.threads + thread) * chunk
                weights.load(d, weight, None, column, width, True)
                for e in T.unroll(EXPERTS_A_BLOCK):
                    if holds_gates:
                        gates.load(e, router, first_expert + e, column, width, first_expert + e < experts)
                    elif not is_plain:
                        gates.prefetch(router, first_expert + e, column, width, first_expert + e < experts)
            T.pdl_sync()

            squares[0] = 0.0
            for d in T.unroll(depth):
                column = (d * tiling.threads + thread) * chunk
                inputs.load(d, residual, token, column, width, True)
                addends.load(0, first_term, token, column, width, terms > 0)
                addends.load(1, second_term, token, column, width, terms > 1)
                for i in T.unroll(chunk):
                    values[i] = 0.0
                if not is_plain:
                    add_routes(values, rows, row_weights, top_k, token, column, width)
                for term in T.unroll(2):
                    round_to(scratch, values)
                    addends.unpack(term, other)
                    for i in T.unroll(chunk):
                        values[i] += other[i]
                round_to(scratch, values)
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
                if not is_plain and experts > 0:
                    if not holds_gates:
                        for e in T.unroll(EXPERTS_A_BLOCK):
                            gates.load(e, router, first_expert + e, column, width, first_expert + e < experts)
                    for e in T.unroll(EXPERTS_A_BLOCK):
                        gates.unpack(e, other)
                        for i in T.unroll(chunk):
                            products[e] += values[i] * other[i]
            if not is_plain and experts > 0:
                scaling.block_reduce(products, tiling, (1, WHOLE_ROW), scaling.add)
                for e in T.unroll(EXPERTS_A_BLOCK):
                    if thread == e and first_expert + e < experts:
                        logits[token, first_expert + e] = products[e]
            if cast is not None:
                if part == 0:
                    given = input_scales if cast.with_input_scales else None
                    cast_row(inputs, tiling, cast.format, token, width, given, (data, sf, row_scales))

    return add_norm
