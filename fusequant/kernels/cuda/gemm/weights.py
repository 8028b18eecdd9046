"""A kernel's view of the weights that it decodes. A "run" is the 32 values of a row that one thread decodes."""

from pathlib import Path
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import extern, extern_value, pinned
from fusequant.kernels.cuda.gemm import pipeline
from fusequant.kernels.cuda.gemm.totals import Result
from fusequant.kernels.cuda.specs import WEIGHT_NAMES, Product
from fusequant.kernels.formats import DATA_DTYPES, SCALE_DTYPES, Format, is_microscaled

# What undoes the factors that decoding.cuh leaves in an operand.
_GAINS = {("nvfp4", torch.bfloat16): 2.0**8, ("nvfp4", torch.float16): 2.0**7}
FULL_HEADER = pipeline.HEADER + Path(__file__).with_name("float_scaled.cuh").read_text(encoding="utf-8")


def header_for(*formats: Format) -> str:
    return pipeline.HEADER if all(map(is_microscaled, formats)) else FULL_HEADER


class Weights:
    """NVFP4, MXFP4 or MXFP8."""

    def __init__(self, fmt: Format, codes: Any, scales: Any) -> None:
        self.name, self.dtype, self.codes, self.scales = WEIGHT_NAMES[fmt], DATA_DTYPES[fmt.element], codes, scales
        self.words, self.scales_a_run = fmt.data_columns(32) // 4, 32 // fmt.block[1]
        self.format, self.rows, self.header = fmt, codes.shape[1], header_for(fmt)

    @staticmethod
    def of(fmt: Format, codes: Any, scales: Any) -> "Weights":
        return (Weights if is_microscaled(fmt) else _FloatScaled)(fmt, codes, scales)

    @staticmethod
    def types(fmt: Format) -> tuple[Any, Any]:
        stack = T.dynamic("matrices"), T.dynamic("outputs")
        return (
            T.Tensor((*stack, T.dynamic("code_bytes")), T.dtype(DATA_DTYPES[fmt.element])),
            T.Tensor((*stack, T.dynamic("scale_count")), T.dtype(SCALE_DTYPES[fmt.scale])),
        )

    def gain(self, operand: torch.dtype) -> float:
        return _GAINS.get((self.name, operand), 1.0)

    def result(
        self, product: Product, out: Any, bias: Any, tensor_scales: Any, row_scales: Any, decoded: bool = True
    ) -> Result:
        return Result(
            out,
            product.dtype,
            self.rows,
            bias if product.with_bias else None,
            tensor_scales if self.name == "nvfp4" else None,
            row_scales if product.with_row_scales else None,
            self.gain(product.operand) if decoded else 1.0,
            self.scales if self.format.is_per_row else None,
        )

    @property
    def runs(self) -> Any:
        return self.scales.shape[2] // self.scales_a_run

    def fetcher(self, rows: int) -> str:
        return f"fetch_runs<fq::{self.name}, {rows}>"

    def first_scale(self, run: Any) -> Any:
        return run * self.scales_a_run

    def holds(self, run: Any) -> Any:
        return run * self.scales_a_run < self.scales.shape[2]

    def scale_bytes(self, matrix: Any, row: Any, run: Any) -> Any:
        """Zero past the end of a row. Rows past the last repeat it: nothing keeps their products."""
        at = T.address_of(self.scales[matrix, pinned(T.min(row, self.rows - 1)), pinned(self.first_scale(run))])
        return T.if_then_else(self.holds(run), extern_value("uint32", f"scale_bytes<fq::{self.name}>", at), 0)

    @T.inline
    def prefetch_scales(self, matrix: Any, first_row: Any, rows: int) -> None:
        """One warp asks L2 for all scales of these rows."""
        count = self.scales.shape[2]
        for row in T.serial(first_row + T.get_thread_binding() % 32, T.min(first_row + rows, self.rows), 32):
            for column in T.unroll(T.ceildiv(count, 64), unroll_factor=1):
                extern("prefetch", T.address_of(self.scales[matrix, row, column * 64]))

    def decode(self, kind: str, fragments: Any, rows: Any, scales: Any, half: Any) -> Any:
        return extern(f"decode<fq::{self.name}, fq::{kind}>", fragments, rows, scales, half)


class _FloatScaled(Weights):
    """INT4 in groups, or E4M3 or INT8 with a scale a row, which `result` applies."""

    @property
    def runs(self) -> Any:
        return self.codes.shape[2] // (4 * self.words)

    def fetcher(self, rows: int) -> str:
        return f"fetch_runs<fq::{self.name}, {rows}, {self.format.block[1] // 32}>"

    def first_scale(self, run: Any) -> Any:
        return run // (self.format.block[1] // 32) * (1 + self.format.has_zero_points)

    def holds(self, run: Any) -> Any:
        return run < self.runs

    def scale_bytes(self, matrix: Any, row: Any, run: Any) -> Any:
        return T.uint32(0) if self.format.is_per_row else super().scale_bytes(matrix, row, run)
