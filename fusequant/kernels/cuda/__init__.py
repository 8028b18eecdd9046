"""Elementwise kernels in TileLang: casts, SwiGLU, RMSNorm and routing."""
