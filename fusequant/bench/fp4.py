"""Dense FP4 products at N = 4096, K = 7168, in µs. A GEMM alone gets its input prepared; a layer prepares it."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusequant as fq
from fusequant.bench import peers
from fusequant.bench.compare import check_close
from fusequant.bench.timing import best_in_turns, copies, graph_us
from fusequant.kernels import plans, settings
from fusequant.kernels.cuda.gemm.backends.base import Job, Problem
from fusequant.kernels.cuda.hopper import Hopper

_OUTPUTS, _WIDTH = 4096, 7168
CHARTED = {"layer ratio": "dense FP4 layer / humming-kernels"}
_Clock = Callable[[], float]


def _clock(function: Callable[..., Any], layers: list[Any]) -> _Clock:
    return functools.partial(graph_us, function, [(layer,) for layer in layers], 5)


def _humming_layers(recipe: str, stock: list[nn.Linear]) -> list[Any]:
    layers = []
    for linear in stock if recipe in peers.HUMMING_RECIPES and peers.installed("humming") else ():
        layers.append(peers.humming_layer(recipe, _OUTPUTS, _WIDTH))
        layers[-1].load_from_unquantized(linear.weight)
        layers[-1].transform()
    return layers


def _humming_calls(layer: Any, x: Tensor) -> dict[str, Callable[[Any], Tensor]]:
    """Its GEMM alone and its layer, with its own choice of tiling for this many tokens."""
    from humming.forward import may_quant_input
    from humming.tune import get_heuristics_config

    tuning = json.dumps(get_heuristics_config(layer.humming_config, shape_m=len(x)))
    cast, scale = may_quant_input(layer.humming_config, x)
    return {
        "humming GEMM": lambda layer: layer(cast, input_scale=scale, tuning_config=tuning),
        "humming layer": lambda layer: layer(x, tuning_config=tuning),
    }


def job_of(layer: fq.nn.QuantLinear, x: Tensor) -> Job:
    problem = Problem(layer.scheme.weights, layer.scheme.activations, x.dtype, tuple(layer.weight.shape))
    return Job(problem, plans.spec_of(x), len(x))


def _our_clocks(layers: list[Any], x: Tensor) -> dict[str, _Clock]:
    job = job_of(layers[0], x)
    offered = Hopper().gemms([job.problem], "sm_90a")
    backend: Any = Hopper().pick(offered, job.problem, len(x), settings.usable_multiprocessors(x.device))
    gemm, tokens = backend.plan_gemm(job), backend.plan_tokens(job)(x, layers[0].weight.tensors(), None)
    with fq.set_backend("reference"):
        expected = layers[0](x)
    check_close("the GEMM", gemm(tokens, layers[0].weight.tensors(), None, None), expected, 3e-3)
    check_close("the layer", layers[0](x), expected, 3e-3)
    alone = _clock(lambda layer: gemm(tokens, layer.weight.tensors(), None, None), layers)
    return {"GEMM": alone, "layer": _clock(lambda layer: layer(x), layers)}


def measure() -> Iterator[dict[str, Any]]:
    stock = [nn.Linear(_WIDTH, _OUTPUTS, False, "cuda", torch.bfloat16) for _ in range(copies(_OUTPUTS * _WIDTH // 2))]
    inputs = [torch.randn(tokens, _WIDTH, device="cuda", dtype=torch.bfloat16) for tokens in (1, 16, 128, 4096)]
    for recipe in ("nvfp4", "mxfp4", "nvfp4-a4", "mxfp8"):
        ours, theirs = [fq.nn.QuantLinear.from_linear(s, recipe) for s in stock], _humming_layers(recipe, stock)
        peer_calls = [_humming_calls(theirs[0], x) if theirs else {} for x in inputs]
        peers.warm_up(functools.partial(calls["humming layer"], theirs[0]) for calls in peer_calls if calls)
        for x, calls in zip(inputs, peer_calls, strict=True):
            clocks = _our_clocks(ours, x) | {"cuBLAS BF16": _clock(lambda each, x=x: F.linear(x, each.weight), stock)}
            for name, call in calls.items():
                check_close(name, call(theirs[0]), stock[0](x), 0.2)
                clocks[name] = _clock(call, theirs)
            times = best_in_turns(clocks, 2)
            row: dict[str, Any] = {"recipe": recipe, "tokens": len(x)}
            for name in ("GEMM", "layer"):
                peer = times.get(f"humming {name}")
                row |= {name: times[name], f"humming {name}": peer, f"{name} ratio": peer and peer / times[name]}
            yield row | {"cuBLAS BF16": times["cuBLAS BF16"]}
