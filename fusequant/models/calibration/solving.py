"""From a site and the inputs that reached it, to its filled stand-in."""

from typing import Any

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.models.packing import LiveWeights, Packer
from fusequant.models.planning import Plan
from fusequant.models.sites import BlockDiagonalSite, ExpertsSite, MLPSite, Site
from fusequant.runtime.calibration.layers import Projection, calibrate_experts, calibrate_linear


def _pairs(batches: list[Tensor], *shape: int) -> Tensor:
    """The tokens of every batch as [2, tokens, *shape]."""
    return torch.cat([batch.reshape(2, -1, *shape) for batch in batches], 1)


def _routing(indices: list[Tensor], weights: list[Tensor], count: int) -> Tensor:
    chosen, shares = (_pairs(batches, indices[0].shape[-1]) for batches in (indices, weights))
    chosen = chosen.long().where((chosen >= 0) & (chosen < count), count)
    return shares.new_zeros(*chosen.shape[:2], count + 1).scatter_add_(2, chosen, shares)[..., :count]


class SiteSolver:
    def __init__(self, model: Any, plan: Plan, device: torch.device) -> None:
        self.model, self.plan, self.device = model, plan, device
        self.packer = Packer(plan, LiveWeights(model))
        self.modules: dict[str, nn.Module] = {}

    def _projection(self, site: Site, module: Any, attribute: str, bias: Tensor | None = None) -> Projection:
        matrices = [matrix for matrix in site.matrices() if matrix.attribute == attribute]
        stored = [self.model.get_parameter(key).detach() for key in dict.fromkeys(matrix.key for matrix in matrices)]
        values = stored[0] if len(stored) == 1 else torch.stack(stored)
        values = values.reshape(getattr(module, "num_experts", 1), -1, *matrices[0].shape)
        least = torch.tensor(list(map(self.packer.shared_amax, matrices)), dtype=torch.float32, device=self.device)
        bias = None if bias is None else bias.detach().float()
        return Projection(getattr(module, attribute), values, bias, least.view(values.shape[:2]))

    def _outputs(self, site: Site, module: Any, inputs: list[Tensor], *routes: list[Tensor]) -> Tensor:
        x = _pairs(inputs, *inputs[0].shape[-2 if isinstance(site, BlockDiagonalSite) else -1 :])
        if not x.sum().isfinite():
            raise FuseQuantError(f"the inputs of {site.name} hold NaN or infinity; check the layers before it")
        if not isinstance(site, (MLPSite, ExpertsSite)):
            projection = self._projection(site, module, "weight", getattr(module, "bias", None))
            return calibrate_linear(projection, site.scheme, x if x.ndim == 4 else x[:, :, None])
        gate_up, down = (
            self._projection(site, module, name, getattr(module, f"{name}_bias", None)) for name in ("gate_up", "down")
        )
        routing = _routing(routes[0], routes[1], module.num_experts) if routes else torch.ones_like(x[..., :1])
        return calibrate_experts(gate_up, down, site.scheme, site.clamp, x, routing)

    def __call__(self, name: str, calls: list[tuple[Tensor, ...]]) -> tuple[nn.Module, list[Tensor]]:
        site, (inputs, *routes) = self.plan.sites[name], map(list, zip(*calls, strict=True))
        module = self.packer.empty(site, self.device, self._original(name).dtype)
        self.packer.copy_biases(site, module)
        outputs = self._outputs(site, module, inputs, *routes).flatten(2)
        self.modules[name] = module.to(self._original(name).device)
        width = inputs[0].shape[-2:].numel() if isinstance(site, BlockDiagonalSite) else inputs[0].shape[-1]
        parts = outputs.split([x.numel() // (2 * width) for x in inputs], 1)
        return module, [part.reshape(*x.shape[:-1], -1) for x, part in zip(inputs, parts, strict=True)]

    def _original(self, name: str) -> Tensor:
        return next(self.model.get_submodule(name).parameters())

    def _plainly(self, name: str) -> nn.Module:
        original = self._original(name)
        return self.packer.filled(self.plan.sites[name], original.device, original.dtype)

    def stand_in(self, name: str) -> nn.Module:
        """It goes where its original is. A site that no token reached is rounded plainly."""
        module = self.modules[name] if name in self.modules else self._plainly(name)
        return module.to(self._original(name).device).train(self.model.get_submodule(name).training)
