"""Runs checks in another process, because a bad kernel can hang, abort, or leave the GPU unusable for its process."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self


@dataclass(frozen=True)
class Result:
    passed: bool
    detail: Any  # what the check returned, or why it failed


def _serve(connection: Connection) -> None:
    os.dup2(2, 1)  # standard output is for the report
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    with contextlib.suppress(EOFError):
        while check := connection.recv():
            try:
                connection.send(Result(True, check()))
            except Exception as error:
                connection.send(Result(False, f"{type(error).__name__}: {error}"))


class Worker:
    """One process serves check after check. After any failure, a new one takes its place."""

    def __init__(self, time_limit: float) -> None:
        self.time_limit = time_limit
        self._process: BaseProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def _start(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        return self._process

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(10)  # one that is stuck in the driver may never end
            self._connection.close()
            self._process = None

    def _ask(self, process: BaseProcess, check: Callable[[], object]) -> Result:
        try:
            self._connection.send(check)
            if not self._connection.poll(self.time_limit):
                return Result(False, f"no result within {self.time_limit:g} s")
            return self._connection.recv()
        except (EOFError, ConnectionError):
            process.join(10)
            code = process.exitcode or 0
            return Result(False, f"the process died: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}")

    def run(self, check: Callable[[], object]) -> Result:
        result = self._ask(self._process or self._start(), check)
        if not result.passed:
            self._stop()
        return result
