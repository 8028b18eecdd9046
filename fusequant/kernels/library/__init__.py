"""The kernels as torch custom ops, which `torch.compile` and CUDA graphs can hold. Arguments are already checked."""
