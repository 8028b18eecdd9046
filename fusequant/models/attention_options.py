"""A model's FP8 cache and its indexer's arithmetic: from a recipe or a checkpoint, to the decoder and to a save."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.declared import own_section
from fusequant.models.checkpoints.shards import FLOATS, Entry
from fusequant.models.families import family_of
from fusequant.models.families.layers import Stock, text_model
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.decoder.rounding import ATTENTION_CHOICES, Rounding
from fusequant.runtime.recipes import Recipe

_ATTRIBUTE = "_fusequant_attention"
_SCALE = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.(?:self_)?attn\.(?:\w+\.)?([kv])_scale$")
_INDEXED = ("deepseek_v32", "deepseek_v4")
_Decoder = TypeVar("_Decoder", bound=Decoder)


def _scale(entry: Entry) -> float:
    """Of one for each head, the largest."""
    values = entry.read().float() if entry.kind in FLOATS and 0 not in entry.shape else torch.zeros(1, device="cpu")
    if not (values.isfinite() & (values > 0)).all():
        raise FuseQuantError(f"{entry.name} must hold positive, finite scales for an FP8 cache; check the checkpoint")
    return float(values.max())


def _scales(entries: Mapping[str, Entry]) -> dict[int, tuple[float, float]]:
    """Where a layer has only one of the two, it serves both."""
    found: dict[int, dict[str, float]] = {}
    for name, entry in entries.items():
        if (match := _SCALE.search(name)) and "vision" not in name:
            found.setdefault(int(match[1]), {})[match[2]] = _scale(entry)
    return {layer: (own.get("k") or own["v"], own.get("v") or own["k"]) for layer, own in found.items()}


@dataclass(frozen=True)
class AttentionOptions:
    """`scales` are a checkpoint's for the keys and the values of each layer's cache."""

    kv_cache: str = "unquantized"
    indexer: str = "transformers"
    scales: Mapping[int, tuple[float, float]] = field(default_factory=dict, hash=False)

    @classmethod
    def of(
        cls,
        recipe: Recipe | None,
        settings: Mapping[str, object] | None = None,
        entries: Mapping[str, Entry] | None = None,
    ) -> Self:
        """What the recipe leaves open, a checkpoint decides by its config.json, `settings`."""
        own, config = own_section(settings or {}), (settings or {}).get("quantization_config")
        is_release = not own and isinstance(config, dict) and config.get("scale_fmt") == "ue8m0"
        chosen = {"indexer": "deepseek"} if is_release and (settings or {}).get("model_type") in _INDEXED else {}
        for name, allowed in ATTENTION_CHOICES.items():
            if name in own and own[name] not in allowed:
                raise FuseQuantError(f"the config's {name} must be {' or '.join(allowed)}, not {own[name]!r}")
            if value := getattr(recipe, name, None) or own.get(name):
                chosen[name] = value
        return cls(**chosen, scales=_scales(entries or {}) if chosen.get("kv_cache") == "fp8" else {})

    @property
    def settings(self) -> dict[str, str]:
        """Those that aren't the default."""
        return {name: own for name in ATTENTION_CHOICES if (own := getattr(self, name)) != getattr(type(self), name)}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())

    def tensors(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """The scales, by the names that compressed-tensors gives them."""
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        return {
            f"{prefix}layers.{layer}.self_attn.{kind}_scale": torch.tensor([scale], dtype=torch.float32, device="cpu")
            for layer, pair in self.scales.items()
            for kind, scale in zip("kv", pair, strict=True)
        }

    @property
    def scheme(self) -> dict[str, object] | None:
        """compressed-tensors' `kv_cache_scheme`, with which serving engines look for those scales."""
        static = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
        return static if self.scales else None

    def applied(self, decoder: _Decoder, base: Stock) -> _Decoder:
        if not self.settings:
            return decoder
        layers, like = [], decoder.embedding
        for layer, stock in zip(decoder.layers, base.layers, strict=False):
            pair = self.scales.get(stock.self_attn.layer_idx)
            scales = None if pair is None else like.new_tensor(pair, dtype=torch.float32)
            rounding = Rounding(self.kv_cache == "fp8", self.indexer == "deepseek", scales, like.dtype)
            layers.append(layer._replace(attention=layer.attention.rounded(rounding)))
        return dataclasses.replace(decoder, layers=tuple(layers))

    def check(self, model: PreTrainedModel) -> None:
        if self.kv_cache == "fp8" and family_of(model.config.model_type).decoder is None:
            raise FuseQuantError(f"an FP8 cache needs the fused decoder, and {model.config.model_type} has none")


DEFAULT_OPTIONS = AttentionOptions()


def options_of(base: nn.Module) -> AttentionOptions:
    return vars(base).get(_ATTRIBUTE) or DEFAULT_OPTIONS


def attach(model: PreTrainedModel, options: AttentionOptions | None) -> None:
    """The decoder sees only the text model."""
    base: nn.Module = text_model(model)
    vars(base).pop(_ATTRIBUTE, None)
    if options and options.settings:
        vars(base)[_ATTRIBUTE] = options
