import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels.ops import layers
from fusequant.runtime.modules.base import Device, QuantModule
from fusequant.runtime.packed_weight import PackedWeight
from fusequant.runtime.recipes import Scheme

_FEW_ROWS = 64


class QuantBlockDiagonal(QuantModule):
    """[..., groups, in_features] to [..., groups, out_features / groups]. Each group meets its own rows of the weight.

    The weight is quantized as one matrix, as checkpoints hold it.
    """

    def __init__(
        self, in_features: int, out_features: int, n_groups: int, scheme: Scheme | str, *, device: Device = None
    ) -> None:
        super().__init__(scheme, in_features, out_features, n_groups)
        self.in_features, self.out_features, self.n_groups = in_features, out_features, n_groups
        self.weight = PackedWeight((out_features, in_features), self.scheme, device)

    def groups(self) -> list[tuple[Tensor, Tensor, Tensor | None, Tensor | None]]:
        """Each group's tensors, or none if a block of scales spans two groups."""
        if self.out_features % (self.n_groups * self.scheme.weights.block[0]):
            return []
        codes, scales, tensor_scale, input_scale = self.weight.tensors()
        parts = zip(codes.chunk(self.n_groups), scales.chunk(self.n_groups), strict=True)
        return [(data, sf, tensor_scale, input_scale) for data, sf in parts]

    def forward(self, x: Tensor) -> Tensor:
        weight, count, height = self.weight.tensors(), self.n_groups, self.out_features // self.n_groups
        rows = self._as_rows(x, self.in_features, weight[0])
        if x.ndim < 2 or x.shape[-2] != count:
            raise FuseQuantError(f"this layer takes input of shape (..., {count}, {self.in_features}), not {x.shape}")
        if rows.shape[0] > _FEW_ROWS and (groups := self.groups()):
            inputs = rows.unflatten(0, (-1, count)).unbind(1)
            products = [layers.linear(x, *own, None, self._scheme_name) for x, own in zip(inputs, groups, strict=True)]
            return torch.stack(products, 1).view(*x.shape[:-1], height)
        # Few rows cost what reading the weight does, so one product with all of it is the fastest.
        every_pair = layers.linear(rows, *weight, None, self._scheme_name).view(-1, count, count, height)
        return every_pair.diagonal(0, 1, 2).mT.reshape(*x.shape[:-1], height)
