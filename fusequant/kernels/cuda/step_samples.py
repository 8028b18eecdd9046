"""Small inputs for the decoder's steps, which reach the same kernels as a real call and write to nothing of it.

A function named for a step takes a generator and a call's arguments, and gives others like them. Weights stay.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils._pytree import tree_leaves

from fusequant.kernels import first_use
from fusequant.kernels.cuda import sparse_samples
from fusequant.kernels.cuda.gemm.backends.gemv import MOST_TOKENS
from fusequant.kernels.cuda.sparse_samples import TOKENS, like, shuffled, update_like
from fusequant.kernels.formats import Quantized, input_scale_of
from fusequant.kernels.samples import random_values
from fusequant.kernels.steps import (
    PAGE_SIZE,
    Groups,
    Pages,
    Projection,
    Rotary,
    Routing,
    Sinkhorn,
    Span,
    Update,
    Varlen,
)

_Arguments = tuple[Any, ...]
_LENGTHS = 1, 70, 200  # of sequences: less than a page, and more
_SPANS = Span(0, 150, 0, 150, 0), Span(150, 20, 150, 90, 70), Span(170, 30, 240, 40, 45), Span(200, 30, 280, 40, 3)
_WINDOW = 100


def signature(value: Any) -> Hashable:
    """All of an argument that can choose a kernel. The number of tokens is left out."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape[1:]
    if isinstance(value, Quantized):
        return value.format, value.data.shape, input_scale_of(value) is None
    if isinstance(value, Pages | Varlen | Groups):
        return None
    return tuple(map(signature, value)) if isinstance(value, tuple | list) else value


def _gemv_variant(projections: Sequence[Projection], *rest: Any) -> Hashable:
    """One token, several and many take different kernels. Any indices have a row for each."""
    indices = rest[1] if isinstance(rest[0], torch.dtype) and len(rest) > 1 else None
    tokens = len(projections[0].x if indices is None else indices)
    return tokens > 1, tokens > MOST_TOKENS


def key_of(twin: Callable[..., Any], arguments: _Arguments) -> Hashable:
    """Calls with one key share a check."""
    variant = _gemv_variant(*arguments) if twin.__name__.endswith("project") else None
    return signature(arguments), variant, sparse_samples.variant(twin.__name__, arguments)


def device_of(arguments: Any) -> torch.device:
    return arguments.device if isinstance(arguments, Tensor) else device_of(arguments[0])


def _add_norm(generator: Generator, residual: Tensor, update: Update, *rest: Any) -> _Arguments:
    return like(generator, residual), update_like(generator, update), *rest


def _total(generator: Generator, rows: Tensor, row_weights: Tensor, terms: Sequence[Tensor]) -> _Arguments:
    sample = update_like(generator, Update(tuple(terms), rows, row_weights))
    return sample.rows, sample.row_weights, sample.terms


def _route(generator: Generator, logits: Tensor, bias: Tensor | None, routing: Routing, *rest: Any) -> _Arguments:
    """The logits are exact in any dtype, and those that win lie too far apart for a rounding to swap them."""
    ranks = torch.stack([shuffled(generator, logits.shape[1]) for _ in range(TOKENS)])
    bias = None if bias is None else like(generator, bias, len(bias)) / 8
    return (2 - ranks / 16).bfloat16().float(), bias, routing, *rest


def _weigh_streams(generator: Generator, logits: Tensor, bias: Tensor, scales: Tensor, how: Sinkhorn) -> _Arguments:
    return like(generator, logits), like(generator, bias, len(bias)), like(generator, scales, len(scales)), how


def _rope_and_store(
    generator: Generator,
    projected: Sequence[Tensor],
    norms: Sequence[Tensor | None],
    eps: float,
    input_scale: Tensor | None,
    rotary: Rotary,
    positions: Tensor,
    cos_sin_cache: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
) -> _Arguments:
    """It takes many tokens, so that a latent's code which flips to its neighbour counts for little."""
    rows = [like(generator, part, PAGE_SIZE) for part in projected]
    angles = shuffled(generator, PAGE_SIZE), like(generator, cos_sin_cache, PAGE_SIZE)
    slots = shuffled(generator, 2 * PAGE_SIZE)[:PAGE_SIZE], cache.new_zeros(2 * PAGE_SIZE, *cache.shape[1:])
    return rows, norms, eps, input_scale, rotary, *angles, *slots


def _prefill_attention(
    generator: Generator,
    queries: Tensor,
    keys: Tensor,
    common: Tensor | None,
    values: Tensor,
    varlen: Varlen,
    scale: float,
    window: int | None = None,
) -> _Arguments:
    """A prompt, a second turn, an earlier segment of keys, and one that ends after the queries do."""
    last, varlen = _SPANS[-1], Varlen(_SPANS, torch.tensor(_SPANS, dtype=torch.int32, device=queries.device))
    cached = (
        None if rows is None else like(generator, rows, last.first_key + last.keys) for rows in (keys, common, values)
    )
    return like(generator, queries, last.first_query + last.queries), *cached, varlen, scale, window and _WINDOW


def _absorb_queries(generator: Generator, queries: Tensor, *rest: Any) -> _Arguments:
    return like(generator, queries), *rest


def _decode_attention(
    generator: Generator,
    queries: Tensor,
    cache: Tensor,
    pages: Pages,
    scale: float,
    width: int,
    window: int | None = None,
    weight: Tensor | Quantized | None = None,
) -> _Arguments:
    table = shuffled(generator, len(_LENGTHS) * (max(_LENGTHS) // PAGE_SIZE + 1)).view(len(_LENGTHS), -1)
    rows = like(generator, queries, len(_LENGTHS)), like(generator, cache, table.numel() * PAGE_SIZE)
    return *rows, Pages(table, table.new_tensor(_LENGTHS)), scale, width, window and _WINDOW, weight


def _project(
    generator: Generator,
    projections: Sequence[Projection],
    dtype: torch.dtype,
    indices: Tensor | None = None,
    *rest: Any,
) -> _Arguments:
    """As many tokens as the call has, which are few."""
    samples = [each._replace(x=random_values(generator, *each.x.shape).to(each.x.dtype)) for each in projections]
    if indices is not None:
        experts = next(len(each.weight.data) for each in projections if each.routed)
        indices = torch.randint(experts, indices.shape, generator=generator, device=indices.device, dtype=indices.dtype)
    return samples, dtype, indices, *rest


def _of_one_input(generator: Generator, projections: Sequence[Projection]) -> list[Projection]:
    x = like(generator, projections[0].x, len(projections[0].x))
    return [each._replace(x=x) for each in projections]


def _norm_and_project(
    generator: Generator, projections: Sequence[Projection], update: Update, *rest: Any
) -> _Arguments:
    return _of_one_input(generator, projections), update_like(generator, update, len(projections[0].x)), *rest


def _route_and_project(
    generator: Generator, projections: Sequence[Projection], logits: Tensor, *rest: Any
) -> _Arguments:
    own, *rest_of_sample = _route(generator, logits, *rest)
    return _of_one_input(generator, projections), own[torch.arange(len(logits)) % len(own)], *rest_of_sample


_SAMPLERS: Mapping[str, Callable[..., _Arguments]] = {
    "add_norm": _add_norm,
    "total": _total,
    "route": _route,
    "weigh_streams": _weigh_streams,
    "rope_and_store": _rope_and_store,
    "prefill_attention": _prefill_attention,
    "absorb_queries": _absorb_queries,
    "decode_attention": _decode_attention,
    "project": _project,
    "norm_and_project": _norm_and_project,
    "route_and_project": _route_and_project,
    **sparse_samples.SAMPLERS,
}


def _written(projections: Sequence[Projection], indices: Tensor, weights: Tensor, rows: list[Tensor]) -> _Arguments:
    """`route_and_project`'s result, with zeros in the rows of other ranks' routes, which a GEMV leaves unwritten."""
    is_here = indices.view(-1, 1) < len(projections[-1].weight.data)
    return indices, weights, *rows[:-1], rows[-1].where(is_here, 0)


def agrees(step: Callable[..., Any], twin: Callable[..., Any], arguments: _Arguments) -> bool:
    """Whether the step gives what its `twin` in the reference does, on a sample like these arguments."""

    def results(function: Callable[..., Any]) -> list[Tensor]:
        sample = _SAMPLERS[twin.__name__](Generator(device_of(arguments)).manual_seed(0), *arguments)
        written = sample[-1] if twin.__name__ == "rope_and_store" else None
        outcome = sparse_samples.outcome(twin.__name__, sample, function(*sample))
        outcome = _written(sample[0], *outcome) if twin.__name__ == "route_and_project" else outcome
        return [result for result in tree_leaves((outcome, written)) if result is not None]

    tolerance = first_use.TOLERANCE * sparse_samples.leeway(twin.__name__, arguments)
    return all(
        first_use.is_close(ours, theirs, tolerance if theirs.is_floating_point() else 0)
        for ours, theirs in zip(results(step), results(twin), strict=True)
    )
