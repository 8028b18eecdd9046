"""What GEMM back ends are given, and the steps that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fusequant.kernels import layouts, plans, settings
from fusequant.kernels.backend import Matrix, MatrixSpec, WeightTensors
from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.moe.routes import Routes
from fusequant.kernels.cuda.quant.activations import Quantizer, plan_quantizer
from fusequant.kernels.cuda.specs import WEIGHT_NAMES, Epilogue, GemmTiling
from fusequant.kernels.formats import Format, Quantized, ceil_div, input_scale_of
from fusequant.kernels.options import Prologue
from fusequant.kernels.plans import TensorSpec

_MOST_SPLITS, _LEAST_BLOCKS_A_SPLIT = 8, 3

Tokens = tuple[Tensor, Any, Tensor | None]  # data, any scales, and any row scales, as a GEMM reads them
TokensPlan = Callable[[Any, WeightTensors, Routes | None], Tokens]  # from a `Matrix`
GemmPlan = Callable[[Tokens, WeightTensors, Tensor | None, Routes | None], Tensor]  # with a bias and routes
GatedPlan = Callable[[Tokens, WeightTensors, Routes | None], Tokens]  # gate and up, then SwiGLU
PairPlan = Callable[[Matrix, WeightTensors, WeightTensors, Routes | None], Tensor]  # gate and up, then down
ProductPlan = Callable[[Matrix, WeightTensors, Tensor | None, Routes | None], Tensor]  # both in turn


class Problem(NamedTuple):
    """Everything about a product that picks its kernels, apart from the number of tokens.

    `shape` is the weight's, in values, and `source` is as in `Quantizer`. With `experts`, the product is grouped.
    """

    weights: Format
    activations: Format | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    source: str = "plain"
    with_bias: bool = False
    experts: int = 0
    with_input_scales: bool = False

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def parts(self) -> int:
        return 2 if len(self.shape) == 3 + bool(self.experts) else 1

    @property
    def columns(self) -> int:
        return self.parts * self.outputs

    @property
    def with_row_scales(self) -> bool:
        return self.activations is not None and self.activations.scale == "e4m3"

    @property
    def rows_format(self) -> Format | None:
        """That of both sides, if each has a scale a row. The tensor cores then multiply their codes as they are."""
        return self.weights if self.weights.is_per_row and self.activations else None

    @property
    def is_decoded(self) -> bool:
        """Whether the weights are decoded to 16 bits, wherever no block-scaled product takes them."""
        return self.weights in WEIGHT_NAMES and self.rows_format is None

    @property
    def gathers(self) -> bool:
        """In a grouped product, the rows of a plain x are tokens, and those of any other are sorted routes."""
        return bool(self.experts) and self.source == "plain"


class Job(NamedTuple):
    """The key of a product's plan. `rows` counts those of the result: tokens, or routes if it is grouped."""

    problem: Problem
    x: MatrixSpec
    rows: int
    clamp: float | None = None

    @property
    def values(self) -> TensorSpec:
        return self.x if isinstance(self.x, TensorSpec) else self.x.data

    @property
    def result(self) -> TensorSpec:
        return self.values.new(self.rows, self.problem.columns, dtype=self.problem.dtype)

    def kernel(self, *kernel_id: Hashable) -> compiler.Kernel:
        return compiler.kernel(kernel_id, self.values.device)

    def allocator(self, *shape: int, dtype: torch.dtype) -> Callable[[], Tensor]:
        return plans.allocator(self.values.new(*shape, dtype=dtype))

    def weight_stack(self) -> Callable[[WeightTensors], tuple[Tensor, Tensor, Tensor | None]]:
        """Gives codes, scales and tensor scales one leading dimension."""
        fmt, (*stack, rows, width) = self.problem.weights, self.problem.shape
        if len(stack) == 1:
            return itemgetter(0, 1, 2)
        count, columns, (down, across) = math.prod(stack), fmt.data_columns(width), fmt.scales_shape(rows, width)

        def stacked(weight: WeightTensors) -> tuple[Tensor, Tensor, Tensor | None]:
            data, sf, outer, _ = weight
            outer = None if outer is None else outer.view(-1)
            return data.view(count, rows, columns), sf.view(count, down, across), outer

        return stacked

    def token_tiles(self, tokens: int) -> int:
        """In a grouped product, the most that its table can hold."""
        experts = self.problem.experts
        return layouts.most_tiles(self.rows, experts, tokens) if experts else ceil_div(self.rows, tokens)

    def tile_count(self, tokens: int, weight_rows: int) -> int:
        return self.token_tiles(tokens) * self.problem.parts * ceil_div(self.problem.outputs, weight_rows)

    def splits(self, tiling: GemmTiling) -> int:
        """Into how many K is split, so that the tiles fill the GPU."""
        tiles = self.tile_count(tiling.tokens, tiling.weight_rows)
        room = settings.usable_multiprocessors(self.values.device) // tiles
        return max(1, min(room, self.problem.width // (128 * _LEAST_BLOCKS_A_SPLIT), _MOST_SPLITS))

    def blocks(self, tiling: GemmTiling, splits: int = 1) -> int:
        slots = settings.usable_multiprocessors(self.values.device) * tiling.blocks_per_sm
        return min(slots, splits * self.tile_count(tiling.tokens, tiling.weight_rows))


class GemmBackend(Protocol):
    @property
    def tile_rows(self) -> int:
        """The tiles that routes must be cut into."""

    @property
    def scatters(self) -> bool:
        """Whether it casts each token once, into all its routes' rows, unless `rows_format`.

        Gathering instead needs each row's token.
        """

    def plan(self, job: Job) -> ProductPlan: ...


class TwoSteps(ABC):
    """A GEMM back end that first prepares its tokens."""

    scatters = False

    @abstractmethod
    def plan_tokens(self, job: Job) -> TokensPlan: ...

    @abstractmethod
    def plan_gemm(self, job: Job) -> GemmPlan: ...

    def plan(self, job: Job) -> ProductPlan:
        tokens, gemm = self.plan_tokens(job), self.plan_gemm(job)
        return lambda x, weight, bias, routes: gemm(tokens(x, weight, routes), weight, bias, routes)


class Gated(TwoSteps):
    """One that can also apply SwiGLU in its epilogue."""

    @abstractmethod
    def fuses(self, problem: Problem) -> bool:
        """Whether `plan_gated` takes this gate and up."""

    @abstractmethod
    def plan_gated(self, job: Job) -> GatedPlan:
        """The GEMM with SwiGLU and any cast in its epilogue. Its result is what `plan_gemm` takes as tokens."""


def plan_pair(gemm: GemmBackend, first: Job, second: Job, down_gemm: GemmBackend | None = None) -> PairPlan:
    """An MLP without biases. A `down_gemm` must read tokens as `gemm` does."""
    down_gemm = down_gemm or gemm
    if isinstance(gemm, Gated) and isinstance(down_gemm, TwoSteps) and gemm.fuses(first.problem):
        tokens, gated, last = gemm.plan_tokens(first), gemm.plan_gated(first), down_gemm.plan_gemm(second)
        return lambda x, up, down, routes: last(gated(tokens(x, up, routes), up, routes), down, None, routes)
    gate_up, product = gemm.plan(first), down_gemm.plan(second)
    return lambda x, up, down, routes: product(gate_up(x, up, None, routes), down, None, routes)


def tensors_of(weight: Quantized) -> WeightTensors:
    return weight.data, weight.sf, weight.tensor_scale, input_scale_of(weight)


def multiply(
    backend: GemmBackend,
    problem: Problem,
    x: Matrix,
    weight: Quantized,
    bias: Tensor | None = None,
    routes: Routes | None = None,
) -> Tensor:
    """Plan one product and run it, for checks and benchmarks."""
    rows = len(x if isinstance(x, Tensor) else x.data) if routes is None else routes.route_rows.numel()
    return backend.plan(Job(problem, plans.describe(x), rows))(x, tensors_of(weight), bias, routes)


def _token_specs(job: Job, spec: Quantizer) -> tuple[TensorSpec, TensorSpec | None, TensorSpec | None]:
    fmt, rows, width, new = spec.format, job.rows, job.problem.width, job.values.new
    if spec.target == "interleaved":
        width = ceil_div(width, 128) * 128
    data = new(rows, fmt.data_columns(width) if fmt and spec.writes_codes else width, dtype=spec.data_dtype)
    sf = None
    if fmt and spec.target == "swizzled":
        sf = new(*layouts.swizzled_shape(fmt, job.token_tiles(layouts.SWIZZLED_ROWS), width), dtype=spec.scale_dtype)
    elif fmt and spec.writes_codes:
        sf = new(*fmt.grid(rows, width), dtype=spec.scale_dtype)
    return data, sf, new(rows, 1, dtype=torch.float32) if spec.writes_row_scales else None


def _flat(row_scales: Tensor | None) -> Tensor | None:
    return None if row_scales is None else row_scales.view(-1)


def plan_tokens(job: Job, target: str, operand: torch.dtype = torch.bfloat16) -> TokensPlan:
    """The job's input in the layout that a GEMM reads. One that has it already is passed on as it is."""
    problem, is_cast = job.problem, not isinstance(job.x, TensorSpec)
    gathers, grouped, parts = problem.gathers, bool(problem.experts), problem.parts
    values, as_aligned = plans.aligned(job.values)
    if target == problem.source and is_cast:
        return lambda x, *_: (x[0], x[1], _flat(x.tensor_scale))
    if target == problem.source and problem.activations is None and not gathers:
        return lambda x, *_: (as_aligned(x), None, None)
    tiled = grouped and target == "swizzled"
    spec = Quantizer(values.dtype, problem.source, problem.activations, target, operand, gathered=gathers, tiled=tiled)
    if problem.with_input_scales:
        spec = spec._replace(input_scales="expert" if grouped else "layer")
    data, sf, row_scales = _token_specs(job, spec)
    quantize = plan_quantizer(
        spec, job.values if is_cast else values, Prologue(clamp=job.clamp), data, sf, problem.width
    )
    new_data = plans.allocator(data)
    new_sf, new_row_scales = (None if part is None else plans.allocator(part) for part in (sf, row_scales))

    def tokens(x: Any, weight: WeightTensors, routes: Routes | None) -> Tokens:
        data, sf = new_data(), None if new_sf is None else new_sf()
        row_scales = None if new_row_scales is None else new_row_scales()
        values, x_sf = x if is_cast else (as_aligned(x), None)
        given = None if weight[3] is None else weight[3].view(-1, parts)
        if routes is None:
            quantize(values, x_sf, None, None, None, given, None, data, sf, row_scales)
        else:
            tables = routes.row_tokens if gathers else None, routes.tiles if tiled else None, given
            quantize(values, x_sf, None, *tables, None if given is None else routes.row_experts, data, sf, row_scales)
        return data, sf, _flat(x.tensor_scale if is_cast else row_scales)

    return tokens


def plan_epilogue(job: Job, dtype: torch.dtype, splits: int = 1, scaled: bool = False) -> Callable[..., Tensor]:
    """Adds up partials of `dtype`, which lie one below the other, and the bias. `scaled` applies NVFP4's outer scales.

    The plan takes the partials and the bias, and if `scaled` the tensor scales, the row scales and any experts' ends.
    """
    problem, empty, parts = job.problem, plans.allocator(job.result), job.problem.parts
    grouped = scaled and bool(problem.experts)
    spec = Epilogue(dtype, problem.dtype, problem.columns % 8 == 0, problem.with_bias, scaled, grouped)
    kernel = job.kernel("cuda.gemm.epilogue:epilogue", spec, tilings.EPILOGUE)

    def epilogue(partials: Tensor, bias: Tensor | None, outer: tuple[Tensor | None, ...] = (None,) * 3) -> Tensor:
        out = empty()
        kernel(partials, *outer, bias, out, parts, splits)
        return out

    return epilogue
