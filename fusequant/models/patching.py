"""Swapping a live model's modules for quantized ones, and back. Either every module is swapped or none is."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.utils.logging import is_progress_bar_enabled

from fusequant.errors import FuseQuantError
from fusequant.models.planning import Plan, make_plan
from fusequant.models.reports import PatchReport, Swap, tensor_bytes
from fusequant.models.sites import Site
from fusequant.runtime.base import QuantModule
from fusequant.runtime.recipes import Recipe, Scheme, as_recipe

_PLAN = "_fusequant_plan"


def _refuse_to_save(*arguments: Any, **options: Any) -> NoReturn:
    raise FuseQuantError(
        "save_pretrained would write a checkpoint that loads with random weights. "
        "Call fusequant.dequantize(model) first, or keep model.state_dict()."
    )


def mark_patched(model: Any, plan: Plan) -> None:
    setattr(model, _PLAN, plan)
    model.save_pretrained = _refuse_to_save


def _plan_of(model: nn.Module) -> Plan:
    plan = getattr(model, "__dict__", {}).get(_PLAN)
    if plan is None:
        raise FuseQuantError(
            f"this {type(model).__name__} isn't patched; pass the model that fusequant.patch or load gave"
        )
    return plan


def _build_all(plan: Plan, build: Callable[[Site], nn.Module], label: str, remedy: str) -> dict[str, nn.Module]:
    progress = tqdm(
        plan.sites.values(), label, delay=1, leave=False, disable=None if is_progress_bar_enabled() else True
    )
    try:
        return {site.name: build(site) for site in progress}
    except torch.OutOfMemoryError as error:
        message = f"out of memory: the model is unchanged. Its old and new weights must fit together; {remedy}"
        # The traceback would keep the half-built modules alive.
        raise FuseQuantError(message) from error.with_traceback(None)


def _install(model: nn.Module, modules: dict[str, nn.Module]) -> None:
    for name, module in modules.items():
        model.set_submodule(name, module)


def _swap(module: Any, dtype: torch.dtype) -> Swap:
    return Swap(type(module).__name__, str(module.scheme), *module._backend(dtype))


def patch(model: PreTrainedModel, recipe: Recipe | Scheme | str = "fp8") -> PatchReport:
    """Quantize `model` in place. No other instance and no class changes, and after an error neither does this one."""
    recipe = as_recipe(recipe)
    if not isinstance(model, PreTrainedModel):
        raise FuseQuantError(
            f"model must be a transformers model, not {type(model).__name__}; patch before wrapping it"
        )
    if any(isinstance(module, QuantModule) for module in model.modules()):
        raise FuseQuantError("this model is already patched; reload it, or call fusequant.dequantize(model) first")
    if getattr(model, "hf_quantizer", None) is not None:
        raise FuseQuantError("this model is already quantized by another library; load its unquantized original")
    plan = make_plan(model, recipe)
    remedy = "fusequant.load quantizes as it reads, and needs no such room"
    modules = _build_all(plan, lambda site: site.quantized(model.get_submodule(site.name)), "Quantizing", remedy)
    # A forced back end that can't run these raises here, while nothing has changed.
    swapped = {name: _swap(module, model.dtype) for name, module in modules.items()}
    _install(model, modules)
    mark_patched(model, plan)
    return PatchReport(str(recipe), swapped, dict(plan.skipped), plan.bytes_before, tensor_bytes(model))


def report(model: PreTrainedModel) -> PatchReport:
    """The report for a model from `patch` or `load`, with the back ends that its present device gets."""
    plan = _plan_of(model)
    swapped = {name: _swap(model.get_submodule(name), model.dtype) for name in plan.sites}
    return PatchReport(str(plan.recipe), swapped, dict(plan.skipped), plan.bytes_before, tensor_bytes(model))


def dequantize(model: PreTrainedModel) -> None:
    """Put the stock modules back, holding the decoded weights in the model's dtype."""
    plan = _plan_of(model)

    def restore(site: Site) -> nn.Module:
        module = model.get_submodule(site.name)
        if not isinstance(module, QuantModule):
            raise FuseQuantError(f"{site.name} was replaced by a {type(module).__name__} after patching; put it back")
        return site.restored(module, model.dtype)

    _install(model, _build_all(plan, restore, "Dequantizing", "move it to the CPU first"))
    delattr(model, _PLAN)
    del model.save_pretrained
