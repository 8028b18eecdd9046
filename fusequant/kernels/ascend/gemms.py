"""The ways to multiply tokens by a packed weight, all through torch_npu.

Its GEMMs take a weight as [K, N]. Ours are [N, K], and go in as transposed views, which CANN reads in place.
"""

import math
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels import npu
from fusequant.kernels.ascend import elementwise, operands, weights
from fusequant.kernels.ascend.operands import Values
from fusequant.kernels.ascend.weights import MX_BLOCK, has_mx_scales
from fusequant.kernels.formats import MXFP4, Format, Quantized, input_scale_of, is_block_fp8
from fusequant.kernels.reference.layers import given_scales

_MOST_GROUPS = 1024
_LONGEST_FP4_SIDE = 65535
MOST_DECODED_BYTES = 4 << 30


class Problem(NamedTuple):
    """`shape` is the weight's, in values. Its first axis counts experts if it is `grouped`."""

    weights: Format
    activations: Format | None
    shape: tuple[int, ...]
    grouped: bool = False
    laid_out: bool = False
    dtype: torch.dtype = torch.bfloat16
    bias: torch.dtype | None = None
    with_input_scales: bool = False

    @classmethod
    def of(cls, weight: Quantized, width: int, activations: Format | None, grouped: bool, **more: Any) -> "Problem":
        shape, given = (*weights.stack_and_rows(weight), width), input_scale_of(weight) is not None
        return cls(
            weight.format, activations, shape, grouped, weights.is_laid_out(weight), with_input_scales=given, **more
        )

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def outputs(self) -> int:
        return math.prod(self.shape[self.grouped : -1])

    @property
    def is_bf16(self) -> bool:
        return {self.dtype, self.bias} <= {torch.bfloat16, None}

    @property
    def is_cube_ready(self) -> bool:
        return has_mx_scales(self.activations) and (
            self.laid_out or not weights.needs_layout(self.weights, self.width, self.grouped)
        )


class Job(NamedTuple):
    """Tokens are sorted by expert, and `ends` holds each expert's last row plus one. Later rows give anything."""

    problem: Problem
    tokens: Values | Quantized
    weight: Quantized
    bias: Tensor | None = None
    ends: Tensor | None = None

    def codes(self, for_cube: bool = False) -> Quantized:
        if isinstance(self.tokens, Quantized):
            return self.tokens
        expert_of_row = None
        if self.ends is not None and self.problem.with_input_scales:
            rows = torch.arange(self.tokens.size[0], device=self.ends.device)
            expert_of_row = torch.searchsorted(self.ends, rows, right=True)
        given = given_scales(self.weight, expert_of_row)
        return elementwise.quantize(self.tokens, self.problem.activations, given, for_cube)  # type: ignore[arg-type]

    def mx_codes(self) -> tuple[Tensor, Tensor]:
        """E4M3 codes, and their paired exponents."""
        x = self.codes(for_cube=True)
        if isinstance(self.tokens, Quantized):
            return x.data, weights.paired(x.sf, x.format, *x.data.shape)
        return x.data, x.sf.view(torch.uint8).unflatten(1, (-1, 2))

    def joined(self, tensor: Tensor, trailing: int = 1) -> Tensor:
        """With gate and up as one matrix. `trailing` counts the axes after the rows."""
        return tensor.flatten(int(self.problem.grouped), -1 - trailing)

    def mx_weight_scales(self) -> Tensor:
        sf = self.weight.sf
        is_paired = self.problem.laid_out and self.weight.format != MXFP4
        return self.joined(sf if is_paired else sf.unflatten(-1, (-1, 2)), 2).transpose(-3, -2)


class GemmBackend(Protocol):
    def fits(self, problem: Problem) -> bool: ...

    def multiply(self, job: Job) -> Tensor: ...


def _grouped(x: Tensor, weight: Tensor, ends: Tensor, dtype: torch.dtype, **scales: object) -> Tensor:
    split = {"split_item": 2, "group_type": 0, "group_list_type": 0}  # one result; rows are split at `ends`
    return npu.runtime().npu_grouped_matmul([x], [weight], group_list=ends, output_dtype=dtype, **split, **scales)[0]


def _mx_dense(job: Job, weight: Tensor, **more: object) -> Tensor:
    torch_npu, (x, x_sf) = npu.runtime(), job.mx_codes()
    return torch_npu.npu_quant_matmul(
        x,
        weight,
        job.mx_weight_scales(),
        pertoken_scale=x_sf,
        output_dtype=job.problem.dtype,
        scale_dtype=torch_npu.float8_e8m0fnu,
        pertoken_scale_dtype=torch_npu.float8_e8m0fnu,
        group_sizes=[1, 1, MX_BLOCK],
        **more,
    )


@dataclass(frozen=True)
class CubeFP8:
    """E4M3 by E4M3, with the cube applying an exponent to each 32 values."""

    def fits(self, problem: Problem) -> bool:
        return has_mx_scales(problem.weights) and problem.is_cube_ready

    def multiply(self, job: Job) -> Tensor:
        weight = job.joined(job.weight.data).mT
        if job.ends is None:
            return _mx_dense(job, weight, bias=None if job.bias is None else job.bias.float())
        (x, x_sf), e8m0 = job.mx_codes(), npu.runtime().float8_e8m0fnu
        scales = {"scale": [job.mx_weight_scales()], "per_token_scale": [x_sf]}
        return _grouped(x, weight, job.ends, job.problem.dtype, scale_dtype=e8m0, per_token_scale_dtype=e8m0, **scales)


@dataclass(frozen=True)
class CubeFP4:
    """E4M3 by MXFP4."""

    def fits(self, problem: Problem) -> bool:
        if problem.weights != MXFP4 or not problem.is_cube_ready or problem.width % 64:
            return False
        if problem.grouped:
            return problem.outputs % 64 == 0 and problem.dtype != torch.float32
        return problem.is_bf16 and max(problem.width, problem.outputs) <= _LONGEST_FP4_SIDE

    def multiply(self, job: Job) -> Tensor:
        torch_npu = npu.runtime()
        if job.ends is None:
            weight, bias = (
                job.joined(job.weight.data).view(torch.uint8).mT,
                None if job.bias is None else job.bias[None],
            )
            return _mx_dense(job, weight, bias=bias, x2_dtype=torch_npu.float4_e2m1fn_x2)
        x, x_sf = job.mx_codes()
        return _grouped(
            x,
            job.weight.data.mT,
            job.ends,
            job.problem.dtype,
            antiquant_scale=[job.mx_weight_scales()],
            per_token_scale=[x_sf],
            weight_dtype=torch_npu.float4_e2m1fn_x2,
            per_token_scale_dtype=torch_npu.float8_e8m0fnu,
        )


@dataclass(frozen=True)
class BlockFP8:
    """E4M3 in 1×128 by E4M3 in 128×128, under whole FP32 scales."""

    def fits(self, problem: Problem) -> bool:
        joins = problem.outputs == problem.shape[-2] or problem.shape[-2] % 128 == 0
        return (
            is_block_fp8(problem.weights, problem.activations)
            and not problem.laid_out
            and (joins or not problem.grouped)
        )

    def multiply(self, job: Job) -> Tensor:
        (x, x_sf), (data, sf), dtype = job.codes(), job.weight, job.problem.dtype
        if job.ends is not None:
            return _grouped(x, job.joined(data).mT, job.ends, dtype, scale=[job.joined(sf).mT], per_token_scale=[x_sf])
        # Gate and up can't be one matrix if a block would span them.
        parts = (
            zip(data, sf, strict=True)
            if data.ndim > 2 and data.shape[1] % 128
            else [(job.joined(data), job.joined(sf))]
        )
        options = {"group_sizes": [1, 128, 128], "output_dtype": dtype if job.bias is None else torch.float32}
        products = [npu.runtime().npu_quant_matmul(x, w.mT, s.mT, pertoken_scale=x_sf, **options) for w, s in parts]
        product = torch.cat(products, 1) if len(products) > 1 else products[0]
        return product if job.bias is None else (product + job.bias.float()).to(dtype)


def _side_by_side(values: Values, terms: list[str], dtype: torch.dtype, wanted: Tensor | None = None) -> Tensor:
    rows, width = values.size
    out = values.new(rows * (1 if wanted is None else len(wanted)), len(terms) * width, dtype=dtype)
    elementwise.evaluate(values, out.split(width, 1), terms, wanted)
    return out


@dataclass(frozen=True)
class Decoded:
    """Our kernels decode both operands for a BF16 GEMM.

    BF16 can't hold a code times an FP32 scale. Such an operand is split into a high and a low part, which keep 16 bits
    and lie side by side along K, against two copies of the other. Where both operands are such, or the model is not
    BF16, the GEMM is in FP32: that is exact, and smaller than three products of parts.
    """

    def fits(self, problem: Problem) -> bool:
        return True

    def _tokens(self, job: Job, terms: list[str], dtype: torch.dtype) -> Tensor:
        if job.problem.activations is not None:
            return _side_by_side(operands.scaled(job.codes(), width=job.problem.width), terms, dtype)
        return _side_by_side(job.tokens, terms, job.problem.dtype).to(dtype)  # type: ignore[arg-type]

    def multiply(self, job: Job) -> Tensor:
        problem, fmt = job.problem, job.problem.activations
        is_wide = [fmt is not None and fmt.scale in ("fp32", "e4m3"), problem.weights.scale != "e8m0"]
        dtype = torch.bfloat16 if problem.is_bf16 and not all(is_wide) else torch.float32
        count = 2 if dtype == torch.bfloat16 and any(is_wide) else 1
        x_terms, weight_terms = (["high", "low" if wide else "high"][:count] for wide in is_wide)
        x, weight = self._tokens(job, x_terms, dtype), weights.plain(job.weight)

        def decoded(part: slice | EllipsisType, wanted: Tensor) -> Tensor:
            tensor_scale = None if weight.tensor_scale is None else weight.tensor_scale[part]
            stack = Quantized(weight.data[part], weight.sf[part], weight.format, tensor_scale)
            wanted = wanted.int().repeat_interleave(problem.outputs // problem.shape[-2])
            values = _side_by_side(operands.scaled(stack, width=problem.width), weight_terms, dtype, wanted)
            return values.view(-1, problem.outputs, x.shape[1])

        if job.ends is None:
            with torch.autocast(x.device.type, enabled=False):
                bias = None if job.bias is None else job.bias.to(dtype)
                return F.linear(x, decoded(..., x.new_ones(1))[0], bias).to(problem.dtype)
        counts = job.ends.diff(prepend=job.ends.new_zeros(1))
        step = min(max(MOST_DECODED_BYTES // (problem.outputs * x.shape[1] * dtype.itemsize), 1), _MOST_GROUPS)
        if step >= len(counts):
            return _grouped(x, decoded(..., counts).mT, job.ends, dtype).to(problem.dtype)
        out, starts = x.new_empty((len(x), problem.outputs), dtype=problem.dtype), [0, *job.ends.tolist()]
        for first in range(0, len(counts), step):
            part = slice(first, min(first + step, len(counts)))
            start, stop = starts[part.start], starts[part.stop]
            if stop > start:
                out[start:stop] = _grouped(x[start:stop], decoded(part, counts[part]).mT, job.ends[part] - start, dtype)
        return out


def offered(problem: Problem) -> list[GemmBackend]:
    """Best first. The last always decodes."""
    packed: list[GemmBackend] = (
        [] if problem.grouped and problem.shape[0] > _MOST_GROUPS else [CubeFP8(), CubeFP4(), BlockFP8()]
    )
    return [*(gemm for gemm in packed if gemm.fits(problem)), Decoded()]


def detour(problem: Problem) -> str | None:
    """Why this layer is decoded, if others of its scheme are not."""
    fits_the_cube = has_mx_scales(problem.activations) and (problem.weights == MXFP4 or has_mx_scales(problem.weights))
    if len(offered(problem)) > 1 or not (fits_the_cube or is_block_fp8(problem.weights, problem.activations)):
        return None
    return f"torch_npu has no GEMM for {problem.weights} weights of shape {problem.shape} in {problem.dtype}"
