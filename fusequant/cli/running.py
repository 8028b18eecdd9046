"""Commands that run a model."""

from typing import Annotated

import typer

import fusequant as fq
from fusequant.cli.shared import RECIPES, Device, Model, app, note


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
) -> None:
    """Load a model in FP8 or FP4, and stream its answer to a prompt."""
    import torch

    from fusequant.runtime.recipes import as_recipe

    chosen = None if recipe in ("none", "auto") else as_recipe(recipe)
    if not (temperature == 0 or 1e-3 <= temperature <= 1e3):
        raise fq.FuseQuantError(f"--temperature must be 0, or from 0.001 to 1000; not {temperature}")

    from fusequant.models import loading, planning, prompting

    place = prompting.pick_device(device)
    tokenizer, inputs, room = prompting.prepare_prompt(model, prompt, system, raw)
    loaded = fq.load(model, loading.usual_recipe(model) if recipe == "auto" else chosen, device_map=place)
    if hasattr(loaded, planning.PLAN_ATTRIBUTE):
        note(fq.report(loaded))
    if room < max_new_tokens:
        note(f"the model's window leaves room for {room} new tokens")
    if seed is not None:
        torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    streamer = prompting.TimedStreamer(tokenizer)
    fq.generate(loaded, **inputs, **sampling, num_beams=1, max_new_tokens=min(max_new_tokens, room), streamer=streamer)
    note(streamer.summary())
