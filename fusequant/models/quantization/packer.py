"""Fills a target's quantized module, from a live model's weights or a checkpoint's."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from fusequant.kernels.formats import NVFP4, Quantized
from fusequant.kernels.reference import casts
from fusequant.models.checkpoints.stored import check_finite
from fusequant.models.quantization.plan import Plan
from fusequant.models.quantization.targets import Matrix, Target
from fusequant.runtime.distributed.splits import hold_split, split_of
from fusequant.runtime.modules.base import QuantModule
from fusequant.runtime.packed_weight import PackedWeight

# Projections that serving engines multiply as one matrix.
_FUSED = (("gate_proj", "up_proj"), ("q_proj", "k_proj", "v_proj"), ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"))
_MOST_DECODED_ON_A_GPU = 1 << 26  # values, so any expert; a few FP32 copies must fit beside the model
MappedCodes = Callable[[PackedWeight, Sequence[Matrix]], Tensor | None]


class Source(Protocol):
    def matrix(self, matrix: Matrix) -> Tensor | Quantized: ...

    def tensor(self, key: str) -> Tensor: ...

    def has_input_scale(self, name: str) -> bool: ...


class LiveWeights:
    def __init__(self, model: nn.Module) -> None:
        self.tensor = model.get_parameter

    def matrix(self, matrix: Matrix) -> Tensor | Quantized:
        return matrix.within(self.tensor(matrix.key).detach()).contiguous()

    def has_input_scale(self, name: str) -> bool:
        return False


def moved(weight: Quantized, device: torch.device) -> Quantized:
    outer = None if weight.tensor_scale is None else weight.tensor_scale.to(device)
    return Quantized(weight.data.to(device), weight.sf.to(device), weight.format, outer)


def decoded(weight: Tensor | Quantized, matrix: Matrix, bound_for: torch.device | None = None) -> Tensor:
    """A GPU that the values are bound for decodes them itself, many times faster."""
    if isinstance(weight, Tensor):
        return weight
    if bound_for and bound_for.type == "cuda" and math.prod(matrix.shape) <= _MOST_DECODED_ON_A_GPU:
        weight = moved(weight, bound_for)
    return casts.dequantize(weight)[:, : matrix.shape[1]]


def fused_with(name: str) -> list[str]:
    parent, _, attribute = name.rpartition(".")
    return [f"{parent}.{other}" for group in _FUSED if attribute in group for other in group if other != attribute]


class Packer:
    def __init__(self, plan: Plan, source: Source) -> None:
        self.source = source
        sharing = plan.targets.values() if plan.recipe and plan.recipe.shared_scales else ()
        self._sharing = {m.name: m for target in sharing if target.scheme.weights == NVFP4 for m in target.matrices()}

    def shares_scale(self, name: str) -> bool:
        return name in self._sharing

    def shared_amax(self, matrix: Matrix, device: torch.device | None = None) -> float:
        others = (self._sharing[name] for name in fused_with(matrix.name) if name in self._sharing)
        values = (decoded(self.source.matrix(other), other, device) for other in others)
        return max((each.abs().amax().nan_to_num(0, 0).item() for each in values), default=0.0)

    def pack(self, matrix: Matrix, into: PackedWeight, at: tuple[int, ...]) -> None:
        weight, device = self.source.matrix(matrix), into.codes.device
        if isinstance(weight, Quantized) and weight.format == into.format:
            into.store(weight, at)
        else:
            into.assign(decoded(weight, matrix, device), f"{matrix.name}.weight", at, self.shared_amax(matrix, device))

    def empty(self, target: Target, device: torch.device, dtype: torch.dtype) -> QuantModule:
        module = target.empty(device, dtype)
        hold_split(module, split_of(target.skeleton))
        for matrix in target.matrices() if target.scheme.takes_input_scales else ():
            if self.source.has_input_scale(matrix.name):
                getattr(module, matrix.attribute).hold_input_scales()
        return module

    def bias(self, key: str) -> Tensor:
        return check_finite(key, self.source.tensor(key).detach())

    def copy_biases(self, target: Target, module: QuantModule) -> None:
        for key, bias in target.biases(module).items():
            bias.copy_(self.bias(key))

    def filled(
        self, target: Target, device: torch.device, dtype: torch.dtype, mapped: MappedCodes | None = None
    ) -> QuantModule:
        """Where `mapped` gives a stack's codes, the source's are still read, and so checked, but not kept."""
        module, stacks = self.empty(target, device, dtype), defaultdict(list)
        for matrix in target.matrices():
            stacks[getattr(module, matrix.attribute)].append(matrix)
        for weight, stack in stacks.items():
            if (codes := mapped(weight, stack) if mapped else None) is not None:
                weight.codes = weight.codes.to("meta")
            for matrix in stack:
                self.pack(matrix, weight, matrix.at)
            weight.codes = weight.codes if codes is None else codes
        self.copy_biases(target, module)
        return module
