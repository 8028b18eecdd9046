"""Dense products at N = 4096, K = 7168, in µs. The layer casts its input; the FP8 GEMMs alone don't."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

import fusequant as fq
from fusequant.bench import peers
from fusequant.bench.compare import check_close
from fusequant.bench.timing import best_in_turns, copies, graph_us
from fusequant.kernels import settings
from fusequant.kernels.cuda.gemm.backends.base import Problem, multiply
from fusequant.kernels.cuda.hopper import Hopper

_OUTPUTS, _WIDTH = 4096, 7168
_HAS_CUBLAS = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)  # with block scales
CHARTED = {"× DeepGEMM": "dense FP8 GEMM / DeepGEMM"}


def _layer_s_gemm(x: fq.Quantized, weight: fq.Quantized) -> torch.Tensor:
    """The one that the layer would run after its cast."""
    problem = Problem(weight.format, x.format, torch.bfloat16, (_OUTPUTS, _WIDTH))
    offered = Hopper().gemms([problem], "sm_90a")
    backend: Any = Hopper().pick(offered, problem, len(x.data), settings.usable_multiprocessors(x.data.device))
    return multiply(backend, problem, x, weight)


def _cublas(x: fq.Quantized, weight: fq.Quantized) -> torch.Tensor:
    return torch._scaled_mm(x.data, weight.data.T, x.sf, weight.sf.T, out_dtype=torch.bfloat16)


def _deep_gemm(x: fq.Quantized, weight: fq.Quantized) -> torch.Tensor:
    out = x.data.new_empty((len(x.data), _OUTPUTS), dtype=torch.bfloat16)
    peers.installed("deep_gemm").fp8_gemm_nt(tuple(x), tuple(weight), out, compiled_dims="nk")
    return out


def measure() -> Iterator[dict[str, Any]]:
    count = copies(_OUTPUTS * _WIDTH)
    stock = [torch.nn.Linear(_WIDTH, _OUTPUTS, False, "cuda", torch.bfloat16) for _ in range(count)]
    ours = [fq.nn.QuantLinear.from_linear(linear) for linear in stock]
    weights = [fq.Quantized(layer.weight.codes, layer.weight.scales, layer.weight.format) for layer in ours]
    for tokens in (1, 16, 128, 256, 512, 1024, 4096):
        x = torch.randn(tokens, _WIDTH, device="cuda", dtype=torch.bfloat16)
        cast = fq.ops.per_token_cast(x, "e4m3", 128, use_tma_aligned_col_major_sf=True)
        with fq.set_backend("reference"):
            expected = ours[0](x)
        check_close("the layer", ours[0](x), expected, 3e-3)
        row: dict[str, Any] = {"tokens": tokens, "cuBLAS BF16": graph_us(F.linear, [(x, s.weight) for s in stock])}
        row["fp8 layer"] = graph_us(fq.nn.QuantLinear.forward, [(layer, x) for layer in ours])
        row["speed-up"] = row["cuBLAS BF16"] / row["fp8 layer"]
        gemms = {
            "our GEMM": _layer_s_gemm,
            "cuBLAS FP8": None if tokens % 4 or not _HAS_CUBLAS else _cublas,
            "DeepGEMM": peers.installed("deep_gemm") and _deep_gemm,
        }
        clocks = {}
        for name, gemm in gemms.items():
            if gemm is not None:
                check_close(name, gemm(cast, weights[0]), expected, 3e-3)
                clocks[name] = functools.partial(graph_us, gemm, [(cast, weight) for weight in weights])
        row |= dict.fromkeys(gemms) | best_in_turns(clocks)
        yield row | {"× DeepGEMM": row["DeepGEMM"] and row["DeepGEMM"] / row["our GEMM"]}
