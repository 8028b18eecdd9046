"""Quantized modules. See docs/modules.md."""

from fusequant.runtime.experts import QuantExperts
from fusequant.runtime.linear import QuantLinear
from fusequant.runtime.mlp import QuantMLP, SwiGLUCast

__all__ = ["QuantExperts", "QuantLinear", "QuantMLP", "SwiGLUCast"]
