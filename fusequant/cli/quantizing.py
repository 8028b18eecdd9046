"""Commands that quantize a model."""

from pathlib import Path
from typing import Annotated

import typer

import fusequant as fq
from fusequant.cli.shared import RECIPES, Device, Model, app, note


@app.command()
def quantize(
    model: Model,
    out: Annotated[Path, typer.Argument(help="A new folder, or one that holds an earlier result.")],
    recipe: Annotated[str, typer.Option(help=RECIPES)] = "auto",
    experts: Annotated[str, typer.Option(help="Another recipe for the routed experts.")] = "same",
    skip: Annotated[list[str] | None, typer.Option(help="A pattern for modules to leave alone. Repeatable.")] = None,
    shared_scales: Annotated[
        bool, typer.Option("--shared-scales", help="One NVFP4 tensor scale for projections that vLLM or SGLang fuse.")
    ] = False,
    max_shard_size: Annotated[str, typer.Option()] = "5GB",
    device: Device = "auto",
) -> None:
    """Write a quantized checkpoint, a matrix at a time, so that the model needn't fit in memory."""
    choices = {"experts": experts, "skip": skip or (), "shared_scales": shared_scales}
    chosen = fq.Recipe(None if recipe == "auto" else recipe, **choices)  # type: ignore[arg-type]

    from fusequant.models import loading, prompting, saving

    place = prompting.pick_device(device)
    if recipe == "auto":
        chosen = fq.Recipe(loading.usual_recipe(model), **choices)  # type: ignore[arg-type]
    plan = saving.convert(model, out, chosen, place, max_shard_size)
    note(f"{len(plan.sites)} layers in {plan}, saved to:")
    print(out)
