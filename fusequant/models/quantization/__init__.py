"""Which modules a recipe swaps, and how their weights are packed."""
