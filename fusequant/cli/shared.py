"""The application, and what its commands have in common."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


RECIPES = "fp8, mxfp8, mxfp4, nvfp4 or nvfp4-a4. auto keeps a quantized checkpoint's own, and else is fp8."
Model = Annotated[str, typer.Argument(help="A hub name or a folder.")]
Device = Annotated[str, typer.Option(help="Such as cpu or cuda:1; auto takes a GPU if there is one.")]
_takes_notes = ContextVar("takes_notes", default=True)


def note(text: object) -> None:
    if _takes_notes.get():
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def no_notes() -> Iterator[None]:
    token = _takes_notes.set(False)
    try:
        yield
    finally:
        _takes_notes.reset(token)
