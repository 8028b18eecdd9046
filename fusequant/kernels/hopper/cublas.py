"""cuBLAS's block-scaled FP8 GEMM, which beats ours once 128×128 tiles fill the GPU."""

import torch
from torch import Tensor

from fusequant.kernels.formats import Quantized, ceil_div

ROW_ALIGNMENT = 4
_AVAILABLE = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


def is_faster(tokens: int, weight: Quantized, bias: Tensor | None, dtype: torch.dtype, multiprocessors: int) -> bool:
    *_, outputs, width = weight.data.shape
    # It reads weight scales in rows of whole fours, and takes gate and up only as one matrix.
    fits = _AVAILABLE and bias is None and dtype == torch.bfloat16 and width % 512 == 0 and outputs % 128 == 0
    tiles = ceil_div(tokens, 128) * weight.data.numel() // (128 * width)
    return fits and tokens > 64 and tiles > multiprocessors // 2


def gemm(x: Quantized, weight: Quantized) -> Tensor:
    """`x` must have column-major scales and a multiple of `ROW_ALIGNMENT` rows."""
    data, sf = weight.data.flatten(0, -2), weight.sf.flatten(0, -2)
    return torch._scaled_mm(x.data, data.T, x.sf, sf.T, out_dtype=torch.bfloat16)
