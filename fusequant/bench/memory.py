"""Peak anonymous memory of loading and of converting, over the interpreter's own, in MB. Linux only."""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fusequant as fq
from fusequant.bench.cpu import MODEL
from fusequant.models.save import convert


def _anonymous_bytes(process: int | str | None) -> int:
    match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(match[1]) if match else 0


def _load(source: str, recipe: str | None, out: str | None) -> int:
    model = fq.load(source, recipe)
    if out is not None:
        fq.save(model, out)
    return fq.report(model).bytes_after


def _convert(source: str, recipe: str, out: str) -> int:
    convert(source, Path(out), fq.Recipe(recipe), torch.device("cpu"), "5GB")
    return sum(path.stat().st_size for path in Path(out).glob("*.safetensors"))


def _child(pipe: Any, work: Callable[..., int], *arguments: Any) -> None:
    with torch.device("meta"):  # imports the model's code, which counts as the interpreter's
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments[0]))
    pipe.send(_anonymous_bytes("self"))
    pipe.send(work(*arguments))


def _row(name: str, work: Callable[..., int], *arguments: Any) -> dict[str, Any]:
    """In a fresh process, which this one samples every millisecond."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_child, args=(theirs, work, *arguments))
    child.start()
    theirs.close()
    try:
        own = peak = ours.recv()
        while not ours.poll():
            peak = max(peak, _anonymous_bytes(child.pid))
            time.sleep(0.001)
        packed = ours.recv()
    except EOFError as error:
        raise fq.FuseQuantError(f"measuring '{name}' failed; its own error is above") from error
    finally:
        child.join()
    return {"work": name, "packed": packed / 1e6, "peak": (peak - own) / 1e6, "peak / packed": (peak - own) / packed}


def _random_model(folder: str, layers: int) -> str:
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "vocab_size": 4096}
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=layers, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def measure() -> list[dict[str, Any]]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in ("fp8", "nvfp4"):
            rows.append(_row(f"load and save Granite, from BF16 to {recipe}", _load, MODEL, recipe, f"{scratch}/saved"))
            rows.append(_row(f"load Granite, saved in {recipe}", _load, f"{scratch}/saved", None, None))
        for layers in (2, 20):
            source = _random_model(f"{scratch}/{layers}", layers)
            rows.append(_row(f"quantize {layers} random layers to fp8", _convert, source, "fp8", f"{scratch}/out"))
    return rows
