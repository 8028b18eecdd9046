"""Puts a checkpoint in its folder whole or not at all."""

import contextlib
import ctypes
import json
import os
import shutil
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock, Timeout

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.declared import SECTION
from fusequant.models.checkpoints.files import CONFIG, INDEX, WEIGHTS

_STAGING = ".fusequant-unfinished"
_LOCK = f"{_STAGING}.lock"
_WEIGHT_FILES = (WEIGHTS, INDEX, "model-*-of-*.safetensors", "pytorch_model*.bin", "hf_quant_config.json")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _is_of_weights(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _WEIGHT_FILES)


def _is_ours(folder: Path) -> bool:
    try:
        return SECTION in json.loads((folder / CONFIG).read_bytes())["quantization_config"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _sync(path: Path) -> None:
    with contextlib.suppress(PermissionError):  # Windows opens no folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        held = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout as error:
        raise FuseQuantError(f"another save is writing to {folder}") from error
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows removes it on release
                (folder / _LOCK).unlink()


def _exchange(first: Path, second: Path) -> None:
    """In one step where the system can. Elsewhere a kill in between leaves `second` whole, under a telling name."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if rename and rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return
    earlier = second.rename(second.with_name(f"{second.name}.earlier-{os.getpid()}"))
    try:
        first.rename(second)
    except BaseException:
        earlier.rename(second)
        raise
    earlier.rename(first)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _replace(target: Path, staging: Path) -> None:
    """The user's other files stay."""
    for path in target.iterdir():
        if _is_of_weights(path.name) or path.name == _STAGING or (staging / path.name).exists():
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, staging / path.name, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(path, staging / path.name)
    shutil.copymode(target, staging)
    _exchange(staging, target)


def _move_in(target: Path, staging: Path) -> None:
    """The config goes last, and until then the folder is no checkpoint."""
    (target / CONFIG).unlink(missing_ok=True)
    for path in target.iterdir():
        if _is_of_weights(path.name):
            path.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name == CONFIG):
        path.replace(target / path.name)


def _holds_checkpoint(target: Path, source: Path | None) -> bool:
    if source is not None and source.exists() and source.samefile(target):
        raise FuseQuantError(f"{target} is where this model came from, and a save never overwrites its source")
    was_interrupted = (target / _STAGING).exists() and not (target / CONFIG).exists()
    if was_interrupted or not any(_is_of_weights(path.name) for path in target.iterdir()):
        return False
    if not _is_ours(target):
        raise FuseQuantError(f"{target} holds a model that fusequant didn't save; choose another folder")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise FuseQuantError(
            f"{target} is a mount point or the working directory, so its model can't be replaced safely"
        )
    return True


@contextlib.contextmanager
def staged(directory: str | os.PathLike[str], source: Path | None) -> Iterator[Path]:
    """A folder to write into, config last. Its files reach `directory` only if the block ends without an error."""
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise FuseQuantError(f"the directory must be a path, not {directory!r}")
    try:
        target = Path(directory).expanduser().resolve()
        with _made(target), _locked(target):
            replacing = _holds_checkpoint(target, source)
            staging = target.with_name(f".{target.name}{_STAGING}") if replacing else target / _STAGING
            shutil.rmtree(staging, ignore_errors=True)  # what a killed save left
            staging.mkdir()
            try:
                yield staging
                for path in staging.iterdir():
                    _sync(path)
                (_replace if replacing else _move_in)(target, staging)
                _sync(target.parent if replacing else target)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except (OSError, ValueError) as error:
        raise FuseQuantError(f"can't save to {directory}: {error}") from error
