"""Runs a shadow of a model a layer at a time, in FP32, stopping at each target to calibrate it.

Every batch is doubled: its first half goes through the original weights, and its second through the rounded ones. A
pass is the model's own forward, in which whatever is finished only repeats its result. So masks, positions, residual
streams and hash routing need no code here.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusequant.models.progress import progress
from fusequant.models.shadows import decoder_layers, shadow

# From a target's name and each batch's arguments, to its quantized module and each batch's result.
Solver = Callable[[str, list[tuple[Tensor, ...]]], tuple[nn.Module, list[Tensor]]]


class _Stop(Exception):
    def __init__(self, tap: "_Tap | None", value: Any) -> None:
        self.tap, self.value = tap, value


class _Tap(nn.Module):
    """Stands at a target. It stops the pass until the target is calibrated."""

    def __init__(self, name: str, stepper: "Stepper") -> None:
        super().__init__()
        self.name, self.stepper = name, stepper
        self.stand_in: nn.Module | None = None
        self.results: dict[int, Tensor] = {}

    def forward(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        if self.stand_in is None:
            raise _Stop(self, (*arguments, *named.values()))
        if self.stepper.batch not in self.results or self.name in self.stepper.called:
            return self.stand_in.to(self.stepper.device)(*arguments, **named)
        self.stepper.called.add(self.name)
        return self.results[self.stepper.batch].clone()  # the caller may change it in place


def _stop_after(module: nn.Module, arguments: Any, output: Any) -> None:
    raise _Stop(None, output)


def _widen(modules: Iterable[nn.Module], device: torch.device) -> None:
    for module in modules:
        for tensors in (module._parameters, module._buffers):
            for name, value in tensors.items():
                if value is not None:
                    dtype = torch.float32 if value.is_floating_point() else value.dtype
                    tensors[name] = value.detach().to(device, dtype)  # type: ignore[assignment]


class Stepper:
    def __init__(self, model: Any, targets: Iterable[str], batches: Sequence[Tensor], device: torch.device) -> None:
        self.device, self.batches = device, [ids.repeat(2, 1).to(device) for ids in batches]
        self.batch, self.called = 0, set[str]()
        self.finished: list[Any] = []  # each batch's result from the last finished layer
        self.model = shadow(model, {model.get_submodule(name): _Tap(name, self) for name in targets})
        self.layers = decoder_layers(self.model)
        self._choose_fp32_code(model.config)
        embedding = self.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda module, ids: ids[0].to(module.weight.device))
        embedding.register_forward_hook(lambda module, ids, vectors: vectors.to(device, torch.float32))
        later = {embedding, self.model.get_output_embeddings(), *self.layers.modules()}
        _widen((module for module in self.model.modules() if module not in later), device)

    def _choose_fp32_code(self, config: Any) -> None:
        """Flash attention and the grouped expert kernels take no FP32."""
        own = copy.deepcopy(config)
        if own._attn_implementation != "eager":
            own._attn_implementation = "sdpa" if self.model._supports_sdpa else "eager"
        own._experts_implementation = "eager"
        for module in self.model.modules():
            if vars(module).get("config") is config:
                module.config = own

    def _run(self, batch: int) -> tuple[_Tap | None, Any]:
        self.batch, self.called = batch, set()
        try:
            self.model(input_ids=self.batches[batch], use_cache=False, output_router_logits=False)
        except _Stop as stop:
            return stop.tap, stop.value
        return None, None

    def _calibrate_next(self, solve: Solver) -> list[Any] | None:
        """Calibrates the first target that stops a batch. If none does, gives each batch's result."""
        stops = [self._run(batch) for batch in range(len(self.batches))]
        tap = next((tap for tap, _ in stops if tap is not None), None)
        if tap is None:
            return [value for _, value in stops]
        # A short batch may not reach a target, such as a sparse attention's indexer.
        reached = [batch for batch, (other, _) in enumerate(stops) if other is tap]
        tap.stand_in, results = solve(tap.name, [stops[batch][1] for batch in reached])
        tap.results = dict(zip(reached, results, strict=True))
        return None

    def _finish(self, part: nn.Module, solve: Solver) -> None:
        _widen(part.modules(), self.device)
        hook = part.register_forward_hook(_stop_after)
        while (results := self._calibrate_next(solve)) is None:
            pass
        hook.remove()
        self.finished = results
        for held in (part._modules, part._parameters, part._buffers):
            held.clear()
        part.forward = lambda *arguments, **named: self.finished[self.batch]  # type: ignore[method-assign]

    def _parts(self) -> Iterator[nn.Module]:
        yield from self.layers
        if isinstance(head := self.model.get_output_embeddings(), _Tap):
            yield head

    def run(self, solve: Solver) -> None:
        try:
            for part in progress(list(self._parts()), "Calibrating"):
                self._finish(part, solve)
        finally:
            vars(self).clear()  # its taps refer back to it, and the cycle would keep the original weights alive
