"""Which matrices read a layer's norms, and which add to its residual stream, in the families whose code we know."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from fusequant.models.families import family_of
from fusequant.models.quantization.targets import are_stacked_experts

_AFTER = {"input_layernorm": ("self_attn",), "post_attention_layernorm": ("mlp", "block_sparse_moe")}
_ROUTERS = ("gate", "router")
_READERS = {
    *("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa", "kv_proj", "wk", "weights_proj"),
    *("gate_proj", "up_proj", "mlp", "experts", "shared_experts", "shared_expert", "shared_expert_gate", *_ROUTERS),
}
_OTHERS = {"q_b_proj", "kv_b_proj", "wq_b", "o_proj", "o_a_proj", "o_b_proj", "down_proj"}


class Block(NamedTuple):
    """A layer's attention or its feed-forward part, by the names of modules."""

    name: str
    norm: str
    readers: tuple[str, ...]  # all that take the norm's output; empty unless they are known for sure
    writer: str | None  # its output is added to the norm's input
    router: str | None

    @property
    def is_plain_attention(self) -> bool:
        """Its targets are linears, and the last one's output is added to the residual stream."""
        return self.writer == f"{self.name}.o_proj"


def _weighted(name: str, module: nn.Module, targets: Container[str]) -> Iterator[str]:
    """The targets, and the modules outside them that hold a matrix."""
    weight = module._parameters.get("weight")
    if name in targets or are_stacked_experts(module) or (weight is not None and weight.ndim > 1):
        yield name
        return
    for attribute, child in module.named_children():
        yield from _weighted(f"{name}.{attribute}", child, targets)


def _block(layer: nn.Module, prefix: str, norm: str, body: str, targets: Container[str]) -> Block:
    name, gain = f"{prefix}.{body}", layer.get_submodule(norm)
    kinds = {each: each.rpartition(".")[2] for each in _weighted(name, layer.get_submodule(body), targets)}
    is_known = set(kinds.values()) <= _READERS | _OTHERS and list(gain.state_dict()) == ["weight"]
    readers = tuple(each for each, kind in kinds.items() if kind in _READERS and is_known)
    writers = () if hasattr(layer, "ffn_hc") else (f"{name}.o_proj", f"{name}.experts", name)
    writer = next((each for each in writers if each in targets), None)
    return Block(name, f"{prefix}.{norm}", readers, writer, next((e for e in kinds if kinds[e] in _ROUTERS), None))


def blocks_of(model: PreTrainedModel, name: str, targets: Container[str]) -> list[Block]:
    """Those of the layer `name`. Another family's norm may add to its weight, or feed what we can't see."""
    layer = model.get_submodule(name)
    if family_of(model.config.model_type).decoder is None:
        return []
    pairs = ((norm, body) for norm, bodies in _AFTER.items() for body in bodies)
    return [_block(layer, name, *pair, targets) for pair in pairs if all(hasattr(layer, each) for each in pair)]
