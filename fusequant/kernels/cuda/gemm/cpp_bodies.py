"""What the GEMMs that are written in C++ share: their header, and their tensor maps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tilelang.language as T

# Of cuTensorMapEncodeTiled
_BYTES, _NO_INTERLEAVE, _NO_SWIZZLE, _SWIZZLE_128, _PROMOTION_256, _ZERO_FILL = 0, 0, 0, 3, 3, 0


def sources(*names: str) -> str:
    return "".join(Path(__file__).with_name(f"{name}.cuh").read_text(encoding="utf-8") for name in names)


def nothing() -> Any:
    return T.call_pure_extern("handle", "fq::nothing")


def tensor_map(tensor: Any, box: Sequence[int], sizes: Sequence[Any] = (), row_stride: Any = None) -> Any:
    """Over a tensor's bytes, with the innermost side first. A box of 128 bytes across is swizzled.

    The tensor is contiguous, unless it has a `row_stride`, which is in bytes and that of the last of its `sizes`.
    """
    *outer, columns = tensor.shape
    sizes, strides = sizes or (columns * tensor.dtype.bytes, *reversed(outer)), [T.int64(1)]
    for size in sizes[:-1]:
        strides.append(strides[-1] * T.int64(size))
    if row_stride is not None:
        strides[-1] = T.int64(row_stride)
    options = _NO_INTERLEAVE, _SWIZZLE_128 if box[0] == 128 else _NO_SWIZZLE, _PROMOTION_256, _ZERO_FILL
    return T.create_tma_descriptor(_BYTES, len(box), tensor.data, *sizes, *strides, *box, *[1] * len(box), *options)
