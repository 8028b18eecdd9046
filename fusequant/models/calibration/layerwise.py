"""Runs a shadow of a model a layer at a time, in FP32, stopping at each target to calibrate it.

Every batch is repeated: its first copy goes through the original weights, and the others through rounded ones. A pass
is the model's own forward, in which whatever is finished only repeats its result. So masks, positions, residual
streams and hash routing need no code here. A layer's weights are read when its turn comes, and dropped after it.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedConfig

from fusequant.models.calibration.originals import Originals
from fusequant.models.families.prediction import named_layers
from fusequant.models.quantization.repairs import repair
from fusequant.models.shadows import decoder_layers, shadow

Call = tuple[Tensor, ...]
# What a layer returns for one batch.
Stream: TypeAlias = "Tensor | tuple[Stream, ...] | None"
# From a target's name and each batch's arguments, to what stands in for it in other calls, and each batch's result.
Solver = Callable[[str, list[Call]], tuple[Callable[..., Tensor], list[Tensor]]]


class _Stop(Exception):
    def __init__(self, tap: "_Tap | None", value: Stream) -> None:
        self.tap, self.value = tap, value


class _Tap(nn.Module):
    """Stands at a target. It stops the pass until the target is calibrated."""

    def __init__(self, name: str, stepper: "Stepper") -> None:
        super().__init__()
        self.name, self.stepper = name, stepper
        self.stand_in: Callable[..., Tensor] | None = None
        self.results: dict[int, Tensor] = {}

    def forward(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        if self.stand_in is None:
            raise _Stop(self, (*arguments, *named.values()))
        if self.stepper.batch not in self.results or self.name in self.stepper.called:
            return self.stand_in(*arguments, **named)
        self.stepper.called.add(self.name)
        return self.stepper.in_pass(self.results[self.stepper.batch]).clone()  # the caller may change it in place


def _stop_after(module: nn.Module, arguments: Call, output: Stream) -> None:
    raise _Stop(None, output)


class Stepper:
    """`parts` names the layers, and then the head if that is a target. `streams` left the last finished one."""

    def __init__(self, originals: Originals, targets: Iterable[str], batches: Sequence[Tensor], copies: int) -> None:
        model, device = originals.model, originals.device
        self.originals, self.device, self.batches = originals, device, [x.repeat(copies, 1).to(device) for x in batches]
        self.batch, self.called = 0, set[str]()
        self.copies, self.only_last_copy = copies, False
        self.streams: list[Stream] = []
        self.model = shadow(model, {model.get_submodule(name): _Tap(name, self) for name in targets})
        self.names = {module: name for name, module in self.model.named_modules()}
        layers, head = decoder_layers(self.model), self.model.get_output_embeddings()
        self.parts = [self.names[part] for part in (*layers, *[head] * isinstance(head, _Tap))]
        if originals.contents:
            self._compute_buffers()
        repair(self.model)
        self._choose_fp32_code(model.config)
        embedding = self.model.get_input_embeddings()
        if embedding.weight.is_meta:
            embedding._parameters["weight"] = originals.tensor(f"{self.names[embedding]}.weight")
        embedding.register_forward_pre_hook(lambda module, ids: ids[0].to(module.weight.device))
        embedding.register_forward_hook(lambda module, ids, vectors: vectors.to(device, torch.float32))
        later = {embedding, head, *nn.ModuleList([*layers, *named_layers(self.model).values()]).modules()}
        self._widen(module for module in self.model.modules() if module not in later)

    def _compute_buffers(self) -> None:
        """No file holds those such as a rope's frequencies. `from_pretrained` fills them in this way too."""
        for module in self.model.modules():
            names = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
            for name in names:
                module._buffers[name] = torch.empty_like(module._buffers[name], device="cpu")
            if names:
                self.model.get_decoder()._init_weights(module)

    def _widen(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for tensors in (module._parameters, module._buffers):
                for name, value in tensors.items():
                    if value is not None:
                        key = f"{self.names[module]}.{name}".removeprefix(".")
                        read = self.originals.tensor(key) if value.is_meta and value.numel() else value.detach()
                        read = torch.empty_like(read, device="cpu") if read.is_meta else read
                        dtype = torch.float32 if read.is_floating_point() else read.dtype
                        tensors[name] = read.to(self.device, dtype, copy=read.is_inference())  # type: ignore[assignment]

    def _choose_fp32_code(self, config: PreTrainedConfig) -> None:
        """Flash attention and the grouped expert kernels take no FP32."""
        own = copy.deepcopy(config)
        if own._attn_implementation != "eager":
            own._attn_implementation = "sdpa" if self.model._supports_sdpa else "eager"
        own._experts_implementation = "eager"
        for module in self.model.modules():
            if vars(module).get("config") is config:
                module.config = own

    def inputs_of(self, name: str) -> dict[int, Tensor]:
        """It fills with that module's input in each batch."""
        seen: dict[int, Tensor] = {}
        self.model.get_submodule(name).register_forward_pre_hook(lambda _, given: seen.update({self.batch: given[0]}))
        return seen

    def in_pass(self, copies: Tensor) -> Tensor:
        """Those that the running pass takes."""
        return copies.chunk(self.copies)[-1] if self.only_last_copy else copies

    def _run(self, batch: int) -> tuple[_Tap | None, Stream]:
        self.batch, self.called = batch, set()
        try:
            self.model(input_ids=self.in_pass(self.batches[batch]), use_cache=False, output_router_logits=False)
        except _Stop as stop:
            return stop.tap, stop.value
        return None, None

    def output_of(self, name: str, batch: int, stand_ins: Mapping[str, Callable[..., Tensor]]) -> Stream:
        """That module's for the last copy, with `stand_ins` for its targets that are not yet calibrated."""
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "only_last_copy", False)
            self.only_last_copy = True
            undo.enter_context(self.model.get_submodule(name).register_forward_hook(_stop_after))
            for target, stand_in in stand_ins.items():
                undo.callback(setattr, tap := self.model.get_submodule(target), "stand_in", None)
                tap.stand_in = stand_in  # type: ignore[assignment]
            return self._run(batch)[1]

    def _calibrate_next(self, solve: Solver) -> list[Stream] | None:
        """Calibrates the first target that stops a batch. If none does, gives each batch's result."""
        stops = [self._run(batch) for batch in range(len(self.batches))]
        tap = next((tap for tap, _ in stops if tap is not None), None)
        if tap is None:
            return [value for _, value in stops]
        # A short batch may not reach a target, such as a sparse attention's indexer.
        reached = {batch: call for batch, (other, call) in enumerate(stops) if other is tap}
        tap.stand_in, results = solve(tap.name, list(reached.values()))  # type: ignore[arg-type]
        tap.results = dict(zip(reached, results, strict=True))
        return None

    def finish(self, name: str, solve: Solver) -> None:
        part = self.model.get_submodule(name)
        self._widen(part.modules())
        hook = part.register_forward_hook(_stop_after)
        while (results := self._calibrate_next(solve)) is None:
            pass
        hook.remove()
        self.streams = tree_map_only(Tensor, Tensor.contiguous, results)  # as they are when they come from a file
        self.skip(name)

    def skip(self, name: str) -> None:
        """From now on this part holds nothing, and repeats `streams`."""
        part = self.model.get_submodule(name)
        for module in list(part.modules())[1:]:
            self.names.pop(module, None)
        for held in (part._modules, part._parameters, part._buffers):
            held.clear()
        part.forward = self._repeat  # type: ignore[method-assign]

    def _repeat(self, *arguments: object, **named: object) -> Stream:
        return tree_map_only(Tensor, self.in_pass, self.streams[self.batch])

    def close(self) -> None:
        vars(self).clear()  # its taps refer back to it, and the cycle would keep the original weights alive
