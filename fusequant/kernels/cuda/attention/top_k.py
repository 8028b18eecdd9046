"""One round of a top-k that sorts nothing: each thread block keeps the best of one segment of a row."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import HEADER, extern, matrix, pinned
from fusequant.kernels.cuda.common.scalars import header_of, start


def top_k(segment: int) -> Any:
    """`best` and `chosen` have `count` columns for each segment. `columns` are an earlier round's `chosen`."""

    @T.prim_func
    def top_k(
        scores: matrix("scores", torch.float32),
        columns: matrix("columns", torch.int32),
        best: matrix("best", torch.float32),
        chosen: matrix("chosen", torch.int32),
        with_columns: T.int32,
        count: T.int32,
    ) -> None:
        rows, width = scores.shape
        with T.Kernel(rows, T.ceildiv(width, segment), threads=512) as (row, part):
            shared = T.alloc_shared((4128 + -(-segment // 4096) * 4096,), T.uint32)
            start(HEADER + header_of(__file__))
            first, place = pinned(part * segment), pinned(part * count)
            extern(
                "select_best", T.address_of(shared[0]), T.address_of(scores[row, first]),
                T.address_of(columns[row, first]), with_columns, first, T.min(width - first, segment), count,
                T.address_of(best[row, place]), T.address_of(chosen[row, place]),
            )  # fmt: skip

    return top_k
