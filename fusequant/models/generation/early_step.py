"""Launches a decode step before its call has been checked.

A loop that reads each token on the host leaves the GPU idle until its next launch. So `forward` first launches what
the call most likely asks for, and checks the model and the call while that runs. A wrong guess costs the step's time:
it has written only past the end of its sequences, and has called no module.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from fusequant.models.generation import engine
from fusequant.models.generation.kv_cache import KVCache, Paged
from fusequant.runtime.decoder.kv_cache import Ints
from fusequant.runtime.decoder.model_runner import ModelRunner


def _has_shape(given: object, *shapes: tuple[int, ...]) -> bool:
    return isinstance(given, Tensor) and given.shape in shapes


def is_step(ids: Tensor, cache: KVCache) -> bool:
    """Whether `ids` are one more token for each sequence."""
    fits = cache.batch_size > 0 and _has_shape(ids, (cache.batch_size, 1))
    return fits and ids.dtype in (torch.int64, torch.int32) and ids.device == cache.paged.tables.pool.device


class EarlyStep(NamedTuple):
    runner: ModelRunner
    paged: Paged
    positions: Ints  # [batch]
    state: Tensor

    @classmethod
    def launch(
        cls, base: PreTrainedModel, paged: Paged, ids: Tensor, mask: Tensor | None, position_ids: Tensor | None
    ) -> Self | None:
        """`mask` and `position_ids` are the caller's, on the host."""
        runner, (batch, past) = engine.replayable_runner(base), paged.mask.shape
        if runner is None or runner.pool is not paged.tables.pool:
            return None
        if mask is not None and not (_has_shape(mask, (batch, past + 1)) and all(mask[:, -1].tolist())):
            return None
        if position_ids is None:
            counts_tokens = mask is not None and not runner.decoder.rope.counts_padding
            positions = paged.tables.lengths if counts_tokens else np.full(batch, past)
        elif _has_shape(position_ids, (1, 1), (batch, 1)) and not position_ids.is_floating_point():
            positions = np.full(batch, position_ids[:, 0].tolist(), np.int64)
        else:
            return None
        state = runner.replay_step(paged.tables, ids[:, 0], positions)
        return None if state is None else cls(runner, paged, positions, state)

    def answers(self, runner: ModelRunner, paged: Paged, positions: Ints) -> bool:
        """Whether the checked call turned out to be this step."""
        return runner is self.runner and paged is self.paged and positions[:, 0].tolist() == self.positions.tolist()

    def keep(self, ids: Tensor) -> Tensor:
        """Adds the column to the cache, and gives its state, [batch, 1, width]."""
        columns = self.paged.mask.shape[1]
        try:
            self.paged.tables.advance()
            self.paged.record(ids, np.ones((len(self.positions), 1), bool), self.positions[:, None])
        except BaseException:
            self.paged.truncate(columns)
            raise
        return self.state[:, None]
