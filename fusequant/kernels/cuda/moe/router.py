"""From a token's logits to its experts and their weights."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import HEADER, begin, extern, matrix, pinned, vector
from fusequant.kernels.cuda.common.scalars import SCALARS_HEADER, header_of, kind, start
from fusequant.kernels.cuda.specs import Scoring
from fusequant.kernels.steps import Routing

ROUTER_HEADER = header_of(__file__)


def router_type(scoring: Scoring, dtype: torch.dtype) -> str:
    routing = scoring.routing
    choices = (
        scoring.experts, routing.top_k, f"fq::Scoring::{routing.scoring}", routing.groups, routing.top_groups,
        routing.group_top, int(routing.normalized), kind(dtype if routing.rounded else torch.float32),
    )  # fmt: skip
    return f"fq::Router<{', '.join(map(str, choices))}>"


def route(routing: Routing, experts: int, with_bias: bool, dtype: torch.dtype) -> Any:
    """A warp takes a token. `first` and `count` are as in `routes_among`."""
    router = router_type(Scoring(routing, experts, with_bias), dtype)

    @T.prim_func
    def route(
        logits: matrix("logits", torch.float32),
        bias: vector("bias", torch.float32),
        indices: matrix("indices", torch.int64),
        weights: matrix("weights", torch.float32),
        first: T.int32,
        count: T.int32,
    ) -> None:
        with T.Kernel(logits.shape[0], threads=32) as token:
            start(HEADER + SCALARS_HEADER + ROUTER_HEADER)
            extern(
                f"route<{router}>", T.address_of(logits[token, 0]), T.address_of(bias[0]) if with_bias else 0,
                T.address_of(indices[token, 0]), T.address_of(weights[token, 0]), T.float32(routing.factor),
                first, count,
            )  # fmt: skip

    return route


def route_by_table(routing: Routing, dtype: torch.dtype, table_dtype: torch.dtype) -> Any:
    """For sqrtsoftplus scores. A thread takes a token."""

    def rounded(value: Any) -> Any:
        return T.float32(T.cast(value, T.dtype(dtype))) if routing.rounded else value

    @T.prim_func
    def route_by_table(
        logits: matrix("logits", torch.float32),
        table: matrix("table", table_dtype),
        input_ids: vector("input_ids", torch.int64),
        indices: matrix("indices", torch.int64),
        weights: matrix("weights", torch.float32),
    ) -> None:
        with T.Kernel(T.ceildiv(logits.shape[0], 32), threads=32) as block:
            token = block * 32 + T.get_thread_binding()
            scores, total = T.alloc_local((routing.top_k,), T.float32), T.alloc_local((1,), T.float32)
            begin()
            if token < logits.shape[0]:
                row = pinned(T.int32(input_ids[token]))
                total[0] = 0.0
                for i in T.unroll(routing.top_k):
                    expert = pinned(T.int32(table[row, i]))
                    scores[i] = rounded(logits[token, T.clamp(expert, 0, logits.shape[1] - 1)])
                    scores[i] = rounded(T.if_then_else(scores[i] > 20, scores[i], T.log1p(T.exp(scores[i]))))
                    scores[i] = rounded(T.sqrt(scores[i]))
                    total[0] += scores[i]
                    indices[token, i] = expert
                for i in T.unroll(routing.top_k):
                    if routing.normalized:
                        scores[i] /= total[0] + 1e-20
                    weights[token, i] = rounded(scores[i] * routing.factor)

    return route_by_table
