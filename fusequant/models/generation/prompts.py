"""From a prompt's text to a streamed answer, for the command line."""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jinja2
import torch
from torch import Tensor
from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from fusequant.errors import FuseQuantError, printable
from fusequant.kernels import npu
from fusequant.models.checkpoints.config import context_length
from fusequant.models.checkpoints.files import Origin
from fusequant.models.checkpoints.reader import read_settings, stock_config
from fusequant.models.tokenizer import has_supplied_template, load_tokenizer, opening, turn_ends


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda") if torch.cuda.is_available() else npu.current_device() or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FuseQuantError(f"can't use the device {name!r}: {str(error).splitlines()[0]}") from error
    return device


class Prompt(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    inputs: BatchEncoding
    room: int  # how many more tokens fit


def _encode(tokenizer: PreTrainedTokenizerBase, prompt: str, system: str | None, raw: bool) -> BatchEncoding:
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise FuseQuantError("--system needs a chat template, and this prompt is sent without one")
        prompt = prompt.removeprefix(tokenizer.bos_token) if opening(tokenizer) else prompt
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    messages = [] if system is None else [{"role": "system", "content": system}]
    try:
        return tokenizer.apply_chat_template(  # type: ignore[return-value]
            [*messages, {"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    except (jinja2.TemplateError, ValueError, TypeError) as error:
        raise FuseQuantError(f"the model's chat template failed ({error}); try --raw") from error


def prepare_prompt(name_or_dir: str, prompt: str, system: str | None, raw: bool, note: Callable[[str], None]) -> Prompt:
    """Reads no weights, so mistakes show early."""
    if not prompt.strip():
        raise FuseQuantError("the prompt is empty")
    try:
        f"{prompt}{system}".encode()
    except UnicodeEncodeError as error:
        raise FuseQuantError("the prompt holds bytes that aren't valid in this terminal's encoding") from error
    source = Origin.checked(name_or_dir)
    config, _ = stock_config(source, read_settings(source))
    tokenizer = load_tokenizer(source, config)
    inputs = _encode(tokenizer, prompt, system, raw)
    if not raw and not tokenizer.chat_template:
        note(f"{source} has no chat template, so the prompt is sent as it is")
    elif not raw and has_supplied_template(tokenizer):
        note(f"{source} has no chat template, so the prompt is sent in DeepSeek's chat format; --raw sends it as it is")
    length, window = inputs["input_ids"].shape[1], context_length(config)
    if length == 0:
        raise FuseQuantError(f"the tokenizer of {source} makes no tokens of this prompt")
    if length >= window:
        raise FuseQuantError(f"the prompt has {length} tokens, but the model's window is {window}; shorten it")
    return Prompt(tokenizer, inputs, window - length)


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """transformers heeds only the generation config, and a model's files often disagree."""
    named = (getattr(config, "eos_token_id", None) for config in (model.generation_config, model.config))
    ends = (token for each in named for token in (each if isinstance(each, list) else [each]) if token is not None)
    return list(dict.fromkeys([*ends, *turn_ends(tokenizer)]))


class TimedStreamer(TextStreamer):
    """Prints the answer as it comes, and notes when each token came."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.stops = stops
        self.times: list[float] = []  # the prompt's, then each new token's

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.next_tokens_are_prompt or value.flatten()[-1].item() not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text) if sys.stdout.isatty() else text, stream_end)

    def summary(self) -> str:
        start, first, *later = self.times
        rate = f", then {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
        return f"{1 + len(later)} new tokens: the first after {first - start:.2f} s{rate}"
