"""Attention for one query a sequence. Thread blocks share out the filled slots, whose number only the GPU knows."""

import math
from pathlib import Path
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import KINDS, extern, matrix, pinned, vector
from fusequant.kernels.cuda.gemm import pipeline

_HEADER = pipeline.HEADER + Path(__file__).with_suffix(".cuh").read_text(encoding="utf-8")
_TILE = 64


def attention_shares(dtype: torch.dtype, width: int, key_width: int, values_from: int, value_width: int) -> Any:
    """`queries` and `log_sums` have a row for each head of each sequence, and `cache` one for each of their slots."""
    function = f"attend<fq::{KINDS[dtype][0]}, {width}, {key_width}, {values_from}, {value_width}>"
    query_row, cached_row = (-(-size // 16) * 16 + 8 for size in (key_width, width))
    shared_words = (16 * query_row + _TILE * cached_row) // 2 + 16 * (_TILE + 8)

    @T.prim_func
    def attention_shares(
        queries: T.Tensor((T.dynamic("query_rows"), key_width), T.dtype(dtype)),
        cache: T.Tensor((T.dynamic("cache_rows"), width), T.dtype(dtype)),
        length: vector("length", torch.int32),
        starts: vector("starts", torch.int32),
        shares: matrix("shares", torch.float32),
        log_sums: matrix("log_sums", torch.float32),
        key_heads: T.int32,
        group: T.int32,
        slots: T.int32,
        scale: T.float32,
    ) -> None:
        count = log_sums.shape[1]
        with T.Kernel(T.ceildiv(group, 16), count, starts.shape[0] * key_heads, threads=256) as (part, share, key_head):
            T.import_source(_HEADER)
            shared = T.alloc_shared((shared_words,), T.uint32)
            T.pdl_trigger()
            T.pdl_sync()
            start, end = pinned(starts[T.truncdiv(key_head, key_heads)]), pinned(length[0] + 1)
            size = pinned(T.truncdiv(end - start + count * _TILE - 1, count * _TILE) * _TILE)
            first, head = pinned(T.min(start + share * size, end)), pinned(key_head * group + part * 16)
            row = pinned(key_head * slots + T.min(first, end - 1))
            extern(
                function, T.address_of(shared[0]), T.address_of(queries[head, 0]), T.min(group - part * 16, 16),
                T.address_of(cache[row, 0]), T.min(end - first, size), scale * math.log2(math.e),
                T.address_of(shares[head * count + share, 0]), T.address_of(log_sums[head, share]), count,
            )  # fmt: skip

    return attention_shares
