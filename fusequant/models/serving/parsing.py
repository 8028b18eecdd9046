"""Splits an answer into reasoning, content and tool calls as it comes, with transformers' response parser."""

import json
import uuid
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

from fusequant.errors import FuseQuantError
from fusequant.models.generation.prompts import Message
from fusequant.models.serving.detokenizer import special_tokens

_Field = dict[str, object]
_THINK = "<think>"
_REASONING = {"open_pattern": r"\A\s*<think>\s*", "close_pattern": r"\s*</think>\s*"}
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}


def _calls(opening: str, closing: str, transform: object = _NAMED, argument: str | None = None) -> _Field:
    """The arguments are JSON, unless there is a pattern for one `argument`."""
    field = {"open_pattern": rf"\s*{opening}", "close_pattern": closing, "repeats": True, "transform": transform}
    if argument is None:
        return field | {"content": "json"}
    values = {"tag_pattern": argument, "value_parser": {"name": "text", "args": {"strip": False}}}
    return field | {"content": "xml-inline", "content_args": values}


# By what a chat template writes in that format. The first that it has counts.
_TOOL_FORMATS = {
    # DeepSeek-V3 and R1 name the type first and fence the arguments. V3.1 does neither.
    "<｜tool▁call▁begin｜>": _calls(
        r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>"
        r"(?:function<｜tool▁sep｜>(?P<name>[\w.-]+)\s*```json|(?P<name>[\w.-]+)<｜tool▁sep｜>(?=\s*\{))",
        r"(?:```\s*)?<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>|(?=<｜tool▁call▁begin｜>)|\Z)",
    ),
    # Kimi K2
    "<|tool_call_begin|>": _calls(
        r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>\s*(?:functions\.)?(?P<name>[\w.-]+):\d+\s*"
        r"<\|tool_call_argument_begin\|>",
        r"<\|tool_call_end\|>\s*(?:<\|tool_calls_section_end\|>|(?=<\|tool_call_begin\|>)|\Z)",
    ),
    # GLM-4 MoE
    "<arg_key>": _calls(
        r"<tool_call>\s*(?P<name>[\w.-]+)",
        "</tool_call>",
        argument=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    # Qwen3-Coder
    "<parameter=": _calls(
        r"<tool_call>\s*<function=(?P<name>[\w.-]+)>",
        r"</function>\s*</tool_call>",
        argument=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    # Qwen2 and Qwen3
    "<tool_call>": _calls("<tool_call>", "</tool_call>", "{content}"),
    # Granite writes one list, to the end of its answer, and often leaves out the bars that its template asks for.
    "<|tool_call|>": _calls(r"(?:<\|tool_call\|>|<tool_call>)", r"\Z", "{content}"),
    # Llama 3 answers with nothing but the call.
    '"parameters": ': _calls(r'(?:<\|python_tag\|>)?\{\s*"name":\s*"(?P<name>[\w.-]+)",\s*"parameters":', r"\}\s*\Z"),
}


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


class Delta(NamedTuple):
    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


def _tool_calls(value: object) -> tuple[ToolCall, ...]:
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError("a call has no name")
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(ToolCall(f"call_{uuid.uuid4().hex[:24]}", function["name"], text))
    return tuple(calls)


class AnswerParser:
    """Without a parser, all is content. So is the rest of an answer from a call on that can't be read."""

    def __init__(self, parser: ResponseParser | None = None) -> None:
        self._parser, self._unshown = parser, ""  # the text since the last that was handed on

    def _delta(self, events: Iterable[dict[str, object]]) -> Delta:
        reasoning, content, calls, unshown = "", "", list[ToolCall](), self._unshown
        for event in events:
            field, text = event["field"], str(event.get("text", ""))
            if field == "tool_calls" and event["type"] == "region_close":
                calls += _tool_calls(event["value"])
                unshown = ""
            elif field != "tool_calls" and text:
                is_reasoning = field in ("thinking", "reasoning", "reasoning_content")
                reasoning, content = (reasoning + text, content) if is_reasoning else (reasoning, content + text)
                unshown = unshown.partition(text)[2]
        self._unshown = unshown
        return Delta(reasoning, content, tuple(calls))

    def feed(self, text: str, is_last: bool) -> Delta:
        if self._parser is None:
            return Delta(content=text)
        self._unshown += text
        try:
            return self._delta(self._parser.feed(text) + (self._parser.finalize()[1] if is_last else []))
        except (ValueError, LookupError, RecursionError):
            self._parser = None
            return Delta(content=self._unshown.rpartition("</think>")[2])


class ResponseFormat:
    """A tokenizer's own `response_template`, or else the format that its chat template shows."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._own = getattr(tokenizer, "response_template", None)
        templates = tokenizer.chat_template or ""
        source = "".join(templates.values()) if isinstance(templates, dict) else templates
        self._reasons = "</think>" in source or _THINK in tokenizer.get_added_vocab()
        self._tools = next((field for mark, field in _TOOL_FORMATS.items() if mark in source), None)
        self._takes_tools = "tools" in source
        self._special = special_tokens(tokenizer)

    def _template(self, tools: Sequence[Message]) -> dict[str, object] | None:
        fields = {"thinking": self._reasons and _REASONING, "tool_calls": tools and self._tools}
        if self._own or not (used := {name: field for name, field in fields.items() if field}):
            return self._own
        return {"start_anchor_pattern": r"\A", "fields": used | {"content": {}}}

    def check(self, tools: Sequence[Message]) -> None:
        if tools and not self._takes_tools:
            raise FuseQuantError("this model's chat template takes no tools; serve it with a --tokenizer whose does")
        if tools and not (self._own or self._tools):
            raise FuseQuantError(
                "this model's tool calls are in an unknown format; give its tokenizer a response_template"
            )

    def shown_tokens(self, tools: Sequence[Message]) -> tuple[int, ...]:
        """The special tokens that the parser looks for."""
        patterns = json.dumps(self._template(tools), ensure_ascii=False).replace("\\", "")
        return tuple(token for token, text in self._special.items() if text in patterns)

    def parser(self, prompt: str, tools: Sequence[Message]) -> AnswerParser:
        """A prompt may end inside the reasoning."""
        if (template := self._template(tools)) is None:
            return AnswerParser()
        prefix = prompt if self._own else _THINK * prompt.rstrip().endswith(_THINK)
        return AnswerParser(ResponseParser(template, prefix, tools=list(tools)))
