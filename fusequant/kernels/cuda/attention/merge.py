"""The merge of attention's split-KV partials."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import HEADER, extern
from fusequant.kernels.cuda.common.scalars import SCALARS_HEADER, header_of, kind, start


def merge(dtype: torch.dtype, width: int) -> Any:
    """`partials` has a row for each split of each row of `log_sums`, which has one for each head of each sequence."""

    @T.prim_func
    def merge(
        partials: T.Tensor((T.dynamic("partial_rows"), width), T.float32),
        log_sums: T.Tensor((T.dynamic("rows"), T.dynamic("splits")), T.float32),
        out: T.Tensor((T.dynamic("out_rows"), width), T.dtype(dtype)),
        teams: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(log_sums.shape[0] * -(-width // 64) * teams, 16), threads=256):
            shared = T.alloc_shared((1056,), T.float32)
            start(HEADER + SCALARS_HEADER + header_of(__file__))
            extern(
                f"merge_splits<{kind(dtype)}, {width}>", T.address_of(shared[0]), T.address_of(partials[0, 0]),
                T.address_of(log_sums[0, 0]), *log_sums.shape, teams, T.address_of(out[0, 0]),
            )  # fmt: skip

    return merge
