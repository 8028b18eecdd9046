"""The facts at the top of the report."""

import platform
from importlib import metadata
from typing import Any

import torch

import fusequant as fq
from fusequant.kernels import backends
from fusequant.kernels.cuda import compiler
from fusequant.kernels.cuda.support import layer_obstacle
from fusequant.runtime.recipes import SCHEMES


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def versions() -> dict[str, str]:
    facts = {"fusequant": fq.__version__, "python": platform.python_version(), "system": platform.platform()}
    return facts | {name: _version(name) for name in ("torch", "transformers", "tilelang", "nvidia-cutlass-dsl")}


def survey() -> dict[str, Any]:
    """This starts the GPU's driver, so it belongs in the worker."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    facts = {"torch's CUDA": torch.version.cuda or "none", "device": "CPU"}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts["device"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    facts["compiler"] = compiler.missing_toolchain() or "TileLang and nvcc found"
    for recipe, scheme in SCHEMES.items():
        name, fallback = backends.choose(
            device, layer_obstacle(scheme.weights, scheme.activations, (), 0, torch.bfloat16)
        )
        facts[f"back end for {recipe}"] = f"{name} ({fallback})" if fallback else name
    arch = None if backends.choose(device).name == "reference" else compiler.architecture(device)
    return {"facts": facts, "device": str(device), "arch": arch}
