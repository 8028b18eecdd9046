"""Launchers with the signatures of `reference.steps`."""

import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels import settings
from fusequant.kernels.cuda import sdpa, tilings
from fusequant.kernels.cuda.jit.compiler import launch
from fusequant.kernels.cuda.specs import MOST_SPLITS, NormCast, Operand
from fusequant.kernels.formats import Quantized, ceil_div
from fusequant.kernels.steps import Limits, Pages, Rotary, Routing, Sinkhorn, Update, Varlen

MOST_FUSED_LOGITS = 2048  # beyond these, repeating the norm costs more than a GEMM's launch
# What the prefill kernel takes: the widths of a head's own key, of the key that heads share, and of a value.
PREFILL_WIDTHS = (64, 0, 64), (128, 0, 128), (128, 64, 128)
LIMITS = Limits((torch.bfloat16, torch.float16), multiple=8, widest_head=256, widest_latent=512, most_streams=8)
_NO_WINDOW = 1 << 30


def launch_add_norm(
    residual: Tensor,
    update: Update,
    multiplier: float,
    weight: Tensor,
    eps: float,
    router: Tensor | None,
    cast: NormCast | None = None,
    cast_tensors: tuple[Tensor | None, ...] = (None,) * 4,
) -> tuple[Tensor, Tensor, Tensor | None]:
    (tokens, width), summed, normed = residual.shape, torch.empty_like(residual), torch.empty_like(residual)
    experts = 0 if router is None or tokens * len(router) > MOST_FUSED_LOGITS else len(router)
    logits = residual.new_empty((tokens, experts or 1), dtype=torch.float32)
    # What is absent is never read, so any tensor of its type stands in for it.
    routes = (residual, logits) if update.row_weights is None else (update.rows, update.row_weights)
    gates = router if router is not None and experts else residual
    is_plain = not experts and update.row_weights is None and not cast
    choices = residual.dtype, None if is_plain else gates.dtype, tilings.for_norm(width, 8), *([cast] if cast else [])
    launch(
        ("cuda.residual.add_norm:add_norm", *choices),
        residual, *routes, *(*update.terms, residual, residual)[:2], weight, gates, summed, normed, logits,
        *cast_tensors,
        0 if update.row_weights is None else update.row_weights.shape[1], len(update.terms), experts, multiplier, eps,
    )  # fmt: skip
    if router is None or experts:
        return summed, normed, logits if experts else None
    if normed.is_cuda and router.dtype == normed.dtype:
        return summed, normed, torch.mm(normed, router.T, out_dtype=torch.float32)
    return summed, normed, F.linear(normed.float(), router.float())


def add_norm(
    residual: Tensor, update: Update, multiplier: float, weight: Tensor, eps: float, router: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return launch_add_norm(residual, update, multiplier, weight, eps, router)


def route(logits: Tensor, bias: Tensor | None, routing: Routing, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    indices, weights = (logits.new_empty((len(logits), routing.top_k), dtype=t) for t in (torch.int64, torch.float32))
    kernel_id = "cuda.moe.router:route", routing, logits.shape[1], bias is not None, dtype
    launch(kernel_id, logits, None if bias is None else bias.float(), indices, weights)
    return indices, weights


def weigh_streams(logits: Tensor, bias: Tensor, scales: Tensor, sinkhorn: Sinkhorn) -> tuple[Tensor, Tensor, Tensor]:
    out, count = torch.empty_like(logits), sinkhorn.streams
    launch(("cuda.residual.hyper_connection:weigh_streams", sinkhorn), logits, bias, scales, out)
    merge, spread, mix = out.split([count, count, count * count], 1)
    return merge, spread, mix.unflatten(1, (count, count))


def rope_and_store(
    projected: Sequence[Tensor],
    norms: Sequence[Tensor | None],
    eps: float,
    input_scale: Tensor | None,
    rotary: Rotary,
    positions: Tensor,
    cos_sin_cache: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
) -> Tensor:
    q = projected[0]
    queries = q.new_empty(q.shape)
    launch(
        ("cuda.attention.rope:rope_and_store", q.dtype, rotary, input_scale is not None),
        *(*projected, None)[:3], *norms, None if input_scale is None else input_scale.view(1),
        positions, cos_sin_cache, slot_mapping, cache.flatten(0, 1), queries, eps,
    )  # fmt: skip
    return queries.view(len(q), -1, rotary.query.width)


def _widened(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[2] == width else F.pad(rows, (0, width - rows.shape[2]))


def prefill_attention(
    queries: Tensor,
    keys: Tensor,
    common: Tensor | None,
    values: Tensor,
    varlen: Varlen,
    scale: float,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Narrower heads are padded with zeros, and wider ones left to PyTorch."""
    own, width = keys.shape[2], values.shape[2]
    needed = own, queries.shape[2] - own, width
    sizes = next((sizes for sizes in PREFILL_WIDTHS if all(map(operator.ge, sizes, needed))), None)
    if sizes is None:
        return sdpa.prefill_attention(queries, keys, common, values, varlen, scale, window)
    if sizes != needed:
        queries = torch.cat([_widened(queries[..., :own], sizes[0]), _widened(queries[..., own:], sizes[1])], -1)
        keys, values = _widened(keys, sizes[0]), _widened(values, sizes[2])
        common = None if common is None else _widened(common, sizes[1])
    out = queries.new_empty((*queries.shape[:2], sizes[2]))
    log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
    launch(
        ("cuda.attention.prefill:prefill_attention", out.dtype, *sizes, tilings.PREFILL),
        queries, keys, keys if common is None else common, values, varlen.table, out, log_sums,
        max(span.queries for span in varlen.spans), window or _NO_WINDOW, scale,
    )  # fmt: skip
    return out[..., :width], log_sums


def matrix_of(weight: Tensor | Quantized) -> tuple[Operand, tuple[Tensor | None, ...], int, int]:
    """Its operand, its arguments, and its shape in values."""
    if isinstance(weight, Tensor):
        return Operand(weight.dtype), (weight, None, None), *weight.shape  # type: ignore[return-value]
    (data, sf), outer = weight, None if weight.tensor_scale is None else weight.tensor_scale.view(1)
    rank = data.shape[1] * (2 if weight.format.bits == 4 else 1)
    return Operand(data.dtype, weight.format, sf.dtype), (data, sf, outer), len(data), rank


def absorb_queries(queries: Tensor, weight: Tensor | Quantized, key_width: int) -> Tensor:
    (tokens, heads, width), (operand, tensors, rows, rank) = queries.shape, matrix_of(weight)
    out = queries.new_empty((tokens, heads, rank + width - key_width))
    kernel_id = "cuda.attention.absorb:absorb_queries", out.dtype, operand, key_width, width - key_width, rank
    launch(kernel_id, queries.flatten(1), *tensors, out.flatten(1), heads, rows // heads)
    return out


def decode_attention(
    queries: Tensor,
    cache: Tensor,
    pages: Pages,
    scale: float,
    width: int,
    window: int | None = None,
    weight: Tensor | Quantized | None = None,
) -> Tensor:
    (tokens, heads, key_width), (_, key_heads, row_width) = queries.shape, cache.shape
    mixed = width if weight is None else matrix_of(weight)[3]
    blocks = tokens * key_heads * ceil_div(heads // key_heads, 16)
    splits = max(1, min(2 * settings.usable_multiprocessors(cache.device) // blocks, MOST_SPLITS))
    partials, log_sums = (
        queries.new_empty(shape, dtype=torch.float32)
        for shape in ((tokens * heads * splits, mixed), (tokens * heads, splits))
    )
    sizes = row_width, key_width, key_width if weight is None else 0, mixed
    launch(
        ("cuda.attention.decode:split_kv_attention", queries.dtype, *sizes),
        queries.flatten(0, 1), cache.flatten(0, 1), *pages, partials, log_sums,
        key_heads, heads // key_heads, window or _NO_WINDOW, scale,
    )  # fmt: skip
    return merge_partials(partials, log_sums, queries, width, weight)


def merge_partials(
    partials: Tensor, log_sums: Tensor, queries: Tensor, width: int, weight: Tensor | Quantized | None
) -> Tensor:
    tokens, heads, _ = queries.shape
    out = queries.new_empty((tokens, heads * width))
    if weight is None:
        launch(("cuda.attention.absorb:merge", out.dtype, width), partials, log_sums, out.view(-1, width))
    else:
        operand, tensors, rows, rank = matrix_of(weight)
        kernel_id = "cuda.attention.absorb:merge_and_expand", out.dtype, operand, rank, width
        launch(kernel_id, partials, log_sums, *tensors, out, heads, rows // heads)
    return out
