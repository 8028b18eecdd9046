"""Checks on a model's folder, before transformers reads it."""

import codecs
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open

from fusequant.errors import FuseQuantError

_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_LARGEST_PARSED = 1 << 20  # a vocabulary is slow to parse twice, and its reader names its own faults


def _check_text(path: Path) -> None:
    raw = path.read_bytes()
    if raw.startswith(codecs.BOM_UTF8):
        raise FuseQuantError(f"{path} starts with a byte order mark; save it as UTF-8 without one")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in raw[:64]:
        raise FuseQuantError(f"{path} is UTF-16 or binary; save it as UTF-8")
    try:
        text = raw.decode()
        if path.suffix == ".json" and len(raw) < _LARGEST_PARSED and not isinstance(json.loads(text), dict):
            raise FuseQuantError(f"{path} must hold one JSON object")
    except UnicodeDecodeError as error:
        raise FuseQuantError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
    except json.JSONDecodeError as error:
        raise FuseQuantError(f"{path} is not valid JSON: {error}") from error


def check_weights_file(path: str) -> None:
    if not str(path).endswith(".safetensors"):
        raise FuseQuantError(f"{path} is not a safetensors file, and fusequant never unpickles; convert it")
    with reading(path), safe_open(path, "pt"):
        pass


def checked_source(name_or_dir: str | os.PathLike[str], subfolder: str = "") -> str:
    """A hub name, or a folder whose text files transformers can read. It would pass over some bad ones in silence."""
    if not isinstance(name_or_dir, (str, os.PathLike)) or not os.fspath(name_or_dir):
        raise FuseQuantError(f"the model must be a hub name or a folder, not {name_or_dir!r}")
    source = os.path.expanduser(name_or_dir)
    if not os.path.exists(source):
        if os.path.isabs(source) or source.startswith(".") or source.count("/") > 1:
            raise FuseQuantError(f"there is no folder {source}")
        return source
    folder = Path(source, subfolder)
    if not (folder / "config.json").is_file():
        raise FuseQuantError(f"{folder} is not a model folder with a config.json")
    for name in _TEXT_FILES:
        if (folder / name).is_file():
            _check_text(folder / name)
    return source


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn the many ways in which transformers rejects a file or an option into one error."""
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError, StrictDataclassError) as error:
        raise FuseQuantError(f"can't load {what}: {error}") from error
