"""What the back ends for NVIDIA's GPUs share: the operators, and layers over each family's choice of GEMM back ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fusequant.kernels import forcing, settings
from fusequant.kernels.backend import (
    ExpertsOfCodesPlan,
    ExpertsPlan,
    LinearOfCodesPlan,
    LinearPlan,
    LinearSpec,
    Matrix,
    MatrixSpec,
    MLPOfCodesPlan,
    MLPPlan,
    RoutedLinearPlan,
    WeightTensors,
)
from fusequant.kernels.cuda import sdpa
from fusequant.kernels.cuda.gemm.backends.base import (
    Gated,
    GemmBackend,
    Job,
    PairPlan,
    Problem,
    ProductPlan,
    plan_pair,
)
from fusequant.kernels.cuda.gemm.backends.gemv import Unsorted
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.moe import routes
from fusequant.kernels.cuda.quant import activations, elementwise
from fusequant.kernels.plans import QuantizedSpec, TensorSpec
from fusequant.kernels.reference import Reference
from fusequant.kernels.reference.activations import take_rows
from fusequant.kernels.reference.layers import activated_linear

Gemm = GemmBackend | Unsorted
_Plan = TypeVar("_Plan")


def _problem(layer: LinearSpec, dtype: torch.dtype, source: str, experts: int = 0) -> Problem:
    formats = layer.weights, layer.activations
    return Problem(
        *formats, dtype, tuple(layer.shape), source, layer.bias is not None, experts, layer.with_input_scales
    )


def plan_sort(gemm: GemmBackend, problem: Problem, indices: TensorSpec) -> Callable[[Tensor], routes.Routes]:
    gathers = problem.source == "linear" or problem.rows_format is not None or not gemm.scatters
    return routes.plan_sort(indices, problem.experts, gemm.tile_rows, gathers)


def as_routed(x: Matrix, sorted_routes: routes.Routes) -> Matrix:
    """What the first grouped product takes. It gathers values as it casts them, but codes must come in order."""
    return x if isinstance(x, Tensor) or sorted_routes.row_tokens is None else take_rows(x, sorted_routes.row_tokens)


def plan_by_route(gemm: Gemm, job: Job, indices: TensorSpec) -> RoutedLinearPlan:
    if isinstance(gemm, Unsorted):
        return gemm.plan_routed_linear(job, indices)
    sort, product = plan_sort(gemm, job.problem, indices), gemm.plan(job)

    def by_route(x: Tensor, indices: Tensor, weight: WeightTensors) -> Tensor:
        sorted_routes = sort(indices)
        return product(x, weight, None, sorted_routes).index_select(0, sorted_routes.route_rows.flatten().clamp(min=0))

    return by_route


def _plan_product(gemm: GemmBackend, job: Job) -> ProductPlan:
    return gemm.plan(job)


def _plan_experts(
    gemm: Gemm, first: Job, second: Job, indices: TensorSpec, weights: TensorSpec
) -> Callable[..., Tensor]:
    if isinstance(gemm, Unsorted):
        return gemm.plan_experts(first, second, indices, weights)
    sort, pair = plan_sort(gemm, first.problem, indices), plan_pair(gemm, first, second)
    combine = routes.plan_combine(second.result, indices.new(*indices.shape, dtype=torch.int32), weights)

    def experts(x: Matrix, indices: Tensor, weights: Tensor, first: WeightTensors, second: WeightTensors) -> Tensor:
        sorted_routes = sort(indices)
        rows = pair(as_routed(x, sorted_routes), first, second, sorted_routes)
        return combine(rows, sorted_routes.route_rows, weights)

    return experts


def narrowest(gemms: Sequence[Gemm], problem: Problem, rows: int) -> Gemm:
    """The first of the narrowest tiles that hold all tokens, or nearly every expert's rows, or else of the widest."""
    needed = rows / problem.experts + 1.5 * (rows / problem.experts) ** 0.5 if problem.experts else rows
    tiled = (gemm for gemm in gemms if not isinstance(gemm, Unsorted))
    return min(tiled, key=lambda gemm: (gemm.tile_rows < needed, abs(gemm.tile_rows - needed)))


class ReferenceOnCuda(Reference):
    """The reference's own prefill attention would make a prompt several times slower than the modules."""

    prefill_attention = staticmethod(sdpa.prefill_attention)


class Cuda(ReferenceOnCuda, ABC):
    plan_cast = staticmethod(elementwise.plan_cast)
    plan_cast_and_back = staticmethod(elementwise.plan_cast_and_back)
    plan_cast_back = staticmethod(elementwise.plan_cast_back)
    plan_cast_lossless = staticmethod(elementwise.plan_cast_lossless)
    plan_cast_with_scales = staticmethod(elementwise.plan_cast_with_scales)
    plan_unpack_e2m1 = staticmethod(elementwise.plan_unpack_e2m1)
    plan_swiglu = staticmethod(elementwise.plan_swiglu)
    plan_swiglu_backward = staticmethod(elementwise.plan_swiglu_backward)
    plan_rms_norm_cast = staticmethod(elementwise.plan_rms_norm_cast)
    plan_prologue = staticmethod(activations.plan_prologue)

    def __init__(self) -> None:
        self._kernel_ids: dict[Hashable, list[compiler.KernelId]] = {}

    @abstractmethod
    def gemms(self, problems: Sequence[Problem], arch: str) -> Sequence[Gemm]:
        """All that can serve a layer of these products."""

    def pick(self, offered: Sequence[Gemm], problem: Problem, rows: int, multiprocessors: int) -> Gemm:
        return narrowest(offered, problem, rows)

    def prepare(self, kernel_ids: Sequence[compiler.KernelId], arch: str) -> None:
        """All at once, which is in parallel."""
        compiler.prepare(kernel_ids, arch)

    def is_sound(self, gemm: Gemm, problems: tuple[Problem, ...], device: torch.device) -> bool:
        """One that isn't is never offered. With none left, the reference runs."""
        return True

    def _best(self, jobs: Sequence[Job], plan: Callable[..., object], *others: TensorSpec) -> Gemm | None:
        """A layer's first plan compiles and checks every GEMM back end, so that no later token count has to."""
        problems, device = tuple(job.problem for job in jobs), jobs[0].values.device
        arch = compiler.architecture(device)
        gemms = self.gemms(problems, arch)
        key = problems, arch, jobs[-1].clamp is None, *(other.dtype for other in others)
        if key not in self._kernel_ids:
            with compiler.listing(arch) as kernel_ids:
                for gemm in gemms:
                    plan(gemm, *jobs, *others)
            self._kernel_ids[key] = list(dict.fromkeys(kernel_ids))
        self.prepare(self._kernel_ids[key], arch)
        sound = [gemm for gemm in gemms if compiler.is_listing() or self.is_sound(gemm, problems, device)]
        if not sound:
            forcing.fall_back(f"no kernel for {problems[0].weights} passed its first-use check")
            return None
        return self.pick(sound, problems[0], jobs[0].rows, settings.usable_multiprocessors(device))

    def _plan_best(self, jobs: Sequence[Job], plan: Callable[..., _Plan], *others: TensorSpec) -> _Plan | None:
        best = self._best(jobs, plan, *others)
        return None if best is None else plan(best, *jobs, *others)

    def _plan_dense(
        self, x: MatrixSpec, layer: LinearSpec, dtype: torch.dtype, source: str, clamp: float | None = None
    ) -> Callable[[Matrix, WeightTensors, Tensor | None], Tensor] | None:
        rows = (x if isinstance(x, TensorSpec) else x.data).shape[0]
        job = Job(_problem(layer, dtype, source), x, rows, clamp)
        product = self._plan_best([job], _plan_product)
        if product is None:
            return None
        if layer.bias in (None, dtype):
            return lambda x, weight, bias: product(x, weight, bias, None)
        return lambda x, weight, bias: product(x, weight, None if bias is None else bias.to(dtype), None)

    def plan_linear(self, x: TensorSpec, layer: LinearSpec) -> LinearPlan:
        return self._plan_dense(x, layer, x.dtype, "plain") or super().plan_linear(x, layer)

    def plan_linear_of_codes(self, x: QuantizedSpec, layer: LinearSpec, dtype: torch.dtype) -> LinearOfCodesPlan:
        source = "swizzled" if x.swizzled else "linear"
        return self._plan_dense(x, layer, dtype, source) or super().plan_linear_of_codes(x, layer, dtype)

    def _plan_down(
        self, first: Callable[..., Tensor], x: TensorSpec, down: LinearSpec, clamp: float | None, dtype: torch.dtype
    ) -> Callable[..., Tensor]:
        """An MLP, given the plan for its gate and up."""

        def by_reference(hidden: Tensor, weight: WeightTensors, bias: Tensor | None) -> Tensor:
            return activated_linear(hidden, self.weight(weight, down), bias, down.activations, clamp)

        hidden = x.new(x.shape[0], 2 * down.shape[-1], dtype=dtype)
        second = self._plan_dense(hidden, down, dtype, "swiglu", clamp) or by_reference
        return lambda x, gate_up, gate_up_bias, down, bias: second(first(x, gate_up, gate_up_bias), down, bias)

    def _plan_fused(self, first: Job, down: LinearSpec) -> PairPlan | None:
        """A dense MLP whose first GEMM applies SwiGLU, if that is the best one, and of the same kind as the second."""
        second = Job(_problem(down, first.problem.dtype, "swiglu"), first.result, first.rows, first.clamp)
        offered = self.gemms([first.problem], compiler.architecture(first.values.device))
        fusing = [gemm for gemm in offered if isinstance(gemm, Gated) and gemm.fuses(first.problem)]
        if not fusing or second.problem.with_bias:
            return None
        for each in fusing:  # at any token count, so that no later one has to compile
            each.plan_gated(first)
        gemm, down_gemm = (self._best([job], _plan_product) for job in (first, second))
        if isinstance(gemm, Gated) and gemm in fusing and isinstance(down_gemm, type(gemm)):
            return plan_pair(gemm, first, second, down_gemm)
        return None

    def plan_mlp(self, x: TensorSpec, gate_up: LinearSpec, down: LinearSpec, clamp: float | None) -> MLPPlan:
        apart = self._plan_down(self.plan_linear(x, gate_up), x, down, clamp, x.dtype)
        fused = self._plan_fused(Job(_problem(gate_up, x.dtype, "plain"), x, x.shape[0], clamp), down)
        return apart if fused is None else lambda x, gate_up, _, down, __: fused(x, gate_up, down, None)

    def plan_mlp_of_codes(
        self, x: QuantizedSpec, gate_up: LinearSpec, down: LinearSpec, clamp: float | None, dtype: torch.dtype
    ) -> MLPOfCodesPlan:
        return self._plan_down(self.plan_linear_of_codes(x, gate_up, dtype), x.data, down, clamp, dtype)

    def plan_routed_linear(self, x: TensorSpec, indices: TensorSpec, layer: LinearSpec) -> RoutedLinearPlan:
        job = Job(_problem(layer, x.dtype, "plain", layer.shape[0]), x, indices.numel())
        return self._plan_best([job], plan_by_route, indices) or super().plan_routed_linear(x, indices, layer)

    def _plan_routed(
        self, first: Job, down: LinearSpec, indices: TensorSpec, weights: TensorSpec
    ) -> Callable[..., Tensor] | None:
        """Experts, given the job for their gate and up."""
        problem = _problem(down, first.problem.dtype, "swiglu", first.problem.experts)
        second = Job(problem, first.result, first.rows, first.clamp)
        return self._plan_best([first, second], _plan_experts, indices, weights)

    def plan_experts(
        self,
        x: TensorSpec,
        indices: TensorSpec,
        weights: TensorSpec,
        gate_up: LinearSpec,
        down: LinearSpec,
        clamp: float | None,
    ) -> ExpertsPlan:
        first = Job(_problem(gate_up, x.dtype, "plain", down.shape[0]), x, indices.numel(), clamp)
        plan = self._plan_routed(first, down, indices, weights)
        return plan or super().plan_experts(x, indices, weights, gate_up, down, clamp)

    def plan_experts_of_codes(
        self,
        x: QuantizedSpec,
        indices: TensorSpec,
        weights: TensorSpec,
        gate_up: LinearSpec,
        down: LinearSpec,
        clamp: float | None,
        dtype: torch.dtype,
    ) -> ExpertsOfCodesPlan:
        rows = indices.numel()
        data, sf = (part.new(rows, part.shape[1]) for part in (x.data, x.sf))
        routed = QuantizedSpec(data, sf, x.format, None if x.tensor_scale is None else x.tensor_scale.new(rows, 1))
        first = Job(_problem(gate_up, dtype, "linear", down.shape[0]), routed, rows, clamp)
        plan = self._plan_routed(first, down, indices, weights)
        return plan or super().plan_experts_of_codes(x, indices, weights, gate_up, down, clamp, dtype)
