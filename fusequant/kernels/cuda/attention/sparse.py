"""Attention that gathers its keys, and the indexer's scores. Caches are bytes here, whatever their format."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.attention.rows import ROWS_HEADER, row_type
from fusequant.kernels.cuda.common.chunks import extern, matrix, pinned, vector
from fusequant.kernels.cuda.common.scalars import header_of, kind, start
from fusequant.kernels.cuda.gemm import pipeline
from fusequant.kernels.cuda.sparse_steps import attention_shared_bytes
from fusequant.kernels.steps import RowFormat

_HEADER = pipeline.HEADER + header_of(__file__, "decode") + ROWS_HEADER + header_of(__file__)
_WGMMA_HEADER = _HEADER + header_of(__file__, "sparse_wgmma")
_ALL = 1 << 30


def _keys(cache: Any, table: Any, sequence: Any, chosen: Any, token: Any, *numbers: Any) -> Any:
    addresses = map(T.address_of, (cache[0, 0], table[sequence, 0], chosen[token, 0]))
    return extern("keys_of", *addresses, *numbers)


def attend_to_keys(
    fmt: RowFormat,
    sink_dtype: torch.dtype,
    key_width: int,
    values_from: int,
    value_width: int,
    slabs: int,
    by_wgmma: bool,
) -> Any:
    """A thread block has `slabs` × 16 heads of one token. Only the second source can be `chosen` from.

    `queries`, `out` and `log_sums` have a row for each head of each token. With no `splits`, it writes only `out`.
    """
    types, size = f"{row_type(fmt)}, {kind(sink_dtype)}", 16 * slabs
    if by_wgmma:
        function, header, threads = f"attend_by_wgmma<{types}>", _WGMMA_HEADER, 384
        shared_bytes = 3 * 64 * 2 * fmt.width + 128 * (64 + 8) + 2 * 64 * 4 + 2 * 40 + 7 * 8  # `AttentionStages`
    else:
        function = f"attend_to_keys<{types}, {key_width}, {values_from}, {value_width}, {slabs}>"
        header, threads, shared_bytes = _HEADER, 256, attention_shared_bytes(fmt.width, key_width, slabs)

    @T.prim_func
    def attend_to_keys(
        queries: T.Tensor((T.dynamic("query_rows"), key_width), T.dtype(fmt.dtype)),
        first_cache: matrix("first_cache", torch.uint8),
        first_table: matrix("first_table", torch.int32),
        cache: matrix("cache", torch.uint8),
        table: matrix("table", torch.int32),
        chosen: matrix("chosen", torch.int32),
        seq_lens: vector("seq_lens", torch.int32),
        sinks: vector("sinks", sink_dtype),
        out: matrix("out", fmt.dtype),
        partials: matrix("partials", torch.float32),
        log_sums: matrix("log_sums", torch.float32),
        first_stride: T.int32,
        first_window: T.int32,
        stride: T.int32,
        window: T.int32,
        most_chosen: T.int32,
        key_heads: T.int32,
        group: T.int32,
        with_sinks: T.int32,
        splits: T.int32,
        scale: T.float32,
    ) -> None:
        tokens, parts = seq_lens.shape[0], T.ceildiv(group, size)
        with T.Kernel(tokens * key_heads * parts, T.max(splits, 1), threads=threads) as (block, split):
            shared = T.alloc_shared((shared_bytes // 4,), T.uint32)
            T.import_source(header)
            T.pdl_trigger()
            unit = pinned(T.truncdiv(block, parts))
            part, token = pinned(block - unit * parts), pinned(T.truncdiv(unit, key_heads))
            key_head, head = pinned(unit - token * key_heads), pinned(unit * group + part * size)
            sequence = pinned(T.truncdiv(token, T.truncdiv(tokens, table.shape[0])))
            own_sinks = pinned(key_head * group + part * size)
            first = (first_cache, first_table, sequence, chosen, 0, 0, first_stride, first_window)
            second = (cache, table, sequence, chosen, token, most_chosen, stride, window)
            if slabs == 1:
                extern("prefetch", T.address_of(sinks[own_sinks]))
                extern(
                    f"prefetch_keys<{row_type(fmt)}>", _keys(*first, seq_lens[token]), _keys(*second, seq_lens[token]),
                    key_heads, key_head, splits,
                )  # fmt: skip
            T.pdl_sync()
            extern(
                function, T.address_of(shared[0]), T.address_of(queries[head, 0]), T.min(group - part * size, size),
                _keys(*first, seq_lens[token]), _keys(*second, seq_lens[token]), key_heads, key_head, scale,
                T.address_of(sinks[own_sinks]), with_sinks,
                T.address_of(out[head, 0]), T.address_of(partials[head * splits + split, 0]),
                T.address_of(log_sums[head, split]), splits,
            )  # fmt: skip

    return attend_to_keys


def decode_pages(fmt: RowFormat) -> Any:
    """A thread block has an entry of `table`. `out` gets its page, and `out_table` that page's number."""

    @T.prim_func
    def decode_pages(
        cache: matrix("cache", torch.uint8),
        table: matrix("table", torch.int32),
        out: matrix("out", fmt.dtype),
        out_table: matrix("out_table", torch.int32),
        page_rows: T.int32,
    ) -> None:
        with T.Kernel(table.shape[0] * table.shape[1], threads=256) as place:
            start(_HEADER)
            sequence = pinned(T.truncdiv(place, table.shape[1]))
            column = pinned(place - sequence * table.shape[1])
            extern(
                f"decode_page<{row_type(fmt)}>", T.address_of(cache[0, 0]), table[sequence, column], page_rows,
                T.address_of(out[0, 0]), place,
            )  # fmt: skip
            if T.get_thread_binding() == 0:
                out_table[sequence, column] = place

    return decode_pages


def index_scores(fmt: RowFormat, weight_dtype: torch.dtype, wgmma_heads: int) -> Any:
    """A thread block has a key for each thread, and some tokens of their sequence. All but `table` are contiguous.

    With no `wgmma_heads` it takes any number of heads, by `mma.sync`.
    """
    types = f"{row_type(fmt)}, {kind(weight_dtype)}"
    if wgmma_heads:
        function, header, threads, tokens = f"score_keys_by_wgmma<{types}, {wgmma_heads}>", _WGMMA_HEADER, 384, 64
        shared_bytes = wgmma_heads * (8 * 256 + 64 * 4) + 64 * 4 + 12 * 16 * 272  # `IndexStages`
    else:
        function, header, threads, tokens, shared_bytes = f"score_keys<{types}>", _HEADER, 128, 32, 4

    @T.prim_func
    def index_scores(
        queries: matrix("queries", fmt.dtype),
        head_weights: matrix("head_weights", weight_dtype),
        cache: matrix("cache", torch.uint8),
        table: matrix("table", torch.int32),
        seq_lens: vector("seq_lens", torch.int32),
        scores: matrix("scores", torch.float32),
        each: T.int32,
        stride: T.int32,
    ) -> None:
        parts, columns = T.ceildiv(each, tokens), scores.shape[1]
        with T.Kernel(table.shape[0] * parts, T.ceildiv(columns, threads), threads=threads) as (block, _):
            shared = T.alloc_shared((shared_bytes // 4,), T.uint32)
            T.import_source(header)
            T.pdl_trigger()
            sequence = pinned(T.truncdiv(block, parts))
            first = pinned((block - sequence * parts) * tokens)
            token = pinned(sequence * each + first)
            keys = (cache, table, sequence, table, 0, 0, stride, _ALL)
            if each == 1:
                extern(f"prefetch_row<{row_type(fmt)}>", _keys(*keys, seq_lens[token]), threads)
            T.pdl_sync()
            extern(
                function, T.address_of(shared[0]) if wgmma_heads else head_weights.shape[1],
                T.address_of(queries[token, 0]), T.address_of(head_weights[token, 0]), T.address_of(seq_lens[token]),
                T.min(each - first, tokens), _keys(*keys, 0), T.address_of(scores[token, 0]), columns,
            )  # fmt: skip

    return index_scores
