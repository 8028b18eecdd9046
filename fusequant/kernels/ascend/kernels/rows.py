"""Kernels that reduce whole rows, of any width. One core walks along a row, and keeps its totals on chip."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tilelang.ascend.language import simd

from fusequant.kernels.ascend.kernels import elements, sources
from fusequant.kernels.ascend.kernels.elements import STORED, Pair
from fusequant.kernels.ascend.kernels.pipeline import Step, build
from fusequant.kernels.ascend.kernels.vectors import BITS, FLOAT, Accumulator, Scalar, Vector
from fusequant.kernels.ascend.specs import FLAT_TILE, LANES, Source, Tile, log2

_HEADROOM = 2.0**9  # values are divided by this, so that the sum of squares overflows no sooner than their mean
_BACKWARD_TILE = Tile(8, 512)  # it has six FP32 tiles at most


class _Totals:
    """`count` registers for each row, which start at zero."""

    def __init__(self, step: Step, count: int, dtype: str = FLOAT) -> None:
        self._step = step
        self._kept = [step.scratch(step.shape.rows * LANES, dtype) for _ in range(count)]
        with step.vector_code(only_if=step.column == 0):
            for row in step.each_row():
                for kept in self._kept:
                    kept.store(row * LANES, Vector.full(0, dtype))

    @contextlib.contextmanager
    def of(self, row: Scalar) -> Iterator[list[Accumulator]]:
        totals = [Accumulator(kept.load(row * LANES)) for kept in self._kept]
        yield totals
        for kept, total in zip(self._kept, totals, strict=True):
            kept.store(row * LANES, total.value)

    def store(self, names: Sequence[str], finish: Callable[..., Sequence[Vector]]) -> None:
        """`finish` takes a row's registers, and gives its results in their first lanes."""
        step = self._step
        outs = [step.staged(FLOAT, step.shape.rows) for _ in names]
        with step.vector_code(only_if=step.ends_row):
            for row in step.each_row():
                for out, result in zip(outs, finish(*(kept.load(row * LANES) for kept in self._kept)), strict=True):
                    out.store(row, result, "ONEPT_B32")
        for name, out in zip(names, outs, strict=True):
            step.store_per_row(name, out)


def _sums(*totals: Vector) -> list[Vector]:
    return [Vector(simd.vcadd(total.register)) for total in totals]


def maxima(source: Source) -> Any:
    """Each row's largest magnitude, or NaN."""

    def body(step: Step) -> None:
        reader = sources.opened(step, source)
        reader.prepare()
        totals = _Totals(step, 1, BITS)
        with step.vector_code():
            for row in step.each_row():
                with totals.of(row) as (amax,):
                    for column in step.each_pair():
                        for i, x in enumerate(reader.values(row, column)):
                            amax.value = amax.value.max(
                                step.inside(column + i * LANES).select(elements.magnitude(x), 0)
                            )
        totals.store(["amax"], lambda amax: [Vector(simd.vcmax(amax.register))])

    return build("maxima", FLAT_TILE, body, whole_rows=True)


def _halves(x: Vector) -> Pair:
    """Twelve bits each, so that their products are exact."""
    high = (x.bits & 0xFFFFF000).floats
    return high, x - high


def _sum_and_error(a: Vector, b: Vector) -> Pair:
    total = a + b
    part_of_b = total - a
    return total, (a - (total - part_of_b)) + (b - part_of_b)


def _exact_squares(x: Vector, dtype: str) -> list[Vector]:
    if dtype != FLOAT:
        return [x * x]
    high, low = _halves(x)
    return [
        high * high,
        elements.is_finite(x).select(high * low * 2.0, 0.0),
        elements.is_finite(x).select(low * low, 0.0),
    ]


def _mean(total: Vector, error: Vector, count: Scalar) -> Vector:
    for level in range(log2(LANES)):
        partner = Vector.counting_from(0) ^ (1 << level)
        total, lost = _sum_and_error(total, total.permuted(partner))
        error = error + error.permuted(partner) + lost
    divisor = Vector.full(count)
    quotient, remainder = total / divisor, total
    for a in _halves(quotient):
        for b in _halves(divisor):
            remainder = remainder - a * b
    return elements.is_finite(total).select(quotient + (remainder + error) / divisor, total)


def norms(dtype: torch.dtype, with_residual: bool) -> Any:
    """Each row's 1 / RMS. There is no FP64 here, so the squares are summed in two FP32 parts, to about 45 bits."""
    stored = STORED[dtype]

    def body(step: Step) -> None:
        x = step.load("x", stored)
        if with_residual:
            residual, summed = step.load("residual", stored), step.staged(stored)
        totals = _Totals(step, 2)
        with step.vector_code():
            for row in step.each_row():
                with totals.of(row) as (total, error):
                    for column in step.each_pair():
                        pair = elements.read(x, step.at(row, column))
                        if with_residual:
                            added = elements.read(residual, step.at(row, column))
                            pair = (
                                elements.rounded(pair[0] + added[0], stored),
                                elements.rounded(pair[1] + added[1], stored),
                            )
                            elements.write(summed, step.at(row, column), pair)
                        for i, value in enumerate(pair):
                            value = step.inside(column + i * LANES).select(value * (1 / _HEADROOM), 0.0)
                            for square in _exact_squares(value, stored):
                                total.value, lost = _sum_and_error(total.value, square)
                                error.value += lost

        def finish(total: Vector, error: Vector) -> list[Vector]:
            square = _mean(total, error, step.number("count", FLOAT)) * _HEADROOM**2 + step.number("eps", FLOAT)
            return [Vector.full(1.0) / Vector(simd.vsqrt(square.register, precision="ftz_false"))]

        totals.store(["factors"], finish)
        if with_residual:
            step.store("summed", summed)

    return build("norms", FLAT_TILE, body, whole_rows=True)


def clamp_counts(dtype: torch.dtype) -> Any:
    """For each row, the gates above the limit, the ups above it, and the ups below its negative."""

    def body(step: Step) -> None:
        reader = sources.SwiGLU(step, Source("swiglu", dtype))
        totals = _Totals(step, 3)
        with step.vector_code():
            for row in step.each_row():
                with totals.of(row) as counts:
                    for column in step.each_pair():
                        for i, raw in enumerate(reader.gates_and_ups(row, column)):
                            one = step.inside(column + i * LANES).select(Vector.full(1.0), 0.0)
                            for count, event in zip(counts, reader.beyond(*raw), strict=True):
                                count.value += event.select(one, 0.0)
        totals.store(["gates_above", "ups_above", "ups_below"], _sums)

    return build("clamp_counts", FLAT_TILE, body, whole_rows=True)


def _gradients(reader: sources.SwiGLU, row: Scalar, raw: Pair, grad: Vector) -> dict[str, Vector]:
    (gate, up), (gate_above, up_above, up_below) = reader.clamped(*raw), reader.beyond(*raw)
    factor, one, denominator = reader.factors.broadcast(row), Vector.full(1.0), sources.sigmoid_denominator(gate)
    sigmoid, value = one / denominator, gate / denominator * up
    shared = grad * factor * sigmoid
    results = {
        "gate_grad": gate_above.select(0.0, shared * up * (gate * (one - sigmoid) + 1.0)),
        "up_grad": up_above.select(0.0, up_below.select(0.0, shared * gate)),
        "forward": value * factor,
        "weight_grad": grad * value,
    }
    return {name: reader.owned(row).select(result, 0.0) for name, result in results.items()}


def swiglu_backward(dtype: torch.dtype, grad_dtype: torch.dtype, out_dtype: torch.dtype, recompute: bool) -> Any:
    def body(step: Step) -> None:
        reader, grad = sources.SwiGLU(step, Source("swiglu", dtype, True)), step.load("grad", STORED[grad_dtype])
        outs = {name: step.staged(STORED[out_dtype]) for name in ("gate_grad", "up_grad", *["forward"] * recompute)}
        totals = _Totals(step, 1)
        with step.vector_code():
            for row in step.each_row():
                with totals.of(row) as (total,):
                    for column in step.each_pair():
                        place = step.at(row, column)
                        inputs = zip(reader.gates_and_ups(row, column), elements.read(grad, place), strict=True)
                        results = [_gradients(reader, row, *both) for both in inputs]
                        for name, out in outs.items():
                            elements.write(out, place, (results[0][name], results[1][name]))
                        for i, result in enumerate(results):
                            total.value += step.inside(column + i * LANES).select(result["weight_grad"], 0.0)
        totals.store(["weight_grad"], _sums)
        for name, out in outs.items():
            step.store(name, out)

    return build("swiglu_backward", _BACKWARD_TILE, body, whole_rows=True)
