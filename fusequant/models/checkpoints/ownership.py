"""Which files of a folder a save may replace. Its config lists those that fusequant wrote; the rest are the user's."""

import hashlib
import json
import os
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.companions import GENERATION_CONFIG, TOKENIZER_CONFIG, Files, is_of_tokenizer
from fusequant.models.checkpoints.declared import own_section
from fusequant.models.checkpoints.files import CONFIG, INDEX, WEIGHTS

_OUR_WEIGHTS = (WEIGHTS, INDEX, "model-*-of-*.safetensors")
_ANY_WEIGHTS = (*_OUR_WEIGHTS, "pytorch_model*.bin", "hf_quant_config.json")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _holds(path: Path, wanted: object) -> bool:
    return path.is_file() and _digest(path.read_bytes()) == wanted


def _section(folder: Path) -> Mapping[str, Any]:
    try:
        return own_section(json.loads((folder / CONFIG).read_bytes())) if (folder / CONFIG).is_file() else {}
    except (ValueError, AttributeError, RecursionError):
        return {}


def _weights(folder: Path, patterns: tuple[str, ...] = _OUR_WEIGHTS) -> set[str]:
    return {path.name for path in folder.iterdir() if any(fnmatch(path.name, pattern) for pattern in patterns)}


def _listed(folder: Path, section: Mapping[str, Any]) -> set[str]:
    """Those that are as they were written. The list is anyone's word, so a name counts only inside the folder."""
    listed = section["files"] if isinstance(section.get("files"), dict) else {}
    paths = {name: folder / name for name in listed if (folder / name).is_relative_to(folder)}
    inside = (name for name, path in paths.items() if path.parent.resolve() == path.parent)
    return {name for name in inside if listed[name] and _holds(paths[name], listed[name])} | (
        _weights(folder) & listed.keys()
    )


def _tokenizer(folder: Path) -> set[str]:
    paths = (path for pattern in ("*", "*/*.jinja") for path in folder.glob(pattern) if not path.parent.is_symlink())
    return set(filter(is_of_tokenizer, (path.relative_to(folder).as_posix() for path in paths)))


def listing(staging: Path) -> dict[str, str | None]:
    """For a save's config. Weights, which take long to read, have no digest."""
    paths = {path.relative_to(staging).as_posix(): path for path in sorted(staging.rglob("*")) if path.is_file()}
    weights = _weights(staging)
    return {name: None if name in weights else _digest(path.read_bytes()) for name, path in paths.items()}


def earlier_model(folder: Path) -> set[str]:
    """The files of the model that fusequant saved here. Its tokenizer counts whole, since a part would be misread."""
    if not (section := _section(folder)):
        if _weights(folder, _ANY_WEIGHTS):
            raise FuseQuantError(f"{folder} holds a model that fusequant didn't save; choose another folder")
        return set()
    files = {CONFIG, GENERATION_CONFIG, *_weights(folder)}
    if not isinstance(listed := section.get("files"), dict):  # an early release kept no list, and copied these
        return {*files, *_tokenizer(folder), "LICENSE"}
    return files | _listed(folder, section) | (_tokenizer(folder) if any(map(is_of_tokenizer, listed)) else set())


def half_moved(folder: Path, staging: Path) -> set[str]:
    """What a save had moved from `staging` to `folder` when it stopped. Its config would have gone last."""
    listed = set() if (folder / CONFIG).exists() else _listed(folder, _section(staging))
    return {name for name in listed if not (staging / name).exists()}


def has_own_tokenizer(folder: Path, earlier: set[str], files: Files) -> bool:
    """Whether the user saved a tokenizer here for the model, and it is another than that in `files`."""
    present = _tokenizer(folder) - earlier
    if TOKENIZER_CONFIG not in present or ((folder / CONFIG).exists() and not earlier):
        return False
    return not all(name in files and _holds(folder / name, _digest(files[name])) for name in present)


def to_write(folder: Path, earlier: set[str], files: Files) -> Files:
    """`files`, without those that the user has there already. It raises if one of the user's would be lost."""

    def is_taken(name: str) -> bool:
        parents = (folder / parent for parent in Path(name).parents[:-1])
        return os.path.lexists(folder / name) or any(path.is_symlink() or path.is_file() for path in parents)

    taken = [name for name in (CONFIG, *files) if name not in earlier and is_taken(name)]
    if lost := [name for name in taken if name not in files or not _holds(folder / name, _digest(files[name]))]:
        raise FuseQuantError(
            f"saving to {folder} would overwrite {', '.join(sorted(lost))}, which fusequant didn't write or which "
            "changed since; choose another folder"
        )
    return {name: content for name, content in files.items() if name not in taken}
