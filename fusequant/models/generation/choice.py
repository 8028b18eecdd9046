"""The user's choice between the fused decoder and the modules."""

import os

from fusequant.errors import FuseQuantError

ENVIRONMENT_VARIABLE = "FUSEQUANT_DECODER"
_NAMES = ("auto", "fused", "modules")
_forced: str | None = None


def _checked(name: str, source: str) -> str:
    if name not in _NAMES:
        raise FuseQuantError(f"{source} must be one of {', '.join(_NAMES)}; not {name!r}")
    return name


def wanted() -> str:
    return _forced or _checked(os.environ.get(ENVIRONMENT_VARIABLE) or "auto", ENVIRONMENT_VARIABLE)


class set_decoder:
    """Force "fused" or "modules" for the process, or go back to "auto". Also a `with` block.

    "fused" runs the decoder or raises with the reason. "auto" takes it wherever it is faster.
    """

    def __init__(self, name: str) -> None:
        global _forced
        self._previous, _forced = _forced, _checked(name, "the decoder")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _forced
        _forced = self._previous
