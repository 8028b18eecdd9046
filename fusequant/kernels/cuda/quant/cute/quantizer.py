"""One kernel makes every GEMM's input for the FP4 and MX recipes: read a row, activate or normalize it, cast, lay out.

A thread block takes a row, or a segment of it where nothing is reduced over the row. A thread holds `depth` chunks.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64, Uint8

from fusequant.kernels.cuda.chips import chip_of
from fusequant.kernels.cuda.quant.activations import KINDS, Quantizer
from fusequant.kernels.cuda.quant.cute import conversions, memory, scaling
from fusequant.kernels.cuda.quant.cute.ptx import bits, from_bits, real, select
from fusequant.kernels.cuda.quant.cute.scaling import CHUNK, Block
from fusequant.kernels.layouts import swizzled_block

_MINUS_LOG2_E = -1.4426950408889634


def _over(column: Any, size: int) -> Any:
    """The DSL's `//` would also handle negative columns."""
    return column >> size.bit_length() - 1


@dataclass
class _Row:
    """This thread block's row: where it is read and written, and where this thread's chunks start in it."""

    spec: Any
    arch: str
    source: Any
    row: Any
    scale_row: Any
    width: Any  # zero for a row that only pads the scales
    full_width: Any
    columns: list[Any]

    def _available(self, column: Any, kind_bits: int) -> Any:
        return (cutlass.min(self.width - column, CHUNK) * kind_bits + 7) >> 3

    def load(self, tensor: Any, row: Any, column: Any, first_column: Any = 0) -> list[Any]:
        size = KINDS[self.spec.dtype][1]
        place = memory.address(tensor, row, Int64(first_column + column) * size >> 3)
        return memory.load(place, CHUNK * size // 32, self._available(column, size), self.spec.aligned)

    @property
    def kind(self) -> str:
        return KINDS[self.spec.dtype][0]

    def values(self, words: list[Any]) -> list[Any]:
        return conversions.decode(self.kind, words, self.arch)

    def swiglu(self, x: Any, limit: Any) -> list[list[Any]]:
        def activate(gate: Any, up: Any) -> Any:
            gate, up = real("min.NaN", gate, limit), real("max.NaN", real("min.NaN", up, limit), -limit)
            sigmoid = real("rcp.approx.ftz", real("ex2.approx.ftz", gate * _MINUS_LOG2_E) + 1.0)
            return bits(gate * sigmoid * up)

        halves = [[self.load(x, self.source, c, first) for first in (0, self.full_width)] for c in self.columns]
        return [list(map(activate, *map(self.values, pair))) for pair in halves]

    def normalized(self, chunks: list[list[Any]], weight: Any, eps: Any) -> list[list[Any]]:
        """In FP64 the order of the sum does not reach the FP32 mean. The roundings are the unfused module's."""
        doubles = [conversions.to_doubles(self.kind, words, self.arch) for words in chunks]
        by_chunk = [functools.reduce(operator.add, (value * value for value in chunk)) for chunk in doubles]
        factor = scaling.inverse_rms(functools.reduce(operator.add, by_chunk), self.full_width, eps)

        def normalize(words: list[Any], column: Any) -> list[Any]:
            scaled = [real("mul.rn", value, factor) for value in self.values(words)]
            pairs = zip(conversions.encode(self.kind, scaled, self.arch), self.load(weight, 0, column), strict=True)
            return [conversions.multiply(self.kind, *pair, self.arch) for pair in pairs]

        return list(map(normalize, chunks, self.columns))

    def scale_address(self, sf: Any, row: Any, column: Any, swizzled: bool) -> Any:
        if not swizzled:
            return memory.address(sf, row, _over(column, self.spec.format.block[1]) * (sf.element_type.width // 8))
        index = _over(column, swizzled_block(self.spec.format))
        return memory.address(sf, row & -128, (index >> 2) * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 + (index & 3))

    def given_blocks(self, x: Any, x_sf: Any) -> list[Block]:
        def scale_byte(column: Any) -> Any:
            place = self.scale_address(x_sf, self.source, column, self.spec.source == "swizzled")
            if x_sf.element_type is Float32:
                return memory.load(place, 1, self.width - column, True)[0] >> 23 & 255
            return memory.load_byte(place, column < self.width)

        return [Block(self.load(x, self.source, column), scale_byte(column)) for column in self.columns]

    def store_words(self, data: Any, column: Any, words: list[Any]) -> None:
        size = len(words) * 32 // CHUNK
        place = memory.address(data, self.row, Int64(column) * size >> 3)
        if self.spec.target not in ("interleaved", "interleaved_codes"):
            memory.store(place, words, self._available(column, size), self.spec.aligned)
            return
        # See gemm/decoding.cuh. Each four words change places with those of the other three runs of the same 128.
        run, second_half = column >> 5 & 3, column >> 4 & 1
        start = memory.address(data, self.row, Int64(column & -128) * size >> 3) + run * 16
        for i in range(0, len(words), 4):
            offset = (second_half * len(words) + i) * 16
            memory.store(start + offset, _transposed(words[i : i + 4], run), self.width - (column & -128), True)

    def store_values(self, data: Any, column: Any, values: list[Any]) -> None:
        if self.spec.target == "interleaved":
            values = [values[i // 8 * 8 + i % 8 // 2 + i % 2 * 4] for i in range(CHUNK)]
        self.store_words(data, column, conversions.encode(KINDS[self.spec.operand][0], values, self.arch))

    def store_block(self, data: Any, sf: Any, column: Any, block: Block) -> None:
        fmt, target = self.spec.format, self.spec.target
        scale = scaling.scale_value(block.scale_byte, fmt, self.arch)
        if not self.spec.writes_codes:
            codes = conversions.decode(fmt.element, block.codes, self.arch)
            self.store_values(data, column, [real("mul.rn", code, scale) for code in codes])
            return
        self.store_words(data, column, block.codes)
        place = self.scale_address(sf, self.scale_row, column, target == "swizzled")
        size = swizzled_block(fmt) if target == "swizzled" else fmt.block[1]
        leads = column & size - 1 == 0
        if target == "swizzled":
            byte = Uint8(select(column < self.width, block.scale_byte, 0))
            memory.store_one(place, byte, leads & (_over(column, size) < sf.shape[1]))
        else:
            stored = scale if sf.element_type is Float32 else Uint8(block.scale_byte)
            memory.store_one(place, stored, leads & (column < self.width))


def _transposed(words: list[Any], run: Any) -> list[Any]:
    """Word i of run j becomes word j of run i. The threads of neighbouring runs are two lanes apart."""
    words = list(words)
    for bit in (1, 2):
        upper = run & bit != 0
        for low in (i for i in range(4) if not i & bit):
            received = cute.arch.shuffle_sync_bfly(select(upper, words[low], words[low + bit]), 2 * bit)
            words[low], words[low + bit] = (
                select(upper, received, words[low]),
                select(upper, words[low + bit], received),
            )
    return words


def _quantize_row(row: _Row, inputs: tuple[Any, ...], outputs: tuple[Any, ...], numbers: tuple[Any, ...]) -> None:
    spec, fmt = row.spec, row.spec.format
    (x, x_sf, weight), (data, sf, row_scales), (limit, eps, given_scale) = inputs, outputs, numbers
    if spec.source in ("linear", "swizzled"):
        for column, block in zip(row.columns, row.given_blocks(x, x_sf), strict=True):
            row.store_block(data, sf, column, block)
        return
    # Values stay in their words for as long as they can: registers limit how many rows are in flight.
    if spec.source == "swiglu":
        kind, chunks = "f32", row.swiglu(x, limit)
    else:
        kind, chunks = row.kind, [row.load(x, row.source, column) for column in row.columns]
    if spec.source == "rms_norm":
        chunks = row.normalized(chunks, weight, eps)
    if fmt is None:
        for column, words in zip(row.columns, chunks, strict=True):
            row.store_values(data, column, conversions.decode(kind, words, row.arch))
        return
    maxima, tensor_scale = [scaling.block_max(kind, words, fmt, row.arch) for words in chunks], None
    if fmt.scale == "e4m3":
        if spec.given_scale:
            tensor_scale = given_scale
        else:
            tensor_scale = scaling.tensor_scale_for(scaling.row_max(functools.reduce(scaling.larger, maxima)))
        if spec.input_scales:
            tensor_scale = from_bits(select(given_scale > 0, bits(given_scale), bits(tensor_scale)))
        first = (row.columns[0] == 0) & (row.width > 0)
        memory.store_one(memory.address(row_scales, row.row, 0), bits(tensor_scale), first)
    for column, words, amax in zip(row.columns, chunks, maxima, strict=True):
        values = conversions.decode(kind, words, row.arch)
        row.store_block(data, sf, column, scaling.quantize(values, amax, fmt, tensor_scale, row.arch))


@cute.jit
def _place(spec: cutlass.Constexpr, rows: Any, row_tokens: Any, tiles: Any) -> Any:
    """The row to read, the row to write, and whether there is one. With `tiles`, each takes 128 rows of scales."""
    row = cute.arch.block_idx()[0]
    live = row < rows
    if cutlass.const_expr(spec.tiled):
        tile = 1 + (row >> 7)
        live = (tile <= tiles[0, 0]) & (row & 127 < tiles[tile, 2])
        row = select(live, tiles[tile, 1] + (row & 127), 0)
    source = row
    if cutlass.const_expr(spec.gathered):
        source = row_tokens[select(live, row, 0)]
    return source, row, live


def _input_scale(row: Any, input_scales: Any, row_experts: Any) -> Any:
    """The larger of gate's and up's."""
    expert = 0 if row_experts is None else row_experts[row]
    return scaling.larger(input_scales[expert, 0], input_scales[expert, input_scales.shape[1] - 1])


def _run(arch: str, spec: Quantizer, inputs: Any, routing: Any, outputs: Any, width: Any, numbers: Any) -> None:
    if chip_of(arch).tma:
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
    source, row, live = _place(spec, outputs[0].shape[0], *routing[:2])
    if spec.input_scales:
        numbers = (*numbers[:2], _input_scale(select(live, row, 0), *routing[2:]))
    (scale_row, segment, _), thread, threads = (
        cute.arch.block_idx(),
        cute.arch.thread_idx()[0],
        cute.arch.block_dim()[0],
    )
    columns = [((segment * spec.depth + d) * threads + thread) * CHUNK for d in range(spec.depth)]
    place = _Row(spec, arch, source, row, scale_row, select(live, width, 0), width, columns)
    _quantize_row(place, inputs, outputs, numbers)


def quantizer(arch: str, spec: Quantizer) -> tuple[Any, tuple[Any, ...]]:
    @cute.kernel
    def kernel(inputs: Any, routing: Any, outputs: Any, width: Int32, numbers: Any) -> None:
        _run(arch, spec, inputs, routing, outputs, width, numbers)

    @cute.jit
    def launch(
        x: Any, x_sf: Any, weight: Any, row_tokens: Any, tiles: Any, input_scales: Any, row_experts: Any,
        data: Any, sf: Any, row_scales: Any,
        width: Int32, limit: Float32, eps: Float32, given_scale: Float32,
        rows: Int32, segments: Int32, threads: Int32, stream: Any,
    ) -> None:  # fmt: skip
        routing = row_tokens, tiles, input_scales, row_experts
        kernel((x, x_sf, weight), routing, (data, sf, row_scales), width, (limit, eps, given_scale)).launch(
            grid=(rows, segments, 1),
            block=(threads, 1, 1),
            max_number_threads=(spec.most_threads, 1, 1),
            min_blocks_per_mp=spec.least_blocks,
            preferred_smem_carveout=25 if spec.least_blocks else None,  # or the DSL would ask this machine's GPU
            stream=stream,
            use_pdl=chip_of(arch).tma,
        )

    arguments = (
        memory.matrix(spec.dtype),
        memory.matrix(spec.source_scale_dtype) if spec.source in ("linear", "swizzled") else None,
        memory.matrix(spec.dtype) if spec.source == "rms_norm" else None,
        memory.vector(torch.int32) if spec.gathered else None,
        memory.matrix(torch.int32) if spec.tiled else None,
        memory.matrix(torch.float32) if spec.input_scales else None,
        memory.vector(torch.int32) if spec.input_scales == "expert" else None,
        memory.matrix(spec.data_dtype),
        memory.matrix(spec.scale_dtype) if spec.writes_codes else None,
        memory.matrix(torch.float32) if spec.writes_row_scales else None,
    )
    return launch, (*arguments, Int32(0), *[Float32(0)] * 3, *[Int32(0)] * 3, memory.current_stream())
