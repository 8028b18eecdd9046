"""Every difference between the releases of transformers that we support."""

import copy
import functools
from collections.abc import Callable, Mapping
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.deepseek_v4 import modeling_deepseek_v4

# The name of the cache, as an argument and as a result.
CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
# Older releases cache DeepSeek-V3.2's keys and values expanded, for every head.
EXPANDS_SPARSE_LATENTS = not hasattr(Cache, "update_compressed_states")
# Older releases pool DeepSeek-V4's padding together with its tokens.
_POOLS_PADDING = hasattr(modeling_deepseek_v4, "DeepseekV4HCACompressor")
_INDEXED_LAYERS = ("deepseek_sparse_attention", "indexed_attention")


def portable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Releases name an indexer's layers differently, and each fills its own name in. Older ones ignore `rotary_dim`."""
    kinds = settings.get("layer_types")
    is_usual = isinstance(kinds, list) and bool(kinds) and all(kind in _INDEXED_LAYERS for kind in kinds)
    is_implied = is_usual and settings.get("model_type") in ("deepseek_v32", "glm_moe_dsa")
    rotated, width = settings.get("rotary_dim"), settings.get("head_dim", 128)
    if settings.get("model_type") == "minimax_m2" and isinstance(rotated, int) and isinstance(width, int) and width:
        settings = {"partial_rotary_factor": rotated / width, **settings}
    return {key: value for key, value in settings.items() if key != "layer_types" or not is_implied}


def depth_of(config: PreTrainedConfig) -> int:
    """Its decoder layers. LongCat's `num_hidden_layers` counts the two attentions of each."""
    text = config.get_text_config()
    return getattr(text, "num_layers" if text.model_type == "longcat_flash" else "num_hidden_layers", 0)


def expert_parallel_size(distributed: Mapping[str, Any], ranks: int) -> int | None:
    """From a `DistributedConfig`'s fields. Older releases have a switch, and take tensor parallelism's size."""
    switched_on = distributed.get("enable_expert_parallel")
    return distributed.get("ep_size") or ((distributed.get("tp_size") or ranks) if switched_on else None)


def misreads_tokenizer(tokenizer: object, stored: Callable[[], Mapping[str, Any]]) -> bool:
    """Older releases rebuild any tokenizer that is declared as Llama's around SentencePiece's mark for a space.

    `stored` reads the content of its tokenizer.json.
    """
    if not type(tokenizer).__name__.startswith("LlamaTokenizer"):
        return False
    decoder = stored().get("decoder") or {}
    return any(step.get("type") == "ByteLevel" for step in (decoder, *decoder.get("decoders", ())))


class _WithoutGenerationSettings:
    """A config that has none. transformers would find that out by building a default one, which takes milliseconds."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config

    def __getattr__(self, name: str) -> object:
        return dict if name == "_get_generation_parameters" else getattr(self._config, name)


def prepare_generation_config(model: Any, *arguments: Any, **named: Any) -> tuple[GenerationConfig, dict[str, Any]]:
    """The model's own method, but quicker. The shortcut leans on private names, which any release may change."""
    names = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
    if all(getattr(model.config, name, None) is None for name in names):
        state, model = vars(model), object.__new__(type(model))
        vars(model).update(state, config=_WithoutGenerationSettings(state["config"]))
    return model._prepare_generation_config(*arguments, **named)


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # which accelerate's hook calls
        vars(module)["_old_forward"] = MethodType(kind.forward, module)


def _pooled_by_row(
    compressor: Any, is_token: Tensor, hidden: Tensor, query: Tensor, positions: Tensor, cache: Any, index: int
) -> tuple[Tensor, Tensor]:
    """What the compressor gives for each row's own tokens, with the entries that a row lacks masked."""
    found = {}
    for row, kept in enumerate(is_token):
        layer = None if cache is None else cache.layers[index].by_row[row]
        if kept.any():
            own = None if layer is None else SimpleNamespace(layers={index: layer})
            found[row] = compressor(*(part[row, kept][None] for part in (hidden, query, positions)), own, index)
    count = max((entries.shape[2] for entries, _ in found.values()), default=0)
    pooled = hidden.new_zeros(len(hidden), 1, count, compressor.head_dim)
    mask = hidden.new_full((len(hidden), 1, hidden.shape[1], count), -torch.inf)
    for row, (entries, bias) in found.items():
        pooled[row, :, : entries.shape[2]] = entries[0]
        mask[row, 0, is_token[row], : entries.shape[2]] = 0 if bias is None else bias[0, 0].to(mask.dtype)
    return pooled, mask


class DeepseekV4Attention(modeling_deepseek_v4.DeepseekV4Attention):
    """Pools each row of a padded batch alone. Families know it by this name."""

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        position_embeddings: Any,
        position_ids: Tensor,
        attention_mask: Tensor | None,
        past_key_values: Any = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        attention, (batch, length) = self, hidden_states.shape[:2]
        layer = SimpleNamespace() if past_key_values is None else past_key_values.layers[self.layer_idx]
        # A compiled graph can't branch on the mask's values.
        if self.compressor and attention_mask is not None and not torch.compiler.is_compiling():
            is_token = (attention_mask[:, 0, :, -length:].diagonal(0, 1, 2) == 0).expand(batch, -1)
            is_first = past_key_values is None or not layer.get_seq_length()
            if is_first and not is_token.all():
                layer.by_row, layer.lengths = [copy.deepcopy(layer) for _ in range(batch)], 0
            if hasattr(layer, "by_row"):
                position_ids = is_token.cumsum(1) - 1 + layer.lengths
                layer.lengths = position_ids[:, -1:] + 1
                kind, attention = self.rope_layer_type, copy.copy(self)
                position_embeddings = {kind: self.compressor.rotary_emb(hidden_states, position_ids, layer_type=kind)}
                vars(attention)["compressor"] = functools.partial(_pooled_by_row, self.compressor, is_token)
        inputs = hidden_states, position_embeddings, position_ids, attention_mask, past_key_values
        return super(DeepseekV4Attention, attention).forward(*inputs, **options)


def repair_padding(model: nn.Module) -> None:
    for module in model.modules() if _POOLS_PADDING else ():
        if type(module) is modeling_deepseek_v4.DeepseekV4Attention and module.compressor is not None:
            change_class(module, DeepseekV4Attention)


def as_input_dtype(norm: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.to(inputs[0].dtype)


def repair_norms(model: nn.Module, kind: str | None) -> None:
    """In transformers 5.17, DeepSeek-V4's FP32 norms hand FP32 to BF16 layers, which crashes."""
    norms = [module for module in model.modules() if type(module).__name__ == kind]
    with torch.device("cpu"):
        if not norms or type(norms[0])(2).float()(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.bfloat16:
            return
    for norm in norms:
        if as_input_dtype not in norm._forward_hooks.values():
            norm.register_forward_hook(as_input_dtype)
