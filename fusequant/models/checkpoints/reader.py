"""From a name to a config and the headers of its weights, with no memory spent on either's say-so."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.activations import ACT2FN

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.declared import Declared
from fusequant.models.checkpoints.files import CONFIG, Origin, reading
from fusequant.models.checkpoints.shards import Entry, read_entries
from fusequant.models.families import family_of

_MODELOPT_CONFIG = "hf_quant_config.json"
_MOST_LAYERS = 4096


def _text_model(settings: dict[str, Any]) -> dict[str, Any]:
    """Kimi K2 is DeepSeek-V3 by another name, and K2.5 wraps it."""
    if settings["model_type"] == "kimi_k25" and isinstance(settings.get("text_config"), dict):
        outer = ("quantization_config", "dtype", "torch_dtype", "tie_word_embeddings")
        settings = settings["text_config"] | {key: settings[key] for key in outer if settings.get(key)}
    elif settings["model_type"] != "kimi_k2":
        return settings
    return settings | {"model_type": "deepseek_v3"}


def read_settings(origin: Origin) -> dict[str, Any]:
    if (settings := origin.json(CONFIG)) is None:
        raise FuseQuantError(f"{origin} has no {CONFIG}")
    family_of(settings.get("model_type"))
    settings = _text_model(settings)
    if str(activation := settings.get("hidden_act", "silu")) not in ACT2FN:
        raise FuseQuantError(f"the config of {origin} has hidden_act {activation!r}, which transformers doesn't know")
    # Even a config's lists, and a model with no weights, grow with this.
    if isinstance(layers := settings.get("num_hidden_layers"), int) and not 0 < layers <= _MOST_LAYERS:
        raise FuseQuantError(f"the config of {origin} has num_hidden_layers {layers}, which no files can back")
    return settings


def read_declared(origin: Origin, settings: Mapping[str, Any]) -> Declared:
    declared = Declared(fp4_experts=settings.get("expert_dtype") == "fp4")
    if settings.get("quantization_config"):
        declared.add(settings["quantization_config"], f"the {CONFIG} of {origin}")
    if modelopt := origin.json(_MODELOPT_CONFIG):
        declared.add(modelopt.get("quantization", modelopt), f"the {_MODELOPT_CONFIG} of {origin}")
    return declared


def stock_config(origin: Origin, settings: Mapping[str, Any], **changes: Any) -> tuple[Any, dict[str, Any]]:
    """The config without its quantization or code, and those of `changes` that aren't its own."""
    kept = {key: value for key, value in settings.items() if key not in ("quantization_config", "auto_map")}
    with reading(f"the {CONFIG} of {origin}"):
        kind = CONFIG_MAPPING[settings["model_type"]]
        config, others = kind.from_dict(copy.deepcopy(kept), return_unused_kwargs=True, **changes)  # type: ignore[misc]
    config.name_or_path = origin.name
    return config, others


def meta_model(origin: Origin, config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    with reading(origin), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    model.config.dtype = dtype
    return model


@dataclass
class Checkpoint:
    origin: Origin
    settings: dict[str, Any]
    declared: Declared
    entries: dict[str, Entry]

    def __deepcopy__(self, memo: Any) -> "Checkpoint":
        return self

    @property
    def dtype(self) -> torch.dtype:
        """For a config that names none. Most of a quantized checkpoint's floats are scales, so the largest counts."""
        kinds = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
        floats = [entry for entry in self.entries.values() if entry.kind in kinds and "scale" not in entry.name]
        return kinds[max(floats, key=lambda entry: torch.Size(entry.shape).numel()).kind] if floats else torch.bfloat16

    def check_depth(self, config: Any) -> None:
        layers = {match[1] for name in self.entries if (match := re.search(r"(?:^|\.)(\d+)\.", name))}
        if config.num_hidden_layers > len(layers):
            raise FuseQuantError(
                f"{self.origin} lacks layers: its config has num_hidden_layers {config.num_hidden_layers}, "
                f"and its files hold {len(layers)}"
            )


def open_checkpoint(origin: Origin, variant: str | None = None) -> Checkpoint:
    settings = read_settings(origin)
    declared = read_declared(origin, settings)
    with reading(origin):
        entries = read_entries(origin.shards(variant, settings.get("transformers_weights")))
    return Checkpoint(origin, settings, declared, entries)
