"""The CuTe DSL conversions, on every BF16 value and every code."""

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.reference import elements

_ROUNDINGS = {"nearest": torch.round, "zero": torch.trunc, "down": torch.floor}
PROBES = (*(("round", way) for way in _ROUNDINGS), *((v, e) for v in ("encode", "decode") for e in ("e4m3", "e2m1")))


def _case(verb: str, kind: str) -> tuple[Tensor, Tensor]:
    """Inputs and their results, in rows of eight values."""
    if verb == "decode":
        codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn if kind == "e4m3" else torch.int8)
        return codes.view(-1, 8 if kind == "e4m3" else 4), elements.decode(codes, kind).view(-1, 8)
    coarse = torch.arange(1 << 16, dtype=torch.int32) << 16
    # Every tie of these formats is a BF16 value, so its two FP32 neighbours go in too.
    values = torch.cat([coarse - 1, coarse, coarse + 1]).view(torch.float32)
    values = values.where(~values.isnan(), 0.0).view(-1, 8)
    if verb == "round":
        return values, _ROUNDINGS[kind](values.double()).clamp(-(2**31), 2**31 - 1).int()
    return values, elements.encode(values, kind)


def conversion(device: str, verb: str, kind: str) -> str:
    inputs, expected = _case(verb, kind)
    out = torch.full(expected.view(torch.int32).shape, 0x55555555, dtype=torch.int32, device=device)
    launch(("cuda.quant.cute.probe:probe", verb, kind), inputs.view(torch.int32).to(device), out)
    actual = out.cpu()
    same = actual == expected.view(torch.int32)
    if verb == "decode":
        same |= actual.view(torch.float32).isnan() & expected.isnan()
    if not same.all():
        raise FuseQuantError(f"{(~same).sum()} of {same.numel()} words differ from the reference's")
    return "equal"
