"""The weights that calibration starts from: a live model's, or a checkpoint's, read when they are needed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fusequant.kernels.formats import Quantized
from fusequant.models.checkpoints.contents import Contents, stock_matrices
from fusequant.models.checkpoints.stored import check_finite
from fusequant.models.quantization.packer import LiveWeights, Source, decoded, moved
from fusequant.models.quantization.targets import Matrix, Target


class Originals:
    """With `contents`, the model is on the meta device. `columns` holds what smoothing multiplies a target's by."""

    def __init__(self, model: PreTrainedModel, device: torch.device, contents: Contents | None = None) -> None:
        self.model, self.device, self.contents = model, device, contents
        self.source: Source = contents or LiveWeights(model)
        self.columns: dict[str, Tensor] = {}
        self._within: Mapping[str, list[Matrix]] = defaultdict(list)
        for matrix in stock_matrices(model) if contents else ():
            self._within[matrix.key].append(matrix)

    def _values(self, matrix: Matrix, device: torch.device) -> Tensor:
        weight = self.source.matrix(matrix)
        if isinstance(weight, Quantized):  # the codes are smaller to move, and a GPU decodes them faster
            weight = moved(weight, device)
        return check_finite(f"{matrix.name}.weight", decoded(weight, matrix).to(device))

    def tensor(self, key: str) -> Tensor:
        """A parameter, or a checkpoint's buffer, in the dtype that is saved."""
        if self.contents is None or key not in self._within:
            return check_finite(key, self.source.tensor(key).detach())
        first = self._within[key][0]
        if not first.where and isinstance(whole := self.contents.matrices[first.name].read(), Tensor):
            return check_finite(key, whole)  # a router may be in FP32
        values = torch.empty_like(self.model.get_parameter(key), device="cpu")
        for matrix in self._within[key]:
            matrix.within(values).copy_(self._values(matrix, values.device))
        return values

    def matrix(self, target: Target, matrix: Matrix) -> Tensor:
        values = self._values(matrix, self.device).float()
        is_smoothed = target.name in self.columns and matrix.attribute != "down"
        return values * self.columns[target.name] if is_smoothed else values

    def is_packed(self, target: Target) -> bool:
        """Whether the source has the target's format, so that no rounding could come closer."""
        stored = self.contents.matrices if self.contents else None
        return stored is not None and all(stored[m.name].format == target.scheme.weights for m in target.matrices())

    def stack(self, target: Target, attribute: str) -> "Stack":
        matrices = [matrix for matrix in target.matrices() if matrix.attribute == attribute]
        return Stack(self, target, matrices, 2 if attribute == "gate_up" else 1)


@dataclass
class Stack:
    """Reads some experts at a time, as FP32 [experts, parts, rows, width]."""

    originals: Originals
    target: Target
    matrices: Sequence[Matrix]
    parts: int

    def __getitem__(self, experts: slice) -> Tensor:
        first, last, _ = experts.indices(len(self.matrices) // self.parts)
        chosen = self.matrices[first * self.parts : last * self.parts]
        values = torch.empty(len(chosen), *chosen[0].shape, dtype=torch.float32, device=self.originals.device)
        for place, matrix in zip(values, chosen, strict=True):
            place.copy_(self.originals.matrix(self.target, matrix))
        return values.unflatten(0, (-1, self.parts))
