"""Hyper-connections: one launch after a block, and one before the next. Every argument is contiguous.

A connection's weight is too large for one multiprocessor to read in time. So the launch after a block, which is split
by columns, also takes each part's product with the next connection.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import HEADER, extern, held, matrix, vector
from fusequant.kernels.cuda.common.scalars import SCALARS_HEADER, header_of, kind
from fusequant.kernels.steps import Sinkhorn

_HEADER = HEADER + SCALARS_HEADER + header_of(__file__)


def spread_streams(dtype: torch.dtype, weight_dtype: torch.dtype, count: int) -> Any:
    """`top_k` and `terms` say how much of `routes` and the terms there is. With neither, `out` is not written."""
    depth = 3 if count <= 4 else 1  # rows of the connection that a warp holds
    types = f"{kind(weight_dtype)}, {count}, {depth}"

    @T.prim_func
    def spread_streams(
        streams: matrix("streams", dtype),
        routes: matrix("routes", dtype),
        route_weights: matrix("route_weights", torch.float32),
        first_term: matrix("first_term", dtype),
        second_term: matrix("second_term", dtype),
        mixing: matrix("mixing", torch.float32),
        weight: matrix("weight", weight_dtype),
        out: matrix("out", dtype),
        products: matrix("products", torch.float32),
        top_k: T.int32,
        terms: T.int32,
        width: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(streams.shape[0], 8), T.ceildiv(width, 128), threads=256):
            shared = T.alloc_shared((8 * count * 128,), T.float32)
            weights = T.alloc_local((depth * count * 4,), T.float32)
            T.annotate_min_blocks_per_sm(2)
            T.import_source(_HEADER)
            T.pdl_trigger()
            extern(f"load_connection<{types}>", held(weights), T.address_of(weight[0, 0]), 0, weight.shape[0], width)
            T.pdl_sync()
            extern(
                f"spread_columns<{kind(dtype)}, {types}>", T.address_of(shared[0]), held(weights),
                T.address_of(streams[0, 0]), T.address_of(routes[0, 0]),
                T.address_of(route_weights[0, 0]), top_k, T.address_of(first_term[0, 0]),
                T.address_of(second_term[0, 0]), terms, T.address_of(mixing[0, 0]), T.address_of(weight[0, 0]),
                weight.shape[0], T.address_of(out[0, 0]), T.address_of(products[0, 0]), streams.shape[0], width,
            )  # fmt: skip

    return spread_streams


def merge_streams(
    dtype: torch.dtype,
    bias_dtype: torch.dtype,
    norm_dtype: torch.dtype,
    router_dtype: torch.dtype,
    sinkhorn: Sinkhorn,
    width: int,
) -> Any:
    """`experts` says how much of `router` there is."""
    kinds = ", ".join(map(kind, (dtype, bias_dtype, norm_dtype, router_dtype)))
    function = f"merge_token<{kinds}, {sinkhorn.streams}, {width}>"
    pairs = -(-width // 2048) * 4  # of values, that a thread has of a row

    @T.prim_func
    def merge_streams(
        streams: matrix("streams", dtype),
        products: matrix("products", torch.float32),
        bias: vector("bias", bias_dtype),
        scales: vector("scales", bias_dtype),
        weight: vector("weight", norm_dtype),
        router: matrix("router", router_dtype),
        normed: matrix("normed", dtype),
        mixing: matrix("mixing", torch.float32),
        logits: matrix("logits", torch.float32),
        parts: T.int32,
        experts: T.int32,
        blocks: T.int32,
        streams_eps: T.float32,
        eps: T.float32,
    ) -> None:
        with T.Kernel(streams.shape[0], blocks, threads=256) as (token, part):
            shared = T.alloc_shared((9 * 96 + 8,), T.float32)
            own_weight = T.alloc_local((pairs * norm_dtype.itemsize // 2,), T.uint32)
            own_router = T.alloc_local((4 * pairs * router_dtype.itemsize // 2,), T.uint32)
            T.annotate_min_blocks_per_sm(2)
            T.import_source(_HEADER)
            T.pdl_trigger()
            extern(f"fetch_columns<{kind(norm_dtype)}, 1, {width}>", held(own_weight), T.address_of(weight[0]), 0, 1)
            if experts > 0:
                extern(
                    f"fetch_columns<{kind(router_dtype)}, 4, {width}>", held(own_router), T.address_of(router[0, 0]),
                    part * 4, experts,
                )  # fmt: skip
            extern("prefetch", T.address_of(bias[0]))
            extern("prefetch", T.address_of(scales[0]))
            T.pdl_sync()
            extern(
                function, T.address_of(shared[0]), T.address_of(streams[token, 0]), T.address_of(products[token, 0]),
                parts, bias.shape[0], T.address_of(bias[0]), T.address_of(scales[0]), held(own_weight),
                held(own_router), experts, T.address_of(normed[token, 0]), T.address_of(mixing[token, 0]),
                T.address_of(logits[token, 0]), sinkhorn.rounds, T.float32(sinkhorn.eps), streams_eps, eps,
            )  # fmt: skip

    return merge_streams
