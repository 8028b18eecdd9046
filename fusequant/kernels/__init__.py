"""Number formats, the operators and their back ends. Knows tensors only."""
