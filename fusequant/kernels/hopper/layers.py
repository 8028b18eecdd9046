"""FP8 linear, MLP and expert layers. Each has the signature of its twin in `reference.layers`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fusequant.kernels import settings
from fusequant.kernels.cuda import elementwise
from fusequant.kernels.cuda import tilings as elementwise_tilings
from fusequant.kernels.cuda.compiler import Program, launch, prepare
from fusequant.kernels.formats import AMAX_FLOORS, Format, Quantized, ceil_div
from fusequant.kernels.hopper import cublas, tilings
from fusequant.kernels.hopper.tilings import GemmTiling
from fusequant.kernels.options import SwiGLU
from fusequant.kernels.replay import scratch

_FLOOR = AMAX_FLOORS["e4m3"]
_FP8 = torch.float8_e4m3fn


def gemm_program(tiling: GemmTiling, dtype: torch.dtype, grouped: bool, with_bias: bool) -> Program:
    return "cuda.programs.gemm.fp8:fp8_gemm", tiling, dtype, grouped, with_bias


def _prepare_gemms(dtype: torch.dtype, grouped: bool, with_bias: bool) -> None:
    """Compile every tiling at once, so that no later token count meets the compiler."""
    prepare([gemm_program(t, dtype, grouped, with_bias) for t in (tilings.GROUPED if grouped else tilings.DENSE)])


def gemm(
    x: Quantized, weight: Quantized, bias: Tensor | None, tiles: Tensor | None, tiling: GemmTiling, out: Tensor
) -> None:
    """out = x @ weight.T + bias. With `tiles`, which must be cut for `tiling`, each tile's rows use its expert."""
    data, sf = weight
    outputs, width = data.shape[-2:]
    tokens, columns = out.shape
    parts = columns // outputs
    token_tiles = ceil_div(tokens, tiling.tokens) if tiles is None else tiles.shape[0] - 1
    slots = settings.usable_multiprocessors(out.device) * tiling.blocks_per_sm
    blocks = min(slots, token_tiles * parts * ceil_div(outputs, tiling.weight_rows))
    if data.ndim != 3:
        data, sf = data.view(-1, outputs, width), sf.view(-1, *sf.shape[-2:])
    program = gemm_program(tiling, out.dtype, tiles is not None, bias is not None)
    launch(program, *x, data, sf, bias, tiles, out, parts, blocks)


def _empty_activations(like: Tensor, fmt: Format, rows: int, width: int) -> Quantized:
    """Column-major scales make each stage's copy contiguous."""
    sf = torch.empty_strided((rows, ceil_div(width, 128)), (1, rows), dtype=torch.float32, device=like.device)
    return Quantized(scratch(like.new_empty((rows, width), dtype=_FP8)), scratch(sf), fmt)


def _cast(x: Tensor, out: Quantized) -> None:
    elementwise.cast(elementwise.realigned(x), out.format, _FLOOR, *out)


def _swiglu_cast(x: Tensor, out: Quantized, clamp: float | None) -> None:
    elementwise.swiglu(x, SwiGLU(clamp), out, _FLOOR)


def _dense(
    x: Tensor, prologue: Callable[[Tensor, Quantized], None], weight: Quantized, bias: Tensor | None, fmt: Format
) -> Tensor:
    """The product of the weight with what `prologue` makes of x."""
    tokens, width = x.shape[0], weight.data.shape[-1]
    multiprocessors = settings.usable_multiprocessors(x.device)
    _prepare_gemms(x.dtype, False, bias is not None)
    if x.is_cuda and cublas.is_faster(tokens, weight, bias, x.dtype, multiprocessors):
        # The extra rows are never written, and reach only rows of the result that are cut off.
        padded = _empty_activations(x, fmt, ceil_div(tokens, cublas.ROW_ALIGNMENT) * cublas.ROW_ALIGNMENT, width)
        prologue(x, Quantized(padded.data[:tokens], padded.sf[:tokens], fmt))
        return cublas.gemm(padded, weight)[:tokens]
    cast, columns = _empty_activations(x, fmt, tokens, width), weight.data.numel() // width
    prologue(x, cast)
    out = scratch(x.new_empty(tokens, columns))
    tiling = tilings.dense_tiling(tokens, columns, multiprocessors)
    gemm(cast, weight, None if bias is None else bias.to(x.dtype), None, tiling, out)
    return out


def linear(x: Tensor, weight: Quantized, bias: Tensor | None, activations: Format) -> Tensor:
    return _dense(x, _cast, weight, bias, activations)


def mlp(
    x: Tensor,
    gate_up: Quantized,
    gate_up_bias: Tensor | None,
    down: Quantized,
    down_bias: Tensor | None,
    activations: Format,
    clamp: float | None,
) -> Tensor:
    hidden = linear(x, gate_up, gate_up_bias, activations)
    return _dense(hidden, functools.partial(_swiglu_cast, clamp=clamp), down, down_bias, activations)


def sort_routes(indices: Tensor, count: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """The row of each route, and the table of tiles, with room for the most that any routing can need."""
    routes = indices.numel()
    most_tiles = min(routes, (routes + min(routes, count) * (tile_rows - 1)) // tile_rows)
    route_rows = scratch(indices.new_empty(indices.shape, dtype=torch.int32))
    tiles = scratch(indices.new_empty((1 + most_tiles, 3), dtype=torch.int32))
    launch(("cuda.programs.routing:sort_routes", indices.dtype), indices, route_rows, tiles, count, tile_rows)
    return route_rows, tiles


def dispatch(x: Tensor, route_rows: Tensor, fmt: Format) -> Quantized:
    out = _empty_activations(x, fmt, route_rows.numel(), x.shape[1])
    program = "cuda.programs.routing:dispatch", x.dtype, elementwise.operand(_FP8, fmt), elementwise_tilings.DISPATCH
    launch(program, elementwise.realigned(x), route_rows, *out, _FLOOR)
    return out


def combine(rows: Tensor, route_rows: Tensor, weights: Tensor) -> Tensor:
    out = scratch(rows.new_empty((route_rows.shape[0], rows.shape[1])))
    program = "cuda.programs.routing:combine", rows.dtype, weights.dtype, elementwise_tilings.COMBINE
    launch(program, rows, route_rows, weights, out)
    return out


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    activations: Format,
    clamp: float | None,
) -> Tensor:
    count, hidden_size, width = down.data.shape
    routes = indices.numel()
    _prepare_gemms(x.dtype, True, False)
    tiling = tilings.grouped_tiling(routes, count)
    route_rows, tiles = sort_routes(indices, count, tiling.tokens)
    hidden = scratch(x.new_empty((routes, 2 * width)))
    gemm(dispatch(x, route_rows, activations), gate_up, None, tiles, tiling, hidden)
    activated, rows = _empty_activations(x, activations, routes, width), scratch(x.new_empty(routes, hidden_size))
    _swiglu_cast(hidden, activated, clamp)
    gemm(activated, down, None, tiles, tiling, rows)
    return combine(rows, route_rows, weights)
