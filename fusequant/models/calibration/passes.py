"""A pass over a model's layers, and the one that rounds them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels.forcing import say_once
from fusequant.models.calibration.journal import Journal
from fusequant.models.calibration.layerwise import Stepper
from fusequant.models.calibration.originals import Originals
from fusequant.models.calibration.solver import TargetSolver
from fusequant.models.progress import progress
from fusequant.models.quantization.packer import Packer
from fusequant.models.quantization.plan import Plan
from fusequant.models.quantization.targets import is_like_gpt_oss
from fusequant.runtime.calibration.graphs import keeping_graphs

Tensors = dict[str, Tensor]


@contextlib.contextmanager
def stepping(originals: Originals, plan: Plan, batches: Sequence[Tensor], copies: int) -> Iterator[Stepper]:
    # gpt-oss's experts run as stock modules, and are left for plain rounding.
    targets = {name: target for name, target in plan.targets.items() if not is_like_gpt_oss(target.skeleton)}
    try:
        with (
            torch.inference_mode(False),  # attention is probed for its gradients
            torch.no_grad(),
            torch.autocast(originals.device.type, enabled=False),
            keeping_graphs(originals.device),
            contextlib.closing(Stepper(originals, targets, batches, copies)) as stepper,
        ):
            yield stepper
    except torch.OutOfMemoryError as error:
        remedy = "" if originals.contents else ", or keep the model on the CPU and pass device. It is unchanged"
        raise FuseQuantError(f"out of memory: use fewer tokens{remedy}") from error.with_traceback(None)


def go_through(stepper: Stepper, step: Callable[[str], Tensors], label: str, journal: Journal | None) -> Tensors:
    """`step` finishes a part. What it gives goes to the journal, or without one is returned."""
    (done, stepper.streams), kept = journal.resume(stepper.device) if journal else (0, []), Tensors()
    if done:
        say_once(f"resumes {label.lower()} after {done} of {len(stepper.parts)} layers")
    for part in stepper.parts[:done]:
        stepper.skip(part)
    for index, part in enumerate(progress(stepper.parts[done:], label), done):
        if journal:
            journal.add(index, step(part), stepper.streams)
        else:
            kept |= step(part)
    return kept


def round_layers(
    originals: Originals, plan: Plan, batches: Sequence[Tensor], smooth: bool, journal: Journal | None = None
) -> Tensors:
    """The quantized modules' state and the tensors that smoothing changed, by key, on the CPU."""
    packer = Packer(plan, originals.source)

    def step(part: str) -> Tensors:
        stepper.finish(part, solver := TargetSolver(stepper, plan, packer, part, smooth))
        solver.round_unreached()
        tensors = solver.revised
        for name, module in solver.modules.items():
            tensors |= module.state_dict(prefix=f"{name}.")
        return {key: value.cpu() for key, value in tensors.items()}

    with stepping(originals, plan, batches, 2) as stepper:
        return go_through(stepper, step, "Calibrating", journal)
