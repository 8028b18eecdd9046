"""What a kernel reads. Making a source starts its loads; `prepare` then does the work that a whole tile shares."""

from tilelang.ascend.language import simd

from fusequant.kernels.ascend.kernels import elements
from fusequant.kernels.ascend.kernels.elements import STORED, Pair
from fusequant.kernels.ascend.kernels.pipeline import Step
from fusequant.kernels.ascend.kernels.scales import ScaleReader
from fusequant.kernels.ascend.kernels.vectors import BITS, FLOAT, Mask, Scalar, Vector
from fusequant.kernels.ascend.specs import LANES, Source


class Plain:
    is_costly = False  # whether a second pass should keep the values, and not work them out again

    def __init__(self, step: Step, spec: Source) -> None:
        self.step, self.x = step, step.load("x", STORED[spec.dtype])

    def prepare(self) -> None:
        pass

    def stored(self, row: Scalar, column: Scalar) -> Pair:
        return elements.read(self.x, self.step.at(row, column))

    def values(self, row: Scalar, column: Scalar) -> Pair:
        """Two registers. Lanes beyond the matrix hold anything."""
        return self.stored(row, column)


class Scaled(Plain):
    def __init__(self, step: Step, spec: Source) -> None:
        super().__init__(step, spec)
        self._window = ScaleReader(step, "x_sf")
        self._factors = step.load_per_row("factors") if spec.by_row else None

    def prepare(self) -> None:
        self._table = self._window.read()

    def scales(self, row: Scalar, column: Scalar) -> Pair:
        return self._window.spread(self._table, row, column), self._window.spread(self._table, row, column + LANES)

    def values(self, row: Scalar, column: Scalar) -> Pair:
        codes, scales = self.stored(row, column), self.scales(row, column)
        first, second = codes[0] * scales[0], codes[1] * scales[1]
        if self._factors is None:
            return first, second
        factor = self._factors.broadcast(row)
        return first * factor, second * factor


class Normed(Plain):
    is_costly = True

    def __init__(self, step: Step, spec: Source) -> None:
        super().__init__(step, spec)
        self._factors, self._weight = step.load_per_row("factors"), step.load_per_column("weight", self.x.dtype)

    def values(self, row: Scalar, column: Scalar) -> Pair:
        factor, dtype = self._factors.broadcast(row), self.x.dtype
        first, second = (
            elements.rounded(elements.rounded(x * factor, dtype) * weight, dtype)
            for x, weight in zip(self.stored(row, column), elements.read(self._weight, column), strict=True)
        )
        return first, second


class SwiGLU(Plain):
    """`x` is the gate half. With no clamp, the limit is infinite."""

    is_costly = True

    def __init__(self, step: Step, spec: Source) -> None:
        super().__init__(step, spec)
        self._up, self._by_row = step.load("up", self.x.dtype), spec.by_row
        # Both come from the host, so that a vector function does no scalar floating-point arithmetic.
        self._limit, self._least = step.number("limit", FLOAT), step.number("negative_limit", FLOAT)
        if spec.by_row:
            self.factors, self._owned = step.load_per_row("factors"), step.load_per_row("owned", BITS)

    def owned(self, row: Scalar) -> Mask:
        return self._owned.broadcast(row) > 0

    def gates_and_ups(self, row: Scalar, column: Scalar) -> list[Pair]:
        return list(zip(self.stored(row, column), elements.read(self._up, self.step.at(row, column)), strict=True))

    def beyond(self, gate: Vector, up: Vector) -> tuple[Mask, Mask, Mask]:
        return gate > self._limit, up > self._limit, up < self._least

    def clamped(self, gate: Vector, up: Vector) -> Pair:
        """By comparing, so that NaN stays."""
        gate_above, up_above, up_below = self.beyond(gate, up)
        return gate_above.select(self._limit, gate), up_above.select(self._limit, up_below.select(self._least, up))

    def values(self, row: Scalar, column: Scalar) -> Pair:
        results = []
        for raw in self.gates_and_ups(row, column):
            gate, up = self.clamped(*raw)
            value = gate / sigmoid_denominator(gate) * up
            results.append(self.owned(row).select(value * self.factors.broadcast(row), 0.0) if self._by_row else value)
        return results[0], results[1]


def sigmoid_denominator(x: Vector) -> Vector:
    return Vector(simd.vexpdif(x.beside(0.0), x.register)) + 1.0


def opened(step: Step, spec: Source) -> Plain:
    return {"plain": Plain, "scaled": Scaled, "normed": Normed, "swiglu": SwiGLU}[spec.kind](step, spec)
