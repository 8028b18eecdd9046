"""GEMVs: products for few tokens, and the expert path for routes that are too few to be worth a launch that sorts."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels import plans, settings
from fusequant.kernels.backend import ExpertsPlan, RoutedLinearPlan, WeightTensors
from fusequant.kernels.cuda import steps
from fusequant.kernels.cuda.chips import HOPPER
from fusequant.kernels.cuda.gemm.backends import gemv_ring
from fusequant.kernels.cuda.gemm.backends.base import Job, Problem, tensors_of
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.moe.routes import plan_combine
from fusequant.kernels.cuda.specs import MOST_GROUPED_ROUTES, Gemv, GemvPart, GemvTiling, RingTiling, Scoring
from fusequant.kernels.formats import Format, ceil_div, input_scale_of
from fusequant.kernels.plans import TensorSpec
from fusequant.kernels.steps import Projection, Routing, Update

MOST_TOKENS = 8  # the columns of a matrix instruction
_MOST_DENSE_TOKENS = 32  # of a small launch. Each thread block reads them all, which takes 1.3 µs for every eight
_TENSORS = 18  # six for each of up to three products
_NO_SCORES, _NO_NORM = (None, None, None, 0), (*(None,) * 7, 0, 0, 1.0, 0.0)
_GRID_HEIGHT = 65535
_MOST_PREFETCHED = 16 << 20  # bytes, which stay in L2 while the routed experts pass through it
_WAVE = 132  # thread blocks, at one for each of a Hopper's multiprocessors


class _Product(NamedTuple):
    part: GemvPart
    x: TensorSpec
    outputs: int
    experts: int = 0  # if they may take the ring


class _Options(NamedTuple):
    gated: bool = False
    clamp: float | None = None
    indices: TensorSpec | None = None
    settled: bool = False
    scoring: Scoring | None = None
    with_norm: bool = False
    one_kernel: bool = False  # for any number of tokens


def casts_to(fmt: Format | None) -> bool:
    """Whether a GEMV can cast its own token to it."""
    return fmt is None or fmt.bits == 8


def is_small(outputs: int) -> bool:
    """Whether all thread blocks of dense products run at once. Only then do more than two tokens' casts cost little."""
    return outputs <= 2 * _WAVE * 32


def takes_norm(width: int, outputs: int, bits: int, with_rows: bool) -> bool:
    """A thread block must hold the token and its own weights, and all must run at once. Each reads all rows."""
    is_light = bits == 4 and not with_rows and outputs <= _WAVE * 20
    widest = 8192 if is_light else 4096 if outputs <= _WAVE * 32 else 2048
    return is_small(outputs) and width <= widest


def _tiling(products: Sequence[_Product], slots: int, options: _Options) -> GemvTiling:
    """Streaming warps hold 4 KB of weights each, in 80 registers. A small launch's hold as much of K as they can."""
    part, bits = products[-1].part, max(product.part.weights.bits for product in products)
    outputs, blocks = sum(product.outputs for product in products) << options.gated, ceil_div(part.width, 128)
    is_one_down = part.routed and options.settled and slots == 1 and not options.one_kernel
    if is_one_down and 8 < blocks <= 12 and compiler.architecture(products[-1].x.device) == HOPPER:
        # A warp for each block of K. On an H100, that saves a V2-Lite layer 2.4 µs in FP8, and 1 µs in four bits.
        slabs, most_warps, depth, warps_per_sm = 2, blocks, 1, 24 if bits == 8 else 36
    elif part.routed or not is_small(outputs):
        slabs, most_warps, depth, warps_per_sm = 2, 8, min(8 // bits, blocks), 24
    else:
        slabs, most_warps = 2 if options.gated or outputs > _WAVE * 20 else 1, 16 if outputs <= _WAVE * 32 else 8
        most_depth = 4 if options.with_norm else 256 // (most_warps * bits * slabs)
        depth, warps_per_sm = min(most_depth, ceil_div(blocks, most_warps)), 16
    warps = ceil_div(blocks, depth * ceil_div(blocks, depth * most_warps))
    return GemvTiling(warps, slabs, depth, slots, min(warps_per_sm // warps, 16))


def _by_eights(products: Sequence[_Product], gated: bool) -> bool:
    """Whether Hopper casts eight dense tokens at once, where each warp has one block of K.

    That takes so many registers that later launches start late, and so it pays only from five tokens on.
    """
    (_, x, *_), tiling = products[0], _tiling(products, MOST_TOKENS, _Options(gated))
    are_plain = all(not p.routed and not (p.activations and p.activations.is_per_row) for p, *_ in products)
    are_held = tiling.depth == 1 and all(ceil_div(p.width, 128) == tiling.warps for p, *_ in products)
    fits = are_plain and are_held and is_small(sum(product.outputs for product in products) << gated)
    return fits and x.shape[0] > 4 and x.dtype != torch.float32 and compiler.architecture(x.device) == HOPPER


def _ring(products: Sequence[_Product], tokens: int, top_k: int, gated: bool) -> RingTiling | None:
    """For routed experts, after any shared one, if they should take it."""
    last, outputs = products[-1], [product.outputs for product in products]
    work = gemv_ring.Work(tokens, top_k, last.experts, outputs, gated)
    return gemv_ring.tiling([product.part for product in products], work, compiler.architecture(last.x.device))


def _plan(
    products: tuple[_Product, ...], dtype: torch.dtype, options: _Options
) -> tuple[Callable[..., None], list[TensorSpec]]:
    """The launch and its results. It takes six tensors for each product, any indices, and then any further ones."""
    (gated, clamp, indices, *_), (last, x, _, experts) = options, products[-1]
    routes, tokens = (0, x.shape[0]) if indices is None else (indices.numel(), indices.shape[0])
    results = [
        own.new(routes if part.routed else own.shape[0], outputs, dtype=torch.float32 if gated else dtype)
        for part, own, outputs, _ in products
    ]
    by_eights = _by_eights(products, gated)
    most_tokens = 1 if options.with_norm else _MOST_DENSE_TOKENS if by_eights else MOST_TOKENS
    ring = _ring(products, tokens, indices.shape[1], gated) if indices is not None and experts else None
    if not ring and any(not part.routed and own.shape[0] > most_tokens for part, own, *_ in products):
        raise ValueError(f"this GEMV takes {most_tokens} tokens; not {tokens}")
    if routes >= _GRID_HEIGHT:
        return _in_pieces(products, dtype, options), results
    tiling = _tiling(products, 1 if tokens == 1 or options.one_kernel else MOST_TOKENS, options)
    source = "dense" if indices is None else "scored" if options.scoring else "settled" if options.settled else "given"
    parts, index_dtype = tuple(product.part for product in products), torch.int64 if indices is None else indices.dtype
    how = ring or tiling, source, index_dtype, options.scoring, options.with_norm, by_eights
    kernel = compiler.kernel(("cuda.gemm.gemv:gemv", Gemv(parts, x.dtype, dtype, gated, *how)), x.device)

    # With routes, the grid has a row for each, after the rows that the dense products' tiles fill.
    tiles = [ceil_div(product.outputs, 16 if gated else 16 * tiling.slabs) for product in products]
    firsts = [0, *itertools.accumulate(tiles[:-1])]
    grid, dense_rows = (sum(tiles), 1), ceil_div(firsts[-1], tiles[-1])
    if ring:
        grid = max(settings.usable_multiprocessors(x.device), len(parts)), 1
    elif last.routed:
        grid, firsts[-1] = (tiles[-1], dense_rows + routes), dense_rows * tiles[-1]
    groups = dense_rows, int(tokens > 1 and routes <= MOST_GROUPED_ROUTES), x.shape[0] / max(routes, 1)
    choices = *grid, *(*firsts, 0, 0)[1:3], *groups, math.inf if clamp is None else clamp
    absent = (None,) * (_TENSORS - 6 * len(parts))

    def launch(
        tensors: Sequence[Tensor | None],
        indices: Tensor | None,
        scores: Sequence[Tensor | int | None] = _NO_SCORES,
        norm: Sequence[Tensor | float | None] = _NO_NORM,
        later: Sequence[Tensor | None] = (None, None),
    ) -> None:
        kernel(*tensors, *absent, indices, *scores, *norm, *later, *choices)

    return launch, results


def _in_pieces(products: tuple[_Product, ...], dtype: torch.dtype, options: _Options) -> Callable[..., None]:
    """For more routes than a grid has rows, of a product that stands alone."""
    ((part, _, outputs, _),) = products

    def launch(tensors: Sequence[Tensor], indices: Tensor) -> None:
        x, *weight, out = tensors
        by_route = x.repeat_interleave(indices.numel() // len(x), 0), indices.reshape(-1, 1), out
        for rows, routes, results in zip(*(each.split(_GRID_HEIGHT - 1) for each in by_route), strict=True):
            product, own = _Product(part, plans.spec_of(rows), outputs), options._replace(indices=plans.spec_of(routes))
            plans.cached(_plan, (product,), dtype, own)[0]((rows, *weight, results), routes)

    return launch


def _outer(weight: WeightTensors) -> Tensor | None:
    """No weight that a GEMV takes has both tensor scales and input scales."""
    outer = weight[3] if weight[2] is None else weight[2]
    return None if outer is None else outer.view(-1)


def _part(projection: Projection, with_next: bool = False) -> GemvPart:
    _, weight, activations, bias, routed = projection[:5]
    choices = bias is not None, routed, input_scale_of(weight) is not None, with_next
    return GemvPart(weight.format, activations, weight.data.shape[-1] * 8 // weight.format.bits, *choices)


def _product(projection: Projection, is_paired: bool, with_next: bool = False) -> _Product:
    """Only the two launches of a feed-forward block, which are `paired`, take the ring."""
    data = projection.weight.data
    experts = len(data) * (projection.routed and is_paired)
    return _Product(_part(projection, with_next), plans.spec_of(projection.x), data.shape[-2], experts)


def projects_many(projections: Sequence[Projection], top_k: int, gated: bool) -> bool:
    products, tokens = [_product(each, True) for each in projections], len(projections[0].x)
    if projections[-1].routed:
        return _ring(products, tokens, top_k, gated) is not None
    return tokens <= _MOST_DENSE_TOKENS and _by_eights(products, gated)


def _prefetched(projection: Projection) -> list[Tensor]:
    """The bytes of its `next` weight, or nothing."""
    parts = [part.view(torch.uint8).flatten() for part in projection.next or ()]
    return parts if sum(map(len, parts)) <= _MOST_PREFETCHED and not projection.routed else []


def _prepared(
    projections: Sequence[Projection], dtype: torch.dtype, options: _Options
) -> tuple[Callable[..., None], list[Tensor | None], list[Tensor]]:
    """The launch, its products' tensors, and the results among those."""
    later, is_paired = _prefetched(projections[0]), options.gated or options.settled
    projections = [each._replace(x=plans.realigned(each.x)) for each in projections]
    products = tuple(_product(each, is_paired, bool(later) and i == 0) for i, each in enumerate(projections))
    launch, specs = plans.cached(_plan, products, dtype, options)
    results = [projections[0].x.new_empty(spec.shape, dtype=spec.dtype) for spec in specs]
    tensors: list[Tensor | None] = []
    for (x, weight, _, bias, *_), out in zip(projections, results, strict=True):
        data, sf = (part.view(-1, *part.shape[-2:]) for part in weight)
        tensors += x, data, sf, _outer(tensors_of(weight)), None if bias is None else bias.to(dtype), out
    return functools.partial(launch, later=later) if later else launch, tensors, results


def project(
    projections: Sequence[Projection],
    dtype: torch.dtype,
    indices: Tensor | None = None,
    gated: bool = False,
    clamp: float | None = None,
    settled: bool = False,
) -> list[Tensor]:
    options = _Options(gated, clamp, None if indices is None else plans.spec_of(indices), settled)
    launch, tensors, results = _prepared(projections, dtype, options)
    launch(tensors, indices)
    return results


def norm_and_project(
    projections: Sequence[Projection], update: Update, multiplier: float, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, list[Tensor]]:
    residual, (terms, rows, row_weights) = projections[0].x, update
    summed, normed = residual.new_empty(residual.shape), residual.new_empty(residual.shape)
    launch, tensors, results = _prepared(projections, residual.dtype, _Options(with_norm=True))
    # What is absent is never read, so any tensor of its type stands in for it.
    routes = (residual, residual.view(torch.float32)) if row_weights is None else (rows, row_weights)
    counts = 0 if row_weights is None else row_weights.shape[1], len(terms)
    launch(
        tensors,
        None,
        norm=(*routes, *(*terms, residual, residual)[:2], weight, summed, normed, *counts, multiplier, eps),
    )
    return summed, normed, results


def route_and_project(
    projections: Sequence[Projection],
    logits: Tensor,
    bias: Tensor | None,
    routing: Routing,
    clamp: float | None,
    first_expert: int,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    if len(logits) > MOST_TOKENS:  # each thread block would take longer to route them all than a launch does
        dtype, count = projections[0].x.dtype, len(projections[-1].weight.data)
        indices, weights = steps.route_among(logits, bias, routing, dtype, first_expert, count)
        return indices, weights, project(projections, dtype, indices, True, clamp)
    indices, weights = (logits.new_empty((len(logits), routing.top_k), dtype=t) for t in (torch.int64, torch.float32))
    options = _Options(True, clamp, plans.spec_of(indices), scoring=Scoring(routing, logits.shape[1], bias is not None))
    launch, tensors, results = _prepared(projections, projections[0].x.dtype, options)
    launch(tensors, indices, (logits, None if bias is None else bias.float(), weights, first_expert))
    return indices, weights, results


@dataclass(frozen=True)
class Unsorted:
    """Three launches: gate and up with their cast and SwiGLU, down with its cast, and the weighted sum."""

    most_routes: int

    @staticmethod
    def fits(problem: Problem) -> bool:
        return (
            casts_to(problem.activations)
            and problem.source in ("plain", "swiglu")
            and problem.width % 32 == 0
            and problem.dtype != torch.float32
        )

    def plan_routed_linear(self, job: Job, indices: TensorSpec) -> RoutedLinearPlan:
        problem, (x, as_aligned) = job.problem, plans.aligned(job.values)
        part = GemvPart(problem.weights, problem.activations, problem.width, False, True, problem.with_input_scales)
        launch, (rows,) = _plan(
            (_Product(part, x, problem.outputs),), problem.dtype, _Options(indices=indices, one_kernel=True)
        )
        new_rows = plans.allocator(rows)

        def product(x: Tensor, indices: Tensor, weight: WeightTensors) -> Tensor:
            launch((as_aligned(x), *weight[:2], _outer(weight), None, rows := new_rows()), indices)
            return rows

        return product

    def plan_experts(self, first: Job, second: Job, indices: TensorSpec, weights: TensorSpec) -> ExpertsPlan:
        problem, (x, as_aligned) = first.problem, plans.aligned(first.values)
        dtype, options = problem.dtype, _Options(indices=indices, one_kernel=True)
        part, last = (
            GemvPart(
                problem.weights, problem.activations, job.problem.width, False, True, job.problem.with_input_scales
            )
            for job in (first, second)
        )
        gate_up, (hidden,) = _plan(
            (_Product(part, x, problem.outputs),), dtype, options._replace(gated=True, clamp=first.clamp)
        )
        down, (rows,) = _plan((_Product(last, hidden, second.problem.outputs),), dtype, options._replace(settled=True))
        combine = plan_combine(rows, indices, weights, problem.experts)
        new_hidden, new_rows = plans.allocator(hidden), plans.allocator(rows)
        first_stack, second_stack = first.weight_stack(), second.weight_stack()

        def experts(x: Tensor, indices: Tensor, weights: Tensor, first: WeightTensors, second: WeightTensors) -> Tensor:
            hidden, rows = new_hidden(), new_rows()
            gate_up((as_aligned(x), *first_stack(first)[:2], _outer(first), None, hidden), indices)
            down((hidden, *second_stack(second)[:2], _outer(second), None, rows), indices)
            return combine(rows, indices, weights)

        return experts
