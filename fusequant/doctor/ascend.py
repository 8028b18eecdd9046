"""torch_npu's GEMMs and routing, each called as the layers call it."""

import functools
from collections.abc import Callable, Iterator

import torch

from fusequant.bench.compare import check_close
from fusequant.kernels.ascend import first_use, gemms, weights
from fusequant.kernels.ascend.gemms import GemmBackend, Problem
from fusequant.kernels.formats import Format
from fusequant.runtime.recipes import SCHEMES, Scheme

_POWERS_OF_TWO = Scheme(Format("e4m3", (128, 128), "pow2"), Format("e4m3", (1, 128), "pow2"))
_ROUTING = 5e-3  # its check rounds to BF16 twice


def gemm(device: str, backend: GemmBackend, problem: Problem, tolerance: float) -> str:
    pair = first_use.product_and_reference(backend, problem, False, torch.device(device))
    return f"off by {check_close('the product', *pair, tolerance):.1g}"


def routing(device: str) -> str:
    pair = first_use.routing_and_reference(torch.bfloat16, torch.device(device))
    return f"off by {check_close('the routed sum', *pair, _ROUTING):.1g}"


def checks(device: str, tolerance: float) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "routing and combining", functools.partial(routing, device)
    for recipe, scheme in (SCHEMES | {"power-of-two fp8": _POWERS_OF_TWO}).items():
        for kind, grouped in (("dense", False), ("grouped", True)):
            laid_out = weights.needs_layout(scheme.weights, 256, grouped)
            shape = (3, 2, 128, 256) if grouped else (2, 128, 256)
            problem = Problem(scheme.weights, scheme.activations, shape, grouped, laid_out)
            for backend in gemms.offered(problem):
                name = f"{kind} {recipe} GEMM, {type(backend).__name__}"
                yield name, functools.partial(gemm, device, backend, problem, tolerance)
