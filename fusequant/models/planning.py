"""Decides, from a model's structure alone, what a recipe swaps and what it leaves. Changes nothing."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fusequant.errors import FuseQuantError
from fusequant.models.families import Family, family_of
from fusequant.models.reports import tensor_bytes
from fusequant.models.sites import ExpertsSite, LinearSite, MLPSite, Site
from fusequant.runtime.linear import is_plain_linear
from fusequant.runtime.recipes import Recipe, Scheme, matches

_MLP_LINEARS = ("gate_proj", "up_proj", "down_proj")


@dataclass
class Plan:
    recipe: Recipe
    bytes_before: int
    sites: dict[str, Site] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # module name to reason
    head: str | None = None  # the site that is the output head


def _skip_pattern(recipe: Recipe, name: str) -> str | None:
    return next((pattern for pattern in recipe.skip if matches(pattern, name)), None)


def _is_fusable(name: str, mlp: nn.Module, recipe: Recipe) -> bool:
    return all(
        is_plain_linear(getattr(mlp, child, None)) and not _skip_pattern(recipe, f"{name}.{child}")
        for child in _MLP_LINEARS
    )


def _decide(model: Any, name: str, family: Family, recipe: Recipe) -> tuple[type[Site], Scheme | None] | str:
    """The kind of site that this module is, with its scheme, or the reason that it is none."""
    module = model.get_submodule(name)
    parent_name, _, attribute = name.rpartition(".")
    kind, parent = type(module).__name__, type(model.get_submodule(parent_name)).__name__
    is_swiglu = model.config.hidden_act in ("silu", "swish")
    if pattern := _skip_pattern(recipe, name):
        return f"matches the skip pattern {pattern!r}"
    if kind == family.experts:
        return (
            (ExpertsSite, recipe.experts) if is_swiglu else f"the activation is {model.config.hidden_act!r}, not SiLU"
        )
    if kind == family.mlp and is_swiglu and recipe.linears and _is_fusable(name, module, recipe):
        return MLPSite, recipe.linears
    if module is model.get_output_embeddings() and not recipe.head:
        return "output head"
    if (
        module is model.get_output_embeddings()
        or (parent == family.attention and attribute in family.projections)
        or (parent == family.mlp and attribute in _MLP_LINEARS)
    ):
        return (LinearSite, recipe.linears) if is_plain_linear(module) else f"{kind} is not a plain nn.Linear"
    if kind == family.router:
        return "router"
    return "embedding" if isinstance(module, nn.Embedding) else "not a layer that this family quantizes"


def _check_patterns(model: nn.Module, recipe: Recipe) -> None:
    names = [name for name, _ in model.named_modules()]
    for pattern in recipe.skip:
        if not any(matches(pattern, name) for name in names):
            raise FuseQuantError(f"the skip pattern {pattern!r} matches no module; see model.named_modules() for names")


def make_plan(model: Any, recipe: Recipe) -> Plan:
    family = family_of(model.config.model_type)
    _check_patterns(model, recipe)
    plan = Plan(recipe, tensor_bytes(model))

    def visit(name: str, module: nn.Module) -> None:
        decision = _decide(model, name, family, recipe)
        if not isinstance(decision, str) and decision[1] is not None:
            plan.sites[name] = decision[0](name, module, decision[1])
            plan.head = name if module is model.get_output_embeddings() else plan.head
            return
        if any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            plan.skipped[name] = decision if isinstance(decision, str) else "the recipe has no scheme for it"
        for child_name, child in module.named_children():
            visit(f"{name}.{child_name}", child)

    for name, child in model.named_children():
        visit(name, child)
    if not plan.sites:
        reasons = "; ".join(dict.fromkeys(plan.skipped.values()))
        raise FuseQuantError(f"nothing to patch: every weight of this {type(model).__name__} was skipped ({reasons})")
    return plan
