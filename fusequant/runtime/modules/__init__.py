"""The quantized nn.Modules. They own the weights."""
