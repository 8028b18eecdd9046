"""The options that every back end's operators take."""

from typing import NamedTuple

from torch import Tensor


class SwiGLU(NamedTuple):
    """Everything about a SwiGLU besides its input. docs/operators.md defines each part."""

    clamp: float | None = None
    row_weights: Tensor | None = None
    weight_factor: float = 1.0
    expert_ends: Tensor | None = None  # rows that no expert owns are padding
    alignment: int = 1
    clamp_counts: Tensor | None = None


class Norm(NamedTuple):
    """An RMSNorm. With a `residual`, the sum is normalized and also written to `summed`."""

    weight: Tensor
    eps: float
    residual: Tensor | None = None
    summed: Tensor | None = None


class Prologue(NamedTuple):
    """What comes before a recipe's cast, and how its scales are found and grouped. See `fq.nn.FP4Prologue`."""

    fused: str | None = None  # "swiglu" or "rms_norm"
    clamp: float | None = None
    norm_weight: Tensor | None = None
    eps: float = 0.0
    tensor_scale: float | None = None
    expert_ends: Tensor | None = None
