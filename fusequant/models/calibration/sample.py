"""One sample of windows, from several files."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.models.texts import File, TextReader


class Mixture(NamedTuple):
    windows: Tensor
    files: list[dict[str, object]]  # for the checkpoint's record


def as_files(files: File | Iterable[File] | None) -> list[File]:
    if files is None:
        return []
    return list(files) if isinstance(files, Iterable) and not isinstance(files, (str, bytes)) else [files]  # type: ignore[list-item]


def mixed(reader: TextReader, files: Sequence[File], tokens: int) -> Mixture:
    """Each file gives an equal share for each time that it is named. The others make up for one that is too short."""
    mentions = Counter(files)
    offers = [reader.spread(file, tokens) for file in mentions]
    if (count := tokens // reader.seq_len) < len(files):
        raise FuseQuantError(
            f"{len(files)} files need a window each; raise calibration_tokens to {len(files) * reader.seq_len}"
        )
    turns = sorted((turn / times, i) for i, times in enumerate(mentions.values()) for turn in range(len(offers[i])))
    shares = [sum(index == own for _, index in turns[:count]) for own in range(len(offers))]
    parts = [offer[torch.arange(share) * len(offer) // share] for offer, share in zip(offers, shares, strict=True)]
    names = (os.fsencode(Path(file).name).decode(errors="replace") for file in mentions)
    return Mixture(
        torch.cat(parts), [{"name": n, "tokens": part.numel()} for n, part in zip(names, parts, strict=True)]
    )
