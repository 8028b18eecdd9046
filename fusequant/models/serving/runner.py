"""What the scheduler asks of a model: a cache with a slot for each running request, and the logits of a step."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import psutil  # type: ignore[import-untyped]
import torch
from torch import Tensor

from fusequant.kernels.steps import PAGE_SIZE


class Limits(NamedTuple):
    """Without `cache_tokens`, the cache takes what its requests can fill, up to a share of the free memory."""

    max_running: int = 64
    cache_tokens: int | None = None
    prefill_tokens: int | None = None  # of prompts, in one step


class Chunk(NamedTuple):
    """The next tokens of a slot. A token that the host hasn't seen yet is `~row`, of the step before."""

    slot: int
    tokens: list[int]
    is_last: bool  # and so its logits are wanted
    prompt_tokens: int = 0  # of the whole prompt, if this is part of it


class Runner(Protocol):
    """The cache is counted in pages. A full page is known by the hash of all tokens up to its end."""

    device: torch.device
    pages: int
    overlaps: bool  # whether a step is worth launching before the last one's tokens are read

    def reserve(self, pages: int) -> None:
        """Called once, with the size of the cache."""

    def bytes_for(self, pages: int) -> int: ...

    def used_pages(self) -> int:
        """Those of running requests. Pages that are only kept for their prefix count as free."""

    def open(self, slot: int, hashes: Sequence[bytes]) -> int:
        """Start a slot from the longest known prefix of these pages, and give its number of tokens."""

    def publish(self, slot: int, hashes: Sequence[bytes], first: int) -> None:
        """Keep the slot's pages from `first` on for later requests."""

    def close(self, slot: int, hashes: Sequence[bytes]) -> None: ...

    def forget(self) -> None:
        """Drop all kept prefixes."""

    def prefill_budget(self, most: int, decoding: int, backlog: int, keys: int) -> int:
        """How many of `backlog` tokens of prompts to run beside so many decoding requests. None sees over `keys`."""

    def run(self, chunks: Sequence[Chunk], previous: Tensor | None) -> tuple[list[int], Tensor | None]:
        """The slots whose logits were wanted, and those in the same order."""


def extend_hashes(hashes: list[bytes], tokens: Sequence[int]) -> None:
    """A strong hash, since a collision would hand one client another's cache."""
    for start in range(len(hashes) * PAGE_SIZE, len(tokens) - PAGE_SIZE + 1, PAGE_SIZE):
        page = array("q", tokens[start : start + PAGE_SIZE]).tobytes()
        hashes.append(hashlib.sha256(b"".join([*hashes[-1:], page])).digest())


def cache_bytes(device: torch.device) -> int:
    """What a cache may take. A GPU needs the rest for activations and graphs, and a host for other programs."""
    if device.type == "cpu":
        return psutil.virtual_memory().available // 4
    devices = torch.get_device_module(device)
    devices.empty_cache()
    return devices.mem_get_info(device)[0] * 3 // 4
