"""Runs the scheduler in a thread of its own, turns its tokens into text, and keeps the other ranks in step."""

import dataclasses
import json
import queue
import threading
from collections.abc import Callable
from typing import Self

from transformers import PreTrainedTokenizerBase

from fusequant.errors import FuseQuantError
from fusequant.models.families.layers import Stock
from fusequant.models.generation.prompts import stop_tokens
from fusequant.models.serving.detokenizer import Detokenizer, special_tokens
from fusequant.models.serving.request import Output, Request, SamplingParams
from fusequant.models.serving.runner import Limits
from fusequant.models.serving.scheduler import Scheduler, Token

_HEARTBEAT_SECONDS = 0.5  # idle ranks hear from the first this often, so that their timeout means a dead one
_Command = Request | int | None  # add, abort, or shut down


class Stopped(FuseQuantError):
    pass


def _encoded(commands: list[_Command]) -> bytes:
    plain = [[c.id, c.prompt, dataclasses.asdict(c.params)] if isinstance(c, Request) else c for c in commands]
    return json.dumps(plain).encode() if commands else b""


def _decoded(message: bytes) -> list[_Command]:
    plain = json.loads(message or b"[]")
    return [Request(c[0], c[1], SamplingParams().updated(c[2])) if isinstance(c, list) else c for c in plain]


class Engine:
    """On the first rank it runs within a `with` block. Any other calls `follow`.

    Its thread gives each step's outputs to `deliver`, which by default puts them in `outputs`. If the model fails,
    every request gets an error, and the end of the block raises the cause.
    """

    def __init__(self, model: Stock, tokenizer: PreTrainedTokenizerBase, limits: Limits) -> None:
        self.tokenizer, self.scheduler = tokenizer, Scheduler(model, stop_tokens(model, tokenizer), limits)
        self.outputs: queue.SimpleQueue[list[Output]] = queue.SimpleQueue()
        self.deliver: Callable[[list[Output]], object] = self.outputs.put
        self.failure: Exception | None = None
        self.used_pages = 0  # after the latest step, for other threads to read
        self._special = special_tokens(tokenizer)
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._texts: dict[int, Detokenizer] = {}
        self._lock = threading.Lock()  # so that no request comes in unseen after a failure
        self._thread = threading.Thread(target=self._lead, name="fusequant engine", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._commands.put(None)
        self._thread.join()
        if self.failure:
            raise self.failure

    def submit(self, request: Request) -> None:
        self.scheduler.check(request)
        with self._lock:
            if self.failure:
                raise Stopped(f"the model has stopped: {self.failure}")
            self._commands.put(request)

    def abort(self, id: int) -> None:
        """Outputs that are already on their way still arrive."""
        self._commands.put(id)

    def _take_commands(self, waits: bool) -> list[_Command]:
        commands: list[_Command] = []
        try:
            while True:
                commands.append(self._commands.get(waits and not commands, _HEARTBEAT_SECONDS))
        except queue.Empty:
            return commands

    def _obey(self, commands: list[_Command]) -> bool:
        """Whether to go on."""
        for command in commands:
            if isinstance(command, Request):
                self.scheduler.add(command)
            else:
                for id in list(self.scheduler.sequences) if command is None else [command]:
                    self.scheduler.abort(id)
        return None not in commands

    def _track(self, commands: list[_Command]) -> None:
        for command in commands:
            if isinstance(command, Request):
                hidden = self._special
                if command.shown_tokens:
                    hidden = {token: text for token, text in hidden.items() if token not in command.shown_tokens}
                context = command.prompt if command.continues else ()
                self._texts[command.id] = Detokenizer(self.tokenizer, hidden, command.params.stop, context)
            elif command is not None:
                self._texts.pop(command, None)

    def _output(self, token: Token) -> Output:
        text, reason = self._texts[token.id], token.finish_reason
        piece = text.add(None if reason == "stop" else token.token, reason is not None)
        if text.stopped:
            reason = "stop"
            self.abort(token.id)  # as a command, which the other ranks hear too
        if reason:
            del self._texts[token.id]
        return Output(token.id, piece, reason, token.logprobs, token.cached_tokens, token.error)

    def _step(self) -> bool:
        scheduler, commands = self.scheduler, self._take_commands(self.scheduler.is_idle)
        self._track(commands)
        if scheduler.ranks:
            scheduler.ranks.broadcast_bytes(_encoded(commands))
        goes_on = self._obey(commands)
        outputs = [self._output(token) for token in scheduler.step()] if goes_on else []
        self.used_pages = scheduler.runner.used_pages()
        if outputs:
            self.deliver(outputs)
        return goes_on

    def _lead(self) -> None:
        try:
            while self._step():
                pass
        except Exception as error:
            with self._lock:
                self.failure = error
            unseen = (command.id for command in self._take_commands(False) if isinstance(command, Request))
            cause = f"the model has stopped: {str(error).splitlines()[0] if str(error) else type(error).__name__}"
            self.deliver([Output(id, finish_reason="error", error=cause) for id in (*self._texts, *unseen)])

    def follow(self) -> None:
        """Take the first rank's steps, until its block ends."""
        ranks = self.scheduler.ranks
        while ranks and self._obey(_decoded(ranks.broadcast_bytes(b""))):
            self.scheduler.step()
