"""Rope, the cache write and attention. Weights never change while these run, so some are read before the wait."""
