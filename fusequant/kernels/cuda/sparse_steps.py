"""Launchers with the signatures of `reference.sparse` and `reference.streams`.

What a kernel's id leaves out is passed as None. What a number leaves out is never read, so any tensor stands in for it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels import settings
from fusequant.kernels.cuda import attention_steps, steps
from fusequant.kernels.cuda.chips import chip_of
from fusequant.kernels.cuda.jit.compiler import architecture, is_listing, launch, prepare
from fusequant.kernels.cuda.specs import MOST_SPLITS
from fusequant.kernels.formats import Quantized, ceil_div
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.reference import streams as reference_streams
from fusequant.kernels.steps import (
    PAGE_SIZE,
    Angles,
    Compression,
    Groups,
    HyperConnection,
    Keys,
    Pages,
    Routing,
    RowFormat,
    Rows,
    Sinkhorn,
    Transform,
    Update,
)

KERNELS = (
    "cuda.attention.rows:",
    "cuda.attention.sparse:",
    "cuda.attention.top_k:",
    "cuda.gemm.plain:",
    "cuda.moe.router:route_by_table",
    "cuda.residual.streams:",
)
SEGMENT = 16384  # scores that a thread block of the top-k holds
KEYS_A_SPLIT = 64  # or more
_KEYS_A_TILE = 32  # a split of 16 heads may have just one, since each takes it over 2 µs
MOST_EXPANDED = 256  # tokens whose latents our kernels absorb and expand; more are worth decoding the weight for
_FEW_TOKENS = 2
_READS_A_ROW = 8  # by thread blocks. On an H100, decoding a row beforehand costs as much as decoding it in seven.
_MOST_DECODED = 1 << 28  # bytes
_JOBS, _COMPRESSIONS, _PLAIN_WEIGHTS = 3, 2, 5  # that a launch has arguments for


class RowsSpec(NamedTuple):
    """`affine` counts the norm's weight and bias."""

    format: RowFormat
    transform: Transform
    affine: int
    affine_dtype: torch.dtype
    to_slots: bool = False
    with_scales: bool = False


class CompressionSpec(NamedTuple):
    entries: RowsSpec
    rate: int
    halves: int
    bias_dtype: torch.dtype


def format_of(cache: Tensor, fmt: RowFormat | None) -> RowFormat:
    return fmt or RowFormat(cache.dtype, cache.shape[2], 0, 8)


def _bytes(cache: Tensor) -> Tensor:
    return cache.flatten(0, 1).view(torch.uint8)


def _filled(arguments: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    return [*arguments, *[None] * (count - len(arguments))]


def project_plain(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    results = [x.new_empty(len(x), len(weight)) for weight in weights]
    pairs = [each for weight, out in zip(weights, results, strict=True) for each in (weight.contiguous(), out)]
    launch(
        ("cuda.gemm.plain:project_plain", x.dtype, len(weights)), x.contiguous(), *_filled(pairs, 2 * _PLAIN_WEIGHTS)
    )
    return results


def make_rows(
    jobs: Sequence[Rows],
    angles: Angles | None = None,
    compressions: Sequence[Compression] = (),
    groups: Groups | None = None,
) -> list[Tensor]:
    results, specs, pooled_specs = [], [], []
    tensors: list[Tensor | None] = []
    for x, how, affine, slots in jobs:
        if slots is None:
            results.append(x.new_empty(len(x), x.shape[1] // how.width, how.width))
        cache, fmt, slot_mapping, scales = slots or (results[-1], None, None, None)
        affine_dtype = affine[0].dtype if affine else x.dtype
        specs.append(RowsSpec(format_of(cache, fmt), how, len(affine), affine_dtype, bool(slots), scales is not None))
        tensors += x.contiguous(), *_filled(affine, 2), slot_mapping, scales, _bytes(cache)
    tensors = _filled(tensors, 6 * _JOBS)
    for values, gates, bias, how, weight, recent, cache, fmt in compressions:
        entries = RowsSpec(format_of(cache, fmt), how, 1, weight.dtype)
        pooled_specs.append(CompressionSpec(entries, len(bias), bias.shape[1] // how.width, bias.dtype))
        tensors += values.contiguous(), gates.contiguous(), bias.contiguous(), weight, _bytes(recent), _bytes(cache)
    launch(
        ("cuda.attention.rows:make_rows", tuple(specs), tuple(pooled_specs)),
        *_filled(tensors, 6 * (_JOBS + _COMPRESSIONS)), *_filled(angles or (), 2), *_filled(groups or (), 6),
    )  # fmt: skip
    return results


def shares_keys(queries: Tensor, keys: Keys) -> bool:
    """Among enough queries for WGMMA to pay. With one or two, `mma.sync` takes up to a fifth less time."""
    return len(queries) > _FEW_TOKENS * len(keys.pages.block_table)


def index_scores(queries: Tensor, head_weights: Tensor, keys: Keys) -> Tensor:
    scores = queries.new_empty((len(queries), keys.most), dtype=torch.float32)
    (_, heads, width), arch = queries.shape, architecture(queries.device)
    fits_wgmma = chip_of(arch).wgmma and width == 128 and heads in range(8, 65, 8)
    kernel_ids = [
        ("cuda.attention.sparse:index_scores", format_of(*keys[:2]), head_weights.dtype, wgmma_heads)
        for wgmma_heads in (0, heads * fits_wgmma)
    ]
    if is_listing() and len(queries) > _FEW_TOKENS:  # no rehearsal's prompt is long enough for the second
        prepare(kernel_ids, arch)
    launch(
        kernel_ids[shares_keys(queries, keys)],
        queries.contiguous().flatten(1), head_weights.contiguous(), _bytes(keys.cache), *keys.pages, scores,
        len(queries) // len(keys.pages.block_table), keys.stride,
    )  # fmt: skip
    return scores


def top_k(scores: Tensor, count: int) -> Tensor:
    """Segments of a long row go to thread blocks of their own, and their winners meet in the next round."""
    columns: Tensor | None = None
    while True:
        segments = ceil_div(scores.shape[1], SEGMENT)
        best, chosen = (
            scores.new_empty((len(scores), segments * count), dtype=t) for t in (torch.float32, torch.int32)
        )
        given = chosen if columns is None else columns
        launch(("cuda.attention.top_k:top_k", SEGMENT), scores, given, best, chosen, int(columns is not None), count)
        if segments == 1:
            return chosen
        scores, columns = best, chosen


def choose_keys(queries: Tensor, head_weights: Tensor, keys: Keys, count: int) -> Tensor:
    return top_k(index_scores(queries, head_weights, keys), count)


def attention_shared_bytes(row_width: int, key_width: int, slabs: int) -> int:
    """Addresses of rows, scores, factors, weights, queries, and a tile of rows."""
    query_row, cached_row = (ceil_div(size, 16) * 16 + 8 for size in (key_width, row_width))
    return 256 * 8 + 64 * 41 * 4 + 2 * (16 * slabs * (40 + query_row) + 32 * cached_row)


class AttentionTiling(NamedTuple):
    slabs: int  # of 16 heads, in a thread block
    by_wgmma: bool
    splits: int  # of a query's keys, or 0
    decodes_first: bool  # all of the sequences' FP8 rows, into a buffer


def _fits_wgmma(fmt: RowFormat, key_width: int, value_width: int) -> bool:
    """Its threads each hold all of a row's scales, and of codes 16 values at a time."""
    _, _, scales, padding = fmt.sizes
    has_own_scale = fmt.block % 64 == 0 or (fmt.block == 32 and fmt.pow2)
    is_whole = fmt.coded % 64 == 0 and scales + padding == 16 and has_own_scale
    return key_width == fmt.width in (512, 576) and value_width == 512 and (is_whole or not fmt.coded)


def _slots(keys: Keys) -> int:
    """A window's table is mostly page 0, so its whole cache may have fewer."""
    return min(keys.pages.block_table.numel() * ceil_div(PAGE_SIZE, keys.stride), len(keys.cache))


def decode_pages(keys: Keys) -> Keys:
    """The same keys, from a 16-bit copy of their pages."""
    (cache, (table, seq_lens)), fmt = (keys.cache, keys.pages), format_of(*keys[:2])
    rows = cache.new_empty((_slots(keys), cache.shape[1], fmt.width), dtype=fmt.dtype)
    page_rows = ceil_div(PAGE_SIZE, keys.stride)
    is_whole = len(rows) < table.numel() * page_rows
    pages = torch.arange(len(rows) // page_rows, dtype=table.dtype, device=table.device)[None] if is_whole else table
    launch(
        ("cuda.attention.sparse:decode_pages", fmt),
        _bytes(cache), pages, rows.flatten(0, 1), own_table := pages.new_empty(pages.shape), page_rows * cache.shape[1],
    )  # fmt: skip
    return keys._replace(cache=rows, format=None, pages=Pages(table if is_whole else own_table, seq_lens))


def attention_tiling(queries: Tensor, sources: Sequence[Keys], key_width: int, value_width: int) -> AttentionTiling:
    """The more heads a block has, the less often a row is gathered. A token or two need more blocks instead."""
    (tokens, heads, _), key_heads, width = queries.shape, sources[0].cache.shape[1], sources[0].width
    chip, most_heads = chip_of(architecture(queries.device)), heads // key_heads * (tokens > _FEW_TOKENS)
    sizes = (4, 2) if chip.fp8 or not sources[0].format else (2,)  # conversions in software need the registers
    fitting = (n for n in sizes if attention_shared_bytes(width, key_width, n) <= chip.shared_bytes)
    slabs = next((n for n in fitting if 16 * n <= most_heads), 1)
    blocks, most = tokens * key_heads * ceil_div(heads // key_heads, 16 * slabs), sum(keys.most for keys in sources)
    by_wgmma = chip.wgmma and slabs == 4 and _fits_wgmma(format_of(*sources[0][:2]), key_width, value_width)
    room = (1 if width >= 512 else 2) * settings.usable_multiprocessors(queries.device)  # by their registers
    splits = min(room // blocks, ceil_div(most, KEYS_A_SPLIT if slabs > 1 else _KEYS_A_TILE), MOST_SPLITS)
    splits, rows = splits if splits > 1 and most > KEYS_A_SPLIT else 0, key_heads * sum(map(_slots, sources))
    is_reread = shares_keys(queries, sources[0]) and blocks * most >= _READS_A_ROW * rows
    may_decode = by_wgmma and not splits and sources[0].format is not None and 2 * rows * width <= _MOST_DECODED
    return AttentionTiling(slabs, by_wgmma, splits, may_decode and is_reread)


def _attend(
    queries: Tensor, sources: Sequence[Keys], scale: float, width: int, sinks: Tensor | None, as_partials: bool
) -> tuple[Tensor, ...]:
    """The results, or their split-KV partials and log sums."""
    (tokens, heads, key_width), first, last = queries.shape, sources[0], sources[-1]
    key_heads, fmt = last.cache.shape[1], format_of(*last[:2])
    if len(sources) > 2 or (len(sources) == 2 and (first.chosen is not None or format_of(*first[:2]) != fmt)):
        raise ValueError("the kernel takes two sources of one format, and a choice from only the last")
    slabs, by_wgmma, splits, decodes_first = attention_tiling(queries, sources, key_width, width)
    if decodes_first or (is_listing() and by_wgmma and last.format):  # no rehearsal's prompt is long enough
        decoded = _attend(queries, [decode_pages(keys) for keys in sources], scale, width, sinks, as_partials)
        if decodes_first and not is_listing():
            return decoded
    splits = splits or int(as_partials)
    out = queries.new_empty((1 if splits else tokens * heads, width))
    partials = queries.new_empty((tokens * heads * splits or 1, width), dtype=torch.float32)
    log_sums = queries.new_empty((tokens * heads, splits or 1), dtype=torch.float32)
    values_from, table = last.width - width if last.width > key_width else 0, last.pages.block_table
    given_sinks, widths = partials[0] if sinks is None else sinks, (key_width, values_from, width)
    launch(
        ("cuda.attention.sparse:attend_to_keys", fmt, given_sinks.dtype, *widths, slabs, by_wgmma),
        queries.contiguous().flatten(0, 1), _bytes(first.cache), first.pages.block_table, _bytes(last.cache), table,
        table if last.chosen is None else last.chosen, last.pages.seq_lens,
        given_sinks, out, partials, log_sums,
        first.stride, first.most * (len(sources) - 1), last.stride, last.most, last.most * (last.chosen is not None),
        key_heads, heads // key_heads, int(sinks is not None), splits, scale,
    )  # fmt: skip
    return (partials, log_sums) if splits else (out,)


def _attend_whole(queries: Tensor, sources: Sequence[Keys], scale: float, width: int, sinks: Tensor | None) -> Tensor:
    out, *log_sums = _attend(queries, sources, scale, width, sinks, False)
    if log_sums:
        return attention_steps.merge_partials(out, log_sums[0], queries, width, None)
    return out.view(len(queries), -1)


def sparse_attention(
    queries: Tensor,
    sources: Sequence[Keys],
    scale: float,
    width: int,
    sinks: Tensor | None = None,
    weight: Tensor | Quantized | None = None,
) -> Tensor:
    if weight is None:
        return _attend_whole(queries, sources, scale, width, sinks)
    (tokens, heads, _), (*_, rows, rank) = queries.shape, attention_steps.matrix_of(weight)
    own = rows // heads - width
    if tokens <= MOST_EXPANDED:
        partials, log_sums = _attend(
            attention_steps.absorb_queries(queries, weight, own), sources, scale, rank, sinks, True
        )
        return attention_steps.merge_partials(partials, log_sums, queries, width, weight)
    by_head = reference.by_head(weight, heads).to(queries.dtype)
    absorbed, out = (queries.new_empty(tokens, heads, size) for size in (sources[0].width, width))
    torch.bmm(queries[..., :own].transpose(0, 1), by_head[:, :own], out=absorbed[..., :rank].transpose(0, 1))
    absorbed[..., rank:] = queries[..., own:]
    mixed = _attend_whole(absorbed, sources, scale, rank, sinks).view(tokens, heads, rank)
    torch.bmm(mixed.transpose(0, 1), by_head[:, own:].mT, out=out.transpose(0, 1))
    return out.flatten(1)


def route_by_table(
    logits: Tensor, table: Tensor, input_ids: Tensor, routing: Routing, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if routing.scoring != "sqrtsoftplus":
        return reference.route_by_table(logits, table, input_ids, routing, dtype)
    indices, weights = (logits.new_empty((len(logits), routing.top_k), dtype=t) for t in (torch.int64, torch.float32))
    kernel_id = "cuda.moe.router:route_by_table", routing, dtype, table.dtype
    launch(kernel_id, logits, table, input_ids.long().contiguous(), indices, weights)
    return indices, weights


def spread_streams(streams: Tensor, update: Update, mixing: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, count, width), flat = streams.shape, streams.contiguous().flatten(1)
    update, out = (Update(), flat) if mixing is None else (update, torch.empty_like(flat))
    products = streams.new_empty((tokens, ceil_div(width, 128), len(weight) + 1), dtype=torch.float32)
    terms, rows, shares = (*update.terms, flat, flat)[:2], update.rows, update.row_weights
    routes = (flat, products[0]) if rows is None or shares is None else (rows.contiguous(), shares.contiguous())
    launch(
        ("cuda.residual.streams:spread_streams", streams.dtype, weight.dtype, count),
        flat, *routes, *(term.contiguous() for term in terms),
        products[0] if mixing is None else mixing.contiguous().flatten(1), weight.contiguous(), out,
        products.flatten(1), 0 if shares is None else shares.shape[1], len(update.terms), width,
    )  # fmt: skip
    return out.view(streams.shape), products


def merge_streams(
    streams: Tensor,
    products: Tensor,
    connection: HyperConnection,
    sinkhorn: Sinkhorn,
    streams_eps: float,
    weight: Tensor,
    eps: float,
    router: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (tokens, count, width), mixes = streams.shape, len(connection.bias) > sinkhorn.streams
    experts = 0 if router is None or tokens * len(router) > steps.MOST_FUSED_LOGITS else len(router)
    normed, gates = streams.new_empty(tokens, width), streams[0] if router is None else router.contiguous()
    mixing, logits = (products.new_empty(tokens, size) for size in ((count + 1) * count, experts or 1))
    bias_dtype = torch.promote_types(connection.bias.dtype, connection.scales.dtype)
    launch(
        ("cuda.residual.streams:merge_streams", streams.dtype, bias_dtype, weight.dtype, gates.dtype, sinkhorn, width),
        streams.contiguous().flatten(1), products.contiguous().flatten(1), connection.bias.to(bias_dtype),
        connection.scales.to(bias_dtype), weight, gates, normed, mixing, logits,
        products.shape[1], experts, max(ceil_div(experts, 4), 1) + mixes, streams_eps, eps,
    )  # fmt: skip
    if router is not None and not experts:
        logits = F.linear(normed.float(), router.float())
    return normed, mixing.view(tokens, -1, count) if mixes else None, None if router is None else logits


def merge_streams_in_parts(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """If that kernel is left out: PyTorch would take two launches for each of Sinkhorn's sums."""
    return reference_streams.merge_streams(*arguments, weigh=steps.weigh_streams, add_norm=steps.add_norm)
