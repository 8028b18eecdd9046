"""Attention's launchers, with the signatures of `reference.steps`."""

import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels import settings
from fusequant.kernels.cuda import sdpa
from fusequant.kernels.cuda.jit.compiler import architecture, is_listing, launch, prepare
from fusequant.kernels.cuda.specs import Operand
from fusequant.kernels.formats import Quantized, ceil_div
from fusequant.kernels.steps import PAGE_SIZE, NewTokens, Pages, Rotary, Varlen

# What the prefill kernel takes: the widths of a head's own key, of the key that heads share, and of a value.
PREFILL_WIDTHS = (64, 0, 64), (128, 0, 128), (128, 64, 128)
# Up to so many keys, and heads of all tokens, latent attention is faster in one launch than in four, on an H200.
FEW_KEYS, _FEW_HEADS = 1024, 32
_NO_WINDOW = 1 << 30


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
        ("cuda.attention.prefill:prefill_attention", out.dtype, *sizes),
        queries, keys, keys if common is None else common, values, varlen.table, out, log_sums,
        max(span.queries for span in varlen.spans), window or _NO_WINDOW, scale,
        settings.usable_multiprocessors(out.device),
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


def _most_keys(pages: Pages, window: int | None) -> int:
    return min(pages.block_table.shape[1] * PAGE_SIZE, window or _NO_WINDOW)


def _splits(blocks: int, keys: int, device: torch.device) -> int:
    return max(1, min(2 * settings.usable_multiprocessors(device) // blocks, ceil_div(keys, PAGE_SIZE)))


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
    splits = _splits(blocks, _most_keys(pages, window), cache.device)
    partials, log_sums = (
        queries.new_empty(shape, dtype=torch.float32)
        for shape in ((tokens * heads * splits, mixed), (tokens * heads, splits))
    )
    sizes = row_width, key_width, key_width if weight is None else 0, mixed
    out = queries.new_empty(tokens * heads, mixed)
    launch(
        ("cuda.attention.decode:split_kv_attention", queries.dtype, *sizes),
        queries.flatten(0, 1), cache.flatten(0, 1), *pages, partials, log_sums, out,
        key_heads, heads // key_heads, window or _NO_WINDOW, scale,
    )  # fmt: skip
    if splits > 1 or is_listing():
        _merge(partials, log_sums, out)
    return _expanded(out, queries, width, weight)


def _merge(partials: Tensor, log_sums: Tensor, out: Tensor) -> None:
    teams = next((count for count in (1, 2, 4, 8) if 9 * count >= log_sums.shape[1]), 16)
    launch(("cuda.attention.merge:merge", out.dtype, out.shape[1]), partials, log_sums, out, teams)


def merge_partials(
    partials: Tensor, log_sums: Tensor, queries: Tensor, width: int, weight: Tensor | Quantized | None
) -> Tensor:
    _merge(partials, log_sums, mixed := queries.new_empty(len(log_sums), partials.shape[1]))
    return _expanded(mixed, queries, width, weight)


def _expanded(mixed: Tensor, queries: Tensor, width: int, weight: Tensor | Quantized | None) -> Tensor:
    tokens, heads, _ = queries.shape
    if weight is None:
        return mixed.view(tokens, -1)
    out, (operand, tensors, rows, rank) = queries.new_empty((tokens, heads * width)), matrix_of(weight)
    kernel_id = "cuda.attention.absorb:expand_latents", out.dtype, operand, rank, width
    launch(kernel_id, mixed.view(tokens, -1), *tensors, out, heads, rows // heads)
    return out


def _rope_and_absorb(tokens: NewTokens, cache: Tensor, weight: Tensor | Quantized) -> Tensor:
    (q, k), (_, norm), eps, input_scale, rotary, *where = tokens
    heads, (operand, tensors, rows, _) = q.shape[1] // rotary.query.width, matrix_of(weight)
    out = q.new_empty(len(q), heads, rotary.key.width)
    launch(
        ("cuda.attention.absorb:rope_and_absorb", q.dtype, rotary, input_scale is not None, operand),
        q, k, norm, None if input_scale is None else input_scale.view(1), *where, cache.flatten(0, 1), *tensors,
        out.flatten(1), rows // heads, eps,
    )  # fmt: skip
    return out


def _are_spread(blocks: int, device: torch.device) -> bool:
    """Whether so many thread blocks, in clusters of eight, surely get a multiprocessor each."""
    return 2 * blocks <= settings.usable_multiprocessors(device)


def _latent_step(
    tokens: NewTokens, cache: Tensor, pages: Pages, scale: float, width: int, weight: Tensor | Quantized
) -> Tensor | None:
    """Each two heads read the whole cache for themselves, so this is for few heads and few keys."""
    (q, k), (_, norm), eps, input_scale, rotary, *where = tokens
    heads = q.shape[1] // rotary.query.width
    fits = (*rotary[:2], width) == ((192, 0, 128), (576, 512, 512), 128) and heads % 2 == 0
    if not fits or len(q) * heads > _FEW_HEADS or _most_keys(pages, None) > FEW_KEYS:
        return None
    out, (operand, tensors, *_) = q.new_empty(len(q), heads * width), matrix_of(weight)
    kernel_id = "cuda.attention.whole_step:latent_step", q.dtype, rotary, input_scale is not None, operand
    # Two thread blocks would land on the multiprocessors that come free first, and each take 2 µs longer. Nine warps
    # leave no room for the next launches, which eight-bit weights need early, since reading them takes longer.
    spread, paired = (*kernel_id, 9 if operand.format and operand.format.bits == 4 else 8, 1), (*kernel_id, 8, 2)
    prepare([spread, paired], architecture(q.device))  # so that no later batch size has to
    launch(
        spread if _are_spread(4 * heads * len(q), q.device) else paired,
        q, k, norm, None if input_scale is None else input_scale.view(1), *where, cache.flatten(0, 1), *pages,
        *tensors, out, eps, scale,
    )  # fmt: skip
    return out


def _grouped_step(tokens: NewTokens, cache: Tensor, pages: Pages, scale: float, window: int | None) -> Tensor | None:
    """A cluster has at most eight splits, which are too few for a few long sequences."""
    (q, k, v), norms, eps, _, rotary, *where = tokens
    (width, normed, rotated_from), group = rotary.key, q.shape[1] // k.shape[1]
    fits = rotary.query == rotary.key and width in (64, 128, 256) and normed in (0, width) and group <= 16
    if not fits or rotary.pairing != "halves" or rotated_from or rotary.rotated % 16:
        return None
    units, room = len(q) * cache.shape[1], settings.usable_multiprocessors(cache.device)
    kernel_ids = {n: ("cuda.attention.whole_step:grouped_step", q.dtype, rotary, group, n) for n in (8, 2, 1)}
    prepare(list(kernel_ids.values()), architecture(q.device))  # so that no later batch size has to
    splits = next((count for count in kernel_ids if units * count <= room), 1)
    if units * splits < room and _most_keys(pages, window) > FEW_KEYS:
        return None
    out = q.new_empty(q.shape)
    launch(
        kernel_ids[splits],
        q, k, v, *norms, *where, cache.flatten(0, 1), *pages, out, window or _NO_WINDOW, eps, scale,
    )  # fmt: skip
    return out


def _clustered_attention(queries: Tensor, cache: Tensor, pages: Pages, scale: float, rank: int) -> Tensor | None:
    """Of absorbed queries of DeepSeek's width, with the merge. Smaller clusters lose on all but the shortest texts."""
    (tokens, heads, width), splits = queries.shape, 8
    are_few = is_listing() or _are_spread(splits * tokens * ceil_div(heads, 16), cache.device)
    if (width, rank) != (576, 512) or not are_few or _most_keys(pages, None) > FEW_KEYS:
        return None
    out = queries.new_empty(tokens * heads, rank)
    launch(
        ("cuda.attention.whole_step:clustered_attention", queries.dtype, width, rank, splits),
        queries.flatten(0, 1), cache.flatten(0, 1), *pages, out, heads, scale,
    )  # fmt: skip
    return out


def rope_and_attend(
    tokens: NewTokens,
    cache: Tensor,
    pages: Pages,
    scale: float,
    width: int,
    window: int | None,
    weight: Tensor | Quantized | None,
) -> Tensor | None:
    """In fewer launches than the separate steps take, or None with nothing done. Clusters need a Hopper."""
    if weight is None:
        return _grouped_step(tokens, cache, pages, scale, window)
    out = None if window else _latent_step(tokens, cache, pages, scale, width, weight)
    if out is not None and not is_listing():
        return out
    queries = _rope_and_absorb(tokens, cache, weight)
    mixed = None if window else _clustered_attention(queries, cache, pages, scale, matrix_of(weight)[3])
    if mixed is None or is_listing():
        return decode_attention(queries, cache, pages, scale, width, window, weight)
    return _expanded(mixed, queries, width, weight)
