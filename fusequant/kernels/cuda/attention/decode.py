"""Split-KV attention: thread blocks divide each query's pages, whose number only the GPU knows."""

import math
from pathlib import Path
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import KINDS, extern, matrix, pinned, vector
from fusequant.kernels.cuda.gemm import pipeline
from fusequant.kernels.steps import PAGE_SIZE

_HEADER = pipeline.HEADER + Path(__file__).with_suffix(".cuh").read_text(encoding="utf-8")


def split_kv_attention(dtype: torch.dtype, width: int, key_width: int, values_from: int, value_width: int) -> Any:
    """`queries` and `log_sums` have a row for each head of each token, and `cache` one for each head of each slot."""
    function = f"attend<fq::{KINDS[dtype][0]}, {width}, {key_width}, {values_from}, {value_width}>"
    query_row, cached_row = (-(-size // 16) * 16 + 8 for size in (key_width, width))
    shared_words = (16 * query_row + PAGE_SIZE * cached_row) // 2 + 16 * (PAGE_SIZE + 8)

    @T.prim_func
    def split_kv_attention(
        queries: T.Tensor((T.dynamic("query_rows"), key_width), T.dtype(dtype)),
        cache: T.Tensor((T.dynamic("cache_rows"), width), T.dtype(dtype)),
        block_table: matrix("block_table", torch.int32),
        seq_lens: vector("seq_lens", torch.int32),
        partials: matrix("partials", torch.float32),
        log_sums: matrix("log_sums", torch.float32),
        key_heads: T.int32,
        group: T.int32,
        window: T.int32,
        scale: T.float32,
    ) -> None:
        splits = log_sums.shape[1]
        with T.Kernel(seq_lens.shape[0] * key_heads * T.ceildiv(group, 16), splits, threads=256) as (block, split):
            T.import_source(_HEADER)
            shared = T.alloc_shared((shared_words,), T.uint32)
            T.pdl_trigger()
            unit = pinned(T.truncdiv(block, T.ceildiv(group, 16)))
            part, token = pinned(block - unit * T.ceildiv(group, 16)), pinned(T.truncdiv(unit, key_heads))
            end, head = pinned(seq_lens[token]), pinned(unit * group + part * 16)
            start = pinned(T.max(end - window, 0))
            pages = pinned((end + PAGE_SIZE - 1) // PAGE_SIZE - start // PAGE_SIZE)
            size = pinned(T.truncdiv(pages + splits - 1, splits))
            first = pinned(start // PAGE_SIZE + split * size)
            column = pinned(T.min(first, (end - 1) // PAGE_SIZE))
            page, count = pinned(block_table[token, column]), pinned(T.min(end - first * PAGE_SIZE, size * PAGE_SIZE))
            key_head = pinned(unit - token * key_heads)
            extern(
                f"prefetch_pages<{width}>", T.address_of(cache[key_head, 0]), key_heads,
                T.address_of(block_table[token, column]), T.if_then_else(part == 0, count, 0),
            )  # fmt: skip
            T.pdl_sync()
            extern(
                function, T.address_of(shared[0]), T.address_of(queries[head, 0]), T.min(group - part * 16, 16),
                T.address_of(cache[key_head, 0]), key_heads,
                T.address_of(block_table[token, column]), page,
                start - first * PAGE_SIZE, count, scale * math.log2(math.e),
                T.address_of(partials[head * splits + split, 0]), T.address_of(log_sums[head, split]), splits,
            )  # fmt: skip

    return split_kv_attention
