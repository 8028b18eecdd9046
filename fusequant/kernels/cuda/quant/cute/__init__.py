"""Kernels in the CuTe DSL. Each takes the architecture first, and gives a launcher and stand-ins for its arguments."""
