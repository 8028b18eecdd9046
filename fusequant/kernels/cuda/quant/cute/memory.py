"""Arguments, and moves between global memory and a thread's 32-bit words."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int32, Int64, Uint8
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

_TYPES = {
    torch.float32: cutlass.Float32,
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.int8: cutlass.Int8,
    torch.uint8: cutlass.Uint8,
    torch.int32: cutlass.Int32,
}


def matrix(dtype: torch.dtype) -> Any:
    """A stand-in for a matrix of any size and row stride."""
    return make_fake_tensor(_TYPES[dtype], (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), 1))


def vector(dtype: torch.dtype) -> Any:
    return make_fake_tensor(_TYPES[dtype], (cute.sym_int(),), (1,))


def current_stream() -> Any:
    """Not an argument of the compiled function, which takes torch's current stream."""
    return make_fake_stream(use_tvm_ffi_env_stream=True)


def address(tensor: Any, row: Any, byte: Any) -> Any:
    row_bytes = tensor.stride[0] * (tensor.element_type.width // 8)
    return tensor.iterator.toint() + Int64(row) * row_bytes + Int64(byte)


def at(place: Any, dtype: Any, count: int = 1) -> Any:
    alignment = min(16, count * dtype.width // 8)
    return cute.make_tensor(cute.make_ptr(dtype, place, cutlass.AddressSpace.gmem, assumed_align=alignment), count)


@cute.jit
def _load_into(words: Any, place: Any, available: Any, aligned: cutlass.Constexpr) -> None:
    words.fill(0)
    if cutlass.const_expr(aligned):
        if available > 0:
            cute.autovec_copy(at(place, Int32, cute.size(words)), words)
    else:
        for i in cutlass.range_constexpr(4 * cute.size(words)):
            if available > i:
                words[i // 4] = words[i // 4] | (Int32(at(place + i, Uint8)[0]) & 255) << i % 4 * 8


@cute.jit
def _store_from(words: Any, place: Any, available: Any, aligned: cutlass.Constexpr) -> None:
    if cutlass.const_expr(aligned):
        if available > 0:
            cute.autovec_copy(words, at(place, Int32, cute.size(words)))
    else:
        for i in cutlass.range_constexpr(4 * cute.size(words)):
            if available > i:
                at(place + i, Uint8)[0] = Uint8(words[i // 4] >> i % 4 * 8 & 255)


def load(place: Any, count: int, available: Any, aligned: bool) -> list[Any]:
    """`count` words, with zeros past the `available` bytes. `aligned` promises whole vectors: all bytes or none."""
    words = cute.make_rmem_tensor(count, Int32)
    _load_into(words, place, available, aligned)
    return [words[i] for i in range(count)]


def store(place: Any, values: Sequence[Any], available: Any, aligned: bool) -> None:
    words = cute.make_rmem_tensor(len(values), Int32)
    for i, value in enumerate(values):
        words[i] = value
    _store_from(words, place, available, aligned)


@cute.jit
def load_byte(place: Any, condition: Any) -> Any:
    byte = Int32(0)
    if condition:
        byte = Int32(at(place, Uint8)[0]) & 255
    return byte


@cute.jit
def store_one(place: Any, value: Any, condition: Any) -> None:
    if condition:
        at(place, type(value))[0] = value
