"""A decoder's products: a GEMV for few tokens, and else the modules' own GEMMs."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from fusequant.kernels.cpu import Cpu
from fusequant.kernels.cuda.gemm.backends import gemv
from fusequant.kernels.cuda.specs import MOST_GROUPED_ROUTES
from fusequant.kernels.formats import Quantized
from fusequant.kernels.steps import Projection, Reader, Steps, Update
from fusequant.runtime.distributed.splits import joined
from fusequant.runtime.modules.base import QuantModule
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.linear import QuantLinear, is_plain_linear
from fusequant.runtime.modules.mlp import QuantMLP

GEMV_TOKENS = 2  # from four on, the tiled GEMMs read large weights faster, unless they are experts in Hopper's ring
MOST_GEMV_TOKENS = gemv.MOST_TOKENS  # for small linears, whose launches count most
_LEAST_PLAIN_WEIGHTS = 1 << 25  # as in a head, which our GEMV reads a tenth faster than cuBLAS on an H100
_FEW_CPU_TOKENS = 16
_First = TypeVar("_First")
_Second = TypeVar("_Second")


def _has_gemv(module: nn.Module) -> bool:
    if not isinstance(module, QuantModule) or not gemv.casts_to(module.scheme.activations):
        return False
    return all(weight.shape[-1] % 32 == 0 for weight in module._weights())


def _is_large_and_plain(module: nn.Module, x: Tensor) -> bool:
    if not (isinstance(module, nn.Linear) and is_plain_linear(module) and module.bias is None):
        return False
    weight = module.weight
    is_alike = (weight.dtype, weight.device) == (x.dtype, x.device) and weight.is_contiguous()
    return is_alike and weight.numel() >= _LEAST_PLAIN_WEIGHTS


def _outputs(modules: Sequence[nn.Module]) -> int:
    return sum(module.weight.shape[-2] for module in modules if isinstance(module, QuantLinear))


def _projections(x: Tensor, modules: Sequence[QuantLinear]) -> list[Projection]:
    return [Projection(x, module.weight.part(), module.scheme.activations, module.bias) for module in modules]


def mlp_projections(modules: Sequence[nn.Module], name: str, inputs: Sequence[Tensor]) -> list[Projection]:
    """Of dense and routed MLPs, whose weights have this `name`."""
    return [
        Projection(x, getattr(m, name).part(), m.scheme.activations, getattr(m, f"{name}_bias", None), routed)
        for x, m in zip(inputs, cast("Sequence[QuantModule]", modules), strict=True)
        for routed in [isinstance(m, QuantExperts)]
    ]


def _reader(module: QuantModule) -> Reader:
    weight = module._weights()[0]
    return Reader(weight.format, module.scheme.activations, weight.shape, weight.input_scale)


class _Fed(NamedTuple):
    """What a norm's launch made of its result x: some modules' codes of it, or their whole products."""

    x: Tensor
    codes: dict[nn.Module, Quantized]
    products: dict[nn.Module, Tensor]


class Projector:
    """`uses_gemv` is off where `steps` are the reference's and the modules have kernels.

    With a `side` stream, products that are too small to fill the GPU run side by side.
    """

    def __init__(self, steps: Steps, uses_gemv: bool, side: torch.cuda.Stream | None = None) -> None:
        self.steps, self.uses_gemv, self.side = steps, uses_gemv, side
        self._fed: _Fed | None = None

    def takes_gemv(self, x: Tensor, modules: Sequence[nn.Module], top_k: int = 0) -> bool:
        """Any experts take `top_k` routes of each token."""
        is_small = all(isinstance(module, QuantLinear) for module in modules) and gemv.is_small(_outputs(modules))
        if not self.uses_gemv or not all(map(_has_gemv, modules)):
            return False
        if len(x) <= (MOST_GEMV_TOKENS if is_small else GEMV_TOKENS) and len(x) * top_k <= MOST_GROUPED_ROUTES:
            return True
        if not top_k:
            return is_small and self.steps.projects_many(_projections(x, cast("list[QuantLinear]", modules)), 0, False)
        launches = {name: mlp_projections(modules, name, [x] * len(modules)) for name in ("gate_up", "down")}
        return all(self.steps.projects_many(each, top_k, name == "gate_up") for name, each in launches.items())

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
        """The step's results, and a projector that has any casts or products that it made for the norm's `readers`."""
        linears = [module for module in readers if isinstance(module, QuantLinear)]
        bits = max((module.weight.format.bits for module in linears), default=8)
        is_small = gemv.takes_norm(residual.shape[1], _outputs(linears), bits, update.rows is not None)
        is_alone = len(residual) == 1 and router is None and 0 < len(linears) == len(readers)
        if is_alone and is_small and self.takes_gemv(residual, linears):
            summed, x, products = self.steps.norm_and_project(
                _projections(residual, linears), update, multiplier, *norm
            )
            return summed, x, None, self._with(_Fed(x, {}, dict(zip(linears, products, strict=True))))
        packed = [module for module in readers if isinstance(module, QuantLinear | QuantMLP)]
        arguments = residual, update, multiplier, *norm, router
        summed, x, logits, casts = self.steps.add_norm_for(map(_reader, packed), *arguments)
        codes: dict[nn.Module, Quantized] = {packed[place]: own for place, own in casts.items()}
        return summed, x, logits, self._with(_Fed(x, codes, {})) if casts else self

    def _with(self, fed: _Fed) -> Self:
        own = copy.copy(self)
        own._fed = fed
        return own

    def call(self, module: nn.Module, x: Tensor) -> Tensor:
        fed = self._fed
        return module(fed.codes[module], dtype=x.dtype) if fed and x is fed.x and module in fed.codes else module(x)

    def linears(self, x: Tensor, *modules: nn.Module) -> list[Tensor]:
        packed, fed = [module for module in modules if isinstance(module, QuantLinear)], self._fed
        if fed and x is fed.x and all(module in fed.products for module in modules):
            return [joined(module, fed.products[module]) for module in modules]
        if len(packed) == len(modules) and self.takes_gemv(x, packed):
            return list(map(joined, packed, self.steps.project(_projections(x, packed), x.dtype)))
        if len(modules) == 1:
            if self.uses_gemv and len(x) <= GEMV_TOKENS and _is_large_and_plain(plain := modules[0], x):
                return [joined(plain, *self.steps.project_plain(x, [cast(Tensor, plain.weight)]))]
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
