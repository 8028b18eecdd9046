"""From a target and the inputs that reached it, to its filled quantized module."""

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.models.calibration.blocks import Block, blocks_of
from fusequant.models.calibration.layerwise import Call, Stepper
from fusequant.models.calibration.probes import probe
from fusequant.models.quantization.packer import Packer, fused_with
from fusequant.models.quantization.plan import Plan
from fusequant.models.quantization.targets import (
    BlockDiagonalTarget,
    ExpertsTarget,
    MLPTarget,
    Target,
    are_stacked_experts,
)
from fusequant.runtime.calibration.layers import Projection, calibrate_experts, calibrate_linear
from fusequant.runtime.calibration.smoothing import gains_from_smoothing, smoothing_scales
from fusequant.runtime.modules.base import QuantModule


def _joined(batches: list[Tensor], copies: int, *shape: int) -> Tensor:
    """The tokens of every batch as [copies, tokens, *shape]."""
    return torch.cat([batch.reshape(copies, -1, *shape) for batch in batches], 1)


def _routing(indices: list[Tensor], weights: list[Tensor], copies: int, count: int) -> Tensor:
    chosen, shares = (_joined(batches, copies, indices[0].shape[-1]) for batches in (indices, weights))
    chosen = chosen.long().where((chosen >= 0) & (chosen < count), count)
    return shares.new_zeros(*chosen.shape[:2], count + 1).scatter_add_(2, chosen, shares)[..., :count]


def inputs_of(target: Target, module: nn.Module, calls: list[Call], copies: int) -> tuple[Tensor, Tensor | None]:
    """A linear's [copies, tokens, groups, width]; or an MLP's [copies, tokens, width], with its routing weights."""
    inputs, *routes = map(list, zip(*calls, strict=True))
    x = _joined(inputs, copies, *inputs[0].shape[-2 if isinstance(target, BlockDiagonalTarget) else -1 :])
    if not x.sum().isfinite():
        raise FuseQuantError(f"the inputs of {target.name} hold NaN or infinity; check the layers before it")
    if not isinstance(target, (MLPTarget, ExpertsTarget)):
        return x if x.ndim == 4 else x[:, :, None], None
    return x, _routing(routes[0], routes[1], copies, module.num_experts) if routes else torch.ones_like(x[..., :1])  # type: ignore[arg-type]


def results_of(target: Target, calls: list[Call], outputs: Tensor) -> list[Tensor]:
    """Each batch's part of [copies, tokens, ...]."""
    shapes, trailing = [x.shape for x, *_ in calls], 2 if isinstance(target, BlockDiagonalTarget) else 1
    parts = outputs.split([shape[:-trailing].numel() // len(outputs) for shape in shapes], 1)
    return [part.reshape(*shape[:-1], -1) for shape, part in zip(shapes, parts, strict=True)]


def bias_of(module: nn.Module, attribute: str) -> Tensor | None:
    bias = getattr(module, "bias" if attribute == "weight" else f"{attribute}_bias", None)
    return None if bias is None else bias.detach().float()


class TargetSolver:
    """Calibrates one part. It leaves `modules`, and in `revised` the other tensors that smoothing changed."""

    def __init__(self, stepper: Stepper, plan: Plan, packer: Packer, part: str, smooth: bool) -> None:
        self.stepper, self.originals, self.plan, self.packer = stepper, stepper.originals, plan, packer
        self.smooth, self.blocks = smooth, blocks_of(self.originals.model, part, plan.targets)
        self.unsmoothed = [block for block in self.blocks if smooth and self._may_smooth(block)]
        self.streams = {block.writer: stepper.inputs_of(block.norm) for block in self.blocks if block.writer}
        self.unprobed = [block for block in self.blocks if block.is_plain_attention]
        self.gradients: dict[str, list[Tensor]] = {}
        self.modules: dict[str, QuantModule] = {}
        self.revised: dict[str, Tensor] = {}

    def _may_smooth(self, block: Block) -> bool:
        targets = [self.plan.targets[name] for name in block.readers if name in self.plan.targets]
        others = (self.originals.model.get_submodule(name) for name in block.readers if name not in self.plan.targets)
        return (
            any(gains_from_smoothing(target.scheme) for target in targets)
            and not any(map(self.originals.is_packed, targets))
            and not any(map(are_stacked_experts, others))
        )

    def _revise(self, name: str, factors: Tensor) -> Tensor:
        """Multiplies a module's weight, and gives what is left of the factors after rounding it to its dtype."""
        before = self.originals.tensor(key := f"{name}.weight").to(factors.device)
        after = self.revised[key] = (before.float() * factors).to(before.dtype)
        self.stepper.model.get_submodule(name)._parameters["weight"] = after.float()
        return (after.float() / before.float()).where((after != 0) & (before != 0), factors)

    def _smoothed(self, name: str, x: Tensor) -> Tensor:
        """The first target that reads a norm moves scales from that norm to all its readers."""
        if (block := next((block for block in self.unsmoothed if name in block.readers), None)) is None:
            return x
        self.unsmoothed.remove(block)
        factors = 1 / self._revise(block.norm, 1 / smoothing_scales(x[0].flatten(1)))
        for reader in block.readers:
            if reader in self.plan.targets:
                self.originals.columns[reader] = factors
            else:
                self._revise(reader, factors)
        return x.div_(factors)

    def _probe(self, name: str) -> None:
        """An attention's first projection that is rounded to four bits finds the gradients of all.

        Eight bits leave too little error to be worth the time.
        """
        block = next((block for block in self.unprobed if name.startswith(f"{block.name}.")), None)
        first = self.plan.targets[name]
        if block is None or name == block.writer or self.originals.is_packed(first) or first.scheme.weights.bits >= 8:
            return
        self.unprobed.remove(block)
        linears = {
            each: (self.originals.stack(target, "weight")[:][0, 0], bias_of(self._empty(target), "weight"))
            for each, target in self.plan.targets.items()
            if each.startswith(f"{block.name}.") and each not in self.modules
        }
        self.gradients = probe(self.stepper, block.name, linears)
        self.gradients.pop(block.writer or "", None)  # they are the probes themselves

    def _stream(self, name: str) -> Tensor | None:
        """In the units of the target's output."""
        if not (batches := list(self.streams.pop(name, {}).values())):
            return None
        return _joined(batches, 2, batches[0].shape[-1]) / getattr(
            self.originals.model.config, "residual_multiplier", 1
        )

    def _projection(self, target: Target, module: QuantModule, attribute: str) -> Projection:
        stack, is_packed = self.originals.stack(target, attribute), self.originals.is_packed(target)
        others = [self.plan.targets[name] for name in fused_with(target.name) if self.packer.shares_scale(name)]
        shares = self.packer.shares_scale(stack.matrices[0].name)
        sizes = (self.originals.stack(other, "weight")[:].abs().amax().item() for other in others if shares)
        bias = bias_of(module, attribute)
        return Projection(getattr(module, attribute), stack, bias, max(sizes, default=0.0), shares, is_packed)

    def _outputs(self, target: Target, module: QuantModule, x: Tensor, routing: Tensor | None) -> Tensor:
        stream = self._stream(target.name)
        if routing is None:
            projection, gradients = self._projection(target, module, "weight"), self.gradients.pop(target.name, ())
            return calibrate_linear(projection, target.scheme, x, stream, gradients)
        gate_up, down = (self._projection(target, module, name) for name in ("gate_up", "down"))
        routers = (block.router for block in self.blocks if block.router and isinstance(target, ExpertsTarget))
        router = next((self.stepper.model.get_submodule(name).weight for name in routers), None)
        smooth = self.smooth and gains_from_smoothing(target.scheme)
        return calibrate_experts(
            gate_up, down, target.scheme, target.clamp, x, routing, router=router, stream=stream, smooth=smooth
        )

    def _empty(self, target: Target) -> QuantModule:
        """With its biases."""
        module = self.packer.empty(target, self.stepper.device, next(target.skeleton.parameters()).dtype)
        self.packer.copy_biases(target, module)
        return module

    def _module(self, target: Target) -> QuantModule:
        if self.originals.is_packed(target):
            return self.packer.filled(target, self.stepper.device, next(target.skeleton.parameters()).dtype)
        return self._empty(target)

    def round_unreached(self) -> None:
        """A target that no token reached is left for plain rounding, unless the norm that it reads was smoothed."""
        for name in self.originals.columns.keys() - self.modules.keys():
            module = self.modules[name] = self._module(target := self.plan.targets[name])
            for matrix in target.matrices():
                getattr(module, matrix.attribute).assign(self.originals.matrix(target, matrix), matrix.name, matrix.at)
        self.originals.columns.clear()

    def __call__(self, name: str, calls: list[Call]) -> tuple[nn.Module, list[Tensor]]:
        self._probe(name)
        module = self.modules[name] = self._module(target := self.plan.targets[name])
        x, routing = inputs_of(target, module, calls, 2)
        return module, results_of(target, calls, self._outputs(target, module, self._smoothed(name, x), routing))
