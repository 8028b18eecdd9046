"""Patching with rounding that is guided by sample text."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel

from fusequant.errors import FuseQuantError
from fusequant.models import patching
from fusequant.models.calibration.batches import regrouped
from fusequant.models.calibration.solving import SiteSolver
from fusequant.models.calibration.stepping import Stepper
from fusequant.models.loading import load
from fusequant.models.planning import PLAN_ATTRIBUTE, Plan, make_plan
from fusequant.models.prompting import pick_device
from fusequant.models.reports import PatchReport
from fusequant.models.texts import File
from fusequant.runtime.recipes import Recipe, Scheme, as_recipe
from fusequant.runtime.shares import any_share

ONE_PROCESS = "calibration needs every expert in one process; run `fusequant quantize --calibrate` without torchrun"


def _check_weights(model: Any) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta or hasattr(parameter, "full_tensor"):
            raise FuseQuantError(
                f"{name} is offloaded, on the meta device or split among processes. "
                "Load the whole model on the CPU, and pass device='cuda' to work on a GPU"
            )
        if parameter.numel() and not torch.stack(parameter.aminmax()).isfinite().all():
            raise FuseQuantError(f"{name} holds NaN or infinity, so it can't be calibrated; check the checkpoint")


def _stand_ins(model: Any, plan: Plan, batches: list[torch.Tensor], device: torch.device) -> dict[str, Any]:
    solver = SiteSolver(model, plan, device)
    with torch.autocast(device.type, enabled=False):
        Stepper(model, plan.sites, batches, device).run(solver)
    return {name: solver.stand_in(name) for name in plan.sites}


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
    patching.check_patchable(model)
    if any_share(model):
        raise FuseQuantError(ONE_PROCESS)
    plan, rows = make_plan(model, recipe), regrouped(batches, model)
    _check_weights(model)
    try:
        modules = _stand_ins(model, plan, rows, model.device if device is None else pick_device(str(device)))
    except torch.OutOfMemoryError as error:
        message = "out of memory: the model is unchanged. Use fewer tokens, or keep it on the CPU and pass device"
        raise FuseQuantError(message) from error.with_traceback(None)
    return patching.put_in_place(model, plan, modules)


def load_calibrated(name: File, recipe: Recipe, batches: Any, device: torch.device | None, **options: Any) -> Any:
    """A quantized checkpoint is decoded first, and so stands for the original."""
    model = load(name, None, **options)
    if hasattr(model, PLAN_ATTRIBUTE):
        patching.dequantize(model)
    calibrate(model, recipe, batches, device=device)
    return model
