"""The `fusequant` command. Results go to standard output; progress, notes and errors go to standard error."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import fusequant as fq
from fusequant.cli import machine, quantizing, running  # noqa: F401  (each adds its commands)
from fusequant.cli.shared import app, note


def _show_version(asked: bool) -> None:
    if asked:
        print(fq.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Run DeepSeek-style mixture-of-experts models in FP8 and FP4."""


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    try:
        app(arguments, prog_name="fusequant")
    except fq.FuseQuantError as error:
        note(f"error: {error}")
        sys.exit(1)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        note(f"error: {str(error).splitlines()[0]}")
        sys.exit(1)
