"""Reads where a device map has put a model's layers, for the decoder."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn
from transformers import PreTrainedModel

from fusequant.models.attention_options import options_of
from fusequant.models.families.layers import Stock, require
from fusequant.models.placement.offload import execution_devices, is_offloaded, resident
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.decoder.indexer import EarlierChoice
from fusequant.runtime.decoder.stages import Place, StagedDecoder

_Read = Callable[[PreTrainedModel], Decoder]


def _layers(base: Stock) -> list[nn.Module]:
    return list(base.layers)[: base.config.num_hidden_layers]


def _after_layers(base: Stock) -> list[nn.Module]:
    """Any list other than the layers' holds prediction layers."""
    others = (child for child in base.children() if not isinstance(child, nn.ModuleList | nn.Embedding))
    return [child for child in others if child.state_dict()]


def _place(modules: Sequence[nn.Module]) -> Place:
    tensors = (tensor for module in modules for tensor in itertools.chain(module.parameters(), module.buffers()))
    devices = {tensor.device for tensor in tensors if not tensor.is_meta}
    devices |= {torch.empty(0, device=device).device for module in modules for device in execution_devices(module)}
    require(len(devices) == 1, "one of its layers is spread over several devices")
    return Place(devices.pop(), any(map(is_offloaded, modules)))


def _embedding_in_place(base: Stock) -> nn.Module:
    """In place of an offloaded one, a single NaN of its shape, on the device where it runs."""
    if not (weight := base.embed_tokens.weight).is_meta:
        return base.embed_tokens
    empty = weight.new_full((), torch.nan, device=_place([base.embed_tokens]).device).expand_as(weight)
    return nn.Embedding.from_pretrained(empty, freeze=not weight.requires_grad)


def _view(base: Stock, **children: nn.Module) -> PreTrainedModel:
    """Unlike a `shadow`, it shares its modules, and so sees the tensors that their hooks bring in."""
    view = object.__new__(type(base))
    vars(view).update(vars(base), _modules=base._modules | {"embed_tokens": _embedding_in_place(base)} | children)
    return view


@contextlib.contextmanager
def _brought_in(base: "weakref.ref[PreTrainedModel]", read: _Read, index: int) -> Iterator[Decoder]:
    """An offloaded layer has new tensors each time. So it is read again, as a model that has no other layer."""
    model: Stock = base()
    layers = nn.ModuleList(_layers(model)[index : index + 1])
    with resident(list(layers) or _after_layers(model)):
        yield read(_view(model, layers=layers))


def staged(base: PreTrainedModel, read: _Read) -> Decoder:
    """For a model that accelerate has placed. `read` is its family's."""
    whole, places = read(_view(base)), [*(_place([layer]) for layer in _layers(base)), _place(_after_layers(base))]
    require({place.device.type for place in places} == {whole.embedding.device.type}, "its devices differ in kind")
    is_spread = any(place.device != whole.embedding.device for place in places)
    require(not (is_spread and options_of(base).scales), "its FP8 cache's scales are on one of its devices")
    for index, layer in enumerate(whole.layers):
        begins_part = places[index].is_offloaded or places[index] != places[index - 1]
        reuses = isinstance(getattr(layer.attention, "indexer", None), EarlierChoice)
        require(not (reuses and begins_part), f"layer {index} is apart from the layer whose indexer it shares")
    decoder = StagedDecoder.of(whole, places, functools.partial(_brought_in, weakref.ref(base), read))
    embedding = base.get_input_embeddings()
    return dataclasses.replace(decoder, offloaded_embedding=embedding) if is_offloaded(embedding) else decoder
