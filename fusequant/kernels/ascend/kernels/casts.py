"""Casts to block-scaled formats, and back to plain values."""

from typing import Any

import torch
from tilelang.ascend.language import simd

from fusequant.kernels.ascend.kernels import elements, sources
from fusequant.kernels.ascend.kernels.elements import INFINITY, NAN, ONE, STORED, Pair, is_finite, magnitude
from fusequant.kernels.ascend.kernels.pipeline import Step, build, variable
from fusequant.kernels.ascend.kernels.scales import Blocks, ScaleReader, ScaleWriter
from fusequant.kernels.ascend.kernels.vectors import BITS, FLOAT, Accumulator, Buffer, Scalar, Vector, loop
from fusequant.kernels.ascend.specs import FLAT_TILE, LANES, Cast, Source
from fusequant.kernels.formats import DATA_DTYPES, LARGEST

_RUN = 8  # lanes that one instruction reduces to their maximum
_WIDEST_BLOCK = 128


def _ordinary_scale(step: Step, amax: Vector, element: str) -> Pair:
    floored = amax.max(Vector.full(step.number("floor", FLOAT)).bits).floats
    scale, multiplier = floored / LARGEST[element], Vector.full(LARGEST[element]) / floored
    power = ((scale.bits + 0x007FFFFF) & INFINITY).floats
    rounds = Vector.full(step.number("round_sf"), BITS) > 0
    return rounds.select(power, scale), rounds.select(elements.inverse_of_power(power), multiplier)


def _nvfp4_scale(amax: Vector, tensor_scale: Vector) -> Pair:
    """The scale comes as its E4M3 code."""
    shift = (tensor_scale.bits < ONE).select(Vector.full(2.0**24), 1.0)  # lifts the divisions out of the subnormals
    code = elements.encode_e4m3(amax.floats * shift / LARGEST["e2m1"] / (tensor_scale * shift))
    return code.floats, elements.reciprocal(tensor_scale) / code.to(FLOAT)


def _lossless_scale(peak: Vector) -> Pair:
    power = (peak & INFINITY).max(6 << 23) - (6 << 23)
    return power.max(1 << 22).floats, elements.inverse_of_power(power)


def _exactly(codes: Vector, ratio: Vector) -> Vector:
    """The product, or NaN if E4M3 might not hold it."""
    power = (ratio.bits & INFINITY).floats
    kept = ratio.equals(power).select((ratio < 2.0**-5).select(NAN, (codes * ratio).bits), NAN)
    return codes.equals(0.0).select(codes * ratio, kept.floats)


class _Caster:
    """One tile's cast: the blocks' maxima, then their scales, then the codes."""

    def __init__(self, step: Step, source: Source, spec: Cast) -> None:
        self.step, self.spec = step, spec
        self.source: Any = sources.opened(step, source)
        self.blocks: Any = ScaleReader(step, "sf") if spec.rule == "given" else Blocks(step, "block")
        if spec.rule in ("rows", "nvfp4"):
            self._per_row = step.load_per_row("amax" if spec.rule == "rows" else "tensor_scales")
        if spec.output == "stochastic":
            self._seed = step.fetch(step.staged(BITS, 4), "seed", 0, 16)
        self._runs = variable((1 << self.blocks.width) // _RUN)  # in a block's row
        self._held: Buffer | None = None
        self.source.prepare()

    def _sizes(self, row: Scalar, column: Scalar) -> list[Vector]:
        pair = (self.source.scales if self.spec.rule == "lossless" else self.source.values)(row, column)
        if self._held is not None:
            elements.write(self._held, self.step.at(row, column), pair)
        return [self.step.inside(column + i * LANES).select(magnitude(x), 0) for i, x in enumerate(pair)]

    def _sizes_down_the_tile(self, column: Scalar) -> list[Vector]:
        largest = [Accumulator(Vector.full(0, BITS)) for _ in range(2)]
        for row in self.step.each_row():
            for so_far, size in zip(largest, self._sizes(row, column), strict=True):
                so_far.value = so_far.value.max(size)
        return [so_far.value for so_far in largest]

    def _partial_maxima(self) -> Buffer:
        """Over a block's rows and, unless it is one wide, over each run of its columns."""
        step, is_flat = self.step, self.spec.height == 1
        maxima = step.scratch(max(step.shape.rows * step.shape.columns, LANES * _WIDEST_BLOCK) // _RUN)
        if self.source.is_costly:
            self._held = step.scratch(step.shape.rows * step.shape.columns, FLOAT)
        with step.vector_code():
            for row in step.each_row() if is_flat else [0]:
                for column in step.each_pair():
                    for i, size in enumerate(
                        self._sizes(row, column) if is_flat else self._sizes_down_the_tile(column)
                    ):
                        place = step.at(row, column + i * LANES)
                        if self.spec.rule == "channels":
                            maxima.store(place, size)
                        else:
                            maxima.store(place // _RUN, Vector(simd.vcgmax(size.register)), lanes=LANES // _RUN)
        return maxima

    def _block_maxima(self, partial: Buffer, first: Scalar) -> Vector:
        if self.spec.rule in ("channels", "rows"):
            return partial.load(first).bits
        starts, amax = Vector.counting_from(first) * self._runs, Accumulator(Vector.full(0, BITS))
        for run in loop(self._runs):
            amax.value = amax.value.max(partial.gather(starts + run))
        return amax.value

    def find_scales(self) -> tuple[Buffer, Buffer]:
        """The tables of scales and of multipliers."""
        step, rule = self.step, self.spec.rule
        partial = self._per_row if rule == "rows" else self._partial_maxima()
        tables = self.blocks.table(), self.blocks.table()
        with step.vector_code():
            for first in self.blocks.each_register():
                amax, nan = self._block_maxima(partial, first), Vector.full(NAN, BITS).floats
                if rule == "nvfp4":
                    tensor_scale = self._per_row.gather(Vector.counting_from(first) >> self.blocks.pitch)
                    scale, multiplier = _nvfp4_scale(is_finite(amax).select(amax, NAN), tensor_scale)
                else:
                    found = (
                        _lossless_scale(amax) if rule == "lossless" else _ordinary_scale(step, amax, self.spec.element)
                    )
                    scale, multiplier = (is_finite(amax).select(x, nan) for x in found)
                tables[0].store(first, scale)
                tables[1].store(first, multiplier)
        return tables

    def _products(self, row: Scalar, column: Scalar, multipliers: list[Vector]) -> list[Vector]:
        source, lossless = self.source, self.spec.rule == "lossless"
        if lossless or (isinstance(source, sources.Scaled) and self.spec.height == 1):
            # The reference merges the two scales first.
            parts = zip(source.stored(row, column), source.scales(row, column), multipliers, strict=True)
            return [_exactly(codes, old * new) if lossless else codes * (old * new) for codes, old, new in parts]
        pair = (
            source.values(row, column) if self._held is None else elements.read(self._held, self.step.at(row, column))
        )
        return [x * multiplier for x, multiplier in zip(pair, multipliers, strict=True)]

    def _noise(self, row: Scalar, column: Scalar) -> Vector:
        down = elements.mix(self._seed.broadcast(0) + (self.step.row + row))
        across = elements.mix(self._seed.broadcast(2) + Vector.counting_from(self.step.column + column))
        return elements.mix(down ^ across)

    def scaled(self, table: Buffer, row: Scalar, column: Scalar) -> Pair:
        """What the codes are rounded from."""
        places = column, column + LANES
        multipliers, results = [self.blocks.spread(table, row, place) for place in places], []
        for x, multiplier, place in zip(self._products(row, column, multipliers), multipliers, places, strict=True):
            x = is_finite(multiplier).select(x, 0.0)
            if self.spec.output == "stochastic":
                x = elements.round_stochastically(x, self.spec.element, self._noise(row, place))
            # An odd width leaves half a byte, which must be zero.
            results.append(self.step.inside(place).select(x, 0.0) if self.spec.element == "e2m1" else x)
        return results[0], results[1]


def cast(source: Source, spec: Cast) -> Any:
    def body(step: Step) -> None:
        caster, round_trip, writer = _Caster(step, source, spec), spec.output == "round_trip", None
        if spec.rule == "given":
            multipliers = caster.blocks.read(elements.reciprocal)
        else:
            scales, multipliers = caster.find_scales()
            if not round_trip:
                writer = ScaleWriter(step, "sf", scales, caster.blocks, 0 if spec.rule == "nvfp4" else 23)
        if spec.output != "scales":
            out = step.staged(STORED[source.dtype if round_trip else DATA_DTYPES[spec.element]])
            with step.vector_code():
                for row in step.each_row():
                    for column in step.each_pair():
                        pair = caster.scaled(multipliers, row, column)
                        if round_trip:
                            first, second = elements.through_codes(pair, spec.element)
                            spread = caster.blocks.spread
                            pair = first * spread(scales, row, column), second * spread(scales, row, column + LANES)
                        elements.write(out, step.at(row, column), pair)
            step.store("out", out)
        if writer is not None:
            writer.store(step.ends_row if spec.rule == "rows" else None)  # a row's tiles all find the same scale

    return build("cast", spec.tile, body)


def evaluate(source: Source, dtype: torch.dtype, terms: tuple[str, ...], stacked: bool) -> Any:
    """Write a source's values once for each of `terms`: "high" is their rounding to `dtype`, and "low" what it lost."""

    def body(step: Step) -> None:
        reader = sources.opened(step, source)
        reader.prepare()
        outs = {term: step.staged(STORED[dtype]) for term in dict.fromkeys(terms)}
        with step.vector_code():
            for row in step.each_row():
                for column in step.each_pair():
                    first, second = reader.values(row, column)
                    elements.write(outs["high"], step.at(row, column), (first, second))
                    if "low" in outs:
                        first, second = (x - elements.rounded(x, STORED[dtype]) for x in (first, second))
                        elements.write(outs["low"], step.at(row, column), (first, second))
        for i, term in enumerate(terms):
            step.store(f"out{i}", outs[term])

    return build("evaluate", FLAT_TILE, body, stacked=stacked)
