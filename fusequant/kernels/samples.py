"""Small inputs that reach the same kernels as a real call. They draw on a generator of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels import layouts, reference
from fusequant.kernels.cuda.gemm.engines.base import Engine, Job, Problem
from fusequant.kernels.cuda.gemm.engines.unsorted import Unsorted
from fusequant.kernels.cuda.layers import sort_for
from fusequant.kernels.cuda.moe.routes import combine, most_tiles
from fusequant.kernels.formats import FLOAT_DTYPES, Format, Quantized, Weight, logical_shape
from fusequant.kernels.options import Norm, Prologue, SwiGLU
from fusequant.kernels.reference import activations, casts, fused, scales
from fusequant.kernels.reference.layers import activated_linear, grouped_linear

_Pair = tuple[Tensor, Tensor]
_ROWS = 512  # whole blocks of every height, and whole packed words of their scales
_TOKENS, _OUTPUTS, _EXPERTS = 150, 256, 3


def random_values(generator: torch.Generator, *shape: int) -> Tensor:
    """Neighbouring blocks differ in size, so that a scale from the wrong one shows."""
    sizes = torch.randn((*shape[:-1], shape[-1] // 16 + 1), generator=generator, device=generator.device).exp2()
    values = torch.randn(shape, generator=generator, device=generator.device)
    return values * sizes.repeat_interleave(16, -1)[..., : shape[-1]]


def arguments_like(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A copy of an operator's arguments with their first rows alone, and with random values in its plain matrices."""
    rows, width = logical_shape(arguments[0])
    kept, generator = min(rows, _ROWS), torch.Generator(arguments[0][0].device).manual_seed(0)

    def top(tensor: Tensor, count: int) -> Tensor:
        part = tensor[:count]
        return torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=part.device).copy_(part)

    def scales_like(sf: Tensor, fmt: Format, swizzled: bool = False) -> Tensor:
        if not swizzled:
            return top(sf, layouts.scale_shape(fmt.block, kept, width, sf.dtype)[0])
        ends = next(part for part in arguments if isinstance(part, Prologue)).expert_ends
        return top(sf, 128 * most_tiles(kept, 1 if ends is None else len(ends) + 1, 128))

    def like(value: Any) -> Any:
        if isinstance(value, Quantized):
            sf, tensor_scale = scales_like(value.sf, value.format, value.swizzled), value.tensor_scale
            tensor_scale = None if tensor_scale is None else top(tensor_scale, kept)
            return Quantized(top(value.data, kept), sf, value.format, tensor_scale, value.swizzled)
        if isinstance(value, SwiGLU):
            return value._replace(row_weights=like(value.row_weights), clamp_counts=like(value.clamp_counts))
        if isinstance(value, Norm):
            return value._replace(residual=like(value.residual), summed=like(value.summed))
        if not isinstance(value, Tensor):
            return value
        if value.ndim == 2 and len(value) != rows:
            return scales_like(value, next(part for part in arguments if isinstance(part, Format)))
        copy = top(value, max(kept, 4))  # a seed or a set of counts stays whole
        return copy.copy_(random_values(generator, *copy.shape)) if copy.dtype in FLOAT_DTYPES else copy

    return tuple(map(like, arguments))


def random_weight(problem: Problem, generator: torch.Generator) -> Quantized:
    values = random_values(generator, *problem.shape) / problem.width**0.5
    if problem.weights.scale != "e4m3":
        return casts.quantize(values, problem.weights)
    tensor_scale = scales.tensor_scale_for(values.abs().amax((-2, -1)))
    data, sf = casts.quantize(values, problem.weights, tensor_scale[..., None, None])
    return Weight.of(data, sf, tensor_scale, 64 * tensor_scale if problem.with_input_scales else None, problem.weights)


def _codes(x: Tensor, fmt: Format, swizzled: bool) -> Quantized:
    cast = casts.quantize(x, fmt)
    if not swizzled:
        return cast
    shape = layouts.swizzled_shape(fmt, most_tiles(len(x), 1, 128), x.shape[1])
    sf = x.new_empty(shape, dtype=layouts.swizzled_dtype(fmt))
    activations.swizzle(cast.sf, fmt, x.shape[1], sf)
    return Quantized(cast.data, sf, fmt, cast.tensor_scale, True)


def _dense_results(engine: Engine, problem: Problem, generator: torch.Generator) -> _Pair:
    outputs = min(problem.outputs, _OUTPUTS + problem.outputs % 128)
    problem = problem._replace(shape=(*problem.shape[:-2], outputs, problem.width))
    weight, fmt = random_weight(problem, generator), problem.activations
    bias = random_values(generator, problem.columns).to(problem.dtype) if problem.with_bias else None
    x: Any = random_values(generator, _TOKENS, problem.width * (2 if problem.source == "swiglu" else 1)).to(
        problem.dtype
    )
    if problem.source == "swiglu":
        expected = activated_linear(x, weight, bias, fmt, None)
    elif problem.source == "plain" or fmt is None:
        expected = reference.linear(x, weight, bias, fmt)
    else:
        x = _codes(x, fmt, problem.source == "swizzled")
        expected = reference.linear_of_codes(x, weight, bias, problem.dtype)
    return engine.multiply(Job(problem, x, weight, bias)), expected


def _grouped_results(engine: Engine, problems: Sequence[Problem], generator: torch.Generator) -> list[_Pair]:
    """Each step against the reference on that step's own input, so that a flipped code doesn't reach the next."""
    first, second = (problem._replace(shape=(_EXPERTS, *problem.shape[1:]), experts=_EXPERTS) for problem in problems)
    x, fmt = random_values(generator, _TOKENS, first.width).to(first.dtype), first.activations
    weights, indices = (random_values(generator, _TOKENS, _EXPERTS) / 8).sigmoid().topk(2)
    gate_up, down = random_weight(first, generator), random_weight(second, generator)
    if isinstance(engine, Unsorted):
        actual = engine.experts(Job(first, x, gate_up), Job(second, x, down), indices, weights)
        return [(actual, reference.experts(x, indices, weights, gate_up, down, fmt, None))]
    sorted_routes = sort_for(engine, first, indices)
    hidden = engine.multiply(Job(first, x, gate_up, routes=sorted_routes))
    rows = engine.multiply(Job(second, hidden, down, routes=sorted_routes))
    row_of, experts = sorted_routes.route_rows.long(), indices.flatten()
    hidden, by_route = hidden[row_of.flatten()], rows[row_of]

    def expected(values: Tensor, weight: Quantized) -> Tensor:
        expert_of_row, order = experts.sort()
        return grouped_linear(values[order], weight, expert_of_row, fmt, x.dtype)[order.argsort()]

    return [
        (hidden, expected(x.repeat_interleave(2, 0), gate_up)),
        (by_route.flatten(0, 1), expected(fused.activate(hidden), down)),
        (combine(rows, sorted_routes.route_rows, weights), (by_route * weights[..., None]).sum(1).to(x.dtype)),
    ]


def results_of(engine: Engine, problems: Sequence[Problem], device: torch.device) -> list[_Pair]:
    """What the engine and the reference make of a few tokens. The widths stay, since they choose among producers."""
    generator = torch.Generator(device).manual_seed(0)
    if problems[0].experts:
        return _grouped_results(engine, problems, generator)
    return [_dense_results(engine, problems[0], generator)]
