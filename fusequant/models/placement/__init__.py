"""Where a model's weights go: devices, offload and ranks."""
