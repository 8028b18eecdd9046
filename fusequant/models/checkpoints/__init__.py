"""Checkpoint files: finding, reading and writing them."""
