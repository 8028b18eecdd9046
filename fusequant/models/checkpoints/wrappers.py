"""Checkpoints that wrap a text model together with a vision tower. `load` gives the first, and `save` keeps both."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fusequant.models.checkpoints.shards import Entry

TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_OF_BOTH = ("quantization_config", "dtype", "torch_dtype", "tie_word_embeddings")


def _text_type(settings: Mapping[str, Any]) -> str | None:
    model_type, text = settings["model_type"], settings.get("text_config")
    if not isinstance(text, dict):
        return None
    if model_type == "kimi_k25":
        return "deepseek_v3"
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return None
    text_type = getattr(CONFIG_MAPPING[model_type].sub_configs.get("text_config"), "model_type", None)
    return text_type if text_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None


def is_wrapper(settings: Mapping[str, Any]) -> bool:
    return _text_type(settings) is not None


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Kimi K2 is DeepSeek-V3 by another name, and K2.5 wraps it."""
    if text_type := _text_type(settings):
        outer = {key: settings[key] for key in _OF_BOTH if settings.get(key)}
        return settings["text_config"] | outer | {"model_type": text_type}
    return settings | {"model_type": "deepseek_v3"} if settings["model_type"] == "kimi_k2" else settings


@dataclass(frozen=True)
class Wrapper:
    """What a checkpoint has around its text model. The tower's tensors stay in their files until a save."""

    settings: dict[str, Any]
    tower: dict[str, Path]
    prefix: str  # of the text model's tensors

    @classmethod
    def of(cls, settings: dict[str, Any], tower: Iterable[Entry], names: Iterable[str]) -> "Wrapper":
        prefix = next((name[: found.end()] for name in names if (found := TEXT_MODEL.search(name))), "")
        return cls(settings, {entry.name: Path(os.path.abspath(entry.path)) for entry in tower}, prefix)

    def name_of(self, key: str) -> str:
        """A key of the text model's, as the checkpoint would have it."""
        return re.sub(r"^model\.", self.prefix, key) if self.prefix.startswith("model.") else self.prefix + key

    def around(self, text: Mapping[str, Any]) -> dict[str, Any]:
        """The whole config, from the text model's."""
        outer = {key: value for key, value in self.settings.items() if key not in (*_OF_BOTH, "auto_map")}
        shared = {key: text[key] for key in _OF_BOTH if key in text}
        return outer | shared | {"text_config": dict(text)}
