"""A layer's feed-forward block: a dense MLP, routed experts, or both."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fusequant.kernels.reference.steps import route_weights, scores_of
from fusequant.kernels.steps import Projection, Routing, Steps, Update
from fusequant.runtime.decoder.projector import Projector
from fusequant.runtime.distributed.expert_shard import ExpertShard, shard_of
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.mlp import QuantMLP


class Router(NamedTuple):
    """With a `table`, a token's id names its experts, and the scores only weigh them."""

    weight: Tensor
    bias: Tensor | None
    routing: Routing
    table: Tensor | None = None

    def __call__(self, x: Tensor, logits: Tensor, input_ids: Tensor | None, steps: Steps) -> tuple[Tensor, Tensor]:
        if self.table is None:
            return steps.route(logits, self.bias, self.routing, x.dtype)
        indices, scores = self.table[input_ids].long(), scores_of(logits, self.routing, x.dtype)
        return indices, route_weights(scores, indices, self.routing, x.dtype)


def _gemv_mlps(
    x: Tensor, modules: Sequence[QuantMLP | QuantExperts], indices: Tensor | None, steps: Steps
) -> list[Tensor]:
    """Two launches, for shared and routed experts together."""

    def projections(name: str, inputs: Sequence[Tensor]) -> list[Projection]:
        return [
            Projection(x, getattr(m, name).part(), m.scheme.activations, getattr(m, f"{name}_bias", None), routed)
            for x, m in zip(inputs, modules, strict=True)
            for routed in [isinstance(m, QuantExperts)]
        ]

    hidden = steps.project(projections("gate_up", [x] * len(modules)), x.dtype, indices, True, modules[0].clamp)
    return steps.project(projections("down", hidden), x.dtype, indices)


class FeedForward(NamedTuple):
    mlp: nn.Module | None
    experts: QuantExperts | None = None
    router: Router | None = None
    mlp_gate: nn.Module | None = None  # its sigmoid weighs the shared expert

    @property
    def router_weight(self) -> Tensor | None:
        return None if self.router is None else self.router.weight

    @property
    def shard(self) -> ExpertShard | None:
        """Its module then adds up all ranks' results, which a GEMV would pass by."""
        return None if self.experts is None else shard_of(self.experts)

    def __call__(self, x: Tensor, logits: Tensor | None, input_ids: Tensor | None, projector: Projector) -> Update:
        (mlp, experts, router, gate), steps = self, projector.steps
        packed = [module for module in (mlp, experts) if isinstance(module, QuantMLP | QuantExperts)]
        is_gemv = isinstance(mlp, QuantMLP | None) and projector.takes_gemv(x, packed)
        is_gemv = is_gemv and packed[0].clamp == packed[-1].clamp and not self.shard

        def gated(shared: Tensor) -> Tensor:
            return shared if gate is None else gate(x).sigmoid() * shared

        def dense() -> tuple[Tensor, ...]:
            return () if mlp is None else (gated(mlp(x)),)

        if experts is None or router is None or logits is None:
            return Update(tuple(_gemv_mlps(x, packed, None, steps)) if is_gemv else dense())
        if is_gemv:
            indices, weights = router(x, logits, input_ids, steps)
            *shared, rows = _gemv_mlps(x, packed, indices, steps)
            return Update(tuple(map(gated, shared)), rows, weights)

        def routed() -> tuple[Tensor, ...]:
            return (experts(x, *router(x, logits, input_ids, steps)),)

        return Update(routed() if mlp is None else sum(projector.together(routed, dense), ()))
