"""Prefill attention on PyTorch's memory-efficient kernel, which takes any CUDA GPU, float dtype and width."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.steps import Span, Varlen


def _bias(span: Span, window: int | None, like: Tensor) -> Tensor:
    """Finite, as the reference's. The kernel wants its rows aligned."""
    last = torch.arange(span.offset, span.offset + span.queries, device=like.device)[:, None]
    keys = torch.arange(span.keys + -span.keys % 16, device=like.device)
    hidden = keys > last if window is None else (keys > last) | (keys <= last - window)
    bias = like.new_zeros(hidden.shape).masked_fill_(hidden, max(torch.finfo(like.dtype).min, -(2.0**100)))
    return bias[:, : span.keys].expand(1, like.shape[1], -1, -1)


def prefill_attention(
    queries: Tensor,
    keys: Tensor,
    common: Tensor | None,
    values: Tensor,
    varlen: Varlen,
    scale: float,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    (tokens, heads, _), width = queries.shape, values.shape[2]
    keys = keys if common is None else torch.cat([keys, common.expand(-1, keys.shape[1], -1)], -1)
    q, k, v = (
        F.pad(rows, (0, -rows.shape[2] % 8)).repeat_interleave(heads // rows.shape[1], 1).transpose(0, 1)[None]
        for rows in (queries, keys, values)
    )
    out, log_sums = queries.new_empty(tokens, heads, width), queries.new_empty(tokens, heads, dtype=torch.float32)
    for span in varlen.spans:
        rows, seen = (
            slice(span.first_query, span.first_query + span.queries),
            slice(span.first_key, span.first_key + span.keys),
        )
        is_causal = window is None and span.offset == 0 and span.queries == span.keys
        sees_all = window is None and span.offset >= span.keys - 1
        bias = None if is_causal or sees_all else _bias(span, window, queries)
        mixed, sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            q[:, :, rows], k[:, :, seen], v[:, :, seen], bias, True, is_causal=is_causal, scale=scale
        )
        out[rows], log_sums[rows] = mixed[0, ..., :width].transpose(0, 1), sums[0, :, : span.queries].T
    return out, log_sums
