"""The residual stream between a decoder's blocks."""
