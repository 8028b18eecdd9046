"""One rank's share of a layer's routed experts.

Every rank sees every token and routes it alike. Each computes the routes to its own experts, and one all-reduce adds
the results. Nothing here reads a tensor on the host.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.runtime.base import QuantModule
from fusequant.runtime.ranks import Ranks

_ATTRIBUTE = "_fusequant_share"


@dataclass(frozen=True)
class Share:
    ranks: Ranks
    total: int  # the experts of all ranks

    @property
    def count(self) -> int:
        return self.total // self.ranks.count

    @property
    def first(self) -> int:
        return self.ranks.rank * self.count

    def __str__(self) -> str:
        last = self.first + self.count - 1
        return f"rank {self.ranks.rank} of {self.ranks.count}, with experts {self.first} to {last} of {self.total}"


def share_of(experts: nn.Module) -> Share | None:
    return vars(experts).get(_ATTRIBUTE)


def any_share(model: nn.Module) -> Share | None:
    return next(filter(None, map(share_of, model.modules())), None)


def _own_routes(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> tuple[Tensor, ...]:
    share: Share = getattr(experts, _ATTRIBUTE)
    index = top_k_index - share.first
    if isinstance(experts, QuantModule):  # it skips an index that names no expert
        return hidden_states, index, top_k_weights
    # transformers skips the index one past the last, except in its oldest eager code.
    elsewhere = 0 if experts.config._experts_implementation in (None, "eager") else share.count
    own = (index >= 0) & (index < share.count)
    return hidden_states, index.where(own, elsewhere), top_k_weights.where(own, 0)


def _before(experts: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return _own_routes(experts, *arguments, **named), {}


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, ranks: Ranks) -> Tensor:
        return ranks.reduce(part.to(torch.float32, copy=True).contiguous()).to(part.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise FuseQuantError("experts that are shared out over ranks have no gradient")


def _after(experts: nn.Module, arguments: Any, part: Tensor) -> Tensor:
    return _Sum.apply(part, getattr(experts, _ATTRIBUTE).ranks)


def hold_share(experts: nn.Module, share: Share) -> None:
    """Make a module that holds only this share take routes to all experts, and give the sum over all ranks."""
    setattr(experts, _ATTRIBUTE, share)
    if _before not in experts._forward_pre_hooks.values():
        experts.register_forward_pre_hook(_before, with_kwargs=True)
        experts.register_forward_hook(_after, prepend=True)
