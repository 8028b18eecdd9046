"""The operators as one would write them for `torch.compile`: whole blocks, FP32 scales and no edge cases."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.formats import AMAX_FLOORS, LARGEST
from fusequant.kernels.reference import elements

Block = tuple[int, int]


def _blocks(x: Tensor, block: Block) -> Tensor:
    return x.view(x.shape[0] // block[0], block[0], -1, block[1])


def scales(x: Tensor, fmt: str, block: Block, round_sf: bool = False) -> Tensor:
    sf = _blocks(x, block).abs().amax((1, 3)).float().clamp(min=AMAX_FLOORS[fmt]) / LARGEST[fmt]
    return sf.log2().ceil().exp2() if round_sf else sf


def codes(x: Tensor, fmt: str, block: Block, sf: Tensor) -> Tensor:
    scaled = (_blocks(x, block) * sf.reciprocal()[:, None, :, None]).view(x.shape)
    return scaled.to(torch.float8_e4m3fn) if fmt == "e4m3" else elements.encode(scaled, fmt)


def cast(x: Tensor, fmt: str, block: Block, round_sf: bool = False) -> tuple[Tensor, Tensor]:
    sf = scales(x, fmt, block, round_sf)
    return codes(x, fmt, block, sf), sf


def unpack(data: Tensor) -> Tensor:
    code = torch.stack([data & 15, (data >> 4) & 15], -1).flatten(-2).int()
    return (((code & 7) << 9) | ((code & 8) << 12)).to(torch.int16).view(torch.float16).float() * 2.0**14


def cast_back(x: Any, block: Block, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    data, sf = x
    values = unpack(data) if data.dtype == torch.int8 else data.float()
    return (_blocks(values, block) * sf[:, None, :, None]).view(values.shape).to(dtype)


def lossless(x: Any, block: Block) -> tuple[Tensor, Tensor]:
    sf = _blocks(x[1], (block[0], block[1] // 32)).amax((1, 3)) / 64
    return codes(cast_back(x, (1, 32), torch.float32), "e4m3", block, sf), sf


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return F.silu(gate) * up


def swiglu_backward(x: Tensor, grad: Tensor) -> tuple[Tensor]:
    gate, up = x.float().chunk(2, -1)
    sigmoid = gate.sigmoid()
    return (torch.cat([grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid], -1).to(x.dtype),)


def rms_norm_cast(x: Tensor, weight: Tensor, residual: Tensor, block: Block) -> tuple[tuple[Tensor, Tensor], Tensor]:
    summed = x + residual
    return cast(F.rms_norm(summed, weight.shape, weight, 1e-6), "e4m3", block), summed
