"""One of a response's answers, in OpenAI's form: as chunks of a stream, or whole."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fusequant.models.serving.parsing import AnswerParser, ToolCall
from fusequant.models.serving.request import Logprobs, Output, Request

Json = dict[str, object]
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


def token_bytes(tokenizer: PreTrainedTokenizerBase, token: int) -> bytes:
    """Decoding alone would lose a part of a character, and SentencePiece's space."""
    piece, text = tokenizer.convert_ids_to_tokens(token) or "", str(tokenizer.decode([token]))
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", str(piece)):
        return bytes.fromhex(byte[1])
    if "\ufffd" in text and all(character in _BYTES for character in piece):
        return bytes(map(_BYTES.__getitem__, piece))
    return (" " * (piece[:1] == "▁" and not text.startswith(" ")) + text).encode()


class Choice(ABC):
    def __init__(self, index: int, request: Request, tokenizer: PreTrainedTokenizerBase) -> None:
        self.index, self.request, self.tokenizer = index, request, tokenizer
        self.tokens = self.cached_tokens = 0
        self.finish_reason: str | None = None

    def add(self, output: Output) -> None:
        self.tokens, self.cached_tokens, self.finish_reason = (
            self.tokens + 1,
            output.cached_tokens,
            output.finish_reason,
        )

    @abstractmethod
    def take(self, is_chunk: bool) -> Json | None:
        """All that was added since the last time, or None if that is nothing to send."""

    def _with(self, logprobs: Json, **fields: object) -> Json:
        logprobs_field = None if self.request.params.logprobs is None else logprobs
        return {"index": self.index, **fields, "logprobs": logprobs_field, "finish_reason": self.finish_reason}


class TextChoice(Choice):
    def __init__(self, index: int, request: Request, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(index, request, tokenizer)
        self._pieces, self._logprobs, self._offset = list[str](), list[Logprobs](), 0

    def add(self, output: Output) -> None:
        super().add(output)
        self._pieces.append(output.text)
        self._logprobs += [output.logprobs] if output.logprobs else []

    def _name(self, token: int) -> str:
        try:
            return (data := token_bytes(self.tokenizer, token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def take(self, is_chunk: bool) -> Json | None:
        text, found, self._pieces, self._logprobs = "".join(self._pieces), self._logprobs, [], []
        if not (text or found or self.finish_reason):
            return None
        offsets = []
        for each in found:
            offsets.append(self._offset)
            self._offset += len(token_bytes(self.tokenizer, each.token).decode(errors="ignore"))
        logprobs: Json = {
            "tokens": [self._name(each.token) for each in found],
            "token_logprobs": [each.logprob for each in found],
            "top_logprobs": [{self._name(token): value for token, value in (*each.top, each[:2])} for each in found],
            "text_offset": offsets,
        }
        return self._with(logprobs, text=text)


def _as_json(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class ChatChoice(Choice):
    def __init__(
        self, index: int, request: Request, tokenizer: PreTrainedTokenizerBase, parser: AnswerParser, one_call: bool
    ) -> None:
        super().__init__(index, request, tokenizer)
        self._parser, self._most_calls, self._has_begun = parser, 1 if one_call else None, False
        self._reasoning, self._content, self._logprobs = list[str](), list[str](), list[Json]()
        self._calls, self._sent_calls = list[ToolCall](), 0

    def _entry(self, token: int, logprob: float, top: Sequence[tuple[int, float]] | None = None) -> Json:
        data = token_bytes(self.tokenizer, token)
        entry: Json = {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
        return entry if top is None else entry | {"top_logprobs": [self._entry(*other) for other in top]}

    def add(self, output: Output) -> None:
        super().add(output)
        delta = self._parser.feed(output.text, bool(output.finish_reason))
        self._reasoning.append(delta.reasoning)
        self._content.append(delta.content)
        self._calls = [*self._calls, *delta.tool_calls][: self._most_calls]
        self._logprobs += [self._entry(*output.logprobs)] if output.logprobs else []
        if self._calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"

    def take(self, is_chunk: bool) -> Json | None:
        reasoning, content, logprobs = "".join(self._reasoning), "".join(self._content), self._logprobs
        calls = list(enumerate(map(_as_json, self._calls)))[self._sent_calls :]
        self._reasoning, self._content, self._logprobs, self._sent_calls = [], [], [], len(self._calls)
        message: Json = {} if self._has_begun else {"role": "assistant", "content": None if calls else ""}
        if self._calls and not content.strip():  # what only parts two calls is no content
            self._content, content = [content], ""
        message |= {"content": content} if content else {}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        message |= {"tool_calls": [call | {"index": at} if is_chunk else call for at, call in calls]} if calls else {}
        self._has_begun = True
        if not (message or logprobs or self.finish_reason):
            return None
        return self._with({"content": logprobs}, **{"delta" if is_chunk else "message": message})
