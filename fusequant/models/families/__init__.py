"""The model families, one file each: which modules to swap, and how their layers read to the decoder."""

from collections.abc import Iterable, Mapping

from fusequant.errors import FuseQuantError
from fusequant.models.families import (
    deepseek_v2,
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    glm4_moe,
    granitemoe,
    llama,
    qwen,
)
from fusequant.models.families.family import Family

FAMILIES = {
    "deepseek_v2": deepseek_v2.FAMILY,
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "kimi_k25"), deepseek_v3.FAMILY),
    "deepseek_v32": deepseek_v32.FAMILY,
    "deepseek_v4": deepseek_v4.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "llama": llama.FAMILY,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise FuseQuantError(
            f"unknown model type {model_type!r}; fusequant knows {', '.join(FAMILIES)}. "
            "Add another with fusequant.register_family"
        )
    return FAMILIES[model_type]


def register_family(
    model_type: str,
    *,
    linears: Mapping[str, Iterable[str]] | None = None,
    mlp: str | None = None,
    experts: str | None = None,
    clamp: str | None = None,
) -> None:
    """Teach `patch` and `load` a model type, by the names of its classes. See docs/models.md."""
    if not isinstance(model_type, str) or not model_type:
        raise FuseQuantError(f"model_type must be the string from the model's config, not {model_type!r}")
    if not isinstance(linears or {}, Mapping) or any(isinstance(names, str) for names in (linears or {}).values()):
        raise FuseQuantError("linears maps a class's name to its attributes, as in {'MyAttention': ['q_proj']}")
    family = Family({kind: tuple(names) for kind, names in (linears or {}).items()}, mlp, experts, clamp=clamp)
    for name in (*family.linears, mlp, experts, clamp):
        if not isinstance(name, str | None):
            raise FuseQuantError(f"give classes and attributes by name, not as {name!r}")
    if not (family.linears or mlp or experts):
        raise FuseQuantError("give at least one of linears, mlp and experts")
    if FAMILIES.setdefault(model_type, family) != family:
        raise FuseQuantError(f"the model type {model_type!r} is registered already")
