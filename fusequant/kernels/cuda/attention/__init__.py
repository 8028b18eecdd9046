"""Rope, the cache write and attention.

Weights and the batch's tables never change during a step, so kernels read them before they wait for the one ahead.
"""
