"""Runs one conversion alone, so that `fusequant doctor` and the tests can give it every input."""

from typing import Any

import cutlass.cute as cute
import torch
from cutlass import Int32

from fusequant.kernels.cuda.quant.cute import conversions, memory

_WORDS = {"e4m3": 2, "e2m1": 1}  # for eight values


def _convert(arch: str, verb: str, kind: str, x: Any, out: Any) -> None:
    row = cute.arch.block_idx()[0]
    words = memory.load(memory.address(x, row, 0), _WORDS[kind] if verb == "decode" else 8, Int32(1), True)
    values = conversions.decode(kind if verb == "decode" else "f32", words, arch)
    if verb == "round":
        results = [conversions.to_integer(value, kind) for value in values]
    else:
        results = conversions.encode(kind if verb == "encode" else "f32", values, arch)
    memory.store(memory.address(out, row, 0), results, Int32(1), True)


def probe(arch: str, verb: str, kind: str) -> tuple[Any, tuple[Any, ...]]:
    """To "round" in a direction, or to "encode" or "decode" an element. A row holds eight values, as 32-bit words."""

    @cute.kernel
    def kernel(x: Any, out: Any) -> None:
        _convert(arch, verb, kind, x, out)

    @cute.jit
    def launch(x: Any, out: Any, stream: Any) -> None:
        kernel(x, out).launch(grid=(x.shape[0], 1, 1), block=(1, 1, 1), stream=stream)

    return launch, (memory.matrix(torch.int32), memory.matrix(torch.int32), memory.current_stream())
