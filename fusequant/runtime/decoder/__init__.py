"""A decoder that generates from its own cache, with fused steps and CUDA graphs."""
