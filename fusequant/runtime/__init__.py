"""Recipes and nn.Modules. Knows nothing of transformers."""
