"""No kernel has run on a Blackwell before, so each is compared with the reference on a small input at first use."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusequant.kernels import first_use, replay, samples
from fusequant.kernels.cuda.gemm.engines.base import Engine, Problem
from fusequant.kernels.cuda.jit import compiler

_faults: first_use.Faults = {}


def failures() -> str | None:
    return first_use.summary(_faults)


def engine_is_sound(engine: Engine, problems: tuple[Problem, ...], device: torch.device) -> bool:
    def agrees() -> bool:
        return all(first_use.is_close(*pair) for pair in samples.results_of(engine, problems, device))

    name = f"{type(engine).__name__} for {problems[0].weights}"
    return first_use.passes(_faults, (engine, problems), name, device, agrees)


def checked(operator: Callable[..., None]) -> Callable[..., None]:
    """An operator that writes to its arguments, or its twin in `reference` if one of its kernels is faulty."""

    @functools.wraps(operator)
    def call(*arguments: Any) -> None:
        if compiler.is_listing():
            return operator(*arguments)
        with replay.unwatched(), compiler.listing() as programs:
            operator(*arguments)
        return first_use.run_checked(_faults, tuple(programs), operator, arguments)

    return call
