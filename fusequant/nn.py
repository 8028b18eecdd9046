"""Quantized modules. See docs/modules.md."""

from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.modules.linear import QuantLinear
from fusequant.runtime.modules.mlp import QuantMLP
from fusequant.runtime.modules.prologues import FP4Prologue, SwiGLUCast

__all__ = ["FP4Prologue", "QuantExperts", "QuantLinear", "QuantMLP", "SwiGLUCast"]
