"""Compiles kernels on first use, or loads them from a pack."""
