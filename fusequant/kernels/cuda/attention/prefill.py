"""Causal attention over a prompt with left padding. It reads keys and values where their projection left them.

Unlike the other programs, it leaves its pipeline, barriers and guards to TileLang.
"""

import math
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import vector
from fusequant.kernels.cuda.specs import PromptTiling

_AUTOMATIC = ("tl.disable_warp_specialized", "tl.disable_thread_storage_sync", "tl.disable_safe_memory_legalize")
# Finite, so that padding, which sees nothing, stays finite. A power of two, so that scaling it is exact.
_HIDDEN = -(2.0**100)


def prompt_attention(dtype: torch.dtype, own: int, shared: int, value_width: int, tiling: PromptTiling) -> Any:
    """A key is `own` values of its head's, and then `shared` ones that all heads have in common."""
    batch, tokens, heads, key_heads = (T.dynamic(name) for name in ("batch", "tokens", "heads", "key_heads"))
    kind, (height, span, stages, threads) = T.dtype(dtype), tiling
    by_rows = {"policy": T.GemmWarpPolicy.FullRow}

    def by_head(name: str, count: Any, width: int) -> Any:
        strides = (T.dynamic(f"{name}_{side}") for side in ("sequence", "token", "head"))
        return T.StridedTensor((batch, tokens, count, width), (*strides, 1), kind)

    @T.prim_func
    def prompt_attention(
        queries: T.Tensor((batch, tokens, heads, own + shared), kind),
        keys: by_head("keys", key_heads, own),
        common: by_head("common", T.dynamic("one"), shared or own),
        values: by_head("values", key_heads, value_width),
        starts: vector("starts", torch.int32),
        out: T.Tensor((batch, tokens, heads, value_width), kind),
        scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(dict.fromkeys(_AUTOMATIC, False) | {"tl.enable_fast_math": True})
        with T.Kernel(T.ceildiv(tokens, height), heads, batch, threads=threads) as (tile, head, sequence):
            q, k = T.alloc_shared((height, own), kind), T.alloc_shared((span, own), kind)
            q_common = T.alloc_shared((height, shared), kind) if shared else None
            k_common = T.alloc_shared((span, shared), kind) if shared else None
            v = T.alloc_shared((span, value_width), kind)
            scores, weights = T.alloc_fragment((height, span), T.float32), T.alloc_fragment((height, span), kind)
            total = T.alloc_fragment((height, value_width), T.float32)
            peak, fading = T.alloc_fragment((height,), T.float32), T.alloc_fragment((height,), T.float32)
            mass, new_mass = T.alloc_fragment((height,), T.float32), T.alloc_fragment((height,), T.float32)
            # The tiles with the most keys go first.
            top, start = (T.ceildiv(tokens, height) - 1 - tile) * height, starts[sequence]
            key_head, gain = T.truncdiv(head * key_heads, heads), scale * math.log2(math.e)
            first = T.min(start, top) // span

            T.copy(queries[sequence, top : top + height, head, :own], q)
            if shared:
                T.copy(queries[sequence, top : top + height, head, own:], q_common)
            T.clear(total)
            T.clear(mass)
            T.fill(peak, _HIDDEN)
            for step in T.Pipelined(T.ceildiv(T.min(top + height, tokens), span) - first, num_stages=stages):
                T.copy(keys[sequence, (first + step) * span : (first + step + 1) * span, key_head, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, **by_rows)
                if shared:
                    T.copy(common[sequence, (first + step) * span : (first + step + 1) * span, 0, :], k_common)
                    T.gemm(q_common, k_common, scores, transpose_B=True, **by_rows)
                if T.Or((first + step + 1) * span > top, (first + step) * span < start):
                    for i, j in T.Parallel(height, span):
                        is_seen = T.And((first + step) * span + j >= start, (first + step) * span + j <= top + i)
                        scores[i, j] = T.if_then_else(is_seen, scores[i, j], _HIDDEN)
                T.copy(peak, fading)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(height):
                    fading[i] = T.exp2((fading[i] - peak[i]) * gain)
                for i, j in T.Parallel(height, span):
                    scores[i, j] = T.exp2(scores[i, j] * gain - peak[i] * gain)
                T.reduce_sum(scores, new_mass, dim=1)
                for i in T.Parallel(height):
                    mass[i] = mass[i] * fading[i] + new_mass[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(height, value_width):
                    total[i, j] *= fading[i]
                T.copy(values[sequence, (first + step) * span : (first + step + 1) * span, key_head, :], v)
                T.gemm(weights, v, total, **by_rows)
            for i, j in T.Parallel(height, value_width):
                total[i, j] /= mass[i]
            T.copy(total, out[sequence, top : top + height, head, :])

    return prompt_attention
