"""Rounding guided by the inputs that a layer really gets. It knows tensors and packed weights, and no model."""
