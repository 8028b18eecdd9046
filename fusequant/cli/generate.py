"""Commands that run a model."""

import json
from typing import Annotated, Any, Literal

import typer

import fusequant as fq
from fusequant.cli.placement import (
    TIMEOUT_SECONDS,
    DeviceMap,
    MaxMemory,
    OffloadFolder,
    Timeout,
    placement,
    size_in_bytes,
)
from fusequant.cli.shared import RECIPES, Device, Experts, Model, Skip, app, chosen_recipe, declares_formats, note


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="What to ask.")],
    recipe: Annotated[str, typer.Option(help=f"{RECIPES} none quantizes nothing.")] = "auto",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    system: Annotated[str | None, typer.Option(help="A system message for the chat template.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Send the prompt without the chat template.")] = False,
    temperature: Annotated[float, typer.Option(help="0 picks the likeliest token.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    device: Device = "auto",
    device_map: DeviceMap = None,
    max_memory: MaxMemory = None,
    offload_folder: OffloadFolder = None,
    timeout: Timeout = TIMEOUT_SECONDS,
) -> None:
    """Load a model in FP8 or FP4, and stream its answer to a prompt."""
    import torch

    from fusequant.runtime.recipes import as_recipe

    chosen = None if recipe in ("none", "auto") else as_recipe(recipe)
    if not (temperature == 0 or 1e-3 <= temperature <= 1e3):
        raise fq.FuseQuantError(f"--temperature must be 0, or from 0.001 to 1000; not {temperature}")

    from fusequant.models import load
    from fusequant.models.generation import prompts
    from fusequant.models.quantization import plan

    with placement(device, device_map, max_memory, offload_folder, timeout) as options:
        tokenizer, inputs, room = prompts.prepare_prompt(model, prompt, system, raw, note)
        loaded = fq.load(model, load.usual_recipe(model) if recipe == "auto" else chosen, **options)
        if hasattr(loaded, plan.PLAN_ATTRIBUTE):
            note(fq.report(loaded))
        if room < max_new_tokens:
            note(f"the model's window leaves room for {room} new tokens")
        if seed is not None:
            torch.manual_seed(seed)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        stops = prompts.stop_tokens(loaded, tokenizer)
        ending: dict[str, Any] = {"max_new_tokens": min(max_new_tokens, room), "eos_token_id": stops or None}
        if loaded.generation_config.stop_strings:
            ending["tokenizer"] = tokenizer
        streamer = prompts.TimedStreamer(tokenizer, stops)
        fq.generate(loaded, **inputs, **sampling, **ending, num_beams=1, streamer=streamer)
        note(streamer.summary())


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help="A hub name or a folder. Only its config is read.")],
    memory: Annotated[str, typer.Option(help="Each device's memory, such as 80GiB.")],
    recipe: Annotated[str, typer.Option(help=f"{RECIPES} none quantizes nothing.")] = "auto",
    experts: Experts = "same",
    skip: Skip = None,
    devices: Annotated[int, typer.Option(min=1, max=4096)] = 1,
    split: Annotated[
        Literal["experts", "layers"] | None,
        typer.Option(help="As torchrun does, or as --device-map auto does. By default, the experts if there are any."),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=0, max=2**40, help="Cached for each sequence. By default 8192, or the window.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, max=2**30, help="The number of sequences.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Work out the weights and cache on each device. The exit status is 1 if they don't fit."""
    if not (size := size_in_bytes(memory, "--memory")):
        raise fq.FuseQuantError("--memory must be more than zero")
    chosen = chosen_recipe(recipe, experts, skip, lambda: declares_formats(model))

    from fusequant.models.placement.forecast import forecast

    result = forecast(model, chosen if chosen.linears or chosen.experts else None, devices, size, split, tokens, batch)
    print(json.dumps(result.to_dict()) if as_json else result)
    if not result.fits:
        raise typer.Exit(1)
