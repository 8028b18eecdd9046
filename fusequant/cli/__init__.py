"""The `fusequant` command. Results go to standard output; progress, notes and errors go to standard error."""

import io
import logging
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import fusequant as fq
from fusequant.cli import chat, generate, machine, plan, quantize, serve  # noqa: F401  (each adds its commands)
from fusequant.cli.shared import app, show_error
from fusequant.errors import printable


def _show_version(asked: bool) -> None:
    if asked:
        print(fq.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Run DeepSeek-style mixture-of-experts models in FP8 and FP4."""


def _is_not_about_torchao(record: logging.LogRecord) -> bool:
    """transformers imports torchao wherever it is installed, which then complains of things that we never use."""
    text = record.getMessage()
    return not text.startswith("Failed to load") if record.name == "torchao" else "is an Enum subclass" not in text


def _made_printable(record: logging.LogRecord) -> bool:
    """transformers' report on a load names the checkpoint and its tensors, among colours of its own."""
    record.msg, record.args = printable(re.sub(r"\x1b\[[\d;]*m", "", record.getMessage())), ()
    return True


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_is_not_about_torchao)
    logging.getLogger("transformers.modeling_utils").addFilter(_made_printable)
    try:
        app(arguments, prog_name="fusequant")
    except fq.FuseQuantError as error:
        show_error(error)
        sys.exit(1)
    except RuntimeError as error:
        if "backend extension: torch_npu" in str(error):  # raised by `import torch`, before any check of ours can run
            remedy = "install CANN and source its set_env.sh, or uninstall torch-npu"
            show_error(f"PyTorch can't import torch_npu ({error.__cause__}); {remedy}")
        elif "out of memory" in str(error):
            show_error(str(error).splitlines()[0])
        else:
            raise
        sys.exit(1)
