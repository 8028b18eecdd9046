"""Packed weights that stay in their files. The system reads them as needed, and processes share one copy."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fusequant.kernels.formats import Format
from fusequant.models.checkpoints.files import reading
from fusequant.models.checkpoints.shards import Entry
from fusequant.models.checkpoints.stored import Stored


class FileMaps:
    """Private ones, so a write to a weight never reaches its file."""

    def __init__(self) -> None:
        self._maps: dict[Path, Tensor] = {}

    def codes(self, stack: Sequence[Stored], fmt: Format, like: Tensor) -> Tensor | None:
        """Those of a stack whose matrices lie in one file, end to end and in this format already."""
        entries = [stored.weight for stored in stack if stored.format == fmt and isinstance(stored.weight, Entry)]
        if len(entries) < len(stack) or any(
            (before.path, before.offset + math.prod(before.shape)) != (after.path, after.offset)
            for before, after in itertools.pairwise(entries)
        ):
            return None
        path, start = entries[0].path, entries[0].offset
        if path not in self._maps:
            with reading(path):
                size = path.stat().st_size
                self._maps[path] = torch.from_file(str(path), False, size, dtype=torch.uint8, device="cpu")
        # A storage of its own, or pickling one weight would write the whole file.
        storage = self._maps[path].untyped_storage()[start : start + like.nbytes]
        return like.new_empty(0, device="cpu").set_(storage).view(like.shape)
