"""Pieces that every cast shares: block maximum, scale rule, scale load and store, and encoding."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import Chunks, extern, max_nan, position
from fusequant.kernels.cuda.specs import WHOLE_ROW, Operand, Tiling
from fusequant.kernels.formats import LARGEST, Format
from fusequant.kernels.layouts import PACKED_DTYPES, packed_axis

NAN_BITS = 0x7FC00000
EXPONENT_MASK = 0x7F800000


def bits_of(value: Any) -> Any:
    return T.reinterpret(value, T.int32)


def float_of(bits: Any) -> Any:
    return T.reinterpret(T.cast(bits, T.int32), T.float32)


def is_finite(value: Any) -> Any:
    return (bits_of(value) & EXPONENT_MASK) != EXPONENT_MASK


def format_of(operand: Operand) -> Format:
    if operand.format is None:
        raise ValueError(f"{operand} is not quantized")
    return operand.format


def block_of(fmt: Format, row: Any, column: Any) -> tuple[Any, Any]:
    return row // fmt.block[0], 0 if fmt.block[1] == WHOLE_ROW else column // fmt.block[1]


def scales_per_chunk(fmt: Format | None, chunk: int) -> int:
    """One, unless the scale can change inside a chunk; then one for each value."""
    return chunk if fmt is not None and fmt.block[1] % chunk else 1


@T.macro
def shuffle_reduce(values: Any, first_bit: int, end_bit: int, combine: Callable[[Any, Any], Any]) -> None:
    for bit in T.unroll(first_bit, end_bit):
        for i in T.unroll(values.shape[0]):
            values[i] = combine(values[i], T.shfl_xor(values[i], 1 << bit))


@T.macro
def _gather_by_warp(values: Any, lanes: int, span: int, threads: int, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine over each warp's rows. The result is in shared memory, as [warp, value, group of `span` lanes]."""
    shuffle_reduce(values, lanes.bit_length() - 1, 5, combine)
    thread = T.get_thread_binding()
    by_warp = T.alloc_shared((threads // 32, values.shape[0], lanes // span), values.dtype)
    if thread % 32 < lanes and thread % span == 0:
        for i in T.unroll(values.shape[0]):
            by_warp[thread // 32, i, thread % lanes // span] = values[i]
    T.sync_threads()
    return by_warp


def _across_warps(by_warp: Any, i: Any, group: Any, combine: Callable[[Any, Any], Any]) -> Any:
    return functools.reduce(combine, (by_warp[warp, i, group] for warp in range(int(by_warp.shape[0]))))


@T.macro
def block_reduce(values: Any, tiling: Tiling, block: tuple[int, int], combine: Callable[[Any, Any], Any]) -> None:
    """Combine each of `values` over the threads that share its block, and give all of them the result.

    A block of several rows, or of a whole row, is as high as the thread block.
    """
    lanes = min(tiling.lanes, 32)
    span = lanes if block[1] == WHOLE_ROW else max(block[1] // tiling.chunk, 1)
    shuffle_reduce(values, 0, span.bit_length() - 1, combine)
    if block[0] > 1 or block[1] == WHOLE_ROW:
        by_warp = _gather_by_warp(values, lanes, span, tiling.threads, combine)
        for i in T.unroll(values.shape[0]):
            values[i] = _across_warps(by_warp, i, T.get_thread_binding() % lanes // span, combine)


def add(a: Any, b: Any) -> Any:
    return a + b


@T.macro
def choose_scale(peak: Any, fmt: Format, floor: Any) -> tuple[Any, Any]:
    """A block's scale, and the multiplier for its values. Both are NaN where the block holds NaN or infinity."""
    largest = LARGEST[fmt.element]
    amax = T.max(peak, floor)
    if fmt.scale == "fp32":
        scale, multiplier = amax / T.float32(largest), T.float32(largest) / amax
    else:
        # Subtracting bit patterns divides; the mantissa then only decides whether to round up.
        (largest_bits,) = struct.unpack("i", struct.pack("f", largest))
        scale_bits = (bits_of(amax) + (0x3F800000 + 0x7FFFFF - largest_bits)) & EXPONENT_MASK
        scale, multiplier = float_of(scale_bits), float_of(0x7F000000 - scale_bits)
    finite = is_finite(peak)
    return T.Select(finite, scale, float_of(NAN_BITS)), T.Select(finite, multiplier, float_of(NAN_BITS))


@T.macro
def load_scale(sf: Any, operand: Operand, row: Any, column: Any) -> Any:
    """The scale of the value at (row, column), as FP32."""
    fmt, per_word = format_of(operand), operand.sf_dtype.itemsize
    down, across = block_of(fmt, row, column)
    if operand.sf_dtype not in PACKED_DTYPES:
        scale = sf[down, across]
    else:
        if packed_axis(fmt.block) == -2:
            exponent = (T.int32(sf[down // per_word, across]) >> down % per_word * 8) & 255
        else:
            exponent = (T.int32(sf[down, across // per_word]) >> across % per_word * 8) & 255
        scale = float_of((exponent << 23) | T.Select(T.Or(exponent == 0, exponent == 255), 1 << 22, 0))
    return scale


@T.macro
def load_scales(scales: Any, d: Any, sf: Any, operand: Operand, row: Any, column: Any, width: Any, live: Any) -> None:
    """Fill `scales[d, :]` for the chunk at (row, column), with zeros outside the matrix."""
    for i in T.unroll(scales.shape[1]):
        scales[d, i] = 0.0
        if live and column + i < width:
            scales[d, i] = load_scale(sf, operand, row, column + i)


@T.macro
def _store_exponent(sf: Any, down: Any, across: Any, index: Any, is_last: Any, scale: Any) -> None:
    extern("store_byte", T.address_of(sf[down, across]), index, (bits_of(scale) >> 23) & 255)
    if is_last:
        for unused in T.serial(index + 1, 4):
            extern("store_byte", T.address_of(sf[down, across]), unused, 0)


@T.macro
def store_scale(sf: Any, target: Operand, row: Any, column: Any, rows: Any, width: Any, scale: Any) -> None:
    """Store a block's scale, if (row, column) is the block's first value."""
    fmt = format_of(target)
    down, across = block_of(fmt, row, column)
    if row == down * fmt.block[0] and column == across * fmt.block[1] and row < rows and column < width:
        if target.sf_dtype == torch.float32:
            sf[down, across] = scale
        elif target.sf_dtype == torch.uint8:
            sf[down, across] = T.uint8((bits_of(scale) >> 23) & 255)
        elif packed_axis(fmt.block) == -2:
            _store_exponent(sf, down // 4, across, down % 4, row + fmt.block[0] >= rows, scale)
        else:
            is_last = True if fmt.block[1] == WHOLE_ROW else column + fmt.block[1] >= width
            _store_exponent(sf, down, across // 4, across % 4, is_last, scale)


@T.macro
def scale_columns(
    peaks: Any, multipliers: Any, sf: Any, target: Operand, tiling: Tiling, rows: Any, width: Any, floor: Any
) -> None:
    """Per-channel scales: one thread finishes each column, stores its scale, and shares its multiplier."""
    thread = T.get_thread_binding()
    by_warp = _gather_by_warp(peaks, tiling.lanes, 1, tiling.threads, max_nan)
    shared = T.alloc_shared((tiling.chunk, tiling.lanes), T.float32)
    row, column = position(tiling, 0)
    i, lane = thread // tiling.lanes, thread % tiling.lanes
    if i < tiling.chunk:
        scale, shared[i, lane] = choose_scale(_across_warps(by_warp, i, lane, max_nan), format_of(target), floor)
        store_scale(sf, target, row - i, column + i, rows, width, scale)
    T.sync_threads()
    for j in T.unroll(tiling.chunk):
        multipliers[j] = shared[j, lane]


def _largest(values: Any) -> Any:
    return functools.reduce(max_nan, (values[i] for i in range(int(values.shape[0]))))


@T.macro
def encode(codes: Chunks, scaled: Any, multipliers: Any) -> None:
    """Pack scaled values. Those whose multiplier isn't finite get zero codes."""
    codes.pack(0, scaled)
    if not is_finite(_largest(multipliers)):
        if multipliers.shape[0] == 1:
            codes.clear(0)
        else:
            for i in T.unroll(codes.size):
                scaled[i] = T.Select(is_finite(multipliers[i]), scaled[i], T.float32(0))
            codes.pack(0, scaled)


@T.macro
def quantize_chunk(values: Any, codes: Chunks, tiling: Tiling, fmt: Format, floor: Any) -> Any:
    """Per-token cast of values that are already in registers: fills `codes`, and returns the block's scale."""
    peak = T.alloc_local((1,), T.float32)
    multiplier = T.alloc_local((1,), T.float32)
    peak[0] = 0.0
    for i in T.unroll(tiling.chunk):
        peak[0] = max_nan(peak[0], T.abs(values[i]))
    block_reduce(peak, tiling, fmt.block, max_nan)
    scale, multiplier[0] = choose_scale(peak[0], fmt, floor)
    for i in T.unroll(tiling.chunk):
        values[i] = values[i] * multiplier[0]
    encode(codes, values, multiplier)
    return scale
