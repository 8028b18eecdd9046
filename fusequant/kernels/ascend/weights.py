"""The two layouts that the cube wants and checkpoints don't have. A weight's tensors show which it is in.

Paired: E4M3 codes stay, and their scales become [..., rows, ⌈width / 64⌉, 2] exponents, one for each 32 values.
Fractal: the E2M1 codes of a stack of experts become uint8 [experts, rows, width / 2], in CANN's FRACTAL_NZ format.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels import npu
from fusequant.kernels.formats import MXFP4, MXFP8, Format, Quantized, Weight, ceil_div, input_scale_of
from fusequant.kernels.reference import scales

MX_BLOCK = 32
_ND, _FRACTAL_NZ = 2, 29


def has_mx_scales(fmt: Format | None) -> bool:
    """Whether it is E4M3 under scales that the cube's exponents can stand for."""
    return fmt is not None and fmt.element == "e4m3" and fmt.scale in ("pow2", "e8m0") and fmt.block[1] >= MX_BLOCK


def needs_layout(fmt: Format, width: int, grouped: bool) -> bool:
    """Whether the cube can read such weights only after `laid_out`."""
    if fmt == MXFP4:
        return grouped
    return has_mx_scales(fmt) and (fmt != MXFP8 or ceil_div(width, MX_BLOCK) % 2 == 1)


def is_laid_out(weight: Quantized) -> bool:
    return weight.data.dtype == torch.uint8 if weight.format == MXFP4 else weight.sf.ndim > weight.data.ndim


def stack_and_rows(weight: Quantized) -> torch.Size:
    return (weight.sf if weight.format == MXFP4 else weight.data).shape[:-1]


def paired(sf: Tensor, fmt: Format, rows: int, width: int) -> Tensor:
    exponents = sf if sf.dtype == torch.uint8 else scales.stored(sf, fmt.block, torch.uint8)
    count = ceil_div(width, MX_BLOCK)
    exponents = exponents.repeat_interleave(fmt.block[1] // MX_BLOCK, -1)[..., :count]
    exponents = F.pad(exponents, (0, count % 2)).repeat_interleave(fmt.block[0], -2)[..., :rows, :]
    return exponents.contiguous().unflatten(-1, (-1, 2))


def _with(weight: Quantized, data: Tensor, sf: Tensor) -> Quantized:
    return Weight.of(data, sf, weight.tensor_scale, input_scale_of(weight), weight.format)


def plain(weight: Quantized) -> Quantized:
    """Undoes `laid_out`."""
    if not is_laid_out(weight):
        return weight
    (data, sf), fmt = weight, weight.format
    if fmt == MXFP4:
        torch_npu = npu.runtime()
        fp4 = torch_npu.float4_e2m1fn_x2
        data = torch_npu.npu_format_cast(data, _ND, customize_dtype=fp4, input_dtype=fp4)
        return _with(weight, data.view(torch.int8).view(*sf.shape[:-1], -1), sf)
    grid = fmt.grid(*data.shape[-2:])
    exponents = sf.flatten(-2)[..., :: fmt.block[0], :: fmt.block[1] // MX_BLOCK][..., : grid[1]].contiguous()
    return _with(weight, data, exponents if fmt.scale == "e8m0" else scales.read(exponents, fmt.block, grid))


def laid_out(weight: Quantized) -> Quantized:
    """A weight with a scale that is no power of two stays as it is, since an exponent would drop its mantissa."""
    data, sf = weight
    if weight.format == MXFP4:
        torch_npu = npu.runtime()
        codes = data.view(torch.uint8).flatten(1, -2)
        dtypes = {"customize_dtype": torch.float8_e4m3fn, "input_dtype": torch_npu.float4_e2m1fn_x2}
        return _with(weight, torch_npu.npu_format_cast(codes, _FRACTAL_NZ, **dtypes), sf)
    result = _with(weight, data, paired(sf, weight.format, *data.shape[-2:]))
    return result if torch.equal(plain(result).sf, sf) else weight
