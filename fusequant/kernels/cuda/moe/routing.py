"""The expert path around its GEMMs: sort routes by expert, cast tokens into their rows, and sum the results.

A route is one (token, slot) pair. Routes to the same expert get consecutive rows, with no padding. Their order within
an expert varies from run to run, which no result depends on.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common import scaling
from fusequant.kernels.cuda.common.chunks import Chunks, begin, launch, matrix, pinned, position, vector
from fusequant.kernels.cuda.specs import MAX_EXPERTS, Operand, Tiling

_SLOTS_AT_ONCE = 8  # independent loads in flight for each token
_MOST_SORTING_BLOCKS = 64


@T.macro
def _load_rows(rows: Any, route_rows: Any, token: Any, first: Any) -> None:
    tokens, top_k = route_rows.shape
    for i in T.unroll(_SLOTS_AT_ONCE):
        rows[i] = T.if_then_else(token < tokens and first + i < top_k, route_rows[token, first + i], -1)


def _increment(counters: Any, index: Any) -> Any:
    return T.call_extern("int32", "atomicAdd", T.address_of(counters[T.int32(index)]), 1)


@T.macro
def _exclusive_sums(counts: Any, before: Any) -> None:
    """For each of `counts`, its total over the lower threads of a full thread block."""
    thread = T.get_thread_binding()
    by_warp = T.alloc_shared((counts.shape[0], 32), T.int32)
    for i in T.unroll(counts.shape[0]):
        before[i] = counts[i]
        for bit in T.unroll(5):
            lower = T.shfl_up(before[i], 1 << bit)
            before[i] += T.Select(thread % 32 >= 1 << bit, lower, 0)
        if thread % 32 == 31:
            by_warp[i, thread // 32] = before[i]
    T.sync_threads()
    for i in T.unroll(counts.shape[0]):
        before[i] -= counts[i]
        for warp in T.serial(thread // 32):
            before[i] += by_warp[i, warp]


@T.macro
def _count_routes(indices: Any, first: Any, end: Any, experts: Any, counts: Any) -> None:
    chosen, top_k = T.alloc_local((_SLOTS_AT_ONCE,), indices.dtype), indices.shape[1]
    for start in T.serial(first + T.get_thread_binding(), end, MAX_EXPERTS * _SLOTS_AT_ONCE):
        for i in T.unroll(_SLOTS_AT_ONCE):
            route = pinned(start + i * MAX_EXPERTS)
            chosen[i] = -1
            if route < end:
                token = pinned(T.truncdiv(route, top_k))
                chosen[i] = indices[token, pinned(route - token * top_k)]
        for i in T.unroll(_SLOTS_AT_ONCE):
            if chosen[i] >= 0 and chosen[i] < experts:
                T.evaluate(_increment(counts, chosen[i]))
    T.sync_threads()


def sort_routes(index_dtype: torch.dtype, inverse: bool) -> Any:
    """Give each route its row, or -1 if its index names no expert, and cut each expert's rows into GEMM tiles.

    `tiles[0, 0]` is the number of tiles, and `tiles[1 + i]` is tile i's expert, first row and row count. With
    `inverse`, also write each row's token and expert, which are 0 for the rows of no route, and where each expert's
    rows end. Every thread block counts all routes, so that none waits for another, and places its share of them.
    """

    @T.prim_func
    def sort_routes(
        indices: matrix("indices", index_dtype, any_strides=True),
        route_rows: matrix("route_rows", torch.int32),
        tiles: matrix("tiles", torch.int32),
        row_tokens: vector("row_tokens", torch.int32),
        row_experts: vector("row_experts", torch.int32),
        ends: vector("ends", torch.int32),
        experts: T.int32,
        tile_rows: T.int32,
    ) -> None:
        tokens, top_k = indices.shape
        blocks = T.max(T.min(T.ceildiv(tokens * top_k, MAX_EXPERTS), _MOST_SORTING_BLOCKS), 1)
        with T.Kernel(blocks, threads=MAX_EXPERTS) as block:
            thread, routes = T.get_thread_binding(), pinned(tokens * top_k)
            share = pinned(T.truncdiv(routes + blocks - 1, blocks))
            first, end = pinned(T.min(block * share, routes)), pinned(T.min((block + 1) * share, routes))
            next_row = T.alloc_shared((MAX_EXPERTS,), T.int32)
            later = T.alloc_shared((MAX_EXPERTS + 1,), T.int32)  # each expert's routes from `first` on; then all rows
            counts = T.alloc_local((2,), T.int32)  # this thread's expert: rows, tiles
            before = T.alloc_local((2,), T.int32)
            next_row[thread] = 0
            later[thread] = 0
            begin()
            T.sync_threads()
            if block > 0:
                _count_routes(indices, 0, first, experts, next_row)
            _count_routes(indices, first, routes, experts, later)

            counts[0] = next_row[thread] + later[thread]
            counts[1] = T.truncdiv(counts[0] + tile_rows - 1, tile_rows)
            _exclusive_sums(counts, before)
            next_row[thread] += before[0]
            if thread == experts - 1:
                later[MAX_EXPERTS] = before[0] + counts[0]
            if block == 0:
                for i in T.serial(counts[1]):
                    tiles[1 + before[1] + i, 0] = thread
                    tiles[1 + before[1] + i, 1] = before[0] + i * tile_rows
                    tiles[1 + before[1] + i, 2] = T.min(counts[0] - i * tile_rows, tile_rows)
                if inverse:
                    if thread < experts:
                        ends[thread] = before[0] + counts[0]
                if thread == experts - 1:
                    tiles[0, 0] = before[1] + counts[1]
            T.sync_threads()

            for route in T.serial(first + thread, end, MAX_EXPERTS):
                token, slot = T.truncdiv(route, top_k), T.truncmod(route, top_k)
                expert = indices[token, slot]
                if expert >= 0 and expert < experts:
                    row = pinned(_increment(next_row, expert))
                    route_rows[token, slot] = row
                    if inverse:
                        row_tokens[row] = token
                        row_experts[row] = expert
                else:
                    route_rows[token, slot] = -1
                if inverse:
                    if route >= later[MAX_EXPERTS]:
                        row_tokens[route] = 0
                        row_experts[route] = 0

    return sort_routes


def cut_tiles() -> Any:
    """The same table from the experts' `ends`. An end that falls back, or passes `rows`, is held in place."""

    @T.prim_func
    def cut_tiles(
        ends: vector("ends", torch.int32), tiles: matrix("tiles", torch.int32), rows: T.int32, tile_rows: T.int32
    ) -> None:
        with T.Kernel(T.ceildiv(tiles.shape[0], 128), threads=128) as block:
            tile = block * 128 + T.get_thread_binding()
            start = T.alloc_var(T.int32, init=0)
            before = T.alloc_var(T.int32, init=0)
            begin()
            for expert in T.serial(ends.shape[0] + 1):
                end = pinned(T.if_then_else(expert < ends.shape[0], T.min(T.max(ends[expert], start), rows), rows))
                count = pinned(T.truncdiv(end - start + tile_rows - 1, tile_rows))
                if before <= tile and tile < before + count:
                    tiles[1 + tile, 0] = expert
                    tiles[1 + tile, 1] = start + (tile - before) * tile_rows
                    tiles[1 + tile, 2] = T.min(end - start - (tile - before) * tile_rows, tile_rows)
                before += count
                start = end
            if tile == 0:
                tiles[0, 0] = before

    return cut_tiles


@T.macro
def _interleave(words: Any, column: Any) -> Any:
    """Among the four runs of a block, word i of run j becomes word j of run i. Returns where this thread's belong."""
    received = T.alloc_local((1,), T.uint32)
    for step in T.unroll(4):
        bit = 1 + step // 2
        low, upper = step % 2 * (3 - bit), column // 32 // bit % 2 == 1
        received[0] = T.shfl_xor(T.Select(upper, words[0, low], words[0, low + bit]), 2 * bit)
        words[0, low] = T.Select(upper, received[0], words[0, low])
        words[0, low + bit] = T.Select(upper, words[0, low + bit], received[0])
    return pinned(column // 128 * 128 + column // 16 % 2 * 64 + column // 32 % 4 * 16)


def dispatch(dtype: torch.dtype, target: Operand, tiling: Tiling, interleaved: bool = False) -> Any:
    """Cast each token once, and write it to the row of each of its routes. `interleaved` needs whole blocks of 128."""

    @T.prim_func
    def dispatch(
        x: matrix("x", dtype),
        route_rows: matrix("route_rows", torch.int32),
        data: matrix("data", target.dtype),
        sf: matrix("sf", target.sf_dtype, any_strides=True),
        floor: T.float32,
    ) -> None:
        tokens, width = x.shape
        with launch(tiling, tokens, width):
            inputs = Chunks(dtype, tiling.chunk, True)
            codes = Chunks(target.dtype, tiling.chunk, True)
            values = T.alloc_local((tiling.chunk,), T.float32)
            begin()
            token, column = position(tiling, 0)
            inputs.load(0, x, token, column, width, token < tokens)
            inputs.unpack(0, values)
            scale = scaling.quantize_chunk(values, codes, tiling, target.format, floor)
            place = _interleave(codes.registers, column) if interleaved else column
            rows = T.alloc_local((_SLOTS_AT_ONCE,), T.int32)
            for first in T.serial(0, route_rows.shape[1], _SLOTS_AT_ONCE):
                _load_rows(rows, route_rows, token, first)
                for i in T.unroll(_SLOTS_AT_ONCE):
                    if rows[i] >= 0:
                        scaling.store_scale(sf, target, rows[i], column, data.shape[0], width, scale)
                        codes.store(0, data, rows[i], place, width, True)

    return dispatch


@T.macro
def _own_rows(rows: Any, indices: Any, experts: Any, token: Any, first: Any) -> None:
    tokens, top_k = indices.shape
    for i in T.unroll(_SLOTS_AT_ONCE):
        index = T.if_then_else(token < tokens and first + i < top_k, indices[token, first + i], -1)
        rows[i] = T.if_then_else(index >= 0 and index < experts, token * top_k + first + i, -1)


def combine(dtype: torch.dtype, weight_dtype: torch.dtype, tiling: Tiling, index_dtype: torch.dtype | None) -> Any:
    """Sum each token's rows in FP32, in slot order, times their routing weights.

    With an `index_dtype` the rows were never sorted, and `route_rows` holds each route's expert instead.
    """

    @T.prim_func
    def combine(
        y: matrix("y", dtype),
        route_rows: matrix("route_rows", index_dtype or torch.int32, any_strides=True),
        weights: matrix("weights", weight_dtype, any_strides=True),
        out: matrix("out", dtype),
        experts: T.int32,
    ) -> None:
        tokens, width = out.shape
        with launch(tiling, tokens, width):
            chunks = Chunks(dtype, tiling.chunk, True, _SLOTS_AT_ONCE)
            rows = T.alloc_local((_SLOTS_AT_ONCE,), T.int32)
            factors = T.alloc_local((_SLOTS_AT_ONCE,), T.float32)
            values = T.alloc_local((tiling.chunk,), T.float32)
            total = T.alloc_local((tiling.chunk,), T.float32)
            begin()
            token, column = position(tiling, 0)
            for j in T.unroll(tiling.chunk):
                total[j] = 0.0
            for first in T.serial(0, route_rows.shape[1], _SLOTS_AT_ONCE):
                if index_dtype is None:
                    _load_rows(rows, route_rows, token, first)
                else:
                    _own_rows(rows, route_rows, experts, token, first)
                for i in T.unroll(_SLOTS_AT_ONCE):
                    chunks.load(i, y, T.max(rows[i], 0), column, width, rows[i] >= 0)
                    factors[i] = T.if_then_else(rows[i] >= 0, T.float32(weights[token, first + i]), T.float32(0))
                for i in T.unroll(_SLOTS_AT_ONCE):
                    chunks.unpack(i, values)
                    for j in T.unroll(tiling.chunk):
                        total[j] += values[j] * factors[i]
            chunks.pack(0, total)
            chunks.store(0, out, token, column, width, token < tokens)

    return combine
