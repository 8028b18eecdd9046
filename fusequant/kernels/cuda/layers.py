"""Linear, MLP and expert layers over a GPU family's engines, with the signatures of `reference.layers`."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusequant.kernels import forcing, reference, replay, settings
from fusequant.kernels.cuda.gemm.engines.base import Engine, Job, Problem
from fusequant.kernels.cuda.gemm.engines.decoding import MXFP4InFP8
from fusequant.kernels.cuda.gemm.engines.unsorted import Unsorted
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.moe import routes
from fusequant.kernels.cuda.specs import WEIGHT_NAMES
from fusequant.kernels.formats import Format, Quantized, Weight, input_scale_of
from fusequant.kernels.reference.layers import activated_linear


def _problem(
    weight: Quantized, activations: Format | None, dtype: torch.dtype, source: str, with_bias: bool
) -> Problem:
    *stack, width = weight.data.shape
    shape = (*stack, 2 * width if weight.format.element == "e2m1" else width)
    return Problem(weight.format, activations, dtype, shape, source, with_bias, 0, input_scale_of(weight) is not None)


def _on_meta(x: Tensor | Quantized | None) -> Tensor | Quantized | None:
    if isinstance(x, Weight):
        return Weight.of(*map(_on_meta, (*x, x.tensor_scale, x.input_scale)), format=x.format)  # type: ignore[arg-type,misc]
    if isinstance(x, Quantized):
        data, sf, tensor_scale = (_on_meta(part) for part in (*x, x.tensor_scale))
        return Quantized(data, sf, x.format, tensor_scale, x.swizzled)  # type: ignore[arg-type]
    return None if x is None else torch.empty_like(x, device="meta")


def sort_for(engine: Engine, problem: Problem, indices: Tensor) -> routes.Routes:
    # Engines of FP8 tokens scatter them to their rows. The others gather them, and so need each row's token.
    gathers = problem.weights in WEIGHT_NAMES and not isinstance(engine, MXFP4InFP8)
    return routes.sort(indices, problem.experts, engine.tile_rows, inverse=gathers)


def run_experts(engine: Engine | Unsorted, first: Job, second: Job, indices: Tensor, weights: Tensor) -> Tensor:
    """`second` lacks its input, and both lack their routes."""
    if isinstance(engine, Unsorted):
        return engine.experts(first, second, indices, weights)
    sorted_routes = sort_for(engine, first.problem, indices)
    hidden = engine.multiply(first._replace(routes=sorted_routes))
    rows = engine.multiply(second._replace(x=hidden, routes=sorted_routes))
    return routes.combine(rows, sorted_routes.route_rows, weights)


class Layers:
    """`engines(problems, arch)` lists all that can serve a layer, and `pick` chooses one for a number of rows.

    It is offered those that pass `is_sound(engine, problems, device)`. If none does, the reference runs.
    """

    def __init__(
        self,
        engines: Callable[[Sequence[Problem], str], Sequence[Engine]],
        pick: Callable[[Sequence[Engine], Problem, int, int], Engine],
        is_sound: Callable[[Engine, tuple[Problem, ...], torch.device], bool] = lambda *_: True,
    ) -> None:
        self.engines, self._pick, self._is_sound = engines, pick, is_sound
        self._programs: dict[object, list[compiler.Program]] = {}

    def _choose(self, jobs: Sequence[Job], rows: int, run: Callable[..., Tensor], *others: Tensor) -> Engine | None:
        """The first call compiles and checks every engine, so that no later token count has to."""
        problems, device = tuple(job.problem for job in jobs), jobs[0].weight.data.device
        arch = compiler.architecture(device)
        engines = self.engines(problems, arch)
        key = problems, arch, jobs[-1].clamp is None, *(other.dtype for other in others)
        with replay.unwatched():
            if key not in self._programs:
                stand_ins = [Job(job.problem, *map(_on_meta, job[1:4]), job.clamp) for job in jobs]  # type: ignore
                with compiler.listing(arch) as programs:
                    for engine in engines:
                        run(engine, *stand_ins, *map(_on_meta, others))
                self._programs[key] = programs
            compiler.prepare(self._programs[key], arch)
            sound = [engine for engine in engines if compiler.is_listing() or self._is_sound(engine, problems, device)]
        if not sound:
            forcing.fall_back(f"no kernel for {problems[0].weights} passed its first-use check")
            return None
        return self._pick(sound, problems[0], rows, settings.usable_multiprocessors(device))

    def _dense(self, job: Job, fallback: Callable[[], Tensor]) -> Tensor:
        job = job._replace(bias=None if job.bias is None else job.bias.to(job.problem.dtype))
        engine = self._choose([job], job.rows, lambda engine, job: engine.multiply(job))
        return fallback() if engine is None else engine.multiply(job)

    def linear(self, x: Tensor, weight: Quantized, bias: Tensor | None, activations: Format | None) -> Tensor:
        job = Job(_problem(weight, activations, x.dtype, "plain", bias is not None), x, weight, bias)
        return self._dense(job, functools.partial(reference.linear, x, weight, bias, activations))

    def linear_of_codes(self, x: Quantized, weight: Quantized, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        problem = _problem(weight, x.format, dtype, "swizzled" if x.swizzled else "linear", bias is not None)
        fallback = functools.partial(reference.linear_of_codes, x, weight, bias, dtype)
        return self._dense(Job(problem, x, weight, bias), fallback)

    def mlp(
        self,
        x: Tensor,
        gate_up: Quantized,
        gate_up_bias: Tensor | None,
        down: Quantized,
        down_bias: Tensor | None,
        activations: Format | None,
        clamp: float | None,
    ) -> Tensor:
        hidden = self.linear(x, gate_up, gate_up_bias, activations)
        job = Job(_problem(down, activations, x.dtype, "swiglu", down_bias is not None), hidden, down, down_bias, clamp)
        return self._dense(job, functools.partial(activated_linear, hidden, down, down_bias, activations, clamp))

    def experts(
        self,
        x: Tensor,
        indices: Tensor,
        weights: Tensor,
        gate_up: Quantized,
        down: Quantized,
        activations: Format | None,
        clamp: float | None,
    ) -> Tensor:
        jobs = [
            Job(
                _problem(weight, activations, x.dtype, source, False)._replace(experts=len(down.data)),
                x,
                weight,
                None,
                clamp,
            )
            for weight, source in ((gate_up, "plain"), (down, "swiglu"))
        ]
        engine = self._choose(jobs, indices.numel(), run_experts, indices, weights)
        if engine is None:
            return reference.experts(x, indices, weights, gate_up, down, activations, clamp)
        return run_experts(engine, jobs[0], jobs[1], indices, weights)


def narrowest(engines: Sequence[Engine], problem: Problem, rows: int) -> Engine:
    """The first of the narrowest tiles that hold all tokens, or nearly every expert's rows, or else of the widest."""
    needed = rows / problem.experts + 1.5 * (rows / problem.experts) ** 0.5 if problem.experts else rows
    return min(engines, key=lambda engine: (engine.tile_rows < needed, abs(engine.tile_rows - needed)))
