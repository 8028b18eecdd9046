"""A GEMM back end is one way to multiply: a kernel that prepares the tokens, and a GEMM with its tiling."""
