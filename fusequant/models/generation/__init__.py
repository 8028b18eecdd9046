"""Runs transformers' calls on the fused decoder."""
