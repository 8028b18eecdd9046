"""Casts of a matrix in memory: per token, per block and per channel, from plain or quantized values."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common import scaling
from fusequant.kernels.cuda.common.chunks import Chunks, begin, extern, launch, matrix, max_nan, position, vector
from fusequant.kernels.cuda.common.scaling import EXPONENT_MASK, NAN_BITS, bits_of, float_of, is_finite
from fusequant.kernels.cuda.common.stochastic import round_stochastically
from fusequant.kernels.cuda.specs import WHOLE_ROW, Operand, Tiling

_PREFETCHED_ROWS = 512


@T.macro
def _begin_and_load(
    tile: Chunks, old_scales: Any, x: Any, x_sf: Any, source: Operand, tiling: Tiling, rows: Any, width: Any
) -> None:
    # A small cast is mostly memory latency, which can pass while the previous kernel ends. L2 is always coherent.
    if rows <= _PREFETCHED_ROWS:
        for d in T.unroll(tiling.depth):
            row, column = position(tiling, d)
            tile.prefetch(x, row, column, width, row < rows)
    begin(wait_first=tiling.rows >= 32)  # measured: tall tiles lose a fifth to launches that run far ahead
    for d in T.unroll(tiling.depth):
        row, column = position(tiling, d)
        tile.load(d, x, row, column, width, row < rows)
        if source.format is not None:
            scaling.load_scales(old_scales, d, x_sf, source, row, column, width, row < rows)


@T.macro
def _find_peaks(peaks: Any, tile: Chunks, old_scales: Any, source: Operand, blocks_deep: int, count: int) -> None:
    """This thread's largest magnitudes: `count` for each of its `blocks_deep` blocks."""
    values = T.alloc_local((tile.size,), T.float32)
    for i in T.unroll(blocks_deep * count):
        peaks[i] = 0.0
    if tile.bits == 16:
        # Compared two at a time while packed, only the winners need unpacking.
        winners = Chunks(source.dtype, max(count, 2), True, blocks_deep)
        larger = f"fq::larger_halves<fq::{tile.kind}>"
        for d in T.unroll(blocks_deep):
            winners.clear(d)
        for d in T.unroll(tile.count):
            for i in T.unroll(tile.words):
                winners.registers[d % blocks_deep, i % winners.words] = T.call_pure_extern(
                    "uint32", larger, winners.registers[d % blocks_deep, i % winners.words], tile.registers[d, i]
                )
        for d in T.unroll(blocks_deep):
            winners.unpack(d, values)
            for i in T.unroll(winners.size):
                peaks[d * count + i % count] = max_nan(peaks[d * count + i % count], T.abs(values[i]))
    else:
        for d in T.unroll(tile.count):
            tile.unpack(d, values)
            for i in T.unroll(tile.size):
                slot = d % blocks_deep * count + i % count
                value = values[i] if source.format is None else values[i] * old_scales[d, i % old_scales.shape[1]]
                peaks[slot] = max_nan(peaks[slot], T.abs(value))


def cast(source: Operand, target: Operand, tiling: Tiling, aligned: bool, mode: str) -> Any:
    """Find each block's scale and encode. `mode` is "nearest", "stochastic", "scales" (no codes) or "round_trip"."""
    fmt, chunk, depth = scaling.format_of(target), tiling.chunk, tiling.depth
    old_count, count = scaling.scales_per_chunk(source.format, chunk), scaling.scales_per_chunk(fmt, chunk)
    blocks_deep = depth if fmt.block[0] == 1 and fmt.block[1] != WHOLE_ROW else 1
    requantize = source.format is not None

    @T.prim_func
    def cast(
        x: matrix("x", source.dtype),
        x_sf: matrix("x_sf", source.sf_dtype, any_strides=True),
        data: matrix("data", target.dtype),
        sf: matrix("sf", target.sf_dtype, any_strides=True),
        seed: vector("seed", torch.int64),
        rows: T.int32,
        width: T.int32,
        floor: T.float32,
    ) -> None:
        with launch(tiling, rows, width):
            tile = Chunks(source.dtype, chunk, aligned, depth)
            codes = Chunks(target.dtype, chunk, aligned)
            old_scales = T.alloc_local((depth, old_count), T.float32)
            values = T.alloc_local((chunk,), T.float32)
            peaks = T.alloc_local((blocks_deep * count,), T.float32)
            scale = T.alloc_local((1,), T.float32)
            multipliers = T.alloc_local((count,), T.float32)
            _begin_and_load(tile, old_scales, x, x_sf, source, tiling, rows, width)
            _find_peaks(peaks, tile, old_scales, source, blocks_deep, count)
            if count > 1:
                scaling.scale_columns(peaks, multipliers, sf, target, tiling, rows, width, floor)
            else:
                scaling.block_reduce(peaks, tiling, fmt.block, max_nan)
            if depth > 1:
                tile.keep_packed()

            for d in T.unroll(depth):
                row, column = position(tiling, d)
                if count == 1 and d < blocks_deep:
                    scale[0], multipliers[0] = scaling.choose_scale(peaks[d % blocks_deep], fmt, floor)
                    if mode != "round_trip":
                        scaling.store_scale(sf, target, row, column, rows, width, scale[0])
                if mode != "scales":
                    tile.unpack(d, values)
                    for i in T.unroll(chunk):
                        if not requantize:
                            values[i] = values[i] * multipliers[i % count]
                        elif fmt.block[0] == 1:
                            values[i] = values[i] * (old_scales[d, i % old_count] * multipliers[0])
                        else:
                            values[i] = values[i] * old_scales[d, i % old_count] * multipliers[i % count]
                    if mode == "stochastic":
                        round_stochastically(values, fmt.element, seed, row, column)
                    scaling.encode(codes, values, multipliers)
                    if mode == "round_trip":
                        codes.unpack(0, values)
                        for i in T.unroll(chunk):
                            values[i] = values[i] * scale[0]
                        tile.pack(d, values)
                        tile.store(d, x, row, column, width, row < rows)
                    else:
                        codes.store(0, data, row, column, width, row < rows)

    return cast


def rescale(source: Operand, target: Operand, tiling: Tiling, aligned: bool) -> Any:
    """Apply scales that exist already: encode into a quantized target, or decode a source, which may have none."""
    decoding = target.format is None
    scaled = source if decoding else target
    count = scaling.scales_per_chunk(scaled.format, tiling.chunk)

    @T.prim_func
    def rescale(
        x: matrix("x", source.dtype),
        sf: matrix("sf", scaled.sf_dtype, any_strides=True),
        out: matrix("out", target.dtype),
        rows: T.int32,
        width: T.int32,
    ) -> None:
        with launch(tiling, rows, width):
            tile = Chunks(source.dtype, tiling.chunk, aligned, tiling.depth)
            result = Chunks(target.dtype, tiling.chunk, aligned)
            scales = T.alloc_local((tiling.depth, count), T.float32)
            multipliers = T.alloc_local((count,), T.float32)
            values = T.alloc_local((tiling.chunk,), T.float32)
            _begin_and_load(tile, scales, x, sf, scaled, tiling, rows, width)
            for d in T.unroll(tiling.depth):
                row, column = position(tiling, d)
                tile.unpack(d, values)
                if scaled.format is not None:
                    for i in T.unroll(count):
                        multipliers[i] = scales[d, i] if decoding else T.float32(1) / scales[d, i]
                    for i in T.unroll(tiling.chunk):
                        values[i] = values[i] * multipliers[i % count]
                if decoding:
                    result.pack(0, values)
                else:
                    scaling.encode(result, values, multipliers)
                result.store(0, out, row, column, width, row < rows)

    return rescale


def cast_lossless(source: Operand, target: Operand, tiling: Tiling, aligned: bool) -> Any:
    """E2M1 to E4M3. A value that can't be kept becomes NaN, and sets the int32 at `lost_address` unless that is 0."""
    fmt, chunk, depth = scaling.format_of(target), tiling.chunk, tiling.depth
    blocks_deep = depth if fmt.block[0] == 1 else 1

    @T.prim_func
    def cast_lossless(
        x: matrix("x", source.dtype),
        x_sf: matrix("x_sf", source.sf_dtype, any_strides=True),
        data: matrix("data", target.dtype),
        sf: matrix("sf", target.sf_dtype, any_strides=True),
        rows: T.int32,
        width: T.int32,
        lost_address: T.int64,
    ) -> None:
        with launch(tiling, rows, width):
            tile = Chunks(source.dtype, chunk, aligned, depth)
            codes = Chunks(target.dtype, chunk, aligned)
            old_scales = T.alloc_local((depth, 1), T.float32)
            values = T.alloc_local((chunk,), T.float32)
            peaks = T.alloc_local((blocks_deep,), T.float32)
            multiplier = T.alloc_local((1,), T.float32)
            _begin_and_load(tile, old_scales, x, x_sf, source, tiling, rows, width)
            for d in T.unroll(blocks_deep):
                peaks[d] = 0.0
            for d in T.unroll(depth):
                peaks[d % blocks_deep] = max_nan(peaks[d % blocks_deep], T.abs(old_scales[d, 0]))
            scaling.block_reduce(peaks, tiling, fmt.block, max_nan)

            for d in T.unroll(depth):
                row, column = position(tiling, d)
                finite = is_finite(peaks[d % blocks_deep])
                scale = T.max(float_of(bits_of(peaks[d % blocks_deep]) & EXPONENT_MASK) / 64, float_of(1 << 22))
                if d < blocks_deep:
                    scaling.store_scale(
                        sf, target, row, column, rows, width, T.Select(finite, scale, float_of(NAN_BITS))
                    )
                    multiplier[0] = T.Select(finite, T.float32(1) / scale, float_of(NAN_BITS))
                ratio = old_scales[d, 0] * multiplier[0]
                tile.unpack(d, values)
                if finite and not (ratio >= 2.0**-5 and (bits_of(ratio) & 0x7FFFFF) == 0):
                    for i in T.unroll(chunk):
                        if values[i] != 0 and lost_address != 0:
                            extern("raise_flag", lost_address)
                        values[i] = T.Select(values[i] != 0, float_of(NAN_BITS), values[i])
                for i in T.unroll(chunk):
                    values[i] = values[i] * ratio
                scaling.encode(codes, values, multiplier)
                codes.store(0, data, row, column, width, row < rows)

    return cast_lossless
