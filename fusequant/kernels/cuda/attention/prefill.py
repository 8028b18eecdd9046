"""Causal attention over requests of different lengths. It reads keys and values where their projection left them.

Unlike the other kernels, it leaves its pipeline, barriers and guards to TileLang.
"""

import math
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.specs import PrefillTiling
from fusequant.kernels.steps import Span

_AUTOMATIC = ("tl.disable_warp_specialized", "tl.disable_thread_storage_sync", "tl.disable_safe_memory_legalize")
# Finite, so that a query that sees nothing stays finite. A power of two, so that scaling it is exact.
_MASKED = -(2.0**100)


def prefill_attention(dtype: torch.dtype, own: int, shared: int, value_width: int, tiling: PrefillTiling) -> Any:
    """A key is `own` values of its head's, and then `shared` ones that all heads have in common."""
    requests, tokens, key_rows, heads, key_heads = map(T.dynamic, ("requests", "tokens", "rows", "heads", "key_heads"))
    kind, (height, span, stages, threads) = T.dtype(dtype), tiling
    by_rows = {"policy": T.GemmWarpPolicy.FullRow}

    def by_head(name: str, count: Any, width: int) -> Any:
        return T.StridedTensor((key_rows, count, width), (T.dynamic(f"{name}_ld"), T.dynamic(f"{name}_head"), 1), kind)

    @T.prim_func
    def prefill_attention(
        queries: T.Tensor((tokens, heads, own + shared), kind),
        keys: by_head("keys", key_heads, own),
        common: by_head("common", T.dynamic("one"), shared or own),
        values: by_head("values", key_heads, value_width),
        spans: T.Tensor((requests, len(Span._fields)), T.int32),
        out: T.Tensor((tokens, heads, value_width), kind),
        log_sums: T.Tensor((tokens, heads), T.float32),
        most_queries: T.int32,
        window: T.int32,
        scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(dict.fromkeys(_AUTOMATIC, False) | {"tl.enable_fast_math": True})
        with T.Kernel(T.ceildiv(most_queries, height), heads, requests, threads=threads) as (tile, head, request):
            q, k = T.alloc_shared((height, own), kind), T.alloc_shared((span, own), kind)
            q_common = T.alloc_shared((height, shared), kind) if shared else None
            k_common = T.alloc_shared((span, shared), kind) if shared else None
            v = T.alloc_shared((span, value_width), kind)
            scores, weights = T.alloc_fragment((height, span), T.float32), T.alloc_fragment((height, span), kind)
            total = T.alloc_fragment((height, value_width), T.float32)
            row_max, rescale = T.alloc_fragment((height,), T.float32), T.alloc_fragment((height,), T.float32)
            row_sum, new_sum = T.alloc_fragment((height,), T.float32), T.alloc_fragment((height,), T.float32)
            # The tiles with the most keys go first.
            top = (T.ceildiv(most_queries, height) - 1 - tile) * height
            first_query, live = spans[request, 0] + top, spans[request, 1] - top
            first_key, key_count, diagonal = spans[request, 2], spans[request, 3], spans[request, 4] + top
            key_head, gain = T.truncdiv(head * key_heads, heads), scale * math.log2(math.e)
            first = T.max(diagonal - window + 1, 0) // span
            end = T.if_then_else(live > 0, T.max(T.min(diagonal + T.min(live, height), key_count), 0), 0)

            T.copy(queries[first_query : first_query + height, head, :own], q)
            if shared:
                T.copy(queries[first_query : first_query + height, head, own:], q_common)
            T.clear(total)
            T.clear(row_sum)
            T.fill(row_max, _MASKED)
            # At least one step, since only a step waits for the queries' copy.
            for step in T.Pipelined(T.max(T.ceildiv(end, span) - first, 1), num_stages=stages):
                T.copy(keys[first_key + (first + step) * span : first_key + (first + step + 1) * span, key_head, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, **by_rows)
                if shared:
                    T.copy(
                        common[first_key + (first + step) * span : first_key + (first + step + 1) * span, 0, :],
                        k_common,
                    )
                    T.gemm(q_common, k_common, scores, transpose_B=True, **by_rows)
                if T.Or(
                    (first + step + 1) * span > T.min(diagonal, key_count),
                    (first + step) * span < diagonal + height - window,
                ):
                    for i, j in T.Parallel(height, span):
                        key = (first + step) * span + j
                        is_seen = T.And(key <= T.min(diagonal + i, key_count - 1), key > diagonal + i - window)
                        scores[i, j] = T.if_then_else(is_seen, scores[i, j], _MASKED)
                T.copy(row_max, rescale)
                T.reduce_max(scores, row_max, dim=1, clear=False)
                for i in T.Parallel(height):
                    rescale[i] = T.exp2((rescale[i] - row_max[i]) * gain)
                for i, j in T.Parallel(height, span):
                    scores[i, j] = T.exp2(scores[i, j] * gain - row_max[i] * gain)
                T.reduce_sum(scores, new_sum, dim=1)
                for i in T.Parallel(height):
                    row_sum[i] = row_sum[i] * rescale[i] + new_sum[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(height, value_width):
                    total[i, j] *= rescale[i]
                T.copy(
                    values[first_key + (first + step) * span : first_key + (first + step + 1) * span, key_head, :], v
                )
                T.gemm(weights, v, total, **by_rows)
            for i, j in T.Parallel(height, value_width):
                if i < live:
                    out[first_query + i, head, j] = total[i, j] / row_sum[i]
            for i in T.Parallel(height):
                if i < live:
                    log_sums[first_query + i, head] = row_max[i] * scale + T.log(row_sum[i])

    return prefill_attention
