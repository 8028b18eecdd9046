"""How a function becomes a custom op without slowing its eager calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError


@torch.library.custom_op("fusequant::no_gradient", mutates_args=())
def _no_gradient(grad: Tensor, shape: Sequence[int]) -> Tensor:
    raise FuseQuantError("quantized layers are for inference and have no gradient; call fusequant.dequantize to train")


_no_gradient.register_fake(lambda grad, shape: grad.new_empty(shape))


def refuse_gradient(op: Any) -> None:
    """Fail when a backward pass runs, not when one is traced: torch.compile traces it for any call with autograd on."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shape, ctx.others = inputs[0].shape, len(inputs) - 1

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _no_gradient(grad, ctx.shape), *[None] * ctx.others

    op.register_autograd(backward, setup_context=remember)


def needs_dispatcher(x: Tensor) -> bool:
    """A plain eager call skips torch's dispatcher, whose Python layers take longer than a small kernel."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        return True
    return x.requires_grad and torch.is_grad_enabled()


def define(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `function`, with the argument and result types of `fake`."""
    schema = torch.library.infer_schema(fake, mutates_args=())
    op = torch.library.custom_op(f"fusequant::{name}", function, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


def filling(allocate: Callable[..., list[Tensor]]) -> Callable[[Callable[..., None]], Any]:
    """Make an operator of `fill(outputs, *arguments)`, where `allocate(*arguments)` gives the empty outputs.

    The operator returns the outputs, and takes the caller's own as `out`.
    """

    def decorate(fill: Callable[..., None]) -> Any:
        def run(x: Tensor, *arguments: Any, out: list[Tensor] | None = None) -> list[Tensor]:
            outputs = out or allocate(x, *arguments)
            if x.numel():
                fill(outputs, x, *arguments)
            return outputs

        op = define(fill.__name__, run, allocate)

        def call(x: Tensor, *arguments: Any, out: list[Tensor] | None = None, differentiable: bool = False) -> Any:
            if differentiable or needs_dispatcher(x):
                results = op(x, *arguments)
                return results if out is None else [to.copy_(result) for to, result in zip(out, results, strict=True)]
            if out is not None:
                torch.autograd.graph.increment_version(out)
            return run(x, *arguments, out=out)

        call.op = op  # type: ignore[attr-defined]
        return call

    return decorate


def unit_stride(x: Tensor) -> Tensor:
    """Kernels take any row stride that fits 32 bits, and contiguous rows."""
    strides = x.stride()
    return x if strides[-1] == 1 and strides[0] < 2**31 else x.clone(memory_format=torch.contiguous_format)
