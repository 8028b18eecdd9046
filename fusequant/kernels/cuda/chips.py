"""The GPUs that have kernels, by their compile target. Choices read a chip's row, and never its name."""

from typing import NamedTuple


class Chip(NamedTuple):
    backend: str
    shared_bytes: int  # that one thread block may have
    e2m1_conversions: bool = True
    tensor_memory: bool = False  # and tcgen05's block-scaled products
    block_scaled_mma: bool = False  # a warp's own
    torch_grouped_mm: bool = False  # torch's scaled_grouped_mm is built for it


_LARGE, _SMALL = 227 * 1024, 99 * 1024
CHIPS = {
    "sm_90a": Chip("hopper", _LARGE, e2m1_conversions=False),  # H100, H200
    "sm_100a": Chip("blackwell", _LARGE, tensor_memory=True, torch_grouped_mm=True),  # B200
    "sm_103a": Chip("blackwell", _LARGE, tensor_memory=True),  # B300
    "sm_110a": Chip("blackwell", _LARGE, tensor_memory=True),  # Thor
    "sm_120a": Chip("blackwell", _SMALL, block_scaled_mma=True),  # RTX 50, RTX PRO
    "sm_121a": Chip("blackwell", _SMALL, block_scaled_mma=True),  # GB10
}
