"""Many prompts through the engine, with their answers in the order of the prompts."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fusequant.errors import FuseQuantError
from fusequant.models.generation.prompts import Prompter
from fusequant.models.serving.engine import Engine, Stopped
from fusequant.models.serving.prompt_file import Entry
from fusequant.models.serving.request import FinishReason, Request, SamplingParams


@dataclass
class Answer:
    entry: Entry
    prompt: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # one for each new token
    finish_reason: FinishReason | None = None
    error: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def as_json(self) -> dict[str, object]:
        if self.error:
            return {**self.entry.labels, "error": self.error}
        counts = {"prompt_tokens": len(self.prompt), "completion_tokens": len(self.pieces)}
        return {**self.entry.labels, "text": self.text, "finish_reason": self.finish_reason, **counts}


def encoded(entries: Iterable[Entry], prompter: Prompter, system: str | None, raw: bool) -> Iterator[Answer]:
    for entry in entries:
        answer = Answer(entry, error=entry.error)
        try:
            answer.prompt = [] if entry.error else prompter.ask(entry.prompt, system, raw)
        except FuseQuantError as error:
            answer.error = str(error)
        yield answer


def answered(engine: Engine, answers: Iterable[Answer], params: SamplingParams) -> Iterator[Answer]:
    """Each comes as soon as it and all before it have ended. Prompts are taken only a little ahead of their turn."""
    coming, in_order, unfinished = enumerate(answers), deque[Answer](), dict[int, Answer]()
    while True:
        while len(unfinished) < 2 * engine.scheduler.max_running and (numbered := next(coming, None)):
            id, answer = numbered
            in_order.append(answer)
            try:
                if not answer.error:
                    engine.submit(Request(id, answer.prompt, params.updated(answer.entry.settings)))
                    unfinished[id] = answer
            except Stopped:
                raise
            except FuseQuantError as error:
                answer.error = str(error)
        while in_order and (in_order[0].error or in_order[0].finish_reason):
            yield in_order.popleft()
        if not unfinished:
            return
        for output in engine.outputs.get():
            answer = unfinished.pop(output.id) if output.finish_reason else unfinished[output.id]
            answer.pieces.append(output.text)
            answer.finish_reason, answer.error = output.finish_reason, output.error
