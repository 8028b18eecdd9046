"""From a text or JSON Lines file to windows of token ids. Reads no weights, so mistakes show early."""

import codecs
import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import Tensor
from transformers import BatchEncoding, PreTrainedTokenizerBase

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.config import context_length
from fusequant.models.checkpoints.files import Origin
from fusequant.models.checkpoints.reader import meta_model, read_settings, stock_config
from fusequant.models.quantization.plan import make_plan
from fusequant.models.tokenizer import load_tokenizer, opening
from fusequant.runtime.recipes import Recipe

File = str | os.PathLike[str]
USUAL_WINDOW = 512
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PIECE = 1 << 14  # characters tokenized at once, since a tokenizer takes hundreds of bytes for each
_LONGEST_LINE = 100_000_000  # characters
_CONTEXT = 256  # characters on either side of a cut between pieces that can change its tokens
_OF_THE_WINDOW = ("max_position_embeddings", "rope_parameters", "rope_scaling")
_SPREAD = 32  # calibration picks its windows from up to this many times as many


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = next((name for mark, name in _MARKS.items() if file.peek(4).startswith(mark)), "utf-8-sig")
            text, pieces, length = io.TextIOWrapper(file, encoding), list[str](), 0
            while piece := text.readline(_PIECE):
                if "\0" in piece:
                    raise FuseQuantError(f"{path} is binary, or UTF-16 without a byte order mark; save it as UTF-8")
                if (length := length + len(piece.removesuffix("\n"))) > _LONGEST_LINE:
                    raise FuseQuantError(f"{path} has a line over the limit of {_LONGEST_LINE:,} characters; split it")
                pieces.append(piece if pieces else piece.removeprefix("\ufeff"))  # joined files keep their marks
                if piece.endswith("\n"):
                    yield "".join(pieces)
                    pieces, length = [], 0
            if pieces:
                yield "".join(pieces)
    except UnicodeError as error:
        raise FuseQuantError(f"{path} is binary, or text in neither UTF-8 nor UTF-16; save it as UTF-8") from error
    except (OSError, ValueError) as error:
        raise FuseQuantError(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from error


def _document(line: str, where: str, tokenizer: PreTrainedTokenizerBase) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise FuseQuantError(f"{where} is not valid JSON ({error}); JSON Lines has one whole object a line") from error
    if isinstance(record, dict) and isinstance(record.get("messages"), list) and "text" not in record:
        try:
            record = {"text": tokenizer.apply_chat_template(record["messages"], tokenize=False)}
        except (jinja2.TemplateError, ValueError, TypeError, LookupError) as error:
            raise FuseQuantError(f"the model's chat template can't take the messages in {where}: {error}") from error
    if not isinstance(record, dict) or not isinstance(text := record.get("text"), str):
        found = f"the fields {list(record)}" if isinstance(record, dict) else f"a {type(record).__name__}"
        if isinstance(record, dict) and "text" in record:
            found = f'{json.dumps(record["text"]):.40} in "text"'
        raise FuseQuantError(f'{where} must be an object with a string in "text" or a list in "messages", not {found}')
    if re.search("[\ud800-\udfff]", text):
        raise FuseQuantError(f"{where} holds half of a surrogate pair, which is no character")
    return text


def _passages(path: Path, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """Pieces of the file's text. A blank line follows each record of JSON Lines."""
    lines, first = _lines(path), []
    for line in lines:
        first.append(line)
        if line.strip():
            break
    else:
        raise FuseQuantError(f"{path} is empty")
    # Each window gets a BOS token of its own, and a chat template writes another.
    bos = tokenizer.bos_token if opening(tokenizer) else ""
    named_so = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if named_so or (path.suffix.lower() != ".txt" and re.fullmatch(r'\{\s*".*\}', first[-1].strip())):
        for number, line in enumerate(itertools.chain(first, lines), 1):
            if line.strip():
                yield _document(line, f"line {number} of {path}", tokenizer).removeprefix(bos) + "\n\n"
    else:
        yield from (line.removeprefix(bos) for line in itertools.chain(first, lines))


def _token_runs(passages: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[int]]:
    """The ids of the joined passages. Pieces overlap, so that no cut changes a token."""

    def encode(text: str) -> BatchEncoding:
        return tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)

    text, done = "", 0  # the ids of text[:done] are out already
    for part in (passage[i : i + _PIECE] for passage in passages for i in range(0, len(passage), _PIECE)):
        text += part
        if len(text) >= _PIECE:
            found, cut = encode(text), len(text) - _CONTEXT
            spans = zip(found["input_ids"], found["offset_mapping"], strict=True)
            yield [token for token, (start, _) in spans if done <= start < cut]
            text, done = text[cut - _CONTEXT :], _CONTEXT
    found = encode(text)
    yield [
        token for token, (start, _) in zip(found["input_ids"], found["offset_mapping"], strict=True) if start >= done
    ]


def checked_count(name: str, value: object, least: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise FuseQuantError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return value


class TextReader:
    """Cuts files into windows of `seq_len` tokens for one model. Each starts with its BOS token, if it uses one."""

    def __init__(self, name_or_dir: File, seq_len: int | None, options: Mapping[str, Any] | None = None) -> None:
        self.origin = origin = Origin.checked(name_or_dir, options)
        changes = {name: value for name, value in (options or {}).items() if name in _OF_THE_WINDOW}
        self.config, _ = stock_config(origin, read_settings(origin), **changes)
        longest = context_length(self.config)
        self.seq_len = min(USUAL_WINDOW, longest) if seq_len is None else checked_count("seq_len", seq_len, 2)
        if self.seq_len > longest:
            raise FuseQuantError(f"seq_len is {seq_len}, but the window of {origin} is {longest} tokens")
        self.tokenizer = load_tokenizer(origin, self.config)
        if not self.tokenizer.is_fast:
            raise FuseQuantError(f"{origin} needs a tokenizer.json; save its fast tokenizer there")
        self._opening = opening(self.tokenizer)

    def check_recipe(self, recipe: Recipe) -> None:
        make_plan(meta_model(self.origin, self.config, torch.bfloat16), recipe)

    def _count(self, name: str, tokens: int) -> int:
        if checked_count(name, tokens, 2) < self.seq_len:
            raise FuseQuantError(f"{name} is {tokens}, less than one window of {self.seq_len}; lower seq_len")
        return tokens // self.seq_len

    def _read(self, file: File, count: int) -> Tensor:
        if not isinstance(file, (str, os.PathLike)) or not os.fspath(file):
            raise FuseQuantError(f"a text must be the path of a file, not {file!r}")
        path, length, runs, total = Path(os.path.expanduser(file)), self.seq_len - len(self._opening), [], 0
        with contextlib.closing(_passages(path, self.tokenizer)) as passages:  # type: ignore[type-var]
            for run in _token_runs(passages, self.tokenizer):
                runs.append(torch.tensor(run, dtype=torch.int64))
                if (total := total + len(run)) >= count * length:
                    break
        if total < length:
            raise FuseQuantError(
                f"{path} is too short: it has {total} tokens, and one window takes {length}. Lower seq_len, or add text"
            )
        ids = torch.cat(runs)[: min(count, total // length) * length].view(-1, length)
        if (largest := int(ids.max())) >= self.config.get_text_config().vocab_size:
            raise FuseQuantError(f"the tokenizer of {self.origin} gives the id {largest}, which its model lacks")
        return torch.cat([ids.new_tensor(self._opening).expand(len(ids), -1), ids], 1)

    def first(self, file: File, max_tokens: int) -> Tensor:
        return self._read(file, self._count("max_tokens", max_tokens))

    def spread(self, file: File, calibration_tokens: int) -> Tensor:
        """Windows from far apart cover more subjects, and so more experts."""
        count = self._count("calibration_tokens", calibration_tokens)
        windows = self._read(file, count * _SPREAD)
        return windows if len(windows) <= count else windows[torch.arange(count) * len(windows) // count]
