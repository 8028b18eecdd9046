"""Prefill attention on PyTorch's kernels. Its memory-efficient one takes any CUDA GPU, float dtype, width and mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.steps import Span, Varlen


def _slices(span: Span) -> tuple[slice, slice]:
    return slice(span.first_query, span.first_query + span.queries), slice(span.first_key, span.first_key + span.keys)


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
        rows, seen = _slices(span)
        is_causal = window is None and span.offset == 0 and span.queries == span.keys
        sees_all = window is None and span.offset >= span.keys - 1
        bias = None if is_causal or sees_all else _bias(span, window, queries)
        mixed, sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            q[:, :, rows], k[:, :, seen], v[:, :, seen], bias, True, is_causal=is_causal, scale=scale
        )
        out[rows], log_sums[rows] = mixed[0, ..., :width].transpose(0, 1), sums[0, :, : span.queries].T
    return out, log_sums


def _takes_flash(span: Span, window: int | None) -> bool:
    """Its only mask is causal, and lines the last query up with the last key."""
    is_causal, sees_all = 0 <= span.offset == span.keys - span.queries, span.offset >= span.keys - 1
    return (is_causal or sees_all) and (window is None or window >= span.offset + span.queries)


def flash_attention(
    queries: Tensor,
    keys: Tensor,
    common: Tensor | None,
    values: Tensor,
    varlen: Varlen,
    scale: float,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """For 16-bit heads of up to 256 values. Requests with other masks go to the memory-efficient kernel."""
    (tokens, heads, key_width), width = queries.shape, values.shape[2]
    if others := tuple(span for span in varlen.spans if not _takes_flash(span, window)):
        out, log_sums = prefill_attention(queries, keys, common, values, varlen._replace(spans=others), scale, window)
    else:
        out, log_sums = queries.new_empty(tokens, heads, width), queries.new_empty(tokens, heads, dtype=torch.float32)
    keys = keys if common is None else torch.cat([keys, common.expand(-1, keys.shape[1], -1)], -1)
    widest = max(key_width, width)  # it wants all three alike
    q, k, v = (
        (rows if rows.shape[2] == widest else F.pad(rows, (0, widest - rows.shape[2]))).transpose(0, 1)[None]
        for rows in (queries, keys, values)
    )
    for span in varlen.spans:
        if _takes_flash(span, window):
            rows, seen = _slices(span)
            mixed, sums, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
                q[:, :, rows], k[:, :, seen], v[:, :, seen], is_causal=span.offset < span.keys - 1, scale=scale
            )
            out[rows], log_sums[rows] = mixed[0, ..., :width].transpose(0, 1), sums[0].T
    return out, log_sums
