"""What to quantize in each model family."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fusequant.errors import FuseQuantError

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_LATENT_ATTENTION = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")


@dataclass(frozen=True)
class Family:
    """Modules are known by class name. Attribute names alone would mislead: not every `gate_proj` is an MLP's."""

    linears: Mapping[str, tuple[str, ...]]  # the linears to quantize, by the class that holds them
    mlp: str | None = None  # has gate_proj, up_proj and down_proj
    experts: str | None = None  # has the stacked parameters gate_up_proj and down_proj
    routers: tuple[str, ...] = ()
    clamp: str | None = None  # the attribute of `mlp` and `experts` that limits their SwiGLU's inputs
    block_diagonal: str | None = None  # a linear with `n_groups`
    fp32_norm: str | None = None  # keeps its weight in FP32, and in some releases of transformers its result too


def _usual(prefix: str, attention: tuple[str, ...], router: str | None = None, **others: tuple[str, ...]) -> Family:
    linears = {f"{prefix}Attention": attention, **others}
    if router is None:
        return Family(linears, f"{prefix}MLP")
    return Family(linears, f"{prefix}MLP", f"{prefix}Experts", (prefix + router,))


FAMILIES = {
    "deepseek_v2": _usual("DeepseekV2", _LATENT_ATTENTION, "TopkRouter"),
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "kimi_k25"), _usual("DeepseekV3", _LATENT_ATTENTION, "TopkRouter")),
    "deepseek_v32": _usual("DeepseekV32", _LATENT_ATTENTION, "TopkRouter", DeepseekV32Indexer=("wq_b", "wk")),
    "deepseek_v4": Family(
        {
            "DeepseekV4Attention": ("q_a_proj", "q_b_proj", "kv_proj", "o_a_proj", "o_b_proj"),
            "DeepseekV4Indexer": ("q_b_proj",),
        },
        "DeepseekV4MLP",
        "DeepseekV4Experts",
        ("DeepseekV4TopKRouter", "DeepseekV4HashRouter"),
        clamp="limit",
        block_diagonal="DeepseekV4GroupedLinear",
        fp32_norm="DeepseekV4RMSNorm",
    ),
    "glm4_moe": _usual("Glm4Moe", _ATTENTION, "TopkRouter"),
    "granitemoe": Family({"GraniteMoeAttention": _ATTENTION}, None, "GraniteMoeExperts", ("GraniteMoeTopKRouter",)),
    "llama": _usual("Llama", _ATTENTION),
    "qwen2": _usual("Qwen2", _ATTENTION),
    "qwen3": _usual("Qwen3", _ATTENTION),
    "qwen3_moe": _usual("Qwen3Moe", _ATTENTION, "TopKRouter"),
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
