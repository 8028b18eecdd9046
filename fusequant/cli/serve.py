"""The command that serves a model over HTTP."""

import contextlib
import signal
from typing import Annotated

import typer

from fusequant.cli.options import (
    CacheTokens,
    MaxRunning,
    ModelOptions,
    PrefillTokens,
    SamplingOptions,
    with_option_groups,
)
from fusequant.cli.placement import is_first_rank, size_in_bytes
from fusequant.cli.shared import app, note
from fusequant.errors import FuseQuantError


@app.command()
@with_option_groups
def serve(
    options: ModelOptions,
    sampling: SamplingOptions,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is all of them.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="FUSEQUANT_API_KEY", help="Requests must bring it as a bearer token.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="What requests call the model. [default: MODEL]")
    ] = None,
    max_running: MaxRunning = 64,
    max_waiting: Annotated[int, typer.Option(min=0, help="The most requests in the queue. More get a 429.")] = 1024,
    max_body_size: Annotated[str, typer.Option(help="A larger request gets a 413.")] = "4MiB",
    cache_tokens: CacheTokens = None,
    prefill_tokens: PrefillTokens = None,
) -> None:
    """Serve a model with OpenAI's API. The sampling options are defaults, which a request can change."""
    sampling.check()
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]):
        raise FuseQuantError("--api-key must be ASCII without spaces, and not empty")
    if not (body_bytes := size_in_bytes(max_body_size, "--max-body-size")):
        raise FuseQuantError("--max-body-size must be more than zero")
    try:
        from fusequant.models.serving.http import api, server
    except ModuleNotFoundError as error:
        raise FuseQuantError(f"serve needs {error.name}; run pip install 'fusequant[serve]'") from error
    from fusequant.models.serving.engine import Engine
    from fusequant.models.serving.runner import Limits

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(server.listen(host, port)) if is_first_rank() else None
        prompter, load = stack.enter_context(options.opened())
        model = load()
        config = model.generation_config
        params = sampling.in_force(config, temperature=1.0 if config.temperature is None else config.temperature)
        engine = Engine(model, prompter.tokenizer, Limits(max_running, cache_tokens, prefill_tokens))
        # uvicorn handles these, and raises them again when it is done. Other ranks work on until the first ends.
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        if listener is None:
            return engine.follow()
        settings = api.Settings(served_model_name or options.model, params, api_key, max_waiting, body_bytes)
        note(f"limits: {engine.scheduler}; {max_waiting} waiting; bodies of {body_bytes:,} bytes")
        if api_key is None and not server.is_loopback(listener):
            note(f"anyone who can reach {host} can use the model; consider --api-key")
        with engine:
            service = api.Api(engine, prompter, settings)
            server.Server(service, lambda url: note(f"serving {settings.model_name} at {url}")).run([listener])
