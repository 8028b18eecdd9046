"""Experts that are called as Llama 4's are."""

import torch
from torch import Tensor

from fusequant.runtime.modules.experts import QuantExperts


class QuantBatchedExperts(QuantExperts):
    """Takes [experts × tokens, hidden]: each expert's copy of all tokens, with zeros for those not routed to it."""

    def routed(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `QuantExperts`."""
        rows = hidden_states.reshape(self.num_experts, -1, self.hidden_size)
        experts = torch.arange(self.num_experts, device=rows.device)[:, None]
        # Zeros give zeros, so they go to no expert and cost no product.
        routes = experts.where(rows.any(-1), self.num_experts).view(-1, 1)
        return rows.flatten(0, 1), routes, torch.ones_like(routes, dtype=torch.float32)

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(*self.routed(hidden_states))
