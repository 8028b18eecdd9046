"""The `fusequant` command. Results go to standard output; progress, notes and errors go to standard error."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import fusequant as fq

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


_RECIPES = "fp8, mxfp8, mxfp4, nvfp4 or nvfp4-a4. auto keeps a quantized checkpoint's own, and else is fp8."
_Model = Annotated[str, typer.Argument(help="A hub name or a folder.")]
_Device = Annotated[str, typer.Option(help="Such as cpu or cuda:1; auto takes a GPU if there is one.")]


def _note(text: object) -> None:
    print(text, file=sys.stderr, flush=True)


def _show_version(asked: bool) -> None:
    if asked:
        print(fq.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Run DeepSeek-style mixture-of-experts models in FP8 and FP4."""


@app.command()
def generate(
    model: _Model,
    prompt: Annotated[str, typer.Option(help="What to ask.")],
    recipe: Annotated[str, typer.Option(help=f"{_RECIPES} none quantizes nothing.")] = "auto",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    system: Annotated[str | None, typer.Option(help="A system message for the chat template.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Send the prompt without the chat template.")] = False,
    temperature: Annotated[float, typer.Option(help="0 picks the likeliest token.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    device: _Device = "auto",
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
        _note(fq.report(loaded))
    if room < max_new_tokens:
        _note(f"the model's window leaves room for {room} new tokens")
    if seed is not None:
        torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    streamer = prompting.TimedStreamer(tokenizer)
    fq.generate(loaded, **inputs, **sampling, num_beams=1, max_new_tokens=min(max_new_tokens, room), streamer=streamer)
    _note(streamer.summary())


@app.command()
def quantize(
    model: _Model,
    out: Annotated[Path, typer.Argument(help="A new folder, or one that holds an earlier result.")],
    recipe: Annotated[str, typer.Option(help=_RECIPES)] = "auto",
    experts: Annotated[str, typer.Option(help="Another recipe for the routed experts.")] = "same",
    skip: Annotated[list[str] | None, typer.Option(help="A pattern for modules to leave alone. Repeatable.")] = None,
    shared_scales: Annotated[
        bool, typer.Option("--shared-scales", help="One NVFP4 tensor scale for projections that vLLM or SGLang fuse.")
    ] = False,
    max_shard_size: Annotated[str, typer.Option()] = "5GB",
    device: _Device = "auto",
) -> None:
    """Write a quantized checkpoint, a matrix at a time, so that the model needn't fit in memory."""
    choices = {"experts": experts, "skip": skip or (), "shared_scales": shared_scales}
    chosen = fq.Recipe(None if recipe == "auto" else recipe, **choices)  # type: ignore[arg-type]

    from fusequant.models import loading, prompting, saving

    place = prompting.pick_device(device)
    if recipe == "auto":
        chosen = fq.Recipe(loading.usual_recipe(model), **choices)  # type: ignore[arg-type]
    plan = saving.convert(model, out, chosen, place, max_shard_size)
    _note(f"{len(plan.sites)} layers in {plan}, saved to:")
    print(out)


@app.command()
def build(
    model: Annotated[str, typer.Argument(help="A hub name or a folder. Only its config.json is read.")],
    arch: Annotated[
        str, typer.Option(help="The GPU's architecture: sm_90a for Hopper, or sm_100a or sm_120a for Blackwell.")
    ],
    out: Annotated[Path, typer.Option(help="A new folder, or a pack to add to.")],
    recipe: Annotated[str, typer.Option(help=_RECIPES)] = "auto",
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32; auto takes the config's.")] = "auto",
) -> None:
    """Compile a model's kernels with no GPU, for a machine that has no compiler."""
    from fusequant.kernels.cuda.packs import ENVIRONMENT_VARIABLE
    from fusequant.runtime.recipes import as_recipe

    chosen = None if recipe == "auto" else as_recipe(recipe)

    from fusequant.models.building import build_pack

    pack = build_pack(model, chosen, arch, out, dtype, _note)
    _note(f"{len(pack.digests)} kernels for {arch}. To use them, set {ENVIRONMENT_VARIABLE} to this folder:")
    print(pack.folder)


@app.command()
def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    time_limit: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds for each check, compiling included.")
    ] = 300,
) -> None:
    """Check what runs on this machine against the reference, and print a report."""
    from fusequant.doctor import run

    if not run(as_json, time_limit):
        raise typer.Exit(1)


@app.command()
def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help="ops, gemm, experts or model on a GPU; cpu; memory. By default, those for this machine."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")] = False,
) -> None:
    """Check results, then time them beside the peers that are installed."""
    from fusequant.bench import run

    run(suites or [], as_json)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    try:
        app(arguments, prog_name="fusequant")
    except fq.FuseQuantError as error:
        _note(f"error: {error}")
        sys.exit(1)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        _note(f"error: {str(error).splitlines()[0]}")
        sys.exit(1)
