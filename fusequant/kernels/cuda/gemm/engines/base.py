"""What engines are given, and the steps that they share."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fusequant.kernels import layouts, settings
from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.cuda.moe.routes import Routes
from fusequant.kernels.cuda.quant import elementwise, producers
from fusequant.kernels.cuda.quant.producer_spec import Producer
from fusequant.kernels.cuda.specs import Finish, GemmTiling
from fusequant.kernels.formats import Format, Quantized, ceil_div, input_scale_of
from fusequant.kernels.options import Prologue
from fusequant.kernels.replay import scratch

_MOST_SPLITS, _LEAST_BLOCKS_A_SPLIT = 8, 3


class Problem(NamedTuple):
    """Everything about a product that picks its kernels, apart from the number of tokens.

    `shape` is the weight's, in values, and `source` is as in `Producer`. With `experts`, the product is grouped.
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


class Job(NamedTuple):
    """In a grouped product, the rows of a plain x are tokens, and those of any other are sorted routes."""

    problem: Problem
    x: Tensor | Quantized
    weight: Quantized
    bias: Tensor | None = None
    clamp: float | None = None
    routes: Routes | None = None

    @property
    def rows(self) -> int:
        if self.routes is not None:
            return self.routes.route_rows.numel()
        return len(self.x if isinstance(self.x, Tensor) else self.x.data)

    @property
    def gathers(self) -> bool:
        return self.routes is not None and self.problem.source == "plain"

    @property
    def tiles(self) -> Tensor | None:
        return None if self.routes is None else self.routes.tiles

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return scratch(self.weight.data.new_empty(shape, dtype=dtype))

    def empty_result(self) -> Tensor:
        return self.empty(self.rows, self.problem.columns, dtype=self.problem.dtype)

    def weight_stack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Codes, scales and tensor scales, with one leading dimension."""
        data, sf = (part if part.ndim == 3 else part.view(-1, *part.shape[-2:]) for part in self.weight)
        tensor_scale = self.weight.tensor_scale
        return data, sf, tensor_scale if tensor_scale is None or tensor_scale.ndim == 1 else tensor_scale.view(-1)

    def token_tiles(self, tokens: int) -> int:
        """In a grouped product, the most that its table can hold."""
        return ceil_div(self.rows, tokens) if self.tiles is None else len(self.tiles) - 1

    def tile_count(self, tokens: int, weight_rows: int) -> int:
        return self.token_tiles(tokens) * self.problem.parts * ceil_div(self.problem.outputs, weight_rows)

    def splits(self, tiling: GemmTiling) -> int:
        """The shares of K with which the tiles fill the GPU."""
        tiles = self.tile_count(tiling.tokens, tiling.weight_rows)
        room = settings.usable_multiprocessors(self.weight.data.device) // tiles
        return max(1, min(room, self.problem.width // (128 * _LEAST_BLOCKS_A_SPLIT), _MOST_SPLITS))

    def blocks(self, tiling: GemmTiling, splits: int = 1) -> int:
        slots = settings.usable_multiprocessors(self.weight.data.device) * tiling.blocks_per_sm
        return min(slots, splits * self.tile_count(tiling.tokens, tiling.weight_rows))


class Engine(Protocol):
    @property
    def tile_rows(self) -> int:
        """The tiles that routes must be cut into."""

    def multiply(self, job: Job) -> Tensor: ...


class Tokens(NamedTuple):
    data: Tensor
    sf: Tensor | None
    row_scales: Tensor | None


def _empty_tokens(job: Job, spec: Producer) -> Tokens:
    fmt, rows, width = spec.format, job.rows, job.problem.width
    if spec.target == "arranged":
        width = ceil_div(width, 128) * 128
    data = job.empty(rows, fmt.data_columns(width) if fmt and spec.writes_codes else width, dtype=spec.data_dtype)
    sf = None
    if fmt and spec.target == "swizzled":
        row_tiles = job.token_tiles(layouts.SWIZZLED_ROWS)
        sf = job.empty(*layouts.swizzled_shape(fmt, row_tiles, width), dtype=spec.scale_dtype)
    elif fmt and spec.writes_codes:
        sf = job.empty(*fmt.grid(rows, width), dtype=spec.scale_dtype)
    return Tokens(data, sf, job.empty(rows, 1, dtype=torch.float32) if spec.writes_row_scales else None)


def _tables(job: Job, target: str) -> producers.Tables:
    routes, given = job.routes, input_scale_of(job.weight)
    return producers.Tables(
        routes.row_tokens if routes and job.gathers else None,
        job.tiles if target == "swizzled" else None,
        None if given is None else given.view(-1, job.problem.parts),
        routes.row_experts if routes and given is not None else None,
    )


def tokens_for(job: Job, target: str, operand: torch.dtype = torch.bfloat16) -> Tokens:
    """The job's input in the layout that a GEMM reads. One that has it already is passed on as it is."""
    x, problem = job.x, job.problem
    if isinstance(x, Tensor):
        x = elementwise.realigned(x)
        if target == problem.source and problem.activations is None and not job.gathers:
            return Tokens(x, None, None)
    if not isinstance(x, Tensor) and target == problem.source:
        out = Tokens(*x, None)
    else:
        spec = Producer(
            x.dtype if isinstance(x, Tensor) else x.data.dtype, problem.source, problem.activations, target, operand
        )
        out = _empty_tokens(job, spec)
        producers.produce(spec, x, Prologue(clamp=job.clamp), out, problem.width, _tables(job, target))
    row_scales = out.row_scales if isinstance(x, Tensor) else x.tensor_scale
    return out._replace(row_scales=None if row_scales is None else row_scales.view(-1))


def finish(job: Job, shares: Tensor, row_scales: Tensor | None = None) -> Tensor:
    """Add up `shares`, which lie one below the other, and the bias. With `row_scales`, apply NVFP4's outer scales."""
    problem, out, scaled = job.problem, job.empty_result(), row_scales is not None
    ends = job.routes.ends if job.routes and scaled else None
    spec = Finish(shares.dtype, out.dtype, problem.columns % 8 == 0, problem.with_bias, scaled, ends is not None)
    launch(
        ("cuda.gemm.finish:finish", spec, tilings.FINISH),
        shares, job.weight_stack()[2] if scaled else None, row_scales, ends, job.bias, out,
        problem.parts, len(shares) // len(out),
    )  # fmt: skip
    return out
