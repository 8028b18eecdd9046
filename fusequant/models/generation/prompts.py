"""From a prompt's text to a streamed answer, for the command line."""

import time
from typing import Any

import jinja2
import torch
from transformers import AutoTokenizer, TextStreamer

from fusequant.errors import FuseQuantError
from fusequant.kernels import npu
from fusequant.models.checkpoints.files import Origin, reading
from fusequant.models.checkpoints.reader import read_settings, stock_config


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda") if torch.cuda.is_available() else npu.current_device() or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FuseQuantError(f"can't use the device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def _encode(tokenizer: Any, prompt: str, system: str | None, raw: bool) -> Any:
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise FuseQuantError("--system needs a chat template, and this prompt is sent without one")
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    messages = [] if system is None else [{"role": "system", "content": system}]
    try:
        return tokenizer.apply_chat_template(
            [*messages, {"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    except jinja2.TemplateError as error:
        raise FuseQuantError(f"the model's chat template failed ({error}); try --raw") from error


def prepare_prompt(name_or_dir: str, prompt: str, system: str | None, raw: bool) -> tuple[Any, Any, int]:
    """The tokenizer, the model's inputs and how many more tokens fit. Reads no weights, so mistakes show early."""
    if not prompt.strip():
        raise FuseQuantError("the prompt is empty")
    try:
        f"{prompt}{system}".encode()
    except UnicodeEncodeError as error:
        raise FuseQuantError("the prompt holds bytes that aren't valid in this terminal's encoding") from error
    source = Origin.checked(name_or_dir)
    config, _ = stock_config(source, read_settings(source))
    with reading(f"the tokenizer of {source}"):
        tokenizer = AutoTokenizer.from_pretrained(source.name, config=config, trust_remote_code=False)
    inputs = _encode(tokenizer, prompt, system, raw)
    length, window = inputs["input_ids"].shape[1], config.max_position_embeddings
    # Without its files, transformers builds a tokenizer that holds only the special tokens.
    if length == 0 or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FuseQuantError(f"{source} has no tokenizer files; copy them from the original model")
    if length >= window:
        raise FuseQuantError(f"the prompt has {length} tokens, but the model's window is {window}; shorten it")
    return tokenizer, inputs, window - length


class TimedStreamer(TextStreamer):
    """Prints the answer as it comes, and notes when each token came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.times: list[float] = []  # the prompt's, then each new token's

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def summary(self) -> str:
        start, first, *later = self.times
        rate = f", then {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
        return f"{1 + len(later)} new tokens: the first after {first - start:.2f} s{rate}"
