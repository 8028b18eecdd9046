"""Sorting tokens by expert, and summing their results."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels import npu

MOST_EXPERTS = 10239  # torch_npu's limit, less the one that takes the stray routes


class Routes(NamedTuple):
    """`tokens` has a row for each route. Those that name no expert come after the last of `ends`."""

    tokens: Tensor
    row_of_route: Tensor
    ends: Tensor
    is_routed: Tensor


def dispatch(x: Tensor, indices: Tensor, count: int) -> Routes:
    is_routed = (indices >= 0) & (indices < count)
    tokens, row_of_route, counts, _ = npu.runtime().npu_moe_init_routing_v2(
        x.contiguous(),
        indices.where(is_routed, count).int().contiguous(),
        active_num=indices.numel(),
        expert_num=count + 1,
        expert_tokens_num_type=1,  # a count for each expert
        expert_tokens_num_flag=True,
        active_expert_range=[0, count + 1],
        quant_mode=-1,
    )
    return Routes(tokens, row_of_route, counts[:count].cumsum(0), is_routed)


def combine(rows: Tensor, routes: Routes, weights: Tensor) -> Tensor:
    """Overwrites the stray routes' rows, which no GEMM wrote and which may hold NaN."""
    rows.masked_fill_((torch.arange(len(rows), device=rows.device) >= routes.ends[-1])[:, None], 0)
    weights = weights.float().where(routes.is_routed, 0.0)
    return npu.runtime().npu_moe_token_unpermute(rows, routes.row_of_route, probs=weights)
