"""The public operators and the layers, as torch custom ops that `torch.compile` and CUDA graphs can hold."""
