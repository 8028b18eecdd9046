"""Kimi's tokenizer ships as code around a tiktoken vocabulary. This builds the same one from its data alone."""

import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.companions import TOKENIZER_CONFIG
from fusequant.models.checkpoints.files import Origin, read_text

_VOCABULARY = "tiktoken.model"
_RESERVED, _MOST_RESERVED = 256, 1 << 16  # special tokens after the vocabulary
# Text is split as for OpenAI's o200k, except that Han characters make runs of their own and no slash follows a newline.
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
)
_PATTERN = "|".join(
    (r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")
)
_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token")


class _Converter(TikTokenConverter):
    """transformers' own reads the file with the tiktoken package, and has another pattern."""

    def __init__(self, ranks: dict[bytes, int]) -> None:
        super().__init__(pattern=_PATTERN)
        self.ranks = ranks

    def load_tiktoken_bpe(self, tiktoken_url: str) -> dict[bytes, int]:  # type: ignore[override]
        return self.ranks


def _ranks(origin: Origin) -> dict[bytes, int]:
    if (path := origin.find(_VOCABULARY)) is None:
        raise FuseQuantError(f"{origin} has no {_VOCABULARY}; copy it from the original model")
    ranks, lines = {}, [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    for number, line in lines:
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError as error:
            raise FuseQuantError(f"line {number} of {path} is not a token in base64 and its rank") from error
    if sorted(ranks.values()) != list(range(len(lines))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise FuseQuantError(f"{path} lacks some tokens or ranks, or has one twice; download it again")
    return ranks


def _special_tokens(declared: Mapping[str, Any], first: int, origin: Origin) -> list[AddedToken]:
    by_id = {int(number): token for number, token in declared.items()}
    if not by_id or not first <= min(by_id) <= max(by_id) < first + _MOST_RESERVED:
        raise FuseQuantError(
            f"the added_tokens_decoder of {origin} must name the tokens that follow the {first} in {_VOCABULARY}"
        )
    numbers = range(first, max(first + _RESERVED, max(by_id) + 1))
    tokens = [by_id.get(number, {"content": f"<|reserved_token_{number}|>"}) for number in numbers]
    if len({token["content"] for token in tokens}) < len(tokens):
        raise FuseQuantError(f"the added_tokens_decoder of {origin} has a token twice")
    return [AddedToken(token["content"], special=token.get("special", True), normalized=False) for token in tokens]


def kimi_tokenizer(origin: Origin) -> PreTrainedTokenizerFast | None:
    """None unless the tokenizer's config names Kimi's code, and there is no tokenizer.json in its place."""
    settings = origin.json(TOKENIZER_CONFIG) or {}
    if "tokenization_kimi." not in str(settings.get("auto_map")) or origin.find("tokenizer.json"):
        return None
    ranks = _ranks(origin)
    try:
        added = _special_tokens(settings.get("added_tokens_decoder") or {}, len(ranks), origin)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FuseQuantError(f"the added_tokens_decoder of {origin} is malformed: {error!r}") from error
    tokenizer = _Converter(ranks).converted()
    tokenizer.add_tokens(added)
    if tokenizer.get_vocab_size() != len(ranks) + len(added):
        raise FuseQuantError(f"the added_tokens_decoder of {origin} has a token that is empty or in {_VOCABULARY} too")
    named = {
        name: token["content"] if isinstance(token, dict) else token for name in _NAMED if (token := settings.get(name))
    }
    for name, token in named.items():
        if tokenizer.token_to_id(token) is None:
            raise FuseQuantError(f"the {name} of {origin}, {token!r}, is not in its added_tokens_decoder")
    path = origin.find("chat_template.jinja")
    template = read_text(path) if path else settings.get("chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **named)
