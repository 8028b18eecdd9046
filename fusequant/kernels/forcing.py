"""The user's choice of back end, and what a fallback means under it."""

import functools
import logging
import os

from fusequant.errors import FuseQuantError
from fusequant.kernels import settings

ENVIRONMENT_VARIABLE = "FUSEQUANT_BACKEND"
_NAMES = ("auto", "reference", "cpu", "ampere", "hopper", "blackwell", "ascend")
_log = logging.getLogger("fusequant")


def _checked(name: str, source: str) -> str:
    if name not in _NAMES:
        raise FuseQuantError(f"{source} must be one of {', '.join(_NAMES)}; not {name!r}")
    return name


@functools.cache
def _from_environment() -> str:
    return _checked(os.environ.get(ENVIRONMENT_VARIABLE) or "auto", ENVIRONMENT_VARIABLE)


def wanted() -> str:
    return settings.current().backend or _from_environment()


class set_backend:
    """Force "reference", "cpu", "ampere", "hopper", "blackwell" or "ascend" for the process, or go back to "auto".

    Also a `with` block. A forced back end runs or raises: it never falls back.
    """

    def __init__(self, name: str) -> None:
        self._previous = settings.update(backend=_checked(name, "the back end")).backend

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        settings.update(backend=self._previous)


@functools.cache
def say_once(message: str) -> None:
    _log.warning("fusequant %s", message)


def fall_back(unsupported_reason: str) -> None:
    """Call this before using the reference in place of kernels."""
    if wanted() != "auto":
        raise FuseQuantError(
            f"the {wanted()} back end was forced, but {unsupported_reason}. Choose the back end 'auto'."
        )
    say_once(f"is using its slow PyTorch back end: {unsupported_reason}")
