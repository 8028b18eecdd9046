"""From a checkpoint and a text to a calibrated checkpoint."""

from pathlib import Path

import torch

from fusequant.errors import FuseQuantError
from fusequant.models.calibration import load_calibrated
from fusequant.models.checkpoints.files import Origin
from fusequant.models.checkpoints.staging import staged
from fusequant.models.quantization.plan import Plan, plan_of
from fusequant.models.save import save, shard_bytes, source_files
from fusequant.models.texts import TextReader
from fusequant.runtime.recipes import Recipe


class _Rehearsed(Exception):
    pass


def _check_target(directory: Path, origin: Origin) -> None:
    """Starts a save and abandons it, so that a bad folder shows before the slow part."""
    try:
        with staged(directory, origin.folder, *source_files(origin)):
            raise _Rehearsed
    except _Rehearsed:
        pass


def convert(
    name_or_dir: str,
    directory: Path,
    recipe: Recipe,
    device: torch.device,
    max_shard_size: str,
    text: Path,
    tokens: int,
    seq_len: int | None,
) -> Plan:
    """The model stays in the CPU's memory, and visits `device` a layer at a time."""
    if not (recipe.linears or recipe.experts):
        raise FuseQuantError("calibration needs a recipe to quantize with")
    most_bytes, reader = shard_bytes(max_shard_size), TextReader(name_or_dir, seq_len)
    reader.check_recipe(recipe)
    windows = reader.spread(text, tokens)
    _check_target(directory, reader.origin)
    model = load_calibrated(name_or_dir, recipe, windows, device, device_map="cpu")
    save(model, directory, max_shard_size=most_bytes)
    return plan_of(model)
