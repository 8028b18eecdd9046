"""Prompts from a file or from standard input: a prompt on each line, or JSON Lines."""

import contextlib
import io
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fusequant.errors import FuseQuantError
from fusequant.models.generation.prompts import Message
from fusequant.models.serving.request import SamplingParams

_LARGEST_FILE = 1 << 30
_SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop")


class Entry(NamedTuple):
    """With an `error`, it has no prompt."""

    where: str
    prompt: str | list[Message] = ""
    settings: Mapping[str, object] = {}
    labels: Mapping[str, object] = {}  # which its answer repeats
    error: str = ""


def _read(path: Path | None) -> str:
    """Bytes that are no text become surrogates, so that only their own line fails."""
    name = path or "standard input"
    try:
        with path.open("rb") if path else contextlib.nullcontext(sys.stdin.buffer) as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise FuseQuantError(f"{name} is larger than {_LARGEST_FILE >> 30} GiB; split it")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
    except UnicodeError as error:
        raise FuseQuantError(f"{name} is binary, or text in neither UTF-8 nor UTF-16; save it as UTF-8") from error
    except (OSError, ValueError) as error:
        raise FuseQuantError(f"can't read {name}: {getattr(error, 'strerror', None) or error}") from error
    if "\0" in text:
        raise FuseQuantError(f"{name} is binary; save the prompts as text in UTF-8")
    return text


def piped_prompt() -> Entry:
    """All of standard input."""
    remedy = "give --prompt TEXT or --prompts FILE, or pipe a prompt in"
    try:
        text = "" if sys.stdin is None or sys.stdin.isatty() else _read(None)
    except FuseQuantError as error:
        raise FuseQuantError(f"{error}; {remedy}") from error
    if not text.strip():
        raise FuseQuantError(f"there is no prompt; {remedy}")
    return Entry("standard input", text.removesuffix("\n"))


def _not_finite(name: str) -> None:
    raise ValueError(f"{name} is no number in JSON")


def _from_json(entry: Entry, line: str) -> Entry:
    try:
        record = json.loads(line, parse_constant=_not_finite)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return entry._replace(error=f"not valid JSON ({cause}); JSON Lines has one whole object a line")
    if not isinstance(record, dict):
        return entry._replace(error=f'must be an object with "prompt" or "messages", not a {type(record).__name__}')
    entry = entry._replace(labels={**entry.labels, **({"id": record["id"]} if "id" in record else {})})
    prompt, messages = record.get("prompt"), record.get("messages")
    if (prompt is None) == (messages is None):
        return entry._replace(error=f'must have one of "prompt" and "messages"; it has the fields {list(record)}')
    if not (isinstance(prompt, str) or isinstance(messages, list)):
        return entry._replace(error='"prompt" must be a string' if messages is None else '"messages" must be a list')
    settings = {name: record[name] for name in _SETTINGS if name in record}
    try:
        SamplingParams().updated(settings)
    except FuseQuantError as error:
        return entry._replace(error=str(error))
    return entry._replace(prompt=record["messages" if prompt is None else "prompt"], settings=settings)


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    lines = (line.removeprefix("\ufeff") for line in text.split("\n"))  # joined files keep their marks
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def read_prompts(path: Path) -> list[Entry]:
    """The suffix says whether it is JSON Lines. Without a known one, it is if half of its lines begin like that."""
    file = None if str(path) == "-" else path
    name, lines = file or "standard input", list(_numbered_lines(_read(file)))
    if not lines:
        raise FuseQuantError(f"{name} is empty")
    is_like_json = 2 * sum(bool(re.match(r'\s*\{\s*"', line)) for _, line in lines) >= len(lines)
    suffix = path.suffix.lower()
    is_json = suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and is_like_json)
    if suffix != ".txt" and re.match(r"\s*\[\s*\{", "".join(line for _, line in lines[:2])):
        raise FuseQuantError(f"{name} is one JSON array; write an object on each line, as `jq -c '.[]'` does")
    entries = ((Entry(f"line {number} of {name}", labels={"line": number}), line) for number, line in lines)
    return [_from_json(entry, line) if is_json else entry._replace(prompt=line) for entry, line in entries]
