"""DeepSeek-style mixture-of-experts models in FP8 and FP4, inside Hugging Face transformers."""

import importlib
from typing import TYPE_CHECKING, Any

from fusequant import moved
from fusequant.errors import FuseQuantError

if TYPE_CHECKING:
    from fusequant import nn, ops
    from fusequant.kernels.forcing import set_backend
    from fusequant.kernels.formats import Format, Quantized
    from fusequant.models.calibration import calibrate
    from fusequant.models.evaluation import evaluate
    from fusequant.models.evaluation.results import Evaluation
    from fusequant.models.families import register_family
    from fusequant.models.generation.choice import set_decoder
    from fusequant.models.generation.generate import generate
    from fusequant.models.load import load
    from fusequant.models.patch import dequantize, patch, report
    from fusequant.models.quantization.quantizer import FuseQuantConfig
    from fusequant.models.reports import PatchReport
    from fusequant.models.save import save
    from fusequant.runtime.recipes import Recipe, Scheme

moved.register()

__version__ = "0.1.0"
__all__ = [
    "Evaluation",
    "Format",
    "FuseQuantConfig",
    "FuseQuantError",
    "PatchReport",
    "Quantized",
    "Recipe",
    "Scheme",
    "calibrate",
    "dequantize",
    "evaluate",
    "generate",
    "load",
    "nn",
    "ops",
    "patch",
    "register_family",
    "report",
    "save",
    "set_backend",
    "set_decoder",
]

# Imported on first use: `fusequant --help` needs no torch, and the operators need no transformers.
_HOMES = {
    "Evaluation": "models.evaluation.results",
    "Format": "kernels.formats",
    "FuseQuantConfig": "models.quantization.quantizer",
    "PatchReport": "models.reports",
    "Quantized": "kernels.formats",
    "Recipe": "runtime.recipes",
    "Scheme": "runtime.recipes",
    "calibrate": "models.calibration",
    "dequantize": "models.patch",
    "evaluate": "models.evaluation",
    "generate": "models.generation.generate",
    "load": "models.load",
    "patch": "models.patch",
    "register_family": "models.families",
    "report": "models.patch",
    "save": "models.save",
    "set_backend": "kernels.forcing",
    "set_decoder": "models.generation.choice",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "ops"):
        return importlib.import_module(f"fusequant.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fusequant' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fusequant.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
