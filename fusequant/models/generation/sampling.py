"""transformers' greedy and sampling loop, without its wait for each token."""

import copy
import functools
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from fusequant.errors import FuseQuantError
from fusequant.models import hf_compat
from fusequant.models.families.layers import Stock
from fusequant.models.generation import engine
from fusequant.models.generation.choosers import FusedChooser, StockChooser
from fusequant.models.generation.forward import WANTED, extend
from fusequant.models.generation.kv_cache import KVCache
from fusequant.runtime.decoder.model_runner import Follower, Wanted

_MOST_RESERVED = 1024  # new tokens; the pool grows if more come


class NoDistribution(FuseQuantError, RuntimeError):
    """`torch.multinomial` raises the second."""


@functools.cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    """Each priority has its own pool of streams, so this is none that a capture takes."""
    return torch.cuda.Stream(index, priority=-1)


class _Readback:
    """A chooser's report, on its way to the host."""

    def __init__(self, like: Tensor) -> None:
        is_queued = like.device.type in ("cuda", "npu")
        self.values = torch.empty((3, len(like)), dtype=torch.int64, device="cpu", pin_memory=is_queued).zero_()
        self.arrived = torch.get_device_module(like.device).Event() if is_queued else None

    def send(self, report: Tensor) -> None:
        """Leave `report` as it is until it has been received."""
        if report.is_cuda and self.arrived:
            return self._send_aside(report, self.arrived)
        self.values[: len(report)].copy_(report, non_blocking=self.arrived is not None)
        if self.arrived:
            self.arrived.record(torch.get_device_module(report.device).current_stream(report.device))

    def _send_aside(self, report: Tensor, event: torch.cuda.Event) -> None:
        """So that the next step doesn't wait for it. `torch.cuda.stream` would cost the host more than all this."""
        index = report.get_device()
        main, side = torch.cuda.current_stream(index), _copy_stream(index)
        event.record(main)
        side.wait_event(event)
        with torch.cuda.device(index):
            torch.cuda.set_stream(side)
            try:
                self.values[: len(report)].copy_(report, non_blocking=True)
            finally:
                torch.cuda.set_stream(main)
        event.record(side)

    def receive(self) -> tuple[Tensor, bool, list[int]]:
        if self.arrived:
            self.arrived.synchronize()
        _, goes_on, is_broken = self.values.numpy()
        return self.values[0].clone(), bool(goes_on.any()), np.flatnonzero(is_broken).tolist()


class Loop:
    """Making one runs the prefill, by the model's own conventions, or raises `Unsupported` with nothing changed."""

    def __init__(
        self,
        model: Stock,
        ids: Tensor,
        config: GenerationConfig,
        named: dict[str, Any],
        follower: Follower | None = None,
    ) -> None:
        self.model, self.ids, self.config = model, ids, config
        self.runner = engine.runner_for(model.base_model, is_compared=True)
        self.cache: KVCache = named[hf_compat.CACHE]
        self.positions = np.broadcast_to(named["position_ids"][:, -1:].cpu().numpy(), (len(ids), 1))
        self.room = min(config.max_length - ids.shape[1], _MOST_RESERVED)
        wanted, whole = Wanted(True, False, self.room, config.prefill_chunk_size, follower=follower), copy.copy(config)
        whole.prefill_chunk_size = None
        outputs = model._prefill(ids, whole, named | {WANTED: wanted}, is_first_iteration=not config.is_assistant)
        self.logits: Tensor = outputs.logits[:, -1]

    def _step(self, tokens: Tensor) -> Tensor:
        runner, self.positions, self.room = self.runner, self.positions + 1, max(self.room - 1, 0)
        tokens, mask = tokens[:, None].to(runner.pool.device), np.ones_like(self.positions, bool)
        (hidden,) = extend(runner, self.cache.paged, tokens, mask, self.positions, Wanted(room=self.room))
        return runner.logits(hidden[:, 0], self.model.lm_head)

    def _chooser(self, processors: LogitsProcessorList, criteria: StoppingCriteriaList) -> StockChooser:
        """The sampler keeps no scores. Ranks exchange theirs after all processors, which leaves it nothing to do."""
        given = self.ids, self.config, processors, criteria
        wants_scores = self.config.return_dict_in_generate and self.config.output_scores
        if wants_scores or self.runner.decoder.ranks or type(processors) is not LogitsProcessorList:
            return StockChooser(*given)
        return FusedChooser(*given, self.runner.samplers)

    def run(
        self, processors: LogitsProcessorList, criteria: StoppingCriteriaList, streamer: BaseStreamer | None
    ) -> Tensor | GenerateDecoderOnlyOutput:
        """Each step is launched before the host looks at the one before, so the GPU never waits."""
        config, logits, ids, as_dict = self.config, self.logits, self.ids, self.config.return_dict_in_generate
        all_logits: tuple[Tensor, ...] | None = () if as_dict and config.output_logits else None
        chooser, readback, goes_on = self._chooser(processors, criteria), _Readback(ids), True
        while goes_on:
            logits = logits.to(ids.device)
            all_logits = None if all_logits is None else (*all_logits, logits.float())
            ids, report = chooser(ids, logits)
            readback.send(report)
            if has_room := ids.shape[1] < config.max_length:
                logits = self._step(ids[:, -1].contiguous())
            on_host, goes_on, broken_rows = readback.receive()
            if has_room and (broken_rows or not goes_on):
                self.cache.paged.truncate(self.cache.get_seq_length() - 1)
            if broken_rows:
                raise NoDistribution(
                    f"can't sample row {broken_rows[0]}: its scores hold NaN or infinity, or allow no token. "
                    "Check the temperature and the logits processors, or pass remove_invalid_values=True"
                )
            goes_on &= has_room
            if streamer is not None:
                streamer.put(on_host)
        chooser.finish()
        if streamer is not None:
            streamer.end()
        fields: dict[str, Any] = {"scores": chooser.scores, "logits": all_logits, hf_compat.CACHE: self.cache}
        return GenerateDecoderOnlyOutput(cast(torch.LongTensor, ids), **fields) if as_dict else ids
