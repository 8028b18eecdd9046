"""Single instructions that the DSL would round otherwise, contract with a neighbour, or not offer at all."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Float64, Int32
from cutlass._mlir.dialects import llvm
from cutlass.cutlass_dsl import dsl_user_op


@dsl_user_op
def asm(result: Any, text: str, *operands: Any, loc: Any = None, ip: Any = None) -> Any:
    """$0 is the result. It and the operands are Float32, Float64 or Int32."""
    kinds = [{Float32: "f", Float64: "d"}.get(kind, "r") for kind in (result, *map(type, operands))]
    values = [operand.ir_value(loc=loc, ip=ip) for operand in operands]
    constraints = "=" + ",".join(kinds)
    return result(llvm.inline_asm(result.mlir_type, values, text, constraints, asm_dialect=0, loc=loc, ip=ip))


def real(instruction: str, *operands: Any) -> Any:
    """An FP32 instruction, such as "div.rn"."""
    places = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return asm(Float32, f"{instruction}.f32 {places};", *map(Float32, operands))


def packed(instruction: str, kind: str, a: Any, b: Any) -> Any:
    """The same on words of one "f32", or of two "bf16" or "f16"."""
    return asm(Int32, f"{instruction}.{kind}{'' if kind == 'f32' else 'x2'} $0, $1, $2;", a, b)


def bits(value: Any) -> Any:
    return Float32(value).bitcast(Int32)


def from_bits(word: Any) -> Any:
    return Int32(word).bitcast(Float32)


def select(condition: Any, chosen: Any, other: Any) -> Any:
    return Int32(cute.arch.arith.select(condition.ir_value(), Int32(chosen).ir_value(), Int32(other).ir_value()))
