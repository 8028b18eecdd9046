"""One model's pass over the windows."""

import functools
import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from fusequant.errors import FuseQuantError
from fusequant.models.evaluation.layers import LayerWatch
from fusequant.models.evaluation.products import wide_products
from fusequant.models.evaluation.traces import Head, Trace
from fusequant.models.generation.choice import set_decoder
from fusequant.models.generation.engine import decoder_status
from fusequant.models.placement.offload import input_device
from fusequant.models.progress import progress

_TOKENS_A_PASS = 2048
_LOGITS_AT_ONCE = 1 << 25
_ROWS_ON_A_CPU = 128  # of logits. The allocator maps larger tensors afresh each time.


@dataclass
class Scores:
    """The means of each window."""

    losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    agreements: list[float] = field(default_factory=list)
    layers: list[dict[str, float | None]] = field(default_factory=list)
    seconds: float = 0.0


class _Model(NamedTuple):
    label: str
    head: Head
    scores: Scores

    def add_loss(self, loss: float, divergence: float = 0.0) -> None:
        if not math.isfinite(loss + divergence):
            raise FuseQuantError(f"{self.label} gives NaN or infinite logits in window {len(self.scores.losses) + 1}")
        self.scores.losses.append(loss)


class Scorer:
    """Scores models in turn. Those after the baseline are compared with it."""

    def __init__(self, windows: Tensor, trace: Trace, by_layer: bool) -> None:
        self.batches = windows.split(max(1, _TOKENS_A_PASS // windows.shape[1]))
        self.trace, self.by_layer = trace, by_layer
        self.baseline: _Model | None = None

    def _window(self, model: _Model, hidden: Tensor, expected: Tensor | None, targets: Tensor, step: int) -> None:
        sums, scores = torch.zeros(4, dtype=torch.float64, device="cpu"), model.scores
        for first in range(0, len(targets), step):
            rows = slice(first, min(len(targets), first + step))
            actual = model.head(hidden[rows])
            chosen = targets[rows, None].to(actual.device)
            sums[0] -= actual.gather(1, chosen).sum().item()
            if expected is not None and self.baseline is not None:
                wanted = self.baseline.head(expected[rows]).to(actual.device)
                sums[3] -= wanted.gather(1, chosen).sum().item()
                sums[2] += (actual.max(1).indices == wanted.max(1).indices).sum().item()
                sums[1] -= actual.sub_(wanted).mul_(wanted.exp_()).sum().item()
        loss, divergence, agreement, baseline_loss = (sums / len(targets)).tolist()
        if self.baseline is not None and len(self.baseline.scores.losses) == len(scores.losses):
            self.baseline.add_loss(baseline_loss)
        model.add_loss(loss, divergence)
        scores.divergences.append(divergence)
        scores.agreements.append(agreement)

    def _pass(self, model: Any, ids: Tensor, watch: LayerWatch) -> ModelOutput:
        """Scores come from the path that generates. The figures by layer need hooks, and so the modules."""
        run = functools.partial(model.base_model, input_ids=ids, use_cache=False, return_dict=True)
        if not self.by_layer:
            return run()
        is_fused = decoder_status(model, with_last_call=False) == "fused"
        with set_decoder("modules"), watch.watching(model):
            output = run()
        return run() if is_fused else output

    @torch.no_grad()
    def score(self, model: Any, label: str, is_baseline: bool = False) -> Scores:
        """The baseline's losses arrive with the next model's, whose comparison needs the same logits."""
        scores, own, watch, start = Scores(), None, LayerWatch(self.trace, is_baseline), time.perf_counter()
        device, step = input_device(model), max(1, _LOGITS_AT_ONCE // model.config.get_text_config().vocab_size)
        step = min(step, _ROWS_ON_A_CPU) if device.type == "cpu" else step
        with wide_products(device):
            for watch.batch, ids in enumerate(progress(self.batches, f"Scoring {label}")):
                output = self._pass(model, ids.to(device), watch)
                own, hidden = own or _Model(label, Head(model, type(output)), scores), output["last_hidden_state"]
                if is_baseline:
                    self.trace.write(watch.batch, hidden)
                    continue
                expected = self.trace.read(watch.batch, hidden.device) if self.baseline else [None] * len(ids)
                for states, baseline, window in zip(hidden, expected, ids, strict=True):
                    self._window(own, states, baseline, window[1:], step)
        if is_baseline:
            self.baseline = own
        scores.layers, scores.seconds = watch.figures(), time.perf_counter() - start
        return scores
