"""`FP4Prologue` on BF16, for a result of 16384 × 7168, in GB/s of bytes read and written."""

from typing import Any

import torch

import fusequant as fq
from fusequant.bench.compare import check_close
from fusequant.bench.timing import graph_us
from fusequant.kernels.reference.activations import unswizzled
from fusequant.kernels.reference.casts import dequantize

_ROWS, _WIDTH = 16384, 7168


def _rate(format: str, fused: str | None, swizzled: bool) -> float:
    width = 2 * _WIDTH if fused == "swiglu" else _WIDTH
    inputs = [(torch.randn(_ROWS, width, device="cuda", dtype=torch.bfloat16),) for _ in range(4)]
    weight = inputs[0][0][0] if fused == "rms_norm" else None
    prologue = fq.nn.FP4Prologue(format, fused, swizzled=swizzled, weight=weight)
    actual = prologue(*inputs[0])
    with fq.set_backend("reference"):
        expected = prologue(*inputs[0])
    values, wanted = (dequantize(unswizzled(result)) for result in (actual, expected))
    check_close(f"{format} after {fused}", values, wanted, 2e-3 if fused == "swiglu" else 0)
    kilobytes = sum(tensor.nbytes for tensor in (*inputs[0], *actual)) / 1e3
    return kilobytes / min(graph_us(prologue, inputs) for _ in range(2))


def measure() -> list[dict[str, Any]]:
    return [
        {
            "format": format,
            "fused": fused,
            "linear": _rate(format, fused, False),
            "swizzled": _rate(format, fused, True),
        }
        for format in ("nvfp4", "mxfp4", "mxfp8")
        for fused in (None, "swiglu", "rms_norm")
    ]
