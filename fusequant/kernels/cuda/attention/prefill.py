"""Causal attention over requests of different lengths. It reads keys and values where their projection left them.

Thread blocks are persistent. One warp keeps tiles coming by TMA, and two warpgroups each take 64 of 128 queries.
"""

from pathlib import Path
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import KINDS, extern
from fusequant.kernels.cuda.gemm import pipeline
from fusequant.kernels.cuda.gemm.cpp_bodies import sources, tensor_map
from fusequant.kernels.steps import Span

_HEADER = pipeline.HEADER + sources("cpp_bodies") + Path(__file__).with_suffix(".cuh").read_text(encoding="utf-8")
_SIDE, _STAGES = 128, 2


def _map_by_head(tensor: Any, head_stride: Any, row_stride: Any) -> Any:
    """A box is 64 values of one head, for a tile's rows. The stride of a single head or row can be anything."""
    rows, heads, width = tensor.shape
    head_stride = T.Select(heads > 1, head_stride, width)
    strides = 2 * head_stride, 2 * T.Select(rows > 1, row_stride, heads * head_stride)
    return tensor_map(tensor, (128, 1, _SIDE), (2 * width, heads, rows), strides)


def prefill_attention(dtype: torch.dtype, own: int, shared: int, value_width: int) -> Any:
    """A key is `own` values of its head's, and then `shared` ones that all heads have in common."""
    requests, tokens, key_rows, heads, key_heads = map(T.dynamic, ("requests", "tokens", "rows", "heads", "key_heads"))
    kind, key_width = T.dtype(dtype), own + shared
    body = f"PrefillAttention<fq::{KINDS[dtype][0]}, {own}, {shared}, {value_width}, {_STAGES}>"
    shared_bytes = 2 * _SIDE * (key_width + _STAGES * (key_width + value_width)) + 16 * (1 + 2 * _STAGES)

    def by_head(name: str, count: Any, width: int) -> Any:
        return T.StridedTensor((key_rows, count, width), (T.dynamic(f"{name}_ld"), T.dynamic(f"{name}_head"), 1), kind)

    def maps(queries: Any, *others: Any) -> list[Any]:
        strided = (_map_by_head(each, each.strides[1], each.strides[0]) for each in others)
        return [tensor_map(queries, (128, 1, _SIDE)), *strided]

    @T.prim_func
    def prefill_attention(
        queries: T.Tensor((tokens, heads, key_width), kind),
        keys: by_head("keys", key_heads, own),
        common: by_head("common", T.dynamic("one"), shared or own),
        values: by_head("values", key_heads, value_width),
        spans: T.Tensor((requests, len(Span._fields)), T.int32),
        out: T.Tensor((tokens, heads, value_width), kind),
        log_sums: T.Tensor((tokens, heads), T.float32),
        most_queries: T.int32,
        window: T.int32,
        scale: T.float32,
        multiprocessors: T.int32,
    ) -> None:
        with T.Kernel(T.min(requests * heads * T.ceildiv(most_queries, _SIDE), multiprocessors), threads=384):
            T.import_source(_HEADER)
            T.annotate_min_blocks_per_sm(1)
            memory = T.alloc_shared((shared_bytes,), T.uint8)
            extern(f"{body}::prepare<{shared_bytes}>", T.address_of(memory[0]))
            T.pdl_sync()
            T.pdl_trigger()
            extern(
                f"{body}::run", T.address_of(memory[0]), *maps(queries, keys, common, values),
                T.address_of(spans[0, 0]), T.address_of(out[0, 0, 0]), T.address_of(log_sums[0, 0]),
                requests, heads, key_heads, most_queries, window, scale,
            )  # fmt: skip

    return prefill_attention
