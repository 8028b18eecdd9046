"""Stochastic rounding, with the same draws as `reference.elements.round_stochastically`."""

from typing import Any

import tilelang.language as T

from fusequant.kernels.cuda.common.scaling import EXPONENT_MASK, bits_of, float_of
from fusequant.kernels.formats import LARGEST, MANTISSA_BITS, SMALLEST_NORMAL


@T.macro
def _mix(h: Any) -> Any:
    first = (h ^ (h >> 16)) * T.uint32(0x85EBCA6B)
    second = (first ^ (first >> 13)) * T.uint32(0xC2B2AE35)
    return second ^ (second >> 16)


@T.macro
def round_stochastically(values: Any, element: str, seed: Any, row: Any, column: Any) -> None:
    row_key = _mix(T.uint32(row) + T.uint32(seed[0]))
    column_key = T.uint32(column) + T.uint32(seed[1])
    for i in T.unroll(values.shape[0]):
        draw = T.float32(_mix(row_key ^ _mix(column_key + T.uint32(i))) >> 8) * T.float32(2.0**-24)
        magnitude = T.min(T.abs(values[i]), T.float32(LARGEST[element]))
        binade = bits_of(T.max(magnitude, T.float32(SMALLEST_NORMAL[element]))) & EXPONENT_MASK
        step = float_of(binade) / 2 ** MANTISSA_BITS[element]
        steps = magnitude * float_of(0x7F000000 - binade) * 2 ** MANTISSA_BITS[element]
        below = T.floor(steps)
        values[i] = T.copysign(T.Select(draw < steps - below, below + 1, below) * step, values[i])
