"""The options that every back end's operators take. They hold tensors for a plan, and specs for its planner."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class SwiGLU(NamedTuple, Generic[T]):
    """Everything about a SwiGLU besides its input. docs/operators.md defines each part."""

    clamp: float | None = None
    row_weights: T | None = None
    weight_factor: float = 1.0
    expert_ends: T | None = None  # rows that no expert owns are padding
    alignment: int = 1
    clamp_counts: T | None = None


class Norm(NamedTuple, Generic[T]):
    """An RMSNorm. With a `residual`, the sum is normalized and also written to `summed`."""

    weight: T
    eps: float
    residual: T | None = None
    summed: T | None = None


class Prologue(NamedTuple, Generic[T]):
    """What comes before a recipe's cast, and how its scales are found and grouped. See `fq.nn.FP4Prologue`."""

    fused: str | None = None  # "swiglu" or "rms_norm"
    clamp: float | None = None
    norm_weight: T | None = None
    eps: float = 0.0
    tensor_scale: float | T | None = None  # a tensor is FP32 of shape (1, 1), and positive
    expert_ends: T | None = None
