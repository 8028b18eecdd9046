import re

# Control characters but tab and line feed, those that turn the direction of text, and those that XML can't hold.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    """Names come from other people's files, and must not command a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


class FuseQuantError(Exception):
    """A mistake that the caller can mend. The message names the tensor, layer or argument, and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())
