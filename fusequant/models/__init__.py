"""Patching, loading and generation for Hugging Face models."""
