"""Puts a checkpoint in its folder whole or not at all."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from fusequant.errors import FuseQuantError, printable
from fusequant.kernels.forcing import say_once
from fusequant.models.checkpoints import ownership
from fusequant.models.checkpoints.companions import LICENCES, Files
from fusequant.models.checkpoints.files import CONFIG

_STAGING = ".fusequant-unfinished"
_LOCK = f"{_STAGING}.lock"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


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
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout as error:
            raise FuseQuantError(f"another save is writing to {folder}") from error
        except OSError:
            pass  # some network file systems have no locks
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


def _replace(target: Path, staging: Path, earlier: set[str]) -> None:
    """The user's other files stay."""

    def is_earlier(path: Path) -> bool:
        parts = list(path.iterdir()) if path.is_dir() and not path.is_symlink() else []
        return all(map(is_earlier, parts)) if parts else path.relative_to(target).as_posix() in earlier

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name == _STAGING or is_earlier(Path(folder, name))]

    shutil.copytree(target, staging, True, left_out, _link_or_copy, dirs_exist_ok=True)
    _exchange(staging, target)


def _move_in(target: Path, staging: Path) -> None:
    """The config goes last, and until then the folder is no checkpoint."""
    for path in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path == staging / CONFIG):
        (place := target / path.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
        path.replace(place)


def _clear(target: Path) -> None:
    """Removes what a save left that failed or was killed."""
    for name in ownership.half_moved(target, target / _STAGING):
        (target / name).unlink()
    for staging in (target / _STAGING, _beside(target)):
        shutil.rmtree(staging, ignore_errors=True)


def _beside(target: Path) -> Path:
    return target.parent / f".{target.name}{_STAGING}"


@contextlib.contextmanager
def staged(
    directory: str | os.PathLike[str], source: Path | None, files: Files, spare_tokenizer: Files
) -> Iterator[Path]:
    """A folder with `files`, for the weights and then the config. It reaches `directory` only if the block ends well.

    `spare_tokenizer` joins them, unless the user has saved another there.
    """
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise FuseQuantError(f"the directory must be a path, not {directory!r}")
    try:
        target = Path(os.path.expanduser(directory)).resolve()
        if source is not None and source.exists() and target.exists() and source.samefile(target):
            raise FuseQuantError(f"{target} is where this model came from, and a save never overwrites its source")
        with _made(target), _locked(target):
            _clear(target)
            earlier = ownership.earlier_model(target)
            if earlier and (os.path.ismount(target) or Path.cwd().is_relative_to(target)):
                raise FuseQuantError(
                    f"{target} is a mount point or the working directory, so its model can't be replaced safely"
                )
            if spare_tokenizer and ownership.has_own_tokenizer(target, earlier, spare_tokenizer):
                say_once(f"keeps the tokenizer that is in {printable(target)}, and copies none from the model's source")
                files = {name: files[name] for name in files if name not in LICENCES or not (target / name).exists()}
            else:
                files = spare_tokenizer | files
            files = ownership.to_write(target, earlier, files)
            (staging := _beside(target) if earlier else target / _STAGING).mkdir()
            try:
                for name, content in files.items():
                    (staging / name).parent.mkdir(parents=True, exist_ok=True)
                    (staging / name).write_bytes(content)
                yield staging
                for path in staging.rglob("*"):
                    _sync(path)
                # Writing may have taken hours, in which the user may have put files there.
                ownership.to_write(target, earlier := ownership.earlier_model(target), files)
                if staging.parent == target:
                    _move_in(target, staging)
                else:
                    _replace(target, staging, earlier)
                _sync(staging.parent)
            finally:
                _clear(target)
    except (OSError, ValueError) as error:
        raise FuseQuantError(f"can't save to {directory}: {error}") from error
