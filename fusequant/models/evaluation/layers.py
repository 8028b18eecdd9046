"""Compares each layer's output and routing with the baseline's."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fusequant.models.evaluation.traces import Trace
from fusequant.models.families import family_of
from fusequant.models.shadows import decoder_layers
from fusequant.runtime.modules.experts import QuantExperts


class LayerWatch:
    """Writes to the trace if `is_baseline`, and else compares with it. Set `batch` before each pass."""

    def __init__(self, trace: Trace, is_baseline: bool) -> None:
        self.trace, self.is_baseline, self.batch = trace, is_baseline, 0
        self._sums: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def _baseline(self, key: tuple[str, int], value: Tensor) -> Tensor | None:
        if not self.is_baseline:
            return self.trace.read((*key, self.batch), value.device)
        self.trace.write((*key, self.batch), value)
        return None

    def _on_output(self, layer: int, module: Any, arguments: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if (expected := self._baseline(("output", layer), hidden)) is not None:
            # Each token counts alike. A few are thousands of times as loud as the rest, and would hide them.
            signal, noise = (x.flatten(2).square().sum(2) for x in (expected.float(), expected.float() - hidden))
            self._sums[layer]["noise"] += (noise / signal).where(signal > 0, 0.0).sum().item()
            self._sums[layer]["tokens"] += signal.numel()

    def _on_routes(self, layer: int, module: Any, arguments: Any, named: Any) -> None:
        chosen = [*arguments, *named.values()][1].sort(-1).values.int()
        if (expected := self._baseline(("routes", layer), chosen)) is not None:
            changed = (chosen != expected).any(-1)
            self._sums[layer]["rerouted"] += changed.sum().item()
            self._sums[layer]["routed"] += changed.numel()

    @contextlib.contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        kinds = family_of(model.config.model_type).experts, QuantExperts.__name__
        with contextlib.ExitStack() as hooks:
            for index, layer in enumerate(decoder_layers(model)):
                hooks.enter_context(layer.register_forward_hook(functools.partial(self._on_output, index)))
                for experts in (module for module in layer.modules() if type(module).__name__ in kinds):
                    hook = functools.partial(self._on_routes, index)
                    hooks.enter_context(experts.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            yield

    def figures(self) -> list[dict[str, float | None]]:
        return [
            {
                "snr_db": 10 * math.log10(sums["tokens"] / sums["noise"]) if sums["noise"] else math.inf,
                "rerouted": sums["rerouted"] / sums["routed"] if sums["routed"] else None,
            }
            for _, sums in sorted(self._sums.items())
        ]
