"""A checkpoint's tokenizer, as its files mean it."""

import contextlib

import jinja2
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from fusequant.errors import FuseQuantError
from fusequant.models import hf_compat
from fusequant.models.checkpoints.files import Origin, reading
from fusequant.models.kimi_tokenizer import kimi_tokenizer

_DEEPSEEK_MARKS = ("<｜User｜>", "<｜Assistant｜>", "</think>")
# DeepSeek-V3.2 and V4 ship their format as Python. This is its chat mode, which has no thinking, without tools.
_DEEPSEEK_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.tool_calls or message.tools or message.content is not string %}"
    "{{ raise_exception('without a chat template of its own, this model takes only messages of plain text') }}"
    "{% elif message.role == 'system' %}{{ message.content }}"
    "{% elif message.role == 'user' %}<｜User｜>{{ message.content }}"
    "{% elif message.role == 'assistant' %}<｜Assistant｜></think>{{ message.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('without a chat template of its own, this model has no role ' ~ message.role) }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<｜Assistant｜></think>{% endif %}"
)


def load_tokenizer(origin: Origin, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    with reading(f"the tokenizer of {origin}"):
        if (kimi := kimi_tokenizer(origin)) is not None:
            return kimi
        tokenizer = AutoTokenizer.from_pretrained(origin.name, config=config, trust_remote_code=False, **origin.options)
        if hf_compat.misreads_tokenizer(tokenizer, lambda: origin.json("tokenizer.json") or {}):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(origin.name, **origin.options)
    # Without its files, transformers builds a tokenizer that holds only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FuseQuantError(f"{origin} has no tokenizer files; copy them from the original model")
    lacks_format = not tokenizer.chat_template and config.model_type in ("deepseek_v32", "deepseek_v4")
    if lacks_format and set(_DEEPSEEK_MARKS) <= tokenizer.get_added_vocab().keys():
        tokenizer.chat_template = _DEEPSEEK_TEMPLATE
    return tokenizer


def has_supplied_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.chat_template == _DEEPSEEK_TEMPLATE


def opening(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The BOS token, if the tokenizer puts it before every text."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def turn_ends(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that its config names for that, and the special one that its chat template puts after an answer."""
    added, answer = tokenizer.added_tokens_decoder, "fusequant's answer"
    named = (tokenizer.eos_token, tokenizer.init_kwargs.get("eot_token"))
    ends = [token for token in map(tokenizer.get_vocab().get, map(str, filter(None, named))) if token is not None]
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
    with contextlib.suppress(jinja2.TemplateError, ValueError, TypeError):  # it has no template, or none for answers
        after = str(tokenizer.apply_chat_template(chat, tokenize=False)).partition(answer)[2].lstrip()
        ends += [token for token, mark in added.items() if mark.special and after.startswith(mark.content)]
    return ends
