"""How far long work has come, on standard error: a bar in a terminal, and lines in a log."""

import sys
from collections.abc import Iterable, Iterator, Sized
from time import monotonic
from typing import TypeVar

from tqdm.auto import tqdm
from transformers.utils.logging import is_progress_bar_enabled

_Step = TypeVar("_Step")
_FIRST_LINE_SECONDS, _LINE_SECONDS = 1.0, 10.0


def _logged(steps: Iterable[_Step], label: str) -> Iterator[_Step]:
    total, start, due = len(steps) if isinstance(steps, Sized) else 0, monotonic(), _FIRST_LINE_SECONDS
    for done, step in enumerate(steps, 1):
        yield step
        if (seconds := monotonic() - start) >= due:
            print(tqdm.format_meter(done, total, seconds, 0, label), file=sys.stderr, flush=True)
            due = seconds + _LINE_SECONDS


def progress(steps: Iterable[_Step], label: str) -> Iterable[_Step]:
    if sys.stderr is None or not is_progress_bar_enabled():
        return steps
    return tqdm(steps, label, delay=1, leave=False) if sys.stderr.isatty() else _logged(steps, label)
