"""Block scales, step for step as `reference.scales` finds them. A thread holds a chunk of 16 values of a row."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Float64, Int32

from fusequant.kernels.cuda.quant.cute import conversions
from fusequant.kernels.cuda.quant.cute.ptx import bits, from_bits, real, select
from fusequant.kernels.formats import AMAX_FLOORS, LARGEST, LEAST_TENSOR_SCALE, Format

CHUNK = 16
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


class Block(NamedTuple):
    """A chunk's codes, and the scale of the block that it lies in."""

    codes: list[Any]
    scale_byte: Any


def larger(a: Any, b: Any) -> Any:
    return real("max.NaN", a, b)


def _across_lanes(value: Any, lanes: int, combine: Callable[[Any, Any], Any]) -> Any:
    for bit in range(lanes.bit_length() - 1):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, 1 << bit))
    return value


@cute.jit
def _from_each_warp(value: Any) -> Any:
    """Lane i gets warp i's value, or zero."""
    thread, kind = cute.arch.thread_idx()[0], type(value)
    by_warp = cute.make_tensor(cute.arch.alloc_smem(kind, 32), 32)
    if thread % 32 == 0:
        by_warp[thread // 32] = value
    cute.arch.sync_threads()
    value = kind(0)
    if thread % 32 * 32 < cute.arch.block_dim()[0]:
        value = by_warp[thread % 32]
    return value


@cute.jit
def inverse_rms(squares: Any, width: Any, eps: Any) -> Any:
    """From each thread's FP64 sum of squares. One warp does the long division, to spare the others' issue slots."""
    result = cute.make_tensor(cute.arch.alloc_smem(Float32, 1), 1)
    by_warp = _from_each_warp(_across_lanes(squares, 32, operator.add))
    if cute.arch.thread_idx()[0] < 32:
        mean = Float32(_across_lanes(by_warp, 32, operator.add) / Float64(width))
        factor = real("div.rn", 1.0, real("sqrt.rn", real("add.rn", mean, eps)))
        if cute.arch.thread_idx()[0] == 0:
            result[0] = factor
    cute.arch.sync_threads()
    return result[0]


def row_max(magnitude: Any) -> Any:
    """As integers, magnitudes keep their order, and NaN is the largest."""
    in_warp = cute.arch.warp_redux_sync(bits(magnitude) & 0x7FFFFFFF, "max")
    return from_bits(cute.arch.warp_redux_sync(_from_each_warp(in_warp), "max"))


def block_max(kind: str, words: Sequence[Any], fmt: Format, arch: str) -> Any:
    largest = functools.reduce(functools.partial(conversions.larger_magnitudes, kind, arch=arch), words)
    amax = functools.reduce(larger, (real("abs", value) for value in conversions.decode(kind, [largest], arch)))
    return _across_lanes(amax, fmt.block[1] // CHUNK, larger)


def tensor_scale_for(amax: Any) -> Any:
    return larger(real("div.rn", amax, LARGEST["e4m3"] * LARGEST["e2m1"]), LEAST_TENSOR_SCALE)


def _divided(value: Any, constant: float) -> Any:
    """One correction rounds a finite value's quotient as a division would, in a third of the instructions."""
    estimate = real("mul.rn", value, 1 / constant)
    return real("fma.rn", real("fma.rn", estimate, -constant, value), 1 / constant, estimate)


def _is_finite(value: Any) -> Any:
    return bits(value) & 0x7FFFFFFF < _INFINITY


def scale_value(byte: Any, fmt: Format, arch: str) -> Any:
    if fmt.scale == "e4m3":
        return conversions.decode_e4m3(byte, arch)[0]
    # 2^-127 is a subnormal, and it and NaN both need the top mantissa bit.
    return from_bits(byte << 23 | select((byte + 1) & 254 == 0, 1 << 22, 0))


@cute.jit
def _saturate(held: Any, needed: Any, arch: cutlass.Constexpr) -> None:
    if needed:
        for i in cutlass.range_constexpr(CHUNK):
            held[i] = conversions.saturate_e2m1(held[i], arch)


def _saturated(values: Sequence[Any], needed: Any, arch: str) -> list[Any]:
    held = cute.make_rmem_tensor(CHUNK, Float32)
    for i, value in enumerate(values):
        held[i] = value
    _saturate(held, needed, arch)
    return [held[i] for i in range(CHUNK)]


def quantize(values: Sequence[Any], amax: Any, fmt: Format, tensor_scale: Any, arch: str) -> Block:
    largest = LARGEST[fmt.element]
    if fmt.scale == "e4m3":
        wanted = real("div.rn", _divided(amax, largest), tensor_scale)
        byte = select(_is_finite(amax), conversions.encode_e4m3([wanted, *[Float32(0)] * 3], arch), 0x7F)
        multiplier = real("div.rn", real("div.rn", 1.0, tensor_scale), scale_value(byte, fmt, arch))
    else:
        # The exponent of amax / largest, rounded up, is a difference of their bits.
        offset = 0x3F800000 + 0x007FFFFF - int.from_bytes(struct.pack("<f", largest), "little")
        byte = select(_is_finite(amax), (bits(larger(amax, AMAX_FLOORS[fmt.element])) + offset) >> 23, 255)
        multiplier = from_bits(select(_is_finite(amax), (254 - byte) << 23, _NAN))
    scaled = [real("mul.rn", value, multiplier) for value in values]
    if fmt.element == "e2m1" and not conversions.has_e2m1_instructions(arch):
        # Only a subnormal or saturated E4M3 scale lets a value reach 7, so saturating is left to a rare branch.
        scaled = _saturated(scaled, real("mul.rn", amax, multiplier) >= 7, arch) if fmt.scale == "e4m3" else scaled
        codes = [conversions.encode_e2m1_below_7(scaled[i : i + 8]) for i in (0, 8)]
    else:
        codes = conversions.encode(fmt.element, scaled, arch)
    return Block([select(_is_finite(multiplier), word, Int32(0)) for word in codes], byte)
