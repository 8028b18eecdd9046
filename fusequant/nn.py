"""Quantized modules. See docs/modules.md."""

from fusequant.runtime.experts import QuantExperts
from fusequant.runtime.linear import QuantLinear
from fusequant.runtime.mlp import QuantMLP
from fusequant.runtime.prologues import FP4Prologue, SwiGLUCast

__all__ = ["FP4Prologue", "QuantExperts", "QuantLinear", "QuantMLP", "SwiGLUCast"]
