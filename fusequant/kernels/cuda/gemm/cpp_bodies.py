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


def tensor_map(tensor: Any, box: Sequence[int], sizes: Sequence[Any] = (), strides: Sequence[Any] = ()) -> Any:
    """Over a tensor's bytes, with the innermost side first. A box of 128 bytes across is swizzled.

    The tensor is contiguous, unless it has `strides`, which are in bytes and those of all `sizes` but the first.
    """
    *outer, columns = tensor.shape
    sizes = sizes or (columns * tensor.dtype.bytes, *reversed(outer))
    strides = [T.int64(each) for each in (1, *strides)]
    for size in sizes[len(strides) - 1 : -1]:
        strides.append(strides[-1] * T.int64(size))
    options = _NO_INTERLEAVE, _SWIZZLE_128 if box[0] == 128 else _NO_SWIZZLE, _PROMOTION_256, _ZERO_FILL
    return T.create_tma_descriptor(_BYTES, len(box), tensor.data, *sizes, *strides, *box, *[1] * len(box), *options)
