"""The command that holds a conversation in the terminal."""

import contextlib
import importlib
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from fusequant.cli.options import (
    TRANSFORMERS_TOP_K,
    CacheTokens,
    ModelOptions,
    SamplingOptions,
    System,
    with_option_groups,
)
from fusequant.cli.placement import is_first_rank
from fusequant.cli.shared import app, note, show, show_error
from fusequant.errors import FuseQuantError

if TYPE_CHECKING:
    from fusequant.models.generation.prompts import Message, Prompter
    from fusequant.models.serving.engine import Engine
    from fusequant.models.serving.request import Request, SamplingParams

_HELP = "Ctrl-C stops an answer. /clear starts again, and /exit or Ctrl-D leaves. A \\ at the end continues a line."


def _read_turn() -> str | None:
    """None at the end of the input. Ctrl-C drops what was typed."""
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if sys.stdin.isatty() else "").removesuffix("\r")
        except EOFError:
            return "\n".join(lines) or None
        except UnicodeError as error:
            raise FuseQuantError(f"standard input is not text in {sys.stdin.encoding}") from error
        except KeyboardInterrupt:
            lines.clear()
            show("\n")
            continue
        lines.append(line.removeprefix("\ufeff").removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)


def _answer(engine: "Engine", request: "Request") -> str:
    """Shows it as it comes. What there is at Ctrl-C stays in the conversation."""
    start, pieces, cached, reason = time.perf_counter(), list[str](), 0, None
    try:
        engine.submit(request)
        while not reason:
            for output in (output for output in engine.outputs.get() if output.id == request.id):
                if output.error:
                    raise FuseQuantError(output.error)
                pieces.append(output.text)
                show(output.text)
                cached, reason = output.cached_tokens, output.finish_reason
    except KeyboardInterrupt:
        engine.abort(request.id)
    show("\n")
    ending = {None: ", interrupted", "length": ", cut off at the limit"}.get(reason, "")
    read = f"{cached} of the prompt's {len(request.prompt)} were cached"
    note(f"{len(pieces)} new tokens in {time.perf_counter() - start:.2f} s{ending}; {read}")
    return "".join(pieces)


def _converse(engine: "Engine", prompter: "Prompter", params: "SamplingParams", system: str | None) -> None:
    from fusequant.models.generation.prompts import TooLong
    from fusequant.models.serving.request import Request

    messages: list[Message] = []
    for turn, text in enumerate(iter(_read_turn, None)):
        if (command := text.strip()) in ("/exit", "/quit"):
            return
        if command == "/clear":
            messages.clear()
        elif command:
            asked: list[Message] = [*messages, {"role": "user", "content": text}]
            try:
                answer = _answer(engine, Request(turn, prompter.ask(asked, system), params))
                messages = [*asked, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:  # before the answer began, or a second one
                engine.abort(turn)
            except FuseQuantError as error:
                if engine.failure:
                    return
                remedy = ". /clear starts a new conversation" if messages and isinstance(error, TooLong) else ""
                show_error(f"{error}{remedy}")


@app.command()
@with_option_groups
def chat(
    options: ModelOptions,
    sampling: SamplingOptions,
    system: System = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, max=2**31 - 1, help="In one answer. By default, what the window has room for.")
    ] = None,
    cache_tokens: CacheTokens = None,
) -> None:
    """Talk with a model. Each turn computes only what is new."""
    sampling.check()

    from fusequant.models.serving.engine import Engine
    from fusequant.models.serving.runner import Limits

    with options.opened() as (prompter, load):
        if not prompter.tokenizer.chat_template:
            raise FuseQuantError(
                f"{prompter.source} has no chat template; name a --tokenizer with one, or use generate"
            )
        prompter.ask("Hello", system)  # a template may refuse a system message
        model = load()
        params = sampling.in_force(model.generation_config, top_k=TRANSFORMERS_TOP_K, max_tokens=max_new_tokens)
        engine = Engine(model, prompter.tokenizer, Limits(1, cache_tokens))
        if not is_first_rank():
            return engine.follow()
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):  # Windows has none
                importlib.import_module("readline")  # gives `input` editing and a history
            note(_HELP)
        with engine:
            _converse(engine, prompter, params, system)
