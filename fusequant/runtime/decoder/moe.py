"""A layer's feed-forward block: a dense MLP, routed experts, or both."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor, nn

from fusequant.kernels.steps import Routing, Steps, Update
from fusequant.runtime.decoder.pieces import between_graphs
from fusequant.runtime.decoder.projector import Projector, mlp_projections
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

    @property
    def is_plain(self) -> bool:
        """Whether `route` does all of it."""
        return self.table is None and self.logit_bias is None

    def __call__(self, x: Tensor, logits: Tensor, input_ids: Tensor | None, steps: Steps) -> tuple[Tensor, Tensor]:
        logits = logits if self.logit_bias is None else logits + self.logit_bias
        if self.table is None:
            return steps.route(logits, self.bias, self.routing, x.dtype)
        return steps.route_by_table(logits, self.table, cast(Tensor, input_ids), self.routing, x.dtype)


def _gemv_mlp(x: Tensor, mlp: QuantMLP, steps: Steps) -> Tensor:
    hidden = steps.project(mlp_projections([mlp], "gate_up", [x]), x.dtype, None, True, mlp.clamp)
    return steps.project(mlp_projections([mlp], "down", hidden), x.dtype)[0]


def _gemv_experts(
    x: Tensor,
    modules: Sequence[QuantMLP | QuantExperts],
    router: Router,
    logits: Tensor,
    input_ids: Tensor | None,
    steps: Steps,
    first: int = 0,
) -> Update:
    """Two launches, for the routing and the shared and routed experts together. The stack starts at expert `first`."""
    gate_up, clamp = mlp_projections(modules, "gate_up", [x] * len(modules)), modules[0].clamp
    if isinstance(modules[0], QuantMLP):
        gate_up[0] = gate_up[0]._replace(next=modules[0].down.part())
    if router.is_plain:
        indices, weights, hidden = steps.route_and_project(gate_up, logits, router.bias, router.routing, clamp, first)
    else:
        indices, weights = router(x, logits, input_ids, steps)
        hidden = steps.project(gate_up, x.dtype, indices, True, clamp)
    *shared, rows = steps.project(mlp_projections(modules, "down", hidden), x.dtype, indices, False, None, True)
    return Update(tuple(shared), rows, weights)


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

    def _gemv_modules(self, x: Tensor, projector: Projector) -> list[QuantMLP | QuantExperts]:
        """All of them, if GEMVs can take them together, or else none."""
        mlp, experts, router, _ = self
        packed = [module for module in (mlp, experts) if isinstance(module, QuantMLP | QuantExperts)]
        if not packed or not isinstance(mlp, QuantMLP | None) or isinstance(experts, HostExperts):
            return []
        is_alike = packed[0].clamp == packed[-1].clamp and (experts is None or experts.alpha is None)
        return packed if is_alike and projector.takes_gemv(x, packed, router.routing.top_k if router else 0) else []

    def _across(
        self, ranks: Ranks, x: Tensor, logits: Tensor | None, input_ids: Tensor | None, projector: Projector
    ) -> Update:
        """With one collective."""
        (mlp, experts, router, _), steps, shard = self, projector.steps, self.shard

        def dense() -> tuple[Tensor, ...]:
            if isinstance(mlp, QuantMLP) and projector.takes_gemv(x, [mlp]):
                return (self._gated(x, _gemv_mlp(x, mlp, steps)),)
            return () if mlp is None else (self._gated(x, mlp.forward(x)),)

        if experts is None or router is None or logits is None or shard is None:
            return Update((ranks.sum(*dense()),))
        if shard.with_tensors and router.is_plain and (packed := self._gemv_modules(x, projector)):
            update = _gemv_experts(x, packed, router, logits, input_ids, steps, shard.first)
            terms = tuple(self._gated(x, each) for each in update.terms)
            within, beside = (terms, ()) if split_of(mlp) else ((), terms)
            total = steps.total(cast(Tensor, update.rows), cast(Tensor, update.row_weights), within)
            return Update((ranks.sum(total), *beside))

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
        (mlp, experts, router, _), steps, packed = self, projector.steps, self._gemv_modules(x, projector)

        def dense() -> tuple[Tensor, ...]:
            return () if mlp is None else (self._gated(x, projector.call(mlp, x)),)

        if experts is None or router is None or logits is None:
            return Update((_gemv_mlp(x, mlp, steps),) if packed and isinstance(mlp, QuantMLP) else dense())
        if isinstance(experts, HostExperts):
            routes = router(x, logits, input_ids, steps)
            return Update(tuple(experts.beside(dense, x, *routes, between_graphs)))
        if packed:
            update = _gemv_experts(x, packed, router, logits, input_ids, steps)
            return update._replace(terms=tuple(self._gated(x, each) for each in update.terms))

        def routed() -> tuple[Tensor, ...]:
            return (experts(x, *router(x, logits, input_ids, steps)),)

        return Update(routed() if mlp is None else sum(projector.together(routed, dense), ()))
