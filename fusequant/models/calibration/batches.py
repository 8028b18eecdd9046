"""Checks the caller's token ids, and regroups them into batches without padding."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.config import context_length

_TOKENS_A_PASS = 1024
_TOKENS_AN_OPENING = 16
_EXPECTED = "token ids of shape (rows, length) or (length,), or a tokenizer's result"


def _rows(batch: Any, index: int) -> Iterator[Tensor]:
    ids, mask = (batch.get("input_ids"), batch.get("attention_mask")) if isinstance(batch, Mapping) else (batch, None)
    try:
        ids = torch.as_tensor(ids, device="cpu")
        kept = torch.ones_like(ids, dtype=torch.bool) if mask is None else torch.as_tensor(mask, device="cpu") != 0
    except (TypeError, ValueError, RuntimeError) as error:
        raise FuseQuantError(f"batch {index} must be {_EXPECTED}: {error}") from error
    if ids.ndim not in (1, 2) or (ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool)):
        raise FuseQuantError(f"batch {index} must be {_EXPECTED}; not {ids.dtype} of shape {tuple(ids.shape)}")
    if kept.shape != ids.shape:
        raise FuseQuantError(f"batch {index} has ids of shape {tuple(ids.shape)}, but a mask of {tuple(kept.shape)}")
    for row, keep in zip(torch.atleast_2d(ids.long()), torch.atleast_2d(kept), strict=True):
        if keep.any():
            yield row[keep]


def _openings(tokens: Tensor) -> list[Tensor]:
    """Some of the tokens, each as a row of its own.

    A model makes its first token an attention sink, by activations unlike any others. A few long rows show too little
    of those, and a text whose sink fails to form is ruined to its end.
    """
    distinct = tokens.unique()
    count = min(len(distinct), len(tokens) // _TOKENS_AN_OPENING)
    return [distinct[i * len(distinct) // count][None] for i in range(count)]


def regrouped(batches: Iterable[Any], model: PreTrainedModel) -> list[Tensor]:
    """The longest come first."""
    if isinstance(batches, (Tensor, Mapping)):
        batches = [batches]
    if isinstance(batches, (str, bytes)) or not isinstance(batches, Iterable):
        raise FuseQuantError(f"batches must hold {_EXPECTED}; not be a {type(batches).__name__}. Tokenize text first")
    rows = sorted((row for i, batch in enumerate(batches) for row in _rows(batch, i)), key=len, reverse=True)
    if not rows:
        raise FuseQuantError("batches holds no tokens to calibrate on")
    window, vocabulary = context_length(model.config), model.config.get_text_config().vocab_size
    if len(rows[0]) > window:
        raise FuseQuantError(f"a batch has rows of {len(rows[0])} tokens, but the model's window is {window}")
    for extreme in map(int, torch.cat(rows).aminmax()):
        if not 0 <= extreme < vocabulary:
            raise FuseQuantError(f"a batch holds the id {extreme}, but the model's ids are 0 to {vocabulary - 1}")
    rows += _openings(torch.cat(rows))
    groups = (torch.stack(list(same)) for _, same in itertools.groupby(rows, len))
    return [batch for group in groups for batch in group.split(max(1, _TOKENS_A_PASS // group.shape[1]))]
