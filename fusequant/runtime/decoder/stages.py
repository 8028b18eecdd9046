"""A decoder whose layers lie on several devices of one process, or are offloaded. The devices take turns."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fusequant.kernels.steps import Limits
from fusequant.runtime.decoder.decoder import Decoder
from fusequant.runtime.decoder.forward_batch import ForwardBatch
from fusequant.runtime.decoder.kv_cache import CacheSpec, LayerCache
from fusequant.runtime.decoder.pieces import between_graphs
from fusequant.runtime.decoder.projector import Projector


class Place(NamedTuple):
    """Where a layer runs. The final norm counts as one more layer."""

    device: torch.device
    is_offloaded: bool


class Stage(NamedTuple):
    place: Place
    layers: range


def stages_of(places: Sequence[Place]) -> list[Stage]:
    runs = ((place, [index for index, _ in run]) for place, run in itertools.groupby(enumerate(places), lambda p: p[1]))
    return [Stage(place, range(run[0], run[-1] + 1)) for place, run in runs]


class HeadProjector(Projector):
    """The head may be on any device, or offloaded, which its own hooks see to."""

    def linears(self, x: Tensor, *modules: nn.Module) -> list[Tensor]:
        return [module(x).to(x.device) for module in modules]


def _selected(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)


@dataclass(frozen=True, kw_only=True)
class StagedDecoder(Decoder):
    """Its input and its results are on the embedding's device, and each layer's cache is on that layer's.

    Inside `bring_in(layer)`, an offloaded layer's weights are on its device. It gives a decoder of that layer
    alone, or of none for the final norm. With an `offloaded_embedding`, `embedding` has a shape but no values.
    """

    whole: Decoder
    stages: Sequence[Stage]
    bring_in: Callable[[int], contextlib.AbstractContextManager[Decoder]]
    offloaded_embedding: nn.Module | None = None
    projector: Projector | None = None  # the layers', where the caller's is for the head
    _ropes: dict[torch.device, tuple[Tensor, int, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        whole: Decoder,
        places: Sequence[Place],
        bring_in: Callable[[int], contextlib.AbstractContextManager[Decoder]],
    ) -> Self:
        shared = {each.name: getattr(whole, each.name) for each in dataclasses.fields(Decoder)}
        home, cos_sin = whole.embedding.device, whole.rope.cos_sin
        shared["rope"] = whole.rope._replace(cos_sin=lambda count: cos_sin(count).to(home))
        return cls(**shared, whole=whole, stages=stages_of(places), bring_in=bring_in)

    @property
    def cache_specs(self) -> list[Sequence[CacheSpec]]:
        devices = (stage.place.device for stage in self.stages for _ in stage.layers)
        return [
            specs if device == self.embedding.device else [spec._replace(device=device) for spec in specs]
            for specs, device in zip(self.whole.cache_specs, devices, strict=False)
        ]

    def fits(self, limits: Limits) -> bool:
        return self.whole.fits(limits)

    def embed(self, ids: Tensor, out: Tensor | None = None) -> Tensor:
        if self.offloaded_embedding is None:
            return super().embed(ids, out)
        rows = self.offloaded_embedding(ids)
        return rows if out is None else out.copy_(rows)

    def _rope_on(self, device: torch.device, cos_sin_cache: Tensor) -> Tensor:
        """It is too large to copy at each step."""
        source, version, copy = self._ropes.get(device, (None, 0, cos_sin_cache))
        if source is not cos_sin_cache or version != cos_sin_cache._version:
            copy = cos_sin_cache.to(device)
            self._ropes[device] = cos_sin_cache, cos_sin_cache._version, copy
        return copy

    def _moved(self, batch: ForwardBatch, device: torch.device) -> ForwardBatch:
        given = {each.name: getattr(batch, each.name) for each in dataclasses.fields(batch) if each.init}
        leaves, structure = tree_flatten(given)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        def copies() -> list[Tensor]:
            return [self._rope_on(device, t) if t is batch.cos_sin_cache else t.to(device) for t in tensors]

        moved = iter(between_graphs(copies, device))
        leaves = [next(moved) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return ForwardBatch(**tree_unflatten(leaves, structure))

    def _parts(self, stage: Stage) -> Generator[tuple[Decoder, range], None, None]:
        if not stage.place.is_offloaded:
            yield self.whole.part(stage.layers), stage.layers
            return
        for index in stage.layers:
            with self.bring_in(index) as alone:
                part = alone.part(range(1))
                yield dataclasses.replace(part, embedding_multiplier=1.0) if index else part, range(index, index + 1)

    def _run(
        self, stage: Stage, batch: ForwardBatch, caches: Sequence[LayerCache], projector: Projector, hidden_states: bool
    ) -> list[Tensor]:
        states = [batch.inputs_embeds]
        with _selected(stage.place.device), contextlib.closing(self._parts(stage)) as parts:
            for part, layers in parts:
                own = dataclasses.replace(batch, inputs_embeds=states.pop())
                states += part(own, caches[layers.start : layers.stop], projector, hidden_states)
        return states

    def __call__(
        self, batch: ForwardBatch, caches: Sequence[LayerCache], projector: Projector, hidden_states: bool = False
    ) -> list[Tensor]:
        home, projector = self.embedding.device, self.projector or projector
        states, device = [batch.inputs_embeds], home
        for stage in self.stages:
            batch = dataclasses.replace(batch, inputs_embeds=states.pop())
            if stage.place.device != device:
                batch = self._moved(batch, device := stage.place.device)
            run = functools.partial(self._run, stage, batch, caches, projector, hidden_states)
            states += between_graphs(run) if stage.place.is_offloaded else run()
        if all(stage.place.device == home for stage in self.stages):
            return states
        return list(between_graphs(lambda: [state.to(home) for state in states], home))
