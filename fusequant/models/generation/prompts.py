"""From a prompt's text or a conversation to tokens, and which tokens end an answer."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jinja2
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fusequant.errors import FuseQuantError
from fusequant.kernels import npu
from fusequant.models.checkpoints.config import context_length
from fusequant.models.checkpoints.files import Origin
from fusequant.models.checkpoints.reader import read_settings, stock_config
from fusequant.models.tokenizer import has_supplied_template, load_tokenizer, opening, turn_ends

Message = dict[str, object]
_TEMPLATE_ERRORS = jinja2.TemplateError, ValueError, TypeError, LookupError, AttributeError, RecursionError
_MOST_FOLDED = 4  # characters that a tokenizer's normalization may make into one


class TooLong(FuseQuantError):
    pass


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda") if torch.cuda.is_available() else npu.current_device() or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FuseQuantError(f"can't use the device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def _text_of(content: object, where: str) -> str | None:
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = [
            part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in content
        ]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise FuseQuantError(
        f"the content of {where} must be a string, or parts of the type 'text'; the model reads no other"
    )


def _checked_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise FuseQuantError("messages must be a list of at least one message")
    checked = []
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise FuseQuantError(f"{where} must be an object with a role and a content")
        if (content := _text_of(message.get("content"), where)) is None and role != "assistant":
            raise FuseQuantError(f"{where} has no content")
        given = {name: value for name, value in message.items() if value is not None}
        checked.append(given | {"role": "system" if role == "developer" else role, "content": content})
    return checked


def _in_transformers_form(message: Message) -> Message:
    """OpenAI's form has a call's arguments as a string of JSON, and may have no content beside it."""
    if not isinstance(calls := message.get("tool_calls"), list):
        return message | {"content": message["content"] or ""}
    functions = [dict(call["function"]) for call in calls]
    for function in functions:
        if isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    calls = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
    return message | {"content": message["content"] or "", "tool_calls": calls}


def _tokenizer_origin(name: str) -> Origin:
    """Its folder needs no config."""
    folder = os.path.expanduser(name)
    return Origin(folder) if os.path.isdir(folder) else Origin.checked(name)


class Prompter:
    """Reads no weights, so mistakes show early. `tokenizer` names a folder or a hub name to take that from."""

    def __init__(self, name_or_dir: str, tokenizer: str | None = None) -> None:
        origin = Origin.checked(name_or_dir)
        config, _ = stock_config(origin, read_settings(origin))
        self.source = origin if tokenizer is None else _tokenizer_origin(tokenizer)
        self.tokenizer = load_tokenizer(self.source, config)
        self.window, self.vocabulary = context_length(config), config.get_text_config().vocab_size
        self._bos = self.tokenizer.bos_token if opening(self.tokenizer) else ""

    @property
    def remark(self) -> str | None:
        """What to tell someone who expects the model's own chat format."""
        lack = f"{self.source} has no chat template, so the prompt is sent"
        if has_supplied_template(self.tokenizer):
            return f"{lack} in DeepSeek's chat format; --raw sends it as it is"
        return None if self.tokenizer.chat_template else f"{lack} as it is"

    @functools.cached_property
    def _longest_text(self) -> int:
        return self.window * max(map(len, self.tokenizer.get_vocab())) * _MOST_FOLDED

    def _tokenized(self, text: str, tokenize: Callable[[], list[int]]) -> list[int]:
        if len(text) > self.window * _MOST_FOLDED and len(text) > self._longest_text:  # without the work of counting
            raise TooLong(f"the prompt has {len(text):,} characters, but the model's window is {self.window} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise FuseQuantError("the prompt holds bytes that aren't valid in its encoding; use UTF-8") from error
        if not (ids := tokenize()):
            raise FuseQuantError(f"the tokenizer of {self.source} makes no tokens of this prompt")
        if len(ids) >= self.window:
            raise TooLong(f"the prompt has {len(ids)} tokens, but the model's window is {self.window}; shorten it")
        if max(ids) >= self.vocabulary:
            raise FuseQuantError(f"the tokenizer of {self.source} gives the id {max(ids)}, which the model lacks")
        return ids

    def encode(self, text: str) -> list[int]:
        return self._tokenized(text, lambda: self.tokenizer.encode(text.removeprefix(self._bos), verbose=False))

    def encode_chat(
        self, messages: object, tools: Sequence[Message] = (), variables: Mapping[str, object] | None = None
    ) -> tuple[str, list[int]]:
        """A conversation up to where the answer begins, as text and as tokens. The template can read `variables`."""
        checked = _checked_messages(messages)
        if not self.tokenizer.chat_template:
            raise FuseQuantError(f"{self.source} has no chat template, so it takes a plain prompt and no messages")
        apply: Callable[..., object] = self.tokenizer.apply_chat_template
        # One of these would be a template of the caller's own.
        if reserved := sorted(inspect.signature(apply).parameters.keys() & (variables or {}).keys()):
            raise FuseQuantError(f"{reserved[0]} can't be set for the chat template")
        apply = functools.partial(apply, tools=list(tools) or None, add_generation_prompt=True, **variables or {})
        try:
            try:
                text = str(apply(conversation := list(map(_in_transformers_form, checked)), tokenize=False))
            except _TEMPLATE_ERRORS:  # DeepSeek's templates want OpenAI's form
                text = str(apply(conversation := checked, tokenize=False))
        except _TEMPLATE_ERRORS as error:
            raise FuseQuantError(f"the model's chat template failed on these messages: {error}") from error
        # Not from that text: a tokenizer may ask that special tokens within messages stay plain text.
        options = {"return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        return text, self._tokenized(text, lambda: cast(list[int], apply(conversation, **options)))

    def ask(self, prompt: str | list[Message], system: str | None = None, raw: bool = False) -> list[int]:
        """One question, or a conversation. `system` comes first in it, unless it has such a message of its own."""
        if isinstance(prompt, str):
            if not prompt.strip():
                raise FuseQuantError("the prompt is empty")
            if raw or not self.tokenizer.chat_template:
                if system is not None:
                    raise FuseQuantError("--system needs a chat template, and this prompt is sent without one")
                return self.encode(prompt)
        messages = _checked_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        if system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return self.encode_chat(messages)[1]


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """transformers heeds only the generation config, and a model's files often disagree."""
    named = (getattr(config, "eos_token_id", None) for config in (model.generation_config, model.config))
    ends = (token for each in named for token in (each if isinstance(each, list) else [each]) if token is not None)
    return list(dict.fromkeys([*ends, *turn_ends(tokenizer)]))
