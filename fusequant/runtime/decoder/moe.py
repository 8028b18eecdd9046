"""A layer's feed-forward block: a dense MLP, routed experts, or both."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor, nn

from fusequant.kernels.steps import Projection, Routing, Steps, Update
from fusequant.runtime.decoder.pieces import between_graphs
from fusequant.runtime.decoder.projector import Projector
from fusequant.runtime.distributed.expert_shard import ExpertShard, shard_of
from fusequant.runtime.distributed.ranks import Ranks
from fusequant.runtime.distributed.splits import split_of
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.host_experts import HostExperts
from fusequant.runtime.modules.mlp import QuantMLP


class Router(NamedTuple):
    """With a `table`, a token's id names its experts, and the scores only weigh them."""

    weight: Tensor
    bias: Tensor | None
    routing: Routing
    table: Tensor | None = None
    logit_bias: Tensor | None = None  # counts in the weights too, where `bias` counts only in the choice

    def __call__(self, x: Tensor, logits: Tensor, input_ids: Tensor | None, steps: Steps) -> tuple[Tensor, Tensor]:
        logits = logits if self.logit_bias is None else logits + self.logit_bias
        if self.table is None:
            return steps.route(logits, self.bias, self.routing, x.dtype)
        return steps.route_by_table(logits, self.table, cast(Tensor, input_ids), self.routing, x.dtype)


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
    def dense_modules(self) -> Sequence[nn.Module]:
        """Those that can take the norm's own cast. Experts cast after routing, as they gather their rows."""
        return () if self.mlp is None or self.ranks else (self.mlp,)

    @property
    def shard(self) -> ExpertShard | None:
        return None if self.experts is None else shard_of(self.experts)

    @property
    def ranks(self) -> Ranks | None:
        return part.ranks if (part := self.shard or split_of(self.mlp)) else None

    def _gated(self, x: Tensor, shared: Tensor) -> Tensor:
        return shared if self.mlp_gate is None else self.mlp_gate(x).sigmoid() * shared

    def _across(
        self, ranks: Ranks, x: Tensor, logits: Tensor | None, input_ids: Tensor | None, projector: Projector
    ) -> Update:
        """With one collective. The experts stay out of the MLP's GEMV, which would leave the rows of other ranks'
        routes unwritten. Their own sum skips those."""
        (mlp, experts, router, _), steps, shard = self, projector.steps, self.shard

        def dense() -> tuple[Tensor, ...]:
            if isinstance(mlp, QuantMLP) and projector.takes_gemv(x, [mlp]):
                return (self._gated(x, *_gemv_mlps(x, [mlp], None, steps)),)
            return () if mlp is None else (self._gated(x, mlp.forward(x)),)

        if experts is None or router is None or logits is None or shard is None:
            return Update((ranks.sum(*dense()),))

        def routed() -> Tensor:
            indices, weights = router(x, logits, input_ids, steps)
            if shard.with_tensors:
                return experts.forward(x, indices - shard.first, weights)
            return experts(x, indices, weights)  # its hooks add up all ranks' routes, unrounded

        own, shared = (routed(), ()) if mlp is None else projector.together(routed, dense)
        if split_of(mlp):
            return Update((ranks.sum(own, *shared),))
        return Update((ranks.sum(own) if shard.with_tensors else own, *shared))

    def __call__(self, x: Tensor, logits: Tensor | None, input_ids: Tensor | None, projector: Projector) -> Update:
        if ranks := self.ranks:
            return self._across(ranks, x, logits, input_ids, projector)
        (mlp, experts, router, _), steps = self, projector.steps
        packed = [module for module in (mlp, experts) if isinstance(module, QuantMLP | QuantExperts)]
        is_gemv = isinstance(mlp, QuantMLP | None) and projector.takes_gemv(x, packed)
        is_gemv = is_gemv and packed[0].clamp == packed[-1].clamp and (experts is None or experts.alpha is None)

        def dense() -> tuple[Tensor, ...]:
            return () if mlp is None else (self._gated(x, projector.call(mlp, x)),)

        if experts is None or router is None or logits is None:
            return Update(tuple(_gemv_mlps(x, packed, None, steps)) if is_gemv else dense())
        if isinstance(experts, HostExperts):
            routes = router(x, logits, input_ids, steps)
            return Update(tuple(experts.beside(dense, x, *routes, between_graphs)))
        if is_gemv:
            indices, weights = router(x, logits, input_ids, steps)
            *shared, rows = _gemv_mlps(x, packed, indices, steps)
            return Update(tuple(self._gated(x, each) for each in shared), rows, weights)

        def routed() -> tuple[Tensor, ...]:
            return (experts(x, *router(x, logits, input_ids, steps)),)

        return Update(routed() if mlp is None else sum(projector.together(routed, dense), ()))
