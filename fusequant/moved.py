"""A pickle names each class by its module. These are the names that earlier releases wrote, and where they lead now."""

import importlib
import sys
from types import ModuleType

_TARGETS = ("Linear", "BlockDiagonal", "MLP", "Experts")
# The old module, to the new one and any names that changed.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "models.marking": ("models.quantization.patched_model", {"_as_input_dtype": "models.hf_compat:as_input_dtype"}),
    "models.offloading": ("models.placement.offload", {}),
    "models.placing": ("models.placement.options", {}),
    "models.planning": ("models.quantization.plan", {}),
    "models.sites": ("models.quantization.targets", {f"{kind}Site": f"{kind}Target" for kind in _TARGETS}),
    "models.streaming": ("models.quantization.quantizer", {}),
    "runtime.weights": ("runtime.packed_weight", {}),
    **{
        f"runtime.{name}": (f"runtime.modules.{name}", {})
        for name in ("block_diagonal", "experts", "linear", "mlp", "prologues")
    },
}


class _Moved(ModuleType):
    """Imports nothing until a pickle asks for a name."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        home, renamed = _MOVED[self.__name__.removeprefix("fusequant.")]
        other_home, _, name = renamed.get(name, name).rpartition(":")
        return getattr(importlib.import_module(f"fusequant.{other_home or home}"), name)


def register() -> None:
    for old in _MOVED:
        sys.modules[f"fusequant.{old}"] = _Moved(f"fusequant.{old}")
