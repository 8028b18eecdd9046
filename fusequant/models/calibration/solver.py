"""From a target and the inputs that reached it, to its filled quantized module."""

from typing import Any

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.models.quantization.packer import LiveWeights, Packer
from fusequant.models.quantization.plan import Plan
from fusequant.models.quantization.targets import BlockDiagonalTarget, ExpertsTarget, MLPTarget, Target
from fusequant.runtime.calibration.layers import Projection, calibrate_experts, calibrate_linear
from fusequant.runtime.modules.base import QuantModule


def _pairs(batches: list[Tensor], *shape: int) -> Tensor:
    """The tokens of every batch as [2, tokens, *shape]."""
    return torch.cat([batch.reshape(2, -1, *shape) for batch in batches], 1)


def _routing(indices: list[Tensor], weights: list[Tensor], count: int) -> Tensor:
    chosen, shares = (_pairs(batches, indices[0].shape[-1]) for batches in (indices, weights))
    chosen = chosen.long().where((chosen >= 0) & (chosen < count), count)
    return shares.new_zeros(*chosen.shape[:2], count + 1).scatter_add_(2, chosen, shares)[..., :count]


class TargetSolver:
    def __init__(self, model: Any, plan: Plan, device: torch.device) -> None:
        self.model, self.plan, self.device = model, plan, device
        self.packer = Packer(plan, LiveWeights(model))
        self.modules: dict[str, QuantModule] = {}

    def _projection(self, target: Target, module: Any, attribute: str, bias: Tensor | None = None) -> Projection:
        matrices = [matrix for matrix in target.matrices() if matrix.attribute == attribute]
        stored = [self.model.get_parameter(key).detach() for key in dict.fromkeys(matrix.key for matrix in matrices)]
        values = stored[0] if len(stored) == 1 else torch.stack(stored)
        values = values.reshape(getattr(module, "num_experts", 1), -1, *matrices[0].shape)
        least = torch.tensor(list(map(self.packer.shared_amax, matrices)), dtype=torch.float32, device=self.device)
        bias = None if bias is None else bias.detach().float()
        return Projection(getattr(module, attribute), values, bias, least.view(values.shape[:2]))

    def _outputs(self, target: Target, module: Any, inputs: list[Tensor], *routes: list[Tensor]) -> Tensor:
        x = _pairs(inputs, *inputs[0].shape[-2 if isinstance(target, BlockDiagonalTarget) else -1 :])
        if not x.sum().isfinite():
            raise FuseQuantError(f"the inputs of {target.name} hold NaN or infinity; check the layers before it")
        if not isinstance(target, (MLPTarget, ExpertsTarget)):
            projection = self._projection(target, module, "weight", getattr(module, "bias", None))
            return calibrate_linear(projection, target.scheme, x if x.ndim == 4 else x[:, :, None])
        gate_up, down = (
            self._projection(target, module, name, getattr(module, f"{name}_bias", None))
            for name in ("gate_up", "down")
        )
        routing = _routing(routes[0], routes[1], module.num_experts) if routes else torch.ones_like(x[..., :1])
        return calibrate_experts(gate_up, down, target.scheme, target.clamp, x, routing)

    def __call__(self, name: str, calls: list[tuple[Tensor, ...]]) -> tuple[nn.Module, list[Tensor]]:
        target, (inputs, *routes) = self.plan.targets[name], map(list, zip(*calls, strict=True))
        module = self.packer.empty(target, self.device, self._original(name).dtype)
        self.packer.copy_biases(target, module)
        outputs = self._outputs(target, module, inputs, *routes).flatten(2)
        self.modules[name] = module.to(self._original(name).device)
        width = inputs[0].shape[-2:].numel() if isinstance(target, BlockDiagonalTarget) else inputs[0].shape[-1]
        parts = outputs.split([x.numel() // (2 * width) for x in inputs], 1)
        return module, [part.reshape(*x.shape[:-1], -1) for x, part in zip(inputs, parts, strict=True)]

    def _original(self, name: str) -> Tensor:
        return next(self.model.get_submodule(name).parameters())

    def _plainly(self, name: str) -> QuantModule:
        original = self._original(name)
        return self.packer.filled(self.plan.targets[name], original.device, original.dtype)

    def quantized_module(self, name: str) -> QuantModule:
        """It goes where its original is. A target that no token reached is rounded plainly."""
        module = self.modules[name] if name in self.modules else self._plainly(name)
        return module.to(self._original(name).device).train(self.model.get_submodule(name).training)
