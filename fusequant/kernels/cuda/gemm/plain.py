"""A GEMV through up to five unquantized weights in one launch, as V4's compressors and indexer need."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import HEADER, extern, matrix
from fusequant.kernels.cuda.common.scalars import SCALARS_HEADER, header_of, kind


def project_plain(dtype: torch.dtype, count: int) -> Any:
    def blocks(tensors: tuple[Any, ...], weights: int = count) -> Any:
        return sum(T.ceildiv(weight.shape[0], 4) for weight in tensors[: 2 * weights : 2])

    def product(tensors: tuple[Any, ...], i: int = count - 1) -> Any:
        (weight, out), earlier = tensors[2 * i : 2 * i + 2], [product(tensors, i - 1)] if i else []
        addresses = T.address_of(weight[0, 0]), T.address_of(out[0, 0])
        return extern("plain_of", blocks(tensors, i), weight.shape[0], *addresses, *earlier)

    @T.prim_func
    def project_plain(
        x: matrix("x", dtype),
        w0: matrix("w0", dtype), out0: matrix("out0", dtype),
        w1: matrix("w1", dtype), out1: matrix("out1", dtype),
        w2: matrix("w2", dtype), out2: matrix("out2", dtype),
        w3: matrix("w3", dtype), out3: matrix("out3", dtype),
        w4: matrix("w4", dtype), out4: matrix("out4", dtype),
    ) -> None:  # fmt: skip
        tensors = w0, out0, w1, out1, w2, out2, w3, out3, w4, out4
        with T.Kernel(blocks(tensors), threads=256):
            by_warp = T.alloc_shared((16,), T.float32)
            T.annotate_min_blocks_per_sm(3)
            T.import_source(HEADER + SCALARS_HEADER + header_of(__file__))
            T.pdl_trigger()
            extern("prefetch_plain", product(tensors), x.shape[1])
            T.pdl_sync()
            extern(
                f"multiply_plain<{kind(dtype)}>", T.address_of(by_warp[0]), product(tensors), T.address_of(x[0, 0]),
                *x.shape,
            )  # fmt: skip

    return project_plain
