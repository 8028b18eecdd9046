"""The command that says whether a model fits."""

import json
from typing import Annotated, Literal

import typer

import fusequant as fq
from fusequant.cli.placement import size_in_bytes
from fusequant.cli.shared import RECIPES, Experts, Skip, app, chosen_recipe, declares_formats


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
