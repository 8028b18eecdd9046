"""Opening a checkpoint."""

import copy
import os
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.files import HUB_OPTIONS, Origin, reading
from fusequant.models.checkpoints.opening import Checkpoint, open_checkpoint, read_settings, stock_config
from fusequant.models.streaming import FuseQuantConfig
from fusequant.runtime.recipes import Recipe, Scheme

_FIXED_OPTIONS = {
    "trust_remote_code": (
        False,
        "fusequant runs no code from a checkpoint, and transformers has these models built in",
    ),
    "use_safetensors": (True, "fusequant never unpickles"),
    "quantization_config": (None, "the recipe says how to quantize"),
    "ignore_mismatched_sizes": (False, "it would leave weights at random values"),
}
_NOT_THE_CONFIG_S = (*HUB_OPTIONS, *_FIXED_OPTIONS, "dtype", "torch_dtype", "distributed_config")


def _with_config(checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
    """The options, with those that change the config applied to it."""
    origin, config = checkpoint.origin, options.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
    else:
        settings = checkpoint.settings if config is None else read_settings(Origin.checked(config, options))
        kept = {name: options.pop(name) for name in _NOT_THE_CONFIG_S if name in options}
        config, others = stock_config(origin, settings, **options)
        options = kept | others
    checkpoint.check_depth(config)
    config.dtype = config.dtype or checkpoint.dtype
    return options | {"config": config}


def usual_recipe(name_or_dir: str) -> str | None:
    """For the command line: a quantized checkpoint keeps its own formats."""
    entries = open_checkpoint(Origin.checked(name_or_dir)).entries
    return None if any(entry.kind in ("F8_E4M3", "U8", "I8") for entry in entries.values()) else "fp8"


def load(name_or_dir: str | os.PathLike[str], recipe: Recipe | Scheme | str | None = None, **options: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained`, where quantized weights stay packed and `recipe` packs the others."""
    quantization = FuseQuantConfig(recipe)
    for name, (value, reason) in _FIXED_OPTIONS.items():
        if options.get(name) not in (None, value):
            raise FuseQuantError(f"leave out {name}: {reason}")
        options[name] = value
    checkpoint = open_checkpoint(Origin.checked(name_or_dir, options), options.get("variant"))
    quantization._checkpoint, quantization._key_mapping = checkpoint, options.get("key_mapping")
    options = _with_config(checkpoint, options) | {"quantization_config": quantization}
    with reading(checkpoint.origin):
        return AutoModelForCausalLM.from_pretrained(checkpoint.origin.name, **options)
