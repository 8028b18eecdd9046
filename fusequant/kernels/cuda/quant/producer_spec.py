"""The compile-time choices of `cute/producer.py`."""

from typing import NamedTuple

import torch

from fusequant.kernels.formats import DATA_DTYPES, SCALE_DTYPES, Format
from fusequant.kernels.layouts import swizzled_dtype

TWO_WARPS = 64
# Each dtype's name in the kernels, and its bits.
KINDS = {
    torch.float32: ("f32", 32),
    torch.bfloat16: ("bf16", 16),
    torch.float16: ("f16", 16),
    torch.float8_e4m3fn: ("e4m3", 8),
    torch.int8: ("e2m1", 4),
}


def _scale_dtype(fmt: Format | None, layout: str) -> torch.dtype:
    if fmt is None:
        return torch.float32
    return swizzled_dtype(fmt) if layout == "swizzled" else SCALE_DTYPES[fmt.scale]


class Producer(NamedTuple):
    """`source` is read: "plain" values, their "swiglu" or "rms_norm", or codes with "linear" or "swizzled" scales.

    `target` is written: codes with "linear" or "swizzled" scales, or their values as `operand` in "plain" or
    "arranged" order, or "arranged_codes" with linear scales. Without a `format`, values are only rounded to `operand`.
    """

    dtype: torch.dtype
    source: str
    format: Format | None
    target: str
    operand: torch.dtype = torch.bfloat16
    aligned: bool = True
    depth: int = 1
    given_scale: bool = False  # NVFP4's tensor scale is an argument, and not found from the row
    gathered: bool = False  # each row is read from the token that a table names
    tiled: bool = False  # each expert's swizzled scales start on a multiple of 128 rows
    input_scales: str | None = None  # the "layer" or each "expert" has a tensor scale, which serves unless it is zero

    @property
    def most_threads(self) -> int:
        return 512 if self.depth <= 2 else TWO_WARPS if self.depth < 8 else 1024

    @property
    def least_blocks(self) -> int:
        """Of `most_threads` on a multiprocessor. A norm waits at barriers, so it needs many rows going."""
        if self.most_threads == TWO_WARPS:
            return 10
        return 3 if self.source == "rms_norm" and self.aligned and self.depth * self.dtype.itemsize <= 4 else 0

    @property
    def writes_codes(self) -> bool:
        return self.target not in ("plain", "arranged")

    @property
    def writes_row_scales(self) -> bool:
        return self.format is not None and self.format.scale == "e4m3" and self.source not in ("linear", "swizzled")

    @property
    def data_dtype(self) -> torch.dtype:
        return DATA_DTYPES[self.format.element] if self.format and self.writes_codes else self.operand

    @property
    def scale_dtype(self) -> torch.dtype:
        return _scale_dtype(self.format, self.target)

    @property
    def source_scale_dtype(self) -> torch.dtype:
        return _scale_dtype(self.format, self.source)
