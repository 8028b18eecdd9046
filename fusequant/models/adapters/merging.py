"""Adds an adapter to a model's weights. Each packed matrix that it changes is rounded once more."""

import copy

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fusequant.kernels.formats import Quantized
from fusequant.models.adapters.files import Adapter
from fusequant.models.adapters.layers import changed_tensors, exchange, factors_by_target
from fusequant.models.quantization.packer import LiveWeights, Packer, fused_with
from fusequant.models.quantization.plan import Plan, quantized_module
from fusequant.models.quantization.targets import Matrix
from fusequant.models.reports import warn
from fusequant.runtime.packed_weight import PackedWeight

_LEAST_KEPT = 0.8


class _Merged(LiveWeights):
    """The decoded weights, with the adapter added in FP32."""

    def __init__(self, model: PreTrainedModel, plan: Plan, adapter: Adapter) -> None:
        super().__init__(model)
        # An expert that training never reached still has its zeros, and needs no new rounding.
        self.factors = {matrix.name: low_rank for matrix, low_rank in adapter.factors if all(map(torch.any, low_rank))}
        self.packed: dict[str, tuple[Matrix, PackedWeight]] = {}
        for target in plan.targets.values():
            module = quantized_module(model, target)
            self.packed |= {matrix.name: (matrix, getattr(module, matrix.attribute)) for matrix in target.matrices()}

    def before(self, matrix: Matrix) -> Tensor:
        return self.packed[matrix.name][1].dequantize(torch.float32, matrix.at)

    def matrix(self, matrix: Matrix) -> Tensor | Quantized:
        values = self.before(matrix)
        if low_rank := self.factors.get(matrix.name):
            values.addmm_(low_rank.b.to(values.device), low_rank.a.to(values.device))
        return values


def _untie(model: PreTrainedModel) -> None:
    pairs = model.all_tied_weights_keys.items()
    state = model.state_dict(keep_vars=True)
    if any(key in state and other in state and state[key] is not state[other] for key, other in pairs):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


@torch.no_grad()
def merge(model: PreTrainedModel, plan: Plan, adapter: Adapter) -> None:
    """All new weights are made before any goes in."""
    tensors = changed_tensors(model, adapter, factors_by_target(model, adapter).get(None, []))
    source = _Merged(model, plan, adapter)
    packer, names = Packer(plan, source), set(source.factors)
    names |= {other for name in source.factors for other in fused_with(name) if packer.shares_scale(other)}
    copies: dict[PackedWeight, PackedWeight] = {}
    kept = wanted = 0.0
    for matrix, weight in (pair for name, pair in source.packed.items() if name in names):
        new = copies[weight] = copies.get(weight) or copy.deepcopy(weight)
        packer.pack(matrix, new, matrix.at)
        if low_rank := source.factors.get(matrix.name):
            moved = new.dequantize(torch.float32, matrix.at) - source.before(matrix)
            change = low_rank.b.to(moved.device) @ low_rank.a.to(moved.device)
            kept, wanted = kept + (moved * change).sum().item(), wanted + change.square().sum().item()
    for module in map(model.get_submodule, plan.targets):
        module._modules.update({name: copies[old] for name, old in module._modules.items() if old in copies})  # type: ignore[index]
    exchange(model, tensors)
    _untie(model)
    if kept < _LEAST_KEPT * wanted:
        warn(
            f"only {kept / wanted:.0%} of this adapter survived the merge, since its changes are smaller than the "
            "format's steps. Leave it unmerged, or merge it into the unquantized model with PEFT and then quantize"
        )
