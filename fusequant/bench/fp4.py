"""Dense FP4 products at N = 4096, K = 7168, in µs. A GEMM alone gets its input prepared; a layer prepares it."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusequant as fq
from fusequant.bench import peers
from fusequant.bench.compare import check_close
from fusequant.bench.timing import copies, graph_us
from fusequant.kernels import plans, settings
from fusequant.kernels.cuda.gemm.backends.base import Job, Problem
from fusequant.kernels.cuda.hopper import Hopper

_OUTPUTS, _WIDTH = 4096, 7168
CHARTED = {"layer ratio": "dense FP4 layer / humming-kernels"}


def _best_us(function: Callable[..., Any], layers: list[Any]) -> float:
    return min(graph_us(function, [(layer,) for layer in layers]) for _ in range(2))


def _humming_layers(recipe: str, stock: list[nn.Linear]) -> list[Any]:
    layers = []
    for linear in stock if recipe in peers.HUMMING_RECIPES and peers.installed("humming") else ():
        layers.append(peers.humming_layer(recipe, _OUTPUTS, _WIDTH))
        layers[-1].load_from_unquantized(linear.weight)
        layers[-1].transform()
    return layers


def _humming_us(layers: list[Any], x: Tensor, unquantized: Tensor) -> tuple[float, float]:
    """Its GEMM alone and its layer, with its own choice of tiling for this many tokens."""
    from humming.forward import may_quant_input
    from humming.tune import get_heuristics_config

    config = layers[0].humming_config
    tuning = json.dumps(get_heuristics_config(config, shape_m=len(x)))
    cast, scale = may_quant_input(config, x)
    check_close("humming", layers[0](x, tuning_config=tuning), unquantized, 0.2)
    alone = _best_us(lambda layer: layer(cast, input_scale=scale, tuning_config=tuning), layers)
    return alone, _best_us(lambda layer: layer(x, tuning_config=tuning), layers)


def job_of(layer: fq.nn.QuantLinear, x: Tensor) -> Job:
    problem = Problem(layer.scheme.weights, layer.scheme.activations, x.dtype, tuple(layer.weight.shape))
    return Job(problem, plans.spec_of(x), len(x))


def _our_us(layers: list[Any], x: Tensor) -> tuple[float, float]:
    job = job_of(layers[0], x)
    offered = Hopper().gemms([job.problem], "sm_90a")
    backend: Any = Hopper().pick(offered, job.problem, len(x), settings.usable_multiprocessors(x.device))
    gemm, tokens = backend.plan_gemm(job), backend.plan_tokens(job)(x, layers[0].weight.tensors(), None)
    with fq.set_backend("reference"):
        expected = layers[0](x)
    check_close("the GEMM", gemm(tokens, layers[0].weight.tensors(), None, None), expected, 3e-3)
    check_close("the layer", layers[0](x), expected, 3e-3)
    alone = _best_us(lambda layer: gemm(tokens, layer.weight.tensors(), None, None), layers)
    return alone, _best_us(lambda f: f(x), layers)


def measure() -> Iterator[dict[str, Any]]:
    stock = [nn.Linear(_WIDTH, _OUTPUTS, False, "cuda", torch.bfloat16) for _ in range(copies(_OUTPUTS * _WIDTH // 2))]
    for recipe in ("nvfp4", "mxfp4", "nvfp4-a4", "mxfp8"):
        ours, theirs = [fq.nn.QuantLinear.from_linear(s, recipe) for s in stock], _humming_layers(recipe, stock)
        for tokens in (1, 16, 128, 4096):
            x = torch.randn(tokens, _WIDTH, device="cuda", dtype=torch.bfloat16)
            row: dict[str, Any] = {"recipe": recipe, "tokens": tokens}
            own = _our_us(ours, x)
            peer = _humming_us(theirs, x, stock[0](x)) if theirs else (None, None)
            for name, us, peer_us in zip(("GEMM", "layer"), own, peer, strict=True):
                row |= {name: us, f"humming {name}": peer_us, f"{name} ratio": peer_us and peer_us / us}
            yield row | {"cuBLAS BF16": _best_us(lambda linear, x=x: F.linear(x, linear.weight), stock)}
