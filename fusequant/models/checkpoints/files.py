"""Finding a model's files, in a folder or on the hub, and checking them before transformers reads them."""

import codecs
import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Self

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.utils.hub import cached_file, cached_files

from fusequant.errors import FuseQuantError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_TEXT_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_LARGEST_TEXT = 1 << 28


def read_text(path: Path) -> str:
    if path.stat().st_size > _LARGEST_TEXT:
        raise FuseQuantError(f"{path} is larger than {_LARGEST_TEXT >> 20} MiB, the most that fusequant reads of one")
    raw = path.read_bytes()
    if raw.startswith(codecs.BOM_UTF8):
        raise FuseQuantError(f"{path} starts with a byte order mark; save it as UTF-8 without one")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in raw[:64]:
        raise FuseQuantError(f"{path} is UTF-16 or binary; save it as UTF-8")
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise FuseQuantError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise FuseQuantError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise FuseQuantError(f"{path} must hold one JSON object")
    return content


def check_text(path: Path) -> None:
    if path.name in _TEXT_FILES:
        (read_json if path.suffix == ".json" else read_text)(path)


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn the many ways in which transformers rejects a file or an option into one error."""
    rejections = OSError, ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, AssertionError
    try:
        yield
    except (*rejections, SafetensorError, StrictDataclassError) as error:
        raise FuseQuantError(f"can't load {what}: {error}") from error


def _check_inside(name: object, listed_in: object) -> str:
    paths = [kind(name) for kind in (PurePosixPath, PureWindowsPath)] if isinstance(name, str) else []
    if not paths or any(path.anchor or ".." in path.parts for path in paths):
        raise FuseQuantError(f"{listed_in} names {name!r}, which is outside the model's folder")
    return str(name)


@dataclass(frozen=True)
class Origin:
    """A folder or a hub name, with the options that pick its files."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def checked(
        cls, name_or_dir: str | os.PathLike[str], options: Mapping[str, Any] | None = None, config: str = CONFIG
    ) -> Self:
        """transformers would pass over some unreadable text files in silence."""
        if not isinstance(name_or_dir, (str, os.PathLike)) or not os.fspath(name_or_dir):
            raise FuseQuantError(f"the model must be a hub name or a folder, not {name_or_dir!r}")
        name = os.path.expanduser(name_or_dir)
        origin = cls(name, {key: value for key, value in (options or {}).items() if key in HUB_OPTIONS and value})
        if origin.folder is None:
            if os.path.isabs(name) or name.startswith(".") or name.count("/") > 1 or os.path.exists(name):
                raise FuseQuantError(f"there is no folder {name}")
            return origin
        if not (origin.folder / config).is_file():
            raise FuseQuantError(f"{origin.folder} is not a model folder: it has no {config}")
        with reading(origin):
            for path in filter(Path.is_file, (origin.folder / name for name in _TEXT_FILES)):
                check_text(path)
        return origin

    @property
    def folder(self) -> Path | None:
        return Path(self.name, self.options.get("subfolder", "")) if os.path.isdir(self.name) else None

    def lasting(self) -> "Origin":
        """For a model to keep: it holds no token, and survives a change of directory."""
        kept = {key: value for key, value in self.options.items() if key not in ("token", "force_download", "proxies")}
        return Origin(self.name if self.folder is None else os.path.realpath(self.name), kept)

    def find(self, name: str, **options: Any) -> Path | None:
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        with reading(self):
            path = cached_file(
                self.name, name, _raise_exceptions_for_missing_entries=False, **{**self.options, **options}
            )
        return None if path is None else Path(path)

    def json(self, name: str) -> dict[str, Any] | None:
        with reading(self):
            return None if (path := self.find(name)) is None else read_json(path)

    def shards(self, variant: str | None = None, named: object = None) -> tuple[list[Path], dict[str, str]]:
        """The files of weights, and the index's map to them. `named` is the config's own choice of file or index."""
        names = [f"model.{variant}.safetensors", f"{WEIGHTS}.index.{variant}.json"] if variant else [WEIGHTS, INDEX]
        names = names if named is None else [_check_inside(named, f"the config of {self}")]
        path = next(filter(None, map(self.find, names)), None)
        if path is None:
            raise FuseQuantError(f"{self} has no {' or '.join(names)}; fusequant never unpickles, so convert any other")
        if path.suffix != ".json":
            return [path], {}
        index = read_json(path)
        if not isinstance(files := index.get("weight_map"), dict) or not files or "metadata" not in index:
            raise FuseQuantError(f"{path} must hold a weight_map from tensors to files, and metadata")
        listed = sorted({_check_inside(name, path) for name in files.values()})
        if self.folder is not None:
            return [self.folder / name for name in listed], files
        with reading(self):
            return [Path(shard) for shard in cached_files(self.name, listed, **self.options) or ()], files
