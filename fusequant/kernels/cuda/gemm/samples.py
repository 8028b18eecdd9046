"""What a GEMM back end and the reference make of a small input, for first-use checks and `fusequant doctor`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusequant.kernels import layouts, samples
from fusequant.kernels.backend import Matrix
from fusequant.kernels.cuda.backend import Gemm, as_routed, plan_by_route, plan_sort
from fusequant.kernels.cuda.gemm.backends.base import (
    Gated,
    GemmBackend,
    Job,
    Problem,
    multiply,
    plan_pair,
    tensors_of,
)
from fusequant.kernels.cuda.gemm.backends.gemv import Unsorted
from fusequant.kernels.cuda.moe.routes import combine
from fusequant.kernels.formats import Format, Quantized
from fusequant.kernels.layouts import most_tiles
from fusequant.kernels.plans import describe, spec_of
from fusequant.kernels.reference import activations, casts, fused
from fusequant.kernels.reference import layers as reference
from fusequant.kernels.samples import random_values

_Pair = tuple[Tensor, Tensor]
_TOKENS, _OUTPUTS, _EXPERTS = 150, 256, 3


def random_weight(problem: Problem, generator: torch.Generator) -> Quantized:
    return samples.random_weight(problem.weights, problem.shape, problem.with_input_scales, generator)


def _codes(x: Tensor, fmt: Format, swizzled: bool) -> Quantized:
    cast = casts.quantize(x, fmt)
    if not swizzled:
        return cast
    shape = layouts.swizzled_shape(fmt, most_tiles(len(x), 1, 128), x.shape[1])
    sf = x.new_empty(shape, dtype=layouts.swizzled_dtype(fmt))
    activations.swizzle(cast.sf, fmt, x.shape[1], sf)
    return Quantized(cast.data, sf, fmt, cast.tensor_scale, True)


def _dense_results(gemm: GemmBackend, problem: Problem, generator: torch.Generator) -> _Pair:
    outputs = min(problem.outputs, _OUTPUTS + problem.outputs % 128)
    problem = problem._replace(shape=(*problem.shape[:-2], outputs, problem.width))
    weight, fmt = random_weight(problem, generator), problem.activations
    bias = random_values(generator, problem.columns).to(problem.dtype) if problem.with_bias else None
    x = random_values(generator, _TOKENS, problem.width * (2 if problem.source == "swiglu" else 1)).to(problem.dtype)
    tokens: Matrix = x
    if problem.source == "swiglu":
        expected = reference.activated_linear(x, weight, bias, fmt, None)
    elif problem.source == "plain" or fmt is None:
        expected = reference.linear(x, weight, bias, fmt)
    else:
        tokens = _codes(x, fmt, problem.source == "swizzled")
        expected = reference.linear_of_codes(tokens, weight, bias, problem.dtype)
    return multiply(gemm, problem, tokens, weight, bias), expected


def _routed_results(gemm: Gemm, problem: Problem, generator: torch.Generator) -> _Pair:
    problem = problem._replace(shape=(_EXPERTS, *problem.shape[1:]), experts=_EXPERTS)
    x, weight = random_values(generator, _TOKENS, problem.width).to(problem.dtype), random_weight(problem, generator)
    indices = random_values(generator, _TOKENS, _EXPERTS).topk(2).indices
    plan = plan_by_route(gemm, Job(problem, spec_of(x), indices.numel()), spec_of(indices))
    return plan(x, indices, tensors_of(weight)), reference.routed_linear(x, indices, weight, problem.activations)


def _grouped_results(gemm: Gemm, problems: Sequence[Problem], generator: torch.Generator) -> list[_Pair]:
    """Each step against the reference on that step's own input, so that a flipped code doesn't reach the next."""
    first, second = (problem._replace(shape=(_EXPERTS, *problem.shape[1:]), experts=_EXPERTS) for problem in problems)
    x, fmt = random_values(generator, _TOKENS, first.width).to(first.dtype), first.activations
    weights, indices = (random_values(generator, _TOKENS, _EXPERTS) / 8).sigmoid().topk(2)
    gate_up, down = random_weight(first, generator), random_weight(second, generator)
    if isinstance(gemm, Unsorted):
        jobs = (Job(problem, spec_of(x), indices.numel()) for problem in (first, second))
        plan = gemm.plan_experts(next(jobs), next(jobs), spec_of(indices), spec_of(weights))
        actual = plan(x, indices, weights, tensors_of(gate_up), tensors_of(down))
        return [(actual, reference.experts(x, indices, weights, gate_up, down, fmt, None))]
    sorted_routes = plan_sort(gemm, first, spec_of(indices))(indices)
    tokens = x if first.source == "plain" or fmt is None else _codes(x, fmt, False)
    tokens, fused_pairs = as_routed(tokens, sorted_routes), []
    hidden = multiply(gemm, first, tokens, gate_up, None, sorted_routes)
    rows = multiply(gemm, second, hidden, down, None, sorted_routes)
    if isinstance(gemm, Gated) and gemm.fuses(first):
        pair = plan_pair(gemm, Job(first, describe(tokens), len(rows)), Job(second, spec_of(hidden), len(rows)))
        fused_pairs.append((pair(tokens, tensors_of(gate_up), tensors_of(down), sorted_routes), rows))
    row_of, experts = sorted_routes.route_rows.long(), indices.flatten()
    hidden, by_route = hidden[row_of.flatten()], rows[row_of]

    def expected(values: Tensor, weight: Quantized) -> Tensor:
        expert_of_row, order = experts.sort()
        return reference.grouped_linear(values[order], weight, expert_of_row, fmt, x.dtype)[order.argsort()]

    return [
        (hidden, expected(x.repeat_interleave(2, 0), gate_up)),
        (by_route.flatten(0, 1), expected(fused.activate(hidden), down)),
        (combine(rows, sorted_routes.route_rows, weights), (by_route * weights[..., None]).sum(1).to(x.dtype)),
        *fused_pairs,
    ]


def results_of(gemm: Gemm, problems: Sequence[Problem], device: torch.device) -> list[_Pair]:
    """Pairs of results. The widths stay, since they choose among activation quantizers."""
    generator = torch.Generator(device).manual_seed(0)
    if problems[0].experts and len(problems) == 1:
        return [_routed_results(gemm, problems[0], generator)]
    if problems[0].experts or isinstance(gemm, Unsorted):
        return _grouped_results(gemm, problems, generator)
    return [_dense_results(gemm, problems[0], generator)]
