"""Which modules of an unlisted family must stay as they are, whatever they compute."""

import dis
import functools
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FunctionType

import torch
from torch import nn
from transformers import PreTrainedModel

_SETTING_UP = ("__init__", "_init_weights")
_ON_OURS_TOO = {"in_features", "out_features", "bias", "num_experts", "training"}
_NARROW = 32  # a linear with this many inputs for each output gives gates or decays, and holds few bytes


def _attribute_pairs(code: CodeType) -> Iterator[tuple[str, str]]:
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for first, second in itertools.pairwise(steps):
        if first.opname == "LOAD_ATTR" and second.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield first.argval, second.argval
    for inner in code.co_consts:
        yield from _attribute_pairs(inner) if isinstance(inner, CodeType) else ()


@functools.cache
def _reached_into(kind: type) -> dict[str, str]:
    """From each `a` to a `b`, where the class's methods read `a.b`, as in `self.proj.weight`, and ours have no `b`."""
    classes = (each for each in kind.__mro__ if each not in PreTrainedModel.__mro__)
    methods = (method for each in classes for name, method in vars(each).items() if name not in _SETTING_UP)
    functions = (inspect.unwrap(method) for method in methods if isinstance(method, FunctionType))
    pairs = (pair for function in functions for pair in _attribute_pairs(function.__code__))
    return {owner: part for owner, part in pairs if part not in _ON_OURS_TOO}


class Survey:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        decoder = model.get_decoder()
        text_config = type(model.config.get_text_config())
        towers = (m for m in decoder.modules() if isinstance(m, PreTrainedModel) and type(m.config) is not text_config)
        others = {module for tower in towers if tower is not decoder for module in tower.modules()}
        self.text = set(decoder.modules()) - others
        # A model that is loading has not tied its weights yet.
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        self.shared = {key for key, weight in model.named_parameters(remove_duplicate=False) if uses[id(weight)] > 1}
        self.shared.update(*model.all_tied_weights_keys.items())
        self.in_fp32 = list(model._get_dtype_plan(torch.float16))

    def _place(self, module: nn.Module, path: list[tuple[nn.Module, str]]) -> str | None:
        if module not in self.text:
            return "not part of the text model"
        if not any(isinstance(owner, nn.ModuleList) for owner, _ in path):
            return "outside the decoder's layers"
        for owner, attribute in path:
            if "router" in attribute or (attribute.endswith("gate") and "experts" in owner._modules):
                return "router"
        if isinstance(module, nn.Linear) and module.out_features * _NARROW <= module.in_features:
            return "a gate with few outputs"
        return None

    def reason_to_stay(self, name: str) -> str | None:
        parts, module = name.split("."), self.model.get_submodule(name)
        path = [(self.model.get_submodule(".".join(parts[:depth])), part) for depth, part in enumerate(parts)]
        keys = [f"{name}.{key}" for key, _ in module.named_parameters(recurse=False)]
        if module is not self.head:
            if reason := self._place(module, path):
                return reason
            if not self.shared.isdisjoint(keys):
                return "it shares its weight with another module"
        if any(re.search(pattern, key) for pattern in self.in_fp32 for key in keys):
            return "transformers keeps it in FP32"
        for owner, _ in path:
            kind: type = type(owner)
            if part := _reached_into(kind).get(parts[-1]):
                return f"{kind.__name__} reads its {part}"
        return None
