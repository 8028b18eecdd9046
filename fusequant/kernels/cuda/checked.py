"""Tries each kernel that has never run on a chip at first use, and replaces one that fails."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fusequant.kernels import first_use, forcing, plans
from fusequant.kernels.cuda import attention_steps, sdpa, sparse_steps, step_samples, steps
from fusequant.kernels.cuda.backend import Cuda, Gemm
from fusequant.kernels.cuda.gemm import samples
from fusequant.kernels.cuda.gemm.backends.base import Problem
from fusequant.kernels.cuda.gemm.backends.gemv import norm_and_project, project, route_and_project
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.reference import activations, casts, fused, sparse, streams
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.steps import Limits

_Operator = Callable[..., None]
_Step = Callable[..., Any]


def checked(planner: Callable[..., _Operator], twin: _Operator) -> Callable[..., _Operator]:
    """A method whose plans run the operator's `twin` in the reference if one of its kernels is faulty."""

    def plan(self: "CheckedCuda", *specs: object) -> _Operator:
        if compiler.is_listing():
            return planner(*specs)
        with compiler.listing() as kernel_ids:
            planner(*specs)
        key, on_sample = tuple(kernel_ids), functools.partial(plans.run, planner)
        built = functools.cache(lambda: planner(*specs))

        def run(*arguments: object) -> None:
            (built() if first_use.operator_passes(self.faults, key, on_sample, twin, arguments) else twin)(*arguments)

        return run

    return plan


def checked_step(twin: _Step, *candidates: _Step, are_ours: bool = True) -> _Step:
    """A method that runs the first of the candidates that agrees with the step's `twin` in the reference, or that.

    A listing keeps our own kernels from being launched unchecked, but not PyTorch's. A step that folds more into a GEMV
    stands or falls with `project`.
    """

    def name_of(function: _Step) -> str:
        return "project" if function.__name__.endswith("_and_project") else function.__name__

    def step(self: "CheckedCuda", *arguments: Any) -> Any:
        if compiler.is_listing():
            return (candidates[0] if are_ours else twin)(*arguments)
        key, device = step_samples.key_of(twin, arguments), step_samples.device_of(arguments)
        for candidate in candidates:
            agrees = functools.partial(step_samples.agrees, candidate, twin, arguments)
            if first_use.passes(self.faults, (candidate, key), name_of(candidate), device, agrees):
                return candidate(*arguments)
        self.replaced_steps.add(name_of(twin))
        forcing.fall_back(f"{name_of(twin)} failed its first-use check")
        return twin(*arguments)

    return step


class CheckedCuda(Cuda):
    """`replaced_steps` names the steps for which the reference has had to stand in."""

    step_limits: Limits | None = steps.LIMITS
    total = checked_step(reference.total, steps.total)
    project_plain = checked_step(reference.project_plain, sparse_steps.project_plain)
    make_rows = checked_step(sparse.make_rows, sparse_steps.make_rows)
    choose_keys = checked_step(sparse.choose_keys, sparse_steps.choose_keys)
    sparse_attention = checked_step(sparse.sparse_attention, sparse_steps.sparse_attention)
    route_by_table = checked_step(reference.route_by_table, sparse_steps.route_by_table)
    spread_streams = checked_step(streams.spread_streams, sparse_steps.spread_streams)
    merge_streams = checked_step(streams.merge_streams, sparse_steps.merge_streams, sparse_steps.merge_streams_in_parts)

    def __init__(self) -> None:
        super().__init__()
        self.faults: first_use.Faults = {}
        self.replaced_steps: set[str] = set()
        self._refused: set[Hashable] = set()

    def has_run(self, kernel_id: compiler.KernelId) -> bool:
        """On a chip of this back end, so that it needs no check."""
        return False

    def failures(self) -> str | None:
        return first_use.summary(self.faults)

    def prepare(self, kernel_ids: Sequence[compiler.KernelId], arch: str) -> None:
        """If an unproven one doesn't compile, its own check fails, and the others compile as they are used."""
        if (key := (arch, *kernel_ids)) not in self._refused:
            try:
                super().prepare(kernel_ids, arch)
            except compiler.CompileError:
                if all(map(self.has_run, kernel_ids)):
                    raise
                self._refused.add(key)

    def is_sound(self, gemm: Gemm, problems: tuple[Problem, ...], device: torch.device) -> bool:
        def agrees() -> bool:
            return all(first_use.is_close(*pair) for pair in samples.results_of(gemm, problems, device))

        name = f"{type(gemm).__name__} for {problems[0].weights}"
        return first_use.passes(self.faults, (gemm, problems), name, device, agrees)


class UnprovenCuda(CheckedCuda):
    """For chips on which no kernel has run."""

    plan_cast = checked(Cuda.plan_cast, casts.cast)
    plan_cast_and_back = checked(Cuda.plan_cast_and_back, casts.cast_and_back)
    plan_cast_back = checked(Cuda.plan_cast_back, casts.cast_back)
    plan_cast_lossless = checked(Cuda.plan_cast_lossless, casts.cast_lossless)
    plan_cast_with_scales = checked(Cuda.plan_cast_with_scales, casts.cast_with_scales)
    plan_unpack_e2m1 = checked(Cuda.plan_unpack_e2m1, casts.unpack_e2m1)
    plan_swiglu = checked(Cuda.plan_swiglu, fused.swiglu)
    plan_swiglu_backward = checked(Cuda.plan_swiglu_backward, fused.swiglu_backward)
    plan_rms_norm_cast = checked(Cuda.plan_rms_norm_cast, fused.rms_norm_cast)
    plan_prologue = checked(Cuda.plan_prologue, activations.prologue)

    add_norm = checked_step(reference.add_norm, steps.add_norm)
    route = checked_step(reference.route, steps.route)
    weigh_streams = checked_step(reference.weigh_streams, steps.weigh_streams)
    rope_and_store = checked_step(reference.rope_and_store, attention_steps.rope_and_store)
    # Ours needs Hopper's shared memory, and TileLang would give it another chip's barriers, whose faults are hangs.
    prefill_attention = checked_step(
        reference.prefill_attention, sdpa.flash_attention, sdpa.prefill_attention, are_ours=False
    )
    absorb_queries = checked_step(reference.absorb_queries, attention_steps.absorb_queries)
    decode_attention = checked_step(reference.decode_attention, attention_steps.decode_attention)
    project = checked_step(reference.project, project)
    norm_and_project = checked_step(reference.norm_and_project, norm_and_project)
    route_and_project = checked_step(reference.route_and_project, route_and_project)
