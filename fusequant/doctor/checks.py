"""Each check runs on a device, compares with a result from the CPU, and returns a line for the report or raises."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map

import fusequant as fq
from fusequant.bench.comparing import check_close, tensors_of
from fusequant.bench.operator_cases import CASES
from fusequant.kernels.formats import Quantized
from fusequant.kernels.hopper import layers, tilings
from fusequant.kernels.reference.casts import dequantize, quantize
from fusequant.runtime.recipes import SCHEMES

_HIDDEN, _WIDTH, _EXPERTS, _TOKENS = 400, 144, 6, 150
# Relative errors. Sums differ in order and width, which can move a value of a later cast to the neighbouring code.
_ONE_PRODUCT, _TWO_PRODUCTS = 3e-3, 1e-2


def _input(rows: int, width: int) -> Tensor:
    torch.manual_seed(0)
    return (torch.randn(rows, width) * 2 ** torch.empty(rows, 1).uniform_(-2, 2)).bfloat16()


def operator(device: str, name: str) -> str:
    case = next(case for case in CASES if case.name == name)
    with fq.set_backend("reference"):
        arguments = case.inputs(_input(_TOKENS, 1088))
        expected = tensors_of(case.call(fq.ops, *tree_map(torch.clone, arguments)))
    actual = tensors_of(case.call(fq.ops, *tree_map(lambda tensor: tensor.to(device), arguments)))
    error = max(check_close(name, *pair, 0 if case.exact else 2e-3) for pair in zip(actual, expected, strict=True))
    return f"off by {error:.1g}" if error else "equal"


def gemm(device: str, tiling: tilings.GemmTiling, grouped: bool) -> str:
    scheme = SCHEMES["fp8"]
    x = quantize(_input(_TOKENS, 2064), scheme.weights._replace(block=(1, 128)))
    weight = quantize(torch.randn(2 if grouped else 1, 328, 2064), scheme.weights)
    expert_of_row = (torch.arange(_TOKENS) >= 3).long() * grouped
    expected = (dequantize(x) @ dequantize(weight).mT)[expert_of_row, torch.arange(_TOKENS)]
    tiles = layers.sort_routes(expert_of_row[:, None].to(device), 2, tiling.tokens)[1] if grouped else None
    out = torch.full(expected.shape, torch.nan, dtype=torch.bfloat16, device=device)
    x, weight = (Quantized(part.data.to(device), part.sf.to(device), part.format) for part in (x, weight))
    layers.gemm(x, weight, None, tiles, tiling, out)
    return f"off by {check_close('the product', out, expected, _ONE_PRODUCT):.1g}"


def _layer_case(kind: str, x: Tensor) -> tuple[Callable[..., nn.Module], tuple[Any, ...], tuple[Tensor, ...], Tensor]:
    """A constructor, its stock weights, the layer's inputs, and what the stock weights make of those."""
    gate, up, down = (
        nn.Linear(_HIDDEN, _WIDTH, False),
        nn.Linear(_HIDDEN, _WIDTH, False),
        nn.Linear(_WIDTH, _HIDDEN, False),
    )
    if kind == "QuantLinear":
        return fq.nn.QuantLinear.from_linear, (gate.bfloat16(),), (x,), F.linear(x.float(), gate.weight.float())
    if kind == "QuantMLP":
        plain = down(F.silu(gate(x.float())) * up(x.float()))
        return fq.nn.QuantMLP.from_linears, (gate.bfloat16(), up.bfloat16(), down.bfloat16()), (x,), plain
    gate_up_proj, down_proj = (
        torch.randn(_EXPERTS, 2 * _WIDTH, _HIDDEN) / 32,
        torch.randn(_EXPERTS, _HIDDEN, _WIDTH) / 32,
    )
    weights, indices = torch.rand(len(x), _EXPERTS).topk(2)
    gates, ups = (x.float() @ gate_up_proj.mT).chunk(2, -1)
    by_route = ((F.silu(gates) * ups) @ down_proj.mT)[indices, torch.arange(len(x))[:, None]]
    stock = gate_up_proj.bfloat16(), down_proj.bfloat16()
    return fq.nn.QuantExperts.from_weights, stock, (x, indices, weights), (by_route * weights[..., None]).sum(1)


@torch.no_grad()
def layer(device: str, kind: str, recipe: str) -> str:
    """Packs the weights and runs the layer, on the CPU with the reference and then on the device."""
    build, stock, inputs, unquantized = _layer_case(kind, _input(_TOKENS, _HIDDEN))
    with fq.set_backend("reference"):
        expected = build(*stock, recipe)(*inputs)
    # On normal values E4M3 costs about 3% an operand and E2M1 about 10%; an MLP has six, which add in squares.
    cost = check_close(
        "the reference", expected, unquantized, 0.1 if SCHEMES[recipe].weights.element == "e4m3" else 0.3
    )
    line = f"quantization costs {cost:.1%}"
    if device == "cpu":
        return line
    actual = build(*(copy.deepcopy(part).to(device) for part in stock), recipe)(*(x.to(device) for x in inputs))
    tolerance = _ONE_PRODUCT if kind == "QuantLinear" else _TWO_PRODUCTS
    return f"off by {check_close(kind, actual, expected, tolerance):.1g}; {line}"


def for_device(device: str, has_kernels: bool) -> dict[str, Callable[[], str]]:
    chosen: dict[str, Callable[[], str]] = {}
    if device != "cpu":
        chosen |= {case.name: functools.partial(operator, device, case.name) for case in CASES}
    if has_kernels:
        for kind, table in (("dense", tilings.DENSE), ("grouped", tilings.GROUPED)):
            for tiling in table:
                name = f"{kind} FP8 GEMM, {tiling.weight_rows}×{tiling.tokens} tiles"
                chosen[name] = functools.partial(gemm, device, tiling, kind == "grouped")
    for recipe in SCHEMES:
        for kind in ("QuantLinear", "QuantMLP", "QuantExperts"):
            chosen[f"{kind} in {recipe}"] = functools.partial(layer, device, kind, recipe)
    return chosen
