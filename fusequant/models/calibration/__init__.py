"""Patching with rounding that is guided by sample text."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel

from fusequant.errors import FuseQuantError
from fusequant.models.calibration.batches import regrouped
from fusequant.models.calibration.layerwise import Stepper
from fusequant.models.calibration.solver import TargetSolver
from fusequant.models.checkpoints.stored import check_finite
from fusequant.models.generation.prompts import pick_device
from fusequant.models.load import load
from fusequant.models.patch import check_patchable, dequantize, put_in_place
from fusequant.models.quantization.plan import PLAN_ATTRIBUTE, Plan, make_plan
from fusequant.models.reports import PatchReport
from fusequant.models.texts import File
from fusequant.runtime.distributed.expert_shard import any_shard
from fusequant.runtime.modules.base import QuantModule
from fusequant.runtime.recipes import Recipe, Scheme, as_recipe

ONE_PROCESS = "calibration needs every expert in one process; run `fusequant quantize --calibrate` without torchrun"


def _check_weights(model: PreTrainedModel) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta or hasattr(parameter, "full_tensor"):
            raise FuseQuantError(
                f"{name} is offloaded, on the meta device or split among processes. "
                "Load the whole model on the CPU, and pass device='cuda' to work on a GPU"
            )
        check_finite(name, parameter)


def _quantized_modules(
    model: PreTrainedModel, plan: Plan, batches: list[torch.Tensor], device: torch.device
) -> dict[str, QuantModule]:
    solver = TargetSolver(model, plan, device)
    with torch.autocast(device.type, enabled=False):
        Stepper(model, plan.targets, batches, device).run(solver)
    return {name: solver.quantized_module(name) for name in plan.targets}


@torch.no_grad()
def calibrate(
    model: PreTrainedModel,
    recipe: Recipe | Scheme | str,
    batches: Iterable[Any],
    *,
    device: torch.device | str | None = None,
) -> PatchReport:
    """As `patch`, but each weight is rounded so that its layer's output on `batches` of token ids changes least.

    The work is done a layer at a time on `device`, by default the model's. After an error the model is unchanged.
    """
    recipe = as_recipe(recipe)
    check_patchable(model)
    if any_shard(model):
        raise FuseQuantError(ONE_PROCESS)
    plan, rows = make_plan(model, recipe), regrouped(batches, model)
    _check_weights(model)
    try:
        modules = _quantized_modules(model, plan, rows, model.device if device is None else pick_device(str(device)))
    except torch.OutOfMemoryError as error:
        message = "out of memory: the model is unchanged. Use fewer tokens, or keep it on the CPU and pass device"
        raise FuseQuantError(message) from error.with_traceback(None)
    return put_in_place(model, plan, modules)


def load_calibrated(
    name: File, recipe: Recipe, batches: torch.Tensor, device: torch.device | None, **options: Any
) -> PreTrainedModel:
    """A quantized checkpoint is decoded first, and so stands for the original."""
    model = load(name, None, **options)
    if hasattr(model, PLAN_ATTRIBUTE):
        dequantize(model)
    calibrate(model, recipe, batches, device=device)
    return model
