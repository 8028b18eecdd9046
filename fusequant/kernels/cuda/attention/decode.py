"""Split-KV attention: thread blocks divide each query's pages, whose number only the GPU knows."""

import math
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import extern, matrix, pinned, vector
from fusequant.kernels.cuda.common.scalars import header_of, kind
from fusequant.kernels.cuda.gemm import pipeline

HEADER = pipeline.HEADER + header_of(__file__)
STAGES = 2  # so that two blocks fit a multiprocessor, or one fits beside the kernel ahead
LOG2_E = math.log2(math.e)


def ring_bytes(row_width: int) -> int:
    """`Attention::shared_bytes`."""
    return 2 * STAGES * (32 if row_width > 256 else 64) * -(-row_width // 64) * 64 + 8192


def sequence_of(cache: Any, head: Any, heads: Any, block_table: Any, token: Any, length: Any, window: Any) -> Any:
    pages = T.address_of(block_table[token, 0])
    return extern("sequence_of", T.address_of(cache[head, 0]), heads, pages, length, window)


def split_kv_attention(dtype: torch.dtype, width: int, key_width: int, values_from: int, value_width: int) -> Any:
    """`queries` and `log_sums` have a row for each head of each token, and `cache` one for each head of each slot."""
    function = f"attend<{kind(dtype)}, {width}, {key_width}, {values_from}, {value_width}, {STAGES}>"

    @T.prim_func
    def split_kv_attention(
        queries: T.Tensor((T.dynamic("query_rows"), key_width), T.dtype(dtype)),
        cache: T.Tensor((T.dynamic("cache_rows"), width), T.dtype(dtype)),
        block_table: matrix("block_table", torch.int32),
        seq_lens: vector("seq_lens", torch.int32),
        partials: matrix("partials", torch.float32),
        log_sums: matrix("log_sums", torch.float32),
        out: T.Tensor((T.dynamic("out_rows"), value_width), T.dtype(dtype)),
        key_heads: T.int32,
        group: T.int32,
        window: T.int32,
        scale: T.float32,
    ) -> None:
        splits = log_sums.shape[1]
        with T.Kernel(seq_lens.shape[0] * key_heads * T.ceildiv(group, 16), splits, threads=256) as (block, split):
            T.import_source(HEADER)
            T.annotate_min_blocks_per_sm(2)
            shared = T.alloc_shared((ring_bytes(width) // 4,), T.uint32)
            T.pdl_trigger()
            unit = pinned(T.truncdiv(block, T.ceildiv(group, 16)))
            part, token = pinned(block - unit * T.ceildiv(group, 16)), pinned(T.truncdiv(unit, key_heads))
            head, key_head = pinned(unit * group + part * 16), pinned(unit - token * key_heads)
            extern(
                function, T.address_of(shared[0]), T.address_of(queries[head, 0]), T.min(group - part * 16, 16),
                sequence_of(cache, key_head, key_heads, block_table, token, seq_lens[token], window),
                split, splits, scale * LOG2_E,
                T.address_of(partials[head * splits + split, 0]), T.address_of(log_sums[head, split]),
                T.address_of(out[head, 0]),
            )  # fmt: skip
            T.pdl_sync()  # `attend` has waited. This is how TileLang learns that the launch is a dependent one.

    return split_kv_attention
