"""A decoder's products: in one launch for very few tokens, and else through the layers themselves."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusequant.kernels.reference.steps import route_weights, scores_of
from fusequant.kernels.steps import Projection, Routing, Update
from fusequant.runtime.modules.base import QuantModule
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.mlp import QuantMLP

THIN_TOKENS = 2


class Router(NamedTuple):
    """With a `table`, a token's id names its experts, and the scores only weigh them."""

    weight: Tensor
    bias: Tensor | None
    routing: Routing
    table: Tensor | None = None


class FeedForward(NamedTuple):
    """A dense MLP, routed experts, or both."""

    mlp: nn.Module | None
    experts: QuantExperts | None = None
    router: Router | None = None


def _is_thin(modules: Sequence[Any], x: Tensor) -> bool:
    def fits(module: Any) -> bool:
        if not isinstance(module, QuantModule) or any(weight.shape[-1] % 32 for weight in module._weights()):
            return False
        return module.scheme.activations is None or module.scheme.activations.element == "e4m3"

    return len(x) <= THIN_TOKENS and all(map(fits, modules))


@contextlib.contextmanager
def _beside(stream: torch.Stream) -> Iterator[None]:
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # type: ignore[arg-type]
        yield


class Projector:
    """`steps` is a back end's. With a `side` stream, products that are too small to fill the GPU run side by side."""

    def __init__(self, steps: Any, side: torch.Stream | None = None) -> None:
        self.steps, self.side = steps, side

    def _together(self, first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
        if self.side is None:
            return first(), second()
        with _beside(self.side):
            later = second()
        earlier = first()
        torch.cuda.current_stream().wait_stream(self.side)
        return earlier, later

    def linears(self, x: Tensor, *modules: Any) -> list[Tensor]:
        if _is_thin(modules, x):
            projections = [Projection(x, m.weight.part(), m.scheme.activations, m.bias) for m in modules]
            return self.steps.project(projections, x.dtype)
        if len(modules) == 1:
            return [modules[0](x)]
        first, others = self._together(lambda: modules[0](x), lambda: [module(x) for module in modules[1:]])
        return [first, *others]

    def _thin_mlps(self, x: Tensor, modules: Sequence[Any], indices: Tensor | None) -> list[Tensor]:
        def projections(name: str, inputs: Sequence[Tensor]) -> list[Projection]:
            return [
                Projection(x, getattr(m, name).part(), m.scheme.activations, getattr(m, f"{name}_bias", None), routed)
                for x, m in zip(inputs, modules, strict=True)
                for routed in [isinstance(m, QuantExperts)]
            ]

        hidden = self.steps.project(
            projections("gate_up", [x] * len(modules)), x.dtype, indices, True, modules[0].clamp
        )
        return self.steps.project(projections("down", hidden), x.dtype, indices)

    def feed_forward(self, x: Tensor, block: FeedForward, logits: Any, tokens: Tensor) -> Update:
        mlp, experts, router = block
        modules: list[Any] = [module for module in (mlp, experts) if module is not None]
        is_thin = isinstance(mlp, QuantMLP | None) and _is_thin(modules, x) and modules[0].clamp == modules[-1].clamp
        if experts is None or router is None:
            return Update(tuple(self._thin_mlps(x, modules, None)) if is_thin else (modules[0](x),))

        def routes() -> tuple[Tensor, Tensor]:
            if router.table is None:
                return self.steps.route(logits, router.bias, router.routing, x.dtype)
            indices, scores = router.table[tokens.flatten()].long(), scores_of(logits, router.routing, x.dtype)
            return indices, route_weights(scores, indices, router.routing, x.dtype)

        if is_thin:
            indices, weights = routes()
            *shared, rows = self._thin_mlps(x, modules, indices)
            return Update(tuple(shared), rows, weights)
        if mlp is None:
            return Update((experts(x, *routes()),))
        return Update(self._together(lambda: experts(x, *routes()), lambda: mlp(x)))
