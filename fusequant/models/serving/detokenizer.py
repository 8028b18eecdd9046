"""From an answer's tokens to its text, piece by piece, up to a stop string."""

from collections.abc import Collection, Sequence

from transformers import PreTrainedTokenizerBase

_CONTEXT_TOKENS = 4


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder
    named = set(tokenizer.all_special_ids)
    return {token: mark.content for token, mark in added.items() if mark.special or token in named}


class Detokenizer:
    """The pieces add up to the decoding of all tokens. It holds back half a character, and what may begin a stop.

    A `hidden` token has no text, but ends the answer if it is a stop string. `context` comes before the answer.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        hidden: dict[int, str],
        stops: Collection[str],
        context: Sequence[int] = (),
    ) -> None:
        self.tokenizer, self.hidden, self.stops, self.stopped = tokenizer, hidden, stops, False
        # A token's text depends on the one before, so the last piece's tokens are decoded again with the new ones.
        self._tokens = list(context[-_CONTEXT_TOKENS:])
        self._old_tokens, self._old_length, self._held = len(self._tokens), len(self._decode(self._tokens)), ""

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _new_text(self, is_last: bool) -> str:
        text = self._decode(self._tokens)
        if not is_last and (text.endswith("\ufffd") or len(text) <= self._old_length):
            return ""
        text, self._tokens = text[self._old_length :], self._tokens[self._old_tokens :]
        self._old_tokens, self._old_length = len(self._tokens), len(self._decode(self._tokens))
        return text

    def add(self, token: int | None, is_last: bool = False) -> str:
        if token is not None and token not in self.hidden:
            self._tokens.append(token)
        elif token is not None and self.hidden[token] in self.stops:
            self.stopped = is_last = True
        text = self._held + self._new_text(is_last)
        if found := [at for at in map(text.find, self.stops) if at >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) for stop in self.stops if stop.startswith(text[at:]))
        end = len(text) if is_last or not self.stops else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
