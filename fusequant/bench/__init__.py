"""Benchmarks. Each checks its result first, and times its peers in the same run."""

import contextlib
import gc
import importlib
import importlib.util
import json
import platform
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tabulate import tabulate

from fusequant.bench import chart
from fusequant.errors import FuseQuantError
from fusequant.kernels import dispatch
from fusequant.kernels.cuda.support import device_unsupported_reason

_GPU_SUITES = (
    "ops",
    "producers",
    "gemm",
    "fp4",
    "experts",
    "fp4_experts",
    "model",
    "calls",
    "trained",
    "modes",
    "recipes",
    "chips",
    "long_context",
    "sparse_attention",
    "cpu_experts",
    "shard",
)
_SUITES = (*_GPU_SUITES, "calibration", "cpu", "memory", "mtp", "serve")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return "-" if value is None else str(value)


def _line(row: dict[str, object]) -> str:
    return "; ".join(f"{column}: {_cell(value)}" for column, value in row.items() if value is not None)


def table(rows: Sequence[dict[str, Any]]) -> str:
    """Markdown, padded so that it also reads in a terminal."""
    return tabulate([map(_cell, row.values()) for row in rows], list(rows[0]), "github", disable_numparse=True)


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise FuseQuantError(f"can't write the results to {folder}: {error.strerror}") from error


def _write(results: dict[str, Any], folder: Path) -> None:
    with _writing_to(folder):
        (folder / "bench.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        if not (importlib.util.find_spec("matplotlib") and chart.draw(results, folder / "bench.png")):
            (folder / "bench.png").unlink(missing_ok=True)  # it would show another run


def run(suites: Sequence[str], as_json: bool, out: Path | None = None) -> None:
    obstacle = device_unsupported_reason(torch.device("cuda")) if torch.cuda.is_available() else "there is no GPU"
    if not obstacle and (backend := dispatch.choose(torch.device("cuda", 0)).name) != "hopper":
        obstacle = f"this GPU takes the {backend} one"
    for name in suites:
        if name not in _SUITES:
            raise FuseQuantError(f"unknown benchmark {name!r}; choose from {', '.join(_SUITES)}")
        if name in _GPU_SUITES and obstacle:
            raise FuseQuantError(f"the {name} benchmark needs the hopper back end, but {obstacle}; try `bench cpu`")
    chosen = suites or (["cpu"] if obstacle else _GPU_SUITES)
    capability = torch.backends.cpu.get_cpu_capability()
    results: dict[str, Any] = {
        "gpu": None if obstacle else torch.cuda.get_device_name(),
        "processor": f"{platform.machine()} {capability}, {torch.get_num_threads()} threads",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    if out is not None:
        if not importlib.util.find_spec("matplotlib"):
            print("there will be no chart: `pip install 'fusequant[charts]'` adds matplotlib", file=sys.stderr)
        with _writing_to(out):  # so that a bad folder shows before the long work
            tempfile.TemporaryFile(dir=out).close()
    if not as_json:
        print("; ".join(f"{key} {value}" for key, value in results.items() if value))
    for name in chosen:
        suite = importlib.import_module(f"fusequant.bench.{name}")
        print(f"running {name}", file=sys.stderr)
        torch.manual_seed(0)
        results[name] = []
        with torch.no_grad():
            for row in suite.measure():  # shown at once, since a suite can take minutes
                print(f"  {_line(row)}", file=sys.stderr)
                results[name].append(row)
        gc.collect()
        torch.cuda.empty_cache()
        if out is not None:
            _write(results, out)
        if not as_json:
            print(f"\n{suite.__doc__}\n\n{table(results[name])}", flush=True)
    if as_json:
        print(json.dumps(results, indent=1))
