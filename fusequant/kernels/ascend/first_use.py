"""Nothing here has run on an NPU before, so each kernel and torch_npu call is tried on a small input at first use."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels import first_use, forcing, samples
from fusequant.kernels.ascend import operands, routes, weights
from fusequant.kernels.ascend.gemms import GemmBackend, Job, Problem
from fusequant.kernels.formats import Format, Quantized, logical_shape
from fusequant.kernels.options import SwiGLU
from fusequant.kernels.reference import fused
from fusequant.kernels.reference.layers import activated_linear, grouped_linear, linear

_Operator = Callable[..., None]
_ENDS = (5, 5, 19)  # of three experts' rows: one has none, and one spans two tiles
_TOKENS = 20

_faults: first_use.Faults = {}


def failures() -> str | None:
    return first_use.summary(_faults)


def _signature(value: object) -> Hashable:
    """What picks a kernel, or a path through one."""
    if isinstance(value, Tensor):
        return value.dtype, value.stride(-1) == 1
    if isinstance(value, Quantized):
        return value.format, value.swizzled, *map(_signature, value)
    if isinstance(value, tuple) and not isinstance(value, Format):
        return tuple(map(_signature, value))
    return float if isinstance(value, float) else value


def checked(operator: _Operator, twin: _Operator) -> Callable[..., _Operator]:
    """A method with one plan: the operator, or its `twin` in the reference where its kernels can't serve."""

    def run(*arguments: Any) -> None:
        x, key = arguments[0], (twin.__name__, _signature(arguments))
        if isinstance(x, Quantized) and operands.block_shifts(x.format.block, logical_shape(x)) is None:
            forcing.fall_back(f"the Ascend kernels can't read scales for blocks of {x.format.block}")
            return twin(*arguments)
        return (operator if first_use.operator_passes(_faults, key, operator, twin, arguments) else twin)(*arguments)

    return lambda self, *specs: run


def small(problem: Problem) -> Problem:
    """As ragged as the real one."""
    *stack, rows, width = problem.shape
    stack = [len(_ENDS), *stack[1:]] if problem.grouped else stack
    return problem._replace(shape=(*stack, 128 + rows % 128, 128 + width % 128 + 128 * (width % 128 == 0)))


def product_and_reference(
    gemm: GemmBackend, problem: Problem, swiglu: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The GEMM back end on the device, and the reference on the CPU."""
    generator, fmt = torch.Generator().manual_seed(0), problem.activations
    weight = samples.random_weight(problem.weights, problem.shape, problem.with_input_scales, generator)
    x = samples.random_values(generator, _TOKENS, problem.width * (2 if swiglu else 1)).to(problem.dtype)
    bias = None if problem.bias is None else samples.random_values(generator, problem.outputs).to(problem.bias)
    ends = torch.tensor(_ENDS) if problem.grouped else None
    if ends is not None:
        expert_of_row = torch.searchsorted(ends, torch.arange(_ENDS[-1]), right=True)
        expected = grouped_linear(
            (fused.activate(x) if swiglu else x)[: _ENDS[-1]], weight, expert_of_row, fmt, x.dtype
        )
    else:
        expected = activated_linear(x, weight, bias, fmt, None) if swiglu else linear(x, weight, bias, fmt)
    x, held, bias, ends = first_use.copied((x, weight, bias, ends), device)
    if problem.laid_out:
        held = weights.laid_out(held)
        for restored, original in zip(weights.plain(held), weight, strict=True):
            if not torch.equal(restored.cpu().view(torch.uint8), original.view(torch.uint8)):
                raise RuntimeError("a weight does not come back from the cube's layout unchanged")
    tokens = operands.activated(x, SwiGLU()) if swiglu else operands.plain(x)
    return gemm.multiply(Job(problem, tokens, held, bias, ends))[: len(expected)], expected


def gemm_is_sound(gemm: GemmBackend, problem: Problem, swiglu: bool, device: torch.device) -> bool:
    problem, name = small(problem), f"{type(gemm).__name__} for {problem.weights}"

    def agrees() -> bool:
        return first_use.is_close(*product_and_reference(gemm, problem, swiglu, device))

    return first_use.passes(_faults, (gemm, problem, swiglu), name, device, agrees)


def routing_and_reference(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Routes through experts that each multiply by their own number, and through some that name no expert."""
    generator, count = torch.Generator().manual_seed(0), 4
    x, gates = samples.random_values(generator, _TOKENS, 128).to(dtype), torch.rand((_TOKENS, 3), generator=generator)
    indices = torch.randint(-1, count + 1, gates.shape, generator=generator)
    sent = routes.dispatch(x.to(device), indices.to(device), count)
    experts = torch.searchsorted(sent.ends.cpu(), torch.arange(indices.numel()), right=True)
    actual = routes.combine(sent.tokens * (experts + 1)[:, None].to(device, dtype), sent, gates.to(device))
    return actual, x * (gates * (indices + 1) * (indices < count)).sum(1, keepdim=True)


def routing_is_sound(dtype: torch.dtype, device: torch.device) -> bool:
    def agrees() -> bool:
        return first_use.is_close(*routing_and_reference(dtype, device))

    return first_use.passes(_faults, ("routing", dtype), "torch_npu's routing", device, agrees)
