"""The parts of a transformers model's interface that packed weights would get wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fusequant.models import adapters
from fusequant.models.methods import Method
from fusequant.models.placement.offload import brought_in, execution_device, placed_like, release
from fusequant.models.quantization.packer import LiveWeights, Packer
from fusequant.models.quantization.plan import plan_of, quantized_module, refuse_adapters
from fusequant.models.quantization.swapping import swapped_in
from fusequant.models.quantization.targets import LinearTarget
from fusequant.runtime.packed_weight import PackedWeight


def _num_parameters(model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """As before quantizing, so a head that was tied to the embedding counts once."""
    count, head = type(model).num_parameters(model, only_trainable, exclude_embeddings), plan_of(model, False).head
    tied = set(model.get_submodule(head).modules()) if head and model.all_tied_weights_keys else set()
    packed = (part.shape.numel() for part in model.modules() if isinstance(part, PackedWeight) and part not in tied)
    return count if only_trainable else count + sum(packed)


def _resize_token_embeddings(model: PreTrainedModel, *arguments: Any, **options: Any) -> nn.Embedding:
    """A quantized head is decoded, resized by transformers, and quantized again."""
    plan, resize = plan_of(model, whole=False), type(model).resize_token_embeddings
    refuse_adapters(model, "resize")
    if plan.head is None:
        return resize(model, *arguments, **options)
    if all(value is None for value in (*arguments, *options.values())):
        return model.get_input_embeddings()  # type: ignore[return-value]
    old, size = plan.targets[plan.head], model.config.vocab_size
    with brought_in([packed := quantized_module(model, old)]):
        stock = old.restored(packed, torch.float32)
    try:
        with swapped_in(model, {}):
            model.set_submodule(old.name, stock)
            embedding = resize(model, *arguments, **options)
            target = LinearTarget(old.name, model.get_submodule(old.name))
            target.scheme, device = old.scheme, execution_device(packed) or stock.weight.device
            head = Packer(plan, LiveWeights(model)).filled(target, device, model.dtype)  # type: ignore[arg-type]
            model.set_submodule(old.name, placed_like(old.name, head.train(packed.training), packed))
    except BaseException:
        model.config.vocab_size = size
        raise
    plan.targets[old.name] = target
    release(model, [packed])
    return embedding


# transformers refuses `float` and `half` once `is_quantized` is set. Packed weights keep their dtypes under both.
_METHODS: dict[str, Callable[..., object]] = {
    "num_parameters": _num_parameters,
    "resize_token_embeddings": _resize_token_embeddings,
    "float": nn.Module.float,
    "half": nn.Module.half,
    **adapters.METHODS,
}


def attach(model: PreTrainedModel) -> None:
    vars(model)["is_quantized"] = True
    vars(model).update({name: Method(model, name, function) for name, function in _METHODS.items()})


def detach(model: PreTrainedModel) -> None:
    for name in ("is_quantized", *_METHODS):
        vars(model).pop(name, None)
