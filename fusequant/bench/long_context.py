"""The first layers of V3.2 and V4-Flash, in their own formats with random weights, at batch 1."""

import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, PreTrainedConfig

import fusequant as fq
from fusequant.bench.compare import check_close
from fusequant.bench.full_size import bandwidth, fill_routing_tables, random_model, step_bytes
from fusequant.bench.model import prompt_of
from fusequant.bench.timing import Clock
from fusequant.kernels.formats import Format
from fusequant.models.families.layers import Stock
from fusequant.models.generation import engine

Row = dict[str, str | float]
_LENGTHS, _TIMED_STEPS, _COUNTED_STEPS = (128, 4096, 16384, 32768, 131072), 40, 4
_POWERS_OF_TWO = fq.Scheme(Format("e4m3", (128, 128), "pow2"), Format("e4m3", (1, 128), "pow2"))
_RELEASED = functools.partial(fq.Recipe, _POWERS_OF_TWO, kv_cache="fp8", indexer="deepseek")


class Model(NamedTuple):
    config: Callable[[int], PreTrainedConfig]  # of so many layers
    layers: int
    recipe: fq.Recipe


def _v4_flash(layers: int) -> PreTrainedConfig:
    kinds = ["compressed_sparse_attention", "heavily_compressed_attention"] * (layers // 2)
    return AutoConfig.for_model("deepseek_v4", num_hidden_layers=layers, layer_types=kinds)


MODELS = {
    "V3.2": Model(lambda layers: AutoConfig.for_model("deepseek_v32", num_hidden_layers=layers), 4, _RELEASED()),
    "V4-Flash": Model(_v4_flash, 12, _RELEASED(experts="mxfp4")),
}


def _built(spec: Model, device: torch.device) -> Stock:
    model = random_model(spec.config(spec.layers), spec.recipe, device)
    fill_routing_tables(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if any(part in name for part in model._keep_in_fp32_modules_strict or ()):  # as a loaded model has them
            tensor.data = tensor.data.float()
    return model


def _check(model: Stock) -> None:
    """The first layer, on a prompt that makes the indexer choose. Its attention looks nowhere, so swaps cost little."""
    prompt = prompt_of(1, 2560)

    def added(decoder: str) -> torch.Tensor:
        with fq.set_decoder(decoder):
            before, after, *_ = model.model(prompt, output_hidden_states=True).hidden_states
        return after.float() - before

    check_close("the decoder's first layer", added("fused"), added("modules"), 0.2)


class _LaunchCounter(Clock):
    """Profiles a few steps after the timed ones, with their heads and their choices of a token."""

    def __init__(self) -> None:
        super().__init__()
        self.profiler, self.steps = profile(activities=[ProfilerActivity.CUDA], acc_events=True), 0

    def put(self, tokens: Tensor) -> None:
        self.steps += 1
        if self.steps < _TIMED_STEPS:
            super().put(tokens)
        elif self.steps in (_TIMED_STEPS, _TIMED_STEPS + _COUNTED_STEPS):
            torch.cuda.synchronize()
            (self.profiler.start if self.steps == _TIMED_STEPS else self.profiler.stop)()

    @property
    def rate(self) -> float:
        return 1 / statistics.median(later - earlier for earlier, later in itertools.pairwise(self.times[5:]))

    @property
    def launches(self) -> float:
        return sum(event.device_type.name == "CUDA" for event in self.profiler.events() or ()) / _COUNTED_STEPS


def _rows(name: str, spec: Model, ceiling: float) -> Iterator[Row]:
    model = _built(spec, torch.device("cuda", 0))
    _check(model)
    for length in _LENGTHS:
        engine.release(model.base_model)  # so that the extra memory counts this prompt's pages
        gc.collect()
        prompt, before = prompt_of(1, length), torch.cuda.memory_allocated()
        generate = functools.partial(fq.generate, model, prompt, do_sample=False, eos_token_id=None, pad_token_id=0)
        torch.cuda.reset_peak_memory_stats()
        generate(max_new_tokens=_TIMED_STEPS + _COUNTED_STEPS + 4, streamer=(steps := _LaunchCounter()))
        extra = torch.cuda.max_memory_allocated() - before
        torch.cuda.synchronize()
        start = time.perf_counter()
        generate(max_new_tokens=1).cpu()
        prefill = time.perf_counter() - start
        yield {
            "model": f"{name}, {spec.layers} layers",
            "prompt": length,
            "prefill s": prefill,
            "µs a token": 1e6 * prefill / length,
            "extra GB": extra / 1e9,
            "decode tokens/s": steps.rate,
            "% of limit": 100 * steps.rate * step_bytes(model, 1) / ceiling,
            "launches a layer": steps.launches / spec.layers,
            "replaced kernels": next(iter(fq.report(model).swapped.values())).fallback or "none",
        }


def measure() -> Iterator[Row]:
    ceiling = bandwidth(torch.device("cuda", 0))
    with fq.set_decoder("fused"):
        for name, spec in MODELS.items():
            yield from _rows(name, spec, ceiling)
