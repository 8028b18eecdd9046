"""A decoder's products: a GEMV for very few tokens, and else the modules' own GEMMs."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from fusequant.kernels.cpu import Cpu
from fusequant.kernels.cuda.gemm.backends.gemv import casts_to
from fusequant.kernels.formats import Quantized
from fusequant.kernels.steps import Projection, Reader, Steps, Update
from fusequant.runtime.distributed.splits import joined
from fusequant.runtime.modules.base import QuantModule
from fusequant.runtime.modules.linear import QuantLinear, is_plain_linear
from fusequant.runtime.modules.mlp import QuantMLP

GEMV_TOKENS = 2
MOST_GEMV_TOKENS = 2
_FEW_CPU_TOKENS = 16
_First = TypeVar("_First")
_Second = TypeVar("_Second")


def _has_gemv(module: nn.Module) -> bool:
    if not isinstance(module, QuantModule) or any(weight.shape[-1] % 32 for weight in module._weights()):
        return False
    return casts_to(module.scheme.activations)


def _reader(module: QuantModule) -> Reader:
    weight = module._weights()[0]
    return Reader(weight.format, module.scheme.activations, weight.shape, weight.input_scale)


class _Fed(NamedTuple):
    """These modules take their codes in place of x."""

    x: Tensor
    codes: dict[nn.Module, Quantized]


class Projector:
    """`uses_gemv` is off where `steps` are the reference's and the modules have kernels.

    With a `side` stream, products that are too small to fill the GPU run side by side.
    """

    def __init__(self, steps: Steps, uses_gemv: bool, side: torch.cuda.Stream | None = None) -> None:
        self.steps, self.uses_gemv, self.side = steps, uses_gemv, side
        self._fed: _Fed | None = None

    def takes_gemv(self, x: Tensor, modules: Sequence[nn.Module]) -> bool:
        return self.uses_gemv and len(x) <= GEMV_TOKENS and all(map(_has_gemv, modules))

    def together(self, first: Callable[[], _First], second: Callable[[], _Second]) -> tuple[_First, _Second]:
        if self.side is None:
            return first(), second()
        self.side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.side):
                later = second()
            return first(), later
        finally:  # a capture can't end, even in an error, before its streams have joined
            torch.cuda.current_stream().wait_stream(self.side)

    def add_norm(
        self,
        residual: Tensor,
        update: Update,
        multiplier: float,
        norm: tuple[Tensor, float],
        readers: Sequence[nn.Module],
        router: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, Self]:
        """The step's results, and a projector that gives the norm's `readers` any casts that the step also made."""
        packed = [module for module in readers if isinstance(module, QuantLinear | QuantMLP)]
        arguments = residual, update, multiplier, *norm, router
        summed, x, logits, casts = self.steps.add_norm_for(map(_reader, packed), *arguments)
        if not casts:
            return summed, x, logits, self
        fed = copy.copy(self)
        fed._fed = _Fed(x, {packed[place]: codes for place, codes in casts.items()})
        return summed, x, logits, fed

    def call(self, module: nn.Module, x: Tensor) -> Tensor:
        fed = self._fed
        return module(fed.codes[module], dtype=x.dtype) if fed and x is fed.x and module in fed.codes else module(x)

    def linears(self, x: Tensor, *modules: nn.Module) -> list[Tensor]:
        packed = [module for module in modules if isinstance(module, QuantLinear)]
        if len(packed) == len(modules) and self.takes_gemv(x, packed):
            projections = [Projection(x, m.weight.part(), m.scheme.activations, m.bias) for m in packed]
            return list(map(joined, packed, self.steps.project(projections, x.dtype)))
        if len(modules) == 1:
            return [self.call(modules[0], x)]
        first, others = self.together(
            lambda: self.call(modules[0], x), lambda: [self.call(module, x) for module in modules[1:]]
        )
        return [first, *others]


class CpuProjector(Projector):
    """Its modules' kernels serve any token count. For few tokens they also read an unquantized head faster."""

    steps: Cpu

    def linears(self, x: Tensor, *modules: nn.Module) -> list[Tensor]:
        return [
            joined(m, self.steps.product(x, m.weight, m.bias, None, x.dtype))
            if isinstance(m, nn.Linear) and is_plain_linear(m) and len(x) <= _FEW_CPU_TOKENS
            else m(x)
            for m in modules
        ]
