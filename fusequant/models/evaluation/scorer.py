"""One model's pass over the windows."""

import functools
import time
from dataclasses import dataclass, field
from typing import Any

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


@dataclass
class Scores:
    """The means of each window."""

    losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    agreements: list[float] = field(default_factory=list)
    layers: list[dict[str, float | None]] = field(default_factory=list)
    seconds: float = 0.0


class Scorer:
    """Scores models in turn. Those after the baseline are compared with it."""

    def __init__(self, windows: Tensor, trace: Trace, by_layer: bool) -> None:
        self.batches = windows.split(max(1, _TOKENS_A_PASS // windows.shape[1]))
        self.trace, self.by_layer = trace, by_layer
        self.baseline_head: Head | None = None

    def _window(self, head: Head, hidden: Tensor, expected: Tensor | None, targets: Tensor, step: int) -> list[float]:
        """The mean loss, divergence and agreement."""
        sums = torch.zeros(3, dtype=torch.float64, device="cpu")
        for first in range(0, len(targets), step):
            rows = slice(first, min(len(targets), first + step))
            actual = head(hidden[rows])
            sums[0] -= actual.gather(1, targets[rows, None].to(actual.device)).sum().item()
            if expected is not None and self.baseline_head is not None:
                wanted = self.baseline_head(expected[rows]).to(actual.device)
                sums[2] += (actual.max(1).indices == wanted.max(1).indices).sum().item()
                sums[1] -= actual.sub_(wanted).mul_(wanted.exp_()).sum().item()
        return (sums / len(targets)).tolist()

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
        scores, head, watch, start = Scores(), None, LayerWatch(self.trace, is_baseline), time.perf_counter()
        step = max(1, _LOGITS_AT_ONCE // model.config.get_text_config().vocab_size)
        device = input_device(model)
        with wide_products(device):
            for watch.batch, ids in enumerate(progress(self.batches, f"Scoring {label}")):
                output = self._pass(model, ids.to(device), watch)
                head, hidden = head or Head(model, type(output)), output["last_hidden_state"]
                if is_baseline:
                    self.trace.write(watch.batch, hidden)
                expected = self.trace.read(watch.batch, hidden.device) if self.baseline_head else [None] * len(ids)
                for states, baseline, window in zip(hidden, expected, ids, strict=True):
                    loss, divergence, agreement = means = self._window(head, states, baseline, window[1:], step)
                    if not torch.tensor(means).isfinite().all():
                        raise FuseQuantError(f"{label} gives NaN or infinite logits in window {len(scores.losses) + 1}")
                    scores.losses.append(loss)
                    scores.divergences.append(divergence)
                    scores.agreements.append(agreement)
        if is_baseline:
            self.baseline_head = head
        scores.layers, scores.seconds = watch.figures(), time.perf_counter() - start
        return scores
