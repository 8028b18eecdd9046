"""The kernels of `reference.steps`. Weights are never written while they run, so some are read before the wait."""
