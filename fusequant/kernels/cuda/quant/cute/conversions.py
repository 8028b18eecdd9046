"""Conversions between FP32 and integers, 16-bit floats, E4M3 and E2M1. Packed values fill a word from its low end."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Float64, Int32

from fusequant.kernels.cuda.chips import chip_of
from fusequant.kernels.cuda.quant.cute.ptx import asm, bits, from_bits, packed, real, select

_ROUNDINGS = {"nearest": "rni", "zero": "rzi", "down": "rmi"}
_BIAS = 2.0**23  # adding it rounds to a whole number, to nearest even, and leaves that in the low bits


def to_integer(value: Any, rounding: str) -> Any:
    """To "nearest" even, toward "zero", or "down" toward minus infinity. It saturates, and NaN gives 0."""
    return asm(Int32, f"cvt.{_ROUNDINGS[rounding]}.s32.f32 $0, $1;", value)


def has_e2m1_instructions(arch: str) -> bool:
    return chip_of(arch).e2m1_conversions


def encode_16_bit(kind: str, values: Sequence[Any]) -> Any:
    return asm(Int32, f"cvt.rn.{kind}x2.f32 $0, $2, $1;", *values)


def decode_16_bit(kind: str, word: Any) -> list[Any]:
    if kind == "bf16":
        return [from_bits(word << 16), from_bits(word & -0x10000)]
    return [asm(Float32, f"{{.reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{i};}}", word) for i in (0, 1)]


def multiply(kind: str, a: Any, b: Any, arch: str) -> Any:
    """Of words. Adding minus zero changes nothing, not even a zero's sign."""
    if kind == "bf16" and not chip_of(arch).tma:
        return asm(Int32, "fma.rn.bf16x2 $0, $1, $2, $3;", a, b, Int32(~0x7FFF7FFF))
    return packed("mul.rn", kind, a, b)


def larger_magnitudes(kind: str, a: Any, b: Any, arch: str) -> Any:
    """Of words, with any signs. NaN is the largest."""
    if chip_of(arch).xorsign:
        return packed("max.NaN.xorsign.abs", kind, a, b)
    magnitudes = 0x7FFFFFFF if kind == "f32" else 0x7FFF7FFF
    return packed("max.NaN", kind, a & magnitudes, b & magnitudes)


def to_doubles(kind: str, words: Sequence[Any], arch: str) -> list[Any]:
    if kind == "f32" or not chip_of(arch).tma:
        return [Float64(value) for value in decode(kind, words, arch)]
    texts = [f"{{.reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.f64.{kind} $0, h{i};}}" for i in (0, 1)]
    return [asm(Float64, text, word) for word in words for text in texts]


def _e4m3_code(value: Any) -> Any:
    """Adding 2^14 rounds to a multiple of the least subnormal."""
    magnitude = real("min", real("abs", value), 448.0)
    word = bits(magnitude)
    normal = (word + (0x7FFFF - (120 << 23)) + (word >> 20 & 1)) >> 20
    code = select(word < 121 << 23, bits(real("add.rn", magnitude, 2.0**14)) & 15, normal)
    return select(bits(value) & 0x7FFFFFFF > 0x7F800000, 0x7F, code | bits(value) >> 24 & 0x80)


def _e4m3_value(code: Any) -> Any:
    """Under the sign and the lowest exponent bits of an FP32, the low byte reads as its value times 2^-120."""
    value = real("mul.rn", from_bits(code << 24 >> 4 & ~0x780FFFFF), 2.0**120)
    return from_bits(select(code & 0x7F == 0x7F, 0x7FFFFFFF, bits(value)))


def encode_e4m3(values: Sequence[Any], arch: str) -> Any:
    """Four values, to nearest even and saturating. NaN stays NaN."""
    if not chip_of(arch).fp8:
        return functools.reduce(operator.or_, (_e4m3_code(value) << 8 * i for i, value in enumerate(values)))
    pairs = "cvt.rn.satfinite.e4m3x2.f32 h0, $2, $1; cvt.rn.satfinite.e4m3x2.f32 h1, $4, $3;"
    return asm(Int32, f"{{.reg .b16 h0, h1; {pairs} mov.b32 $0, {{h0, h1}};}}", *values)


def decode_e4m3(word: Any, arch: str) -> list[Any]:
    if not chip_of(arch).fp8:
        return [_e4m3_value(word >> 8 * i) for i in range(4)]
    texts = (f"{{.reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.rn.f16x2.e4m3x2 $0, h{i};}}" for i in (0, 1))
    return [value for text in texts for value in decode_16_bit("f16", asm(Int32, text, word))]


def saturate_e2m1(value: Any, arch: str) -> Any:
    if chip_of(arch).xorsign:
        return real("min.xorsign.abs", value, 6.0)
    return real("copysign", value, real("min", real("abs", value), 6.0))


def encode_e2m1_below_7(values: Sequence[Any]) -> Any:
    """Eight values of magnitude below 7, to nearest even, without the Blackwell instruction."""
    codes = signs = Int32(0)
    for value in reversed(values):
        # The code of a magnitude a is min(2a, a + 2, a / 2 + 4), with each term rounded.
        a = real("abs", value)
        low = real("min", real("fma.rn", a, 2.0, _BIAS), real("add.rn", a, _BIAS + 2))
        code = real("min", low, real("fma.rn", a, 0.5, _BIAS + 4))
        codes = asm(Int32, "mad.lo.u32 $0, $1, 16, $2;", codes, bits(code))
        signs = asm(Int32, "shf.l.clamp.b32 $0, $1, $2, 4;", bits(value), signs)
    biases = 0x4B000000 * 0x11111111 % 2**32  # what the eight copies of the bias's own bits added up to
    return asm(Int32, f"sub.u32 $0, $1, {biases};", codes) | signs & ~0x77777777


def encode_e2m1(values: Sequence[Any], arch: str) -> Any:
    """Eight values, to nearest even and saturating. NaN gives a magnitude of 6."""
    if not has_e2m1_instructions(arch):
        return encode_e2m1_below_7([saturate_e2m1(value, arch) for value in values])
    pairs = " ".join(f"cvt.rn.satfinite.e2m1x2.f32 b{i}, ${2 * i + 2}, ${2 * i + 1};" for i in range(4))
    return asm(Int32, f"{{.reg .b8 b0, b1, b2, b3; {pairs} mov.b32 $0, {{b0, b1, b2, b3}};}}", *values)


def decode_e2m1(word: Any, in_hardware: bool) -> list[Any]:
    if in_hardware:
        unpack = ".reg .b8 b0, b1, b2, b3; mov.b32 {b0, b1, b2, b3}, $1;"
        pairs = (asm(Int32, f"{{{unpack} cvt.rn.f16x2.e2m1x2 $0, b{i};}}", word) for i in range(4))
        return [value for pair in pairs for value in decode_16_bit("f16", pair)]
    # Spread over the sign and the lowest exponent bits of an FP32, a code reads as its value times 2^-126.
    return [real("mul.rn", from_bits(word << 28 - 4 * i >> 6 & ~0x7E3FFFFF), 2.0**126) for i in range(8)]


def encode(kind: str, values: Sequence[Any], arch: str) -> list[Any]:
    """The words that hold these FP32 values as "f32", "bf16", "f16", "e4m3" or "e2m1"."""
    if kind == "f32":
        return [bits(value) for value in values]
    size = {"e2m1": 8, "e4m3": 4}.get(kind, 2)
    groups = [values[i : i + size] for i in range(0, len(values), size)]
    if kind == "e2m1":
        return [encode_e2m1(group, arch) for group in groups]
    return [encode_e4m3(group, arch) if kind == "e4m3" else encode_16_bit(kind, group) for group in groups]


def decode(kind: str, words: Sequence[Any], arch: str) -> list[Any]:
    if kind == "f32":
        return [from_bits(word) for word in words]
    if kind == "e2m1":
        return [value for word in words for value in decode_e2m1(word, has_e2m1_instructions(arch))]
    if kind == "e4m3":
        return [value for word in words for value in decode_e4m3(word, arch)]
    return [value for word in words for value in decode_16_bit(kind, word)]
