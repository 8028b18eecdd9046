"""Casts, alone or after SwiGLU or RMSNorm."""
