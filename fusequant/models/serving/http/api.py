"""The routes. A request is checked, handed to the engine, and taken back from it if its client leaves."""

import asyncio
import contextlib
import dataclasses
import hmac
import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from fusequant.errors import FuseQuantError
from fusequant.models.generation.prompts import Prompter, TooLong
from fusequant.models.serving.engine import Engine
from fusequant.models.serving.http.choices import ChatChoice, Choice, Json, TextChoice
from fusequant.models.serving.http.metrics import Metrics
from fusequant.models.serving.http.protocol import MOST_CHOICES, ApiError, Body, ChatBody, CompletionBody
from fusequant.models.serving.parsing import ResponseFormat
from fusequant.models.serving.request import Output, Request, SamplingParams

BODY_SECONDS = 30
_COMPLETION_TOKENS = 16  # OpenAI's default


class Settings(NamedTuple):
    model_name: str
    defaults: SamplingParams
    api_key: str | None
    max_waiting: int
    max_body_bytes: int


def _json(content: object, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(json.dumps(content), status, headers, "application/json")


def _refusal(request: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "the client left")
    found = ApiError.of(error) if isinstance(error, FuseQuantError) else ApiError(500, "the server failed; see its log")
    return _json(found.as_json(), found.status)


def _event(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _usage(choices: Sequence[Choice], each_prompt: int) -> Json:
    """A prompt counts once, however many answers it has."""
    prompt = sum(len(choice.request.prompt) for choice in choices[::each_prompt])
    answers, cached = sum(c.tokens for c in choices), sum(c.cached_tokens for c in choices[::each_prompt])
    counts = {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
    return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}


class _Reply(Response):
    """Does all its work while it is being sent, and stops when the client leaves."""

    def __init__(self, send_all: Callable[[Send], Awaitable[None]]) -> None:
        self.send_all = send_all

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left is that of a disconnect.
        work, left = asyncio.ensure_future(self.send_all(send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, left), return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await work


class Api:
    """An ASGI application. All but the making of prompts happens in the event loop's thread."""

    def __init__(self, engine: Engine, prompter: Prompter, settings: Settings) -> None:
        self.engine, self.prompter, self.settings = engine, prompter, settings
        self.format, self.metrics = ResponseFormat(prompter.tokenizer), Metrics(engine)
        self._ids, self._inboxes = itertools.count(), dict[int, asyncio.Queue[Output]]()
        self._places, self._taken = engine.scheduler.max_running + settings.max_waiting, 0
        self._prompt_threads = ThreadPoolExecutor(2, "fusequant prompts")  # a long one would hold up every stream
        self._model = {"id": settings.model_name, "object": "model", "created": int(time.time())}
        self._model |= {"owned_by": "fusequant", "max_model_len": engine.scheduler.max_length}
        routes = [
            Route("/v1/chat/completions", self._chat_completions, methods=["POST"]),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        handled = FuseQuantError, HTTPException, ClientDisconnect, Exception
        self._app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _refusal), lifespan=self._life)

    @contextlib.asynccontextmanager
    async def _life(self, app: Starlette) -> AsyncIterator[None]:
        loop, before = asyncio.get_running_loop(), self.engine.deliver
        self.engine.deliver = lambda outputs: loop.call_soon_threadsafe(self._hand_out, outputs)
        try:
            with self._prompt_threads:
                yield
        finally:
            self.engine.deliver = before

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.responses.labels(message["status"]).inc()
            await send(message)

        if scope["type"] == "http" and scope["path"] != "/health" and not self._has_key(HttpRequest(scope)):
            error = ApiError(
                401, "the API key is missing or wrong; send 'Authorization: Bearer KEY'", "invalid_api_key"
            )
            return await _json(error.as_json(), error.status)(scope, receive, counted)
        await self._app(scope, receive, counted)

    def _has_key(self, request: HttpRequest) -> bool:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        wanted = self.settings.api_key
        return wanted is None or (scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), wanted.encode()))

    def _check_model(self, name: str | None) -> None:
        if name not in (None, own := self.settings.model_name):
            raise ApiError(
                404, f"this server has only the model {own!r}, not {name!r:.200}", "model_not_found", "model"
            )

    async def _models(self, request: HttpRequest) -> Response:
        self._check_model(name := request.path_params.get("name"))
        return _json(self._model if name else {"object": "list", "data": [self._model]})

    async def _health(self, request: HttpRequest) -> Response:
        if self.engine.failure:
            raise ApiError(503, "the model has stopped")
        return _json({"status": "ok"})

    async def _metrics(self, request: HttpRequest) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _body(self, request: HttpRequest) -> bytes:
        limit, content = self.settings.max_body_bytes, bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                if int(request.headers.get("content-length", 0)) <= limit:
                    async for part in request.stream():
                        content += part
                        if len(content) > limit:
                            break
                    else:
                        return bytes(content)
        except TimeoutError:
            raise ApiError(408, f"the body didn't arrive within {BODY_SECONDS} seconds") from None
        raise ApiError(413, f"the body is larger than this server's limit of {limit:,} bytes", "request_too_large")

    def _requests(self, body: Body, prompts: Sequence[list[int]], params: SamplingParams) -> Iterator[Request]:
        limit = self.engine.scheduler.max_length
        for prompt in prompts:
            self.engine.scheduler.check(Request(0, prompt, params))
            if len(prompt) + (params.max_tokens or 0) > limit:
                asked = f"the prompt has {len(prompt)} tokens and max_tokens is {params.max_tokens}"
                raise TooLong(f"{asked}, but the limit for both is {limit}")
            for index in range(body.n or 1):
                seed = params.seed if params.seed is None or not index else (params.seed + index) % 2**63
                yield Request(next(self._ids), prompt, dataclasses.replace(params, seed=seed))

    def _chat_choices(self, body: ChatBody) -> list[Choice]:
        params, tools, choices = body.params(self.settings.defaults), body.offered_tools(), list[Choice]()
        self.format.check(tools)
        text, prompt = self.prompter.encode_chat(body.messages, tools, body.chat_template_kwargs)
        shown = self.format.shown_tokens(tools)
        for index, request in enumerate(self._requests(body, [prompt], params)):
            request, parser = dataclasses.replace(request, shown_tokens=shown), self.format.parser(text, tools)
            choices.append(
                ChatChoice(index, request, self.prompter.tokenizer, parser, body.parallel_tool_calls is False)
            )
        return choices

    def _text_choices(self, body: CompletionBody) -> list[Choice]:
        prompts = [self.prompter.encode(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompts()]
        choices, params = list[Choice](), body.params(self.settings.defaults)
        for index, request in enumerate(self._requests(body, prompts, params)):
            own = dataclasses.replace(request.params, max_tokens=params.max_tokens or _COMPLETION_TOKENS)
            request = dataclasses.replace(request, params=own, continues=True)
            choices.append(TextChoice(index, request, self.prompter.tokenizer))
        return choices

    async def _chat_completions(self, request: HttpRequest) -> Response:
        body = ChatBody.parse(await self._body(request))
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion" + ".chunk" * bool(body.stream)}
        return self._reply(request, body, head, body.n or 1, lambda: self._chat_choices(body))

    async def _completions(self, request: HttpRequest) -> Response:
        body = CompletionBody.parse(await self._body(request))
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}
        return self._reply(request, body, head, (body.n or 1) * len(body.prompts()), lambda: self._text_choices(body))

    @contextlib.contextmanager
    def _places_for(self, count: int) -> Iterator[None]:
        if count > (most := min(MOST_CHOICES, self._places)):
            raise ApiError(400, f"this asks for {count} answers, and the limit is {most}", param="n")
        if self._taken + count > self._places:
            raise ApiError(429, f"the queue is full, with {self._taken} requests; try again soon", "queue_full")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count

    def _hand_out(self, outputs: list[Output]) -> None:
        for output in outputs:
            if inbox := self._inboxes.get(output.id):
                inbox.put_nowait(output)

    @contextlib.contextmanager
    def _submitted(self, choices: Sequence[Choice]) -> Iterator[asyncio.Queue[Output]]:
        inbox = asyncio.Queue[Output]()
        try:
            for choice in choices:
                self._inboxes[choice.request.id] = inbox
                self.engine.submit(choice.request)
            yield inbox
        finally:
            for choice in choices:
                self._inboxes.pop(choice.request.id, None)
                self.metrics.finished.labels(choice.finish_reason or "abort").inc()
                if not choice.finish_reason:
                    self.engine.abort(choice.request.id)

    async def _updates(
        self, choices: Sequence[Choice], inbox: asyncio.Queue[Output], start: float
    ) -> AsyncIterator[list[Choice]]:
        """The choices that have news. A client that reads slowly gets several tokens at a time."""
        unfinished, metrics = {choice.request.id: choice for choice in choices}, self.metrics
        while unfinished:
            outputs, changed = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))], {}
            for output in outputs:
                choice = changed[output.id] = unfinished[output.id]
                if output.error:
                    choice.finish_reason = "error"
                    raise ApiError(503, output.error)
                choice.add(output)
                if choice.tokens == 1:
                    metrics.first_token.observe(time.monotonic() - start)
                    metrics.prompt_tokens.inc(len(choice.request.prompt))
                    metrics.cached_tokens.inc(choice.cached_tokens)
                if choice.finish_reason:
                    metrics.duration.observe(time.monotonic() - start)
                    del unfinished[output.id]
            metrics.generated_tokens.inc(len(outputs))
            yield list(changed.values())

    def _reply(
        self, request: HttpRequest, body: Body, names: dict[str, str], count: int, prepare: Callable[[], list[Choice]]
    ) -> Response:
        self._check_model(body.model)
        head, start = {**names, "created": int(time.time()), "model": self.settings.model_name}, time.monotonic()

        async def events(choices: list[Choice], updates: AsyncIterator[list[Choice]]) -> AsyncIterator[str]:
            try:
                async for changed in updates:
                    chunks = filter(None, (choice.take(is_chunk=True) for choice in changed))
                    if text := "".join(_event(head | {"choices": [chunk]}) for chunk in chunks):
                        yield text
                if body.stream_options and body.stream_options.include_usage:
                    yield _event(head | {"choices": [], "usage": _usage(choices, body.n or 1)})
            except ApiError as error:
                yield _event(error.as_json())
            yield "data: [DONE]\n\n"

        async def send_all(send: Send) -> None:
            with self._places_for(count):
                choices = await asyncio.get_running_loop().run_in_executor(self._prompt_threads, prepare)
                with self._submitted(choices) as inbox:
                    updates = self._updates(choices, inbox, start)
                    if body.stream:
                        headers = {"Cache-Control": "no-cache", "Content-Type": "text/event-stream"}
                        return await StreamingResponse(events(choices, updates), 200, headers).stream_response(send)
                    async for _ in updates:
                        pass
            whole = [choice.take(is_chunk=False) for choice in choices]
            response = _json(head | {"choices": whole, "usage": _usage(choices, body.n or 1)})
            await response(request.scope, request.receive, send)

        return _Reply(send_all)
