"""How an operator becomes a torch custom op without slowing its eager calls."""

from __future__ import annotations  # torch.compile traces the planners, and can't evaluate these

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels import plans
from fusequant.kernels.plans import TensorSpec

Outputs = Sequence[Tensor]
OutputSpecs = Sequence[TensorSpec]
Fill = Callable[..., None]  # takes the outputs, and then the operator's tensors
Run = Callable[..., Outputs]  # takes the caller's outputs or None, and then the operator's tensors


def _detaching(run: Run) -> Run:
    return lambda out, *tensors: run(out, *[None if tensor is None else tensor.detach() for tensor in tensors])


class Operator:
    """`outputs(*arguments)` describes the results, and `plan_fill(outputs, *arguments)` plans how to write them.

    The arguments are those of `schema`, tensors first, and are checked already. A plain eager call skips torch's
    dispatcher, whose Python layers take longer than a small kernel.
    """

    def __init__(self, schema: str, outputs: Callable[..., OutputSpecs], plan_fill: Callable[..., Fill]) -> None:
        self._outputs, self._plan_fill, self._tensors = outputs, plan_fill, schema.count("Tensor")
        name, parameters = schema.split("(", 1)
        self.op = torch.library.custom_op(
            f"fusequant::{name}", self._dispatched, mutates_args=(), schema=f"({parameters} -> Tensor[]"
        )
        self.op.register_fake(self._fake)

    def _fake(self, *arguments: Any) -> list[Tensor]:
        specs = self._outputs(*(plans.describe(argument, traced=True) for argument in arguments))
        return [arguments[0].new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype) for spec in specs]

    def _dispatched(self, *arguments: object) -> Outputs:
        specs = [plans.spec_of(a) if isinstance(a, Tensor) else plans.describe(a) for a in arguments]
        return plans.cached(self._plan_launches, None, *specs)(None, *arguments[: self._tensors])

    def _plan_launches(self, out: OutputSpecs | None, *arguments: Any) -> Run:
        specs = self._outputs(*arguments) if out is None else out
        if arguments[0].numel() == 0:
            return lambda out, *_: out or [plans.allocator(spec)().zero_() for spec in specs]
        fill = self._plan_fill(specs, *arguments)

        def write(out: Outputs, *tensors: Tensor | None) -> Outputs:
            torch.autograd.graph.increment_version(out)
            fill(out, *tensors)
            return out

        if out is not None:
            return write
        allocators = [plans.allocator(spec) for spec in specs]

        def run(_: None, *tensors: Tensor | None) -> Outputs:
            outputs = [allocate() for allocate in allocators]
            fill(outputs, *tensors)
            return outputs

        return run

    def plan(self, *arguments: Any, out: OutputSpecs | None = None, differentiable: bool = False) -> Run:
        tensors = [tensor for tensor in arguments[: self._tensors] if tensor is not None]
        has_gradient = any([tensor.requires_grad for tensor in tensors])
        in_autograd = differentiable and has_gradient and torch.is_grad_enabled()
        constants = arguments[self._tensors :]

        def through_dispatcher(out: Outputs | None, *tensors: Tensor | None) -> Outputs:
            results = self.op(*tensors, *constants)
            return results if out is None else [to.copy_(result) for to, result in zip(out, results, strict=True)]

        if in_autograd:
            return through_dispatcher
        is_traced = tensors[0].device.type == "meta" or any([spec.offset is None for spec in [*tensors, *(out or ())]])
        run = through_dispatcher if is_traced else self._plan_launches(out, *arguments)
        return _detaching(run) if has_gradient else run

    def _plan_differentiable(self, *arguments: object) -> Run:
        return self.plan(*arguments, differentiable=True)

    def __call__(self, *arguments: object) -> Outputs:
        return plans.plan_for(self._plan_differentiable, *arguments)(None, *arguments[: self._tensors])


def operator(schema: str, outputs: Callable[..., OutputSpecs]) -> Callable[[Callable[..., Fill]], Operator]:
    return functools.partial(Operator, schema, outputs)
