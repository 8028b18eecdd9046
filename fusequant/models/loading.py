"""Opening a checkpoint."""

import os
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.activations import ACT2FN

from fusequant.errors import FuseQuantError
from fusequant.models.families import family_of
from fusequant.models.files import checked_source, reading
from fusequant.models.streaming import LoadAborted, QuantizeOnLoad
from fusequant.runtime.recipes import Recipe, Scheme, as_recipe

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_FIXED_OPTIONS = {
    "trust_remote_code": (
        False,
        "fusequant runs no code from a checkpoint, and transformers has these models built in",
    ),
    "use_safetensors": (True, "fusequant never unpickles"),
    "quantization_config": (None, "the recipe says how to quantize"),
    "ignore_mismatched_sizes": (False, "it would leave weights at random values"),
}
_QUANTIZED = "{} holds quantized weights ({}), which fusequant can't open; load the model's BF16 release"


def check_config(source: str, options: dict[str, Any]) -> None:
    hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
    with reading(source):
        config, _ = PreTrainedConfig.get_config_dict(source, **hub_options)
    family_of(config.get("model_type"))
    if str(activation := config.get("hidden_act", "silu")) not in ACT2FN:
        raise FuseQuantError(f"the config of {source} has hidden_act {activation!r}, which transformers doesn't know")
    if config.get("quantization_config"):
        raise FuseQuantError(_QUANTIZED.format(source, "its config has a quantization_config"))


def _check_tensors(source: str, model: Any, info: dict[str, Any]) -> None:
    if scales := sorted(key for key in info["unexpected_keys"] if "scale" in key.rpartition(".")[2]):
        raise FuseQuantError(_QUANTIZED.format(source, f"it has {scales[0]}"))
    for name, shape, proper in sorted([*info["mismatched_keys"], *model.hf_quantizer.misshapen(model)]):
        raise FuseQuantError(f"{name} has shape {tuple(shape)}; the config asks for {tuple(proper)}")
    if missing := sorted(info["missing_keys"]):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise FuseQuantError(f"{source} lacks {missing[0]}{more}; its files are incomplete or don't fit its config")


def load(name_or_dir: str | os.PathLike[str], recipe: Recipe | Scheme | str | None = None, **options: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained`, quantizing each tensor as it is read. Without a recipe, nothing is."""
    quantization = QuantizeOnLoad(None if recipe is None else as_recipe(recipe))
    for name, (value, reason) in _FIXED_OPTIONS.items():
        if options.get(name) not in (None, value):
            raise FuseQuantError(f"leave out {name}: {reason}")
        options[name] = value
    wants_info = options.get("output_loading_info", False)
    # Mismatches are collected, so that the error can name one.
    options |= {"quantization_config": quantization, "output_loading_info": True, "ignore_mismatched_sizes": True}
    source = checked_source(name_or_dir, options.get("subfolder") or "")
    check_config(source, options)
    with reading(source):
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(source, **options)
        except LoadAborted as aborted:
            raise aborted.__cause__ or aborted from None
        except RuntimeError as error:
            if "conversion of the weights" not in str(error) or not quantization.awaited:
                raise
            name = min(quantization.awaited)
            raise FuseQuantError(f"{name} can't be assembled: {source} lacks a part, or has a misshapen one") from error
    model, info = loaded
    _check_tensors(source, model, info)
    model.hf_quantizer.finish(model)
    return (model, info) if wants_info else model
