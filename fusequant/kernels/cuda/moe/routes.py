"""Launchers for the expert path around its GEMMs."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.cuda.quant import elementwise
from fusequant.kernels.formats import AMAX_FLOORS, Quantized
from fusequant.kernels.replay import scratch


class Routes(NamedTuple):
    """What `programs.routing.sort_routes` writes."""

    route_rows: Tensor
    tiles: Tensor
    row_tokens: Tensor | None
    row_experts: Tensor | None
    ends: Tensor | None


def most_tiles(rows: int, groups: int, tile_rows: int) -> int:
    """The most tiles that any split of the rows into groups can need."""
    return min(rows, (rows + min(rows, groups) * (tile_rows - 1)) // tile_rows)


def _integers(like: Tensor, *shape: int) -> Tensor:
    return scratch(like.new_empty(shape, dtype=torch.int32))


def sort(indices: Tensor, count: int, tile_rows: int, inverse: bool = False) -> Routes:
    rows = indices.numel()
    routes = Routes(
        _integers(indices, *indices.shape),
        _integers(indices, 1 + most_tiles(rows, count, tile_rows), 3),
        _integers(indices, rows) if inverse else None,
        _integers(indices, rows) if inverse else None,
        _integers(indices, count) if inverse else None,
    )
    launch(("cuda.moe.routing:sort_routes", indices.dtype, inverse), indices, *routes, count, tile_rows)
    return routes


def tiles_of(ends: Tensor, rows: int, tile_rows: int) -> Tensor:
    """The table of tiles for rows that are sorted already. Those past the last end form one more group."""
    tiles = _integers(ends, 1 + most_tiles(rows, len(ends) + 1, tile_rows), 3)
    launch(("cuda.moe.routing:cut_tiles",), ends, tiles, rows, tile_rows)
    return tiles


def dispatch(x: Tensor, route_rows: Tensor, out: Quantized, arranged: bool = False) -> None:
    choices = x.dtype, elementwise.operand(out.data.dtype, out.format), tilings.DISPATCH, arranged
    floor = AMAX_FLOORS[out.format.element]
    launch(("cuda.moe.routing:dispatch", *choices), elementwise.realigned(x), route_rows, *out, floor)


def combine(rows: Tensor, route_rows: Tensor, weights: Tensor, experts: int = 0) -> Tensor:
    """With a number of `experts`, the rows are in the order of the routes, and `route_rows` holds their indices."""
    out = scratch(rows.new_empty((route_rows.shape[0], rows.shape[1])))
    choices = rows.dtype, weights.dtype, tilings.COMBINE, route_rows.dtype if experts else None
    launch(("cuda.moe.routing:combine", *choices), rows, route_rows, weights, out, experts)
    return out
