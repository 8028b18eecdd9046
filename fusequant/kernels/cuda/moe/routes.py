"""Plans for the expert path around its GEMMs. `routing` has their kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusequant.kernels import plans
from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.quant import elementwise
from fusequant.kernels.formats import AMAX_FLOORS, Format
from fusequant.kernels.layouts import most_tiles
from fusequant.kernels.plans import TensorSpec


class Routes(NamedTuple):
    """What `routing.sort_routes` writes."""

    route_rows: Tensor
    tiles: Tensor
    row_tokens: Tensor | None = None
    row_experts: Tensor | None = None
    ends: Tensor | None = None


def _integers(like: TensorSpec, *shape: int) -> Callable[[], Tensor]:
    return plans.allocator(like.new(*shape, dtype=torch.int32))


def plan_sort(indices: TensorSpec, count: int, tile_rows: int, inverse: bool) -> Callable[[Tensor], Routes]:
    rows = indices.numel()
    allocators = [_integers(indices, *indices.shape), _integers(indices, 1 + most_tiles(rows, count, tile_rows), 3)]
    allocators += [_integers(indices, size) for size in (rows, rows, count) if inverse]
    kernel = compiler.kernel(("cuda.moe.routing:sort_routes", indices.dtype, inverse), indices.device)

    def sort(indices: Tensor) -> Routes:
        routes = Routes(*[allocate() for allocate in allocators])
        kernel(indices, *routes, count, tile_rows)
        return routes

    return sort


def sort(indices: Tensor, count: int, tile_rows: int, inverse: bool = False) -> Routes:
    return plans.plan_for(plan_sort, indices, count, tile_rows, inverse)(indices)


def plan_tiles(ends: TensorSpec, rows: int, tile_rows: int) -> Callable[[Tensor], Tensor]:
    """The table of tiles for rows that are sorted already. Those past the last end form one more group."""
    empty = _integers(ends, 1 + most_tiles(rows, ends.shape[0] + 1, tile_rows), 3)
    kernel = compiler.kernel(("cuda.moe.routing:cut_tiles",), ends.device)

    def cut(ends: Tensor) -> Tensor:
        tiles = empty()
        kernel(ends, tiles, rows, tile_rows)
        return tiles

    return cut


def plan_dispatch(
    x: TensorSpec, fmt: Format, data: TensorSpec, sf: TensorSpec, interleaved: bool = False
) -> Callable[[Tensor, object, Any], tuple[Tensor, Tensor, None]]:
    """A GEMM's `TokensPlan` that casts each token once, into the rows of all its routes."""
    choices = x.dtype, elementwise.operand(data.dtype, fmt), tilings.DISPATCH, interleaved
    kernel, floor = compiler.kernel(("cuda.moe.routing:dispatch", *choices), x.device), AMAX_FLOORS[fmt.element]
    new_data, new_sf, (_, as_aligned) = plans.allocator(data), plans.allocator(sf), plans.aligned(x)

    def dispatch(x: Tensor, weight: object, routes: Routes) -> tuple[Tensor, Tensor, None]:
        data, sf = new_data(), new_sf()
        kernel(as_aligned(x), routes.route_rows, data, sf, floor)
        return data, sf, None

    return dispatch


def plan_combine(
    rows: TensorSpec, route_rows: TensorSpec, weights: TensorSpec, experts: int = 0
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """With a number of `experts`, the rows are in the order of the routes, and `route_rows` holds their indices."""
    empty = plans.allocator(rows.new(route_rows.shape[0], rows.shape[1]))
    choices = rows.dtype, weights.dtype, tilings.COMBINE, route_rows.dtype if experts else None
    kernel = compiler.kernel(("cuda.moe.routing:combine", *choices), rows.device)

    def combine(rows: Tensor, route_rows: Tensor, weights: Tensor) -> Tensor:
        out = empty()
        kernel(rows, route_rows, weights, out, experts)
        return out

    return combine


def combine(rows: Tensor, route_rows: Tensor, weights: Tensor) -> Tensor:
    return plans.plan_for(plan_combine, rows, route_rows, weights)(rows, route_rows, weights)
