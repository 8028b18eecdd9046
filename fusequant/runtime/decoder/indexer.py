"""DeepSeek's indexer, which scores every key cheaply so that attention reads only the best."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_MOST_SCORES = 1 << 26


def query_slices(count: int, scores_a_query: int) -> Iterator[slice]:
    """A prompt's queries in pieces whose scores stay small."""
    step = max(1, _MOST_SCORES // scores_a_query)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def best_keys(queries: Tensor, head_weights: Tensor, keys: Tensor, allowed: Tensor, count: int) -> Tensor:
    """For [batch, tokens, heads, width] and [batch, keys, width]: each token's choice in order, after a -1 for each
    that it lacks."""
    products = (queries.flatten(1, 2).float() @ keys.float().mT).relu_().unflatten(1, queries.shape[1:3])
    scores = (head_weights.float()[..., None, :] @ products)[..., 0, :].where(allowed, -math.inf)
    best, indices = scores.topk(min(count, keys.shape[1]), sorted=False)
    return indices.masked_fill_(best == -math.inf, -1).sort()[0]


def as_mask(chosen: Tensor, keys: int) -> Tensor:
    return chosen.new_zeros((*chosen.shape[:-1], 1 + keys), dtype=torch.bool).scatter_(-1, chosen + 1, True)[..., 1:]


def chosen_rows(rows: Tensor, chosen: Tensor) -> Tensor:
    """Of [batch, keys, width], for one token a sequence."""
    return rows.gather(1, chosen.clamp(min=0).mT.expand(-1, -1, rows.shape[2]))
