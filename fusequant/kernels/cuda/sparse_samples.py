"""As `step_samples`, for the steps of sparse attention and of residual streams."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from fusequant.kernels.cuda import attention_steps, sparse_steps
from fusequant.kernels.formats import Quantized, ceil_div
from fusequant.kernels.reference import sparse
from fusequant.kernels.steps import PAGE_SIZE, Angles, Compression, Groups, Keys, Pages, Rows, Update

_Arguments = tuple[Any, ...]
TOKENS = 3
_LENGTHS = 700, 1, 70
_RUN = 70  # tokens of each of two sequences, of which rows are made


def like(generator: Generator, tensor: Tensor, rows: int = TOKENS) -> Tensor:
    return torch.randn((rows, *tensor.shape[1:]), generator=generator, device=tensor.device).to(tensor.dtype)


def shuffled(generator: Generator, count: int) -> Tensor:
    return torch.randperm(count, generator=generator, device=generator.device, dtype=torch.int32)


def _small_integers(generator: Generator, tensor: Tensor, rows: int) -> Tensor:
    return like(generator, tensor, rows).mul_(2).round_()


def _block_table(generator: Generator, sequences: int, tokens: int) -> Tensor:
    return shuffled(generator, sequences * ceil_div(tokens, PAGE_SIZE)).view(sequences, -1) + 1


def _slot_count(table: Tensor, stride: int = 1) -> int:
    return (table.numel() + 1) * ceil_div(PAGE_SIZE, stride)


def _keys(generator: Generator, keys: Keys, pages: Pages, values: Callable[..., Tensor] = like) -> Keys:
    dtype = sparse_steps.format_of(keys.cache, keys.format).dtype
    shape = keys.cache.new_empty((0, keys.cache.shape[1], keys.width), dtype=dtype)
    rows = values(generator, shape, _slot_count(pages.block_table, keys.stride))
    return Keys(sparse.encode_rows(rows, keys.format) if keys.format else rows, keys.format, pages, keys.stride)


def _project_plain(generator: Generator, x: Tensor, weights: Sequence[Tensor]) -> _Arguments:
    return like(generator, x, 2), weights


def _make_rows(
    generator: Generator,
    jobs: Sequence[Rows],
    angles: Angles | None = None,
    compressions: Sequence[Compression] = (),
    groups: Groups | None = None,
) -> _Arguments:
    """One sequence starts here. The other ends a group here, which may have begun in the cache."""
    rate, tokens = len(compressions[0].bias) if compressions else 1, 2 * _RUN
    end = ceil_div(tokens, rate) * rate
    lengths = [*range(1, _RUN + 1), *range(end - _RUN + 1, end + 1)]
    recent_table, entry_table = (_block_table(generator, 2, end) for _ in range(2))
    seq_lens = recent_table.new_tensor(lengths)
    slots = sparse.slots_of(recent_table, seq_lens.view(2, -1) - 1).flatten().int()
    rows = seq_lens.new_tensor([row for row, length in enumerate(lengths) if length % rate == 0 or row == 0])

    def empty(cache: Tensor, stride: int = 1) -> Tensor:
        return cache.new_zeros(_slot_count(entry_table, stride), *cache.shape[1:])

    def job(given: Rows) -> Rows:
        own = given.slots and given.slots._replace(cache=empty(given.slots.cache), slot_mapping=slots)
        return given._replace(x=like(generator, given.x, tokens), slots=own)

    def compression(given: Compression) -> Compression:
        values, gates = (like(generator, part, tokens) for part in given[:2])
        recent = like(generator, given.recent, _slot_count(recent_table))
        return given._replace(values=values, gates=gates, recent=recent, entries=empty(given.entries, rate))

    return (
        [job(given) for given in jobs],
        angles and Angles(seq_lens - 1, like(generator, angles.cos_sin_cache, end)),
        [compression(given) for given in compressions],
        groups and Groups(rows, rows // _RUN, seq_lens, slots, recent_table, entry_table),
    )


def _choose_keys(generator: Generator, queries: Tensor, head_weights: Tensor, keys: Keys, count: int) -> _Arguments:
    """Scores of small integers are exact, in any order of sums. Each of two sequences has several queries."""
    length = (200 + (sparse_steps.SEGMENT if keys.most > sparse_steps.SEGMENT else count)) * keys.stride
    table = _block_table(generator, 2, length)
    more = [35] * 7 * sparse_steps.shares_keys(queries, keys)
    pages = Pages(table, table.new_tensor([length - 9 * keys.stride, length, *more, 1, 70, *more]))
    given = (_small_integers(generator, part, len(pages.seq_lens)) for part in (queries, head_weights))
    return *given, _keys(generator, keys, pages, _small_integers), count


def _attention_variant(
    queries: Tensor, sources: Sequence[Keys], width: int, weight: Tensor | Quantized | None
) -> tuple[int, bool, bool, bool]:
    """Its slabs, whether it splits the keys or decodes them first, and whether PyTorch applies the `weight`."""
    widths = (queries.shape[2], width) if weight is None else (sources[0].width, attention_steps.matrix_of(weight)[3])
    slabs, _, splits, decodes_first = sparse_steps.attention_tiling(queries, sources, *widths)
    return slabs, splits > 0, decodes_first, weight is not None and len(queries) > sparse_steps.MOST_EXPANDED


def _sparse_attention(
    generator: Generator,
    queries: Tensor,
    sources: Sequence[Keys],
    scale: float,
    width: int,
    sinks: Tensor | None = None,
    weight: Tensor | Quantized | None = None,
) -> _Arguments:
    """Where the call has too many tokens to split their keys, this has too few keys."""
    _, splits, decodes_first, is_absorbed = _attention_variant(queries, sources, width, weight)
    lengths = [*range(1, _RUN + 1), *range(_RUN, 0, -1)] if decodes_first else _LENGTHS[: len(queries)]
    most, samples = 300 if splits else sparse_steps.KEYS_A_SPLIT // len(sources), []
    for keys in sources:
        table = _block_table(generator, 2 if decodes_first else len(lengths), max(lengths))
        own = _keys(generator, keys, Pages(table, table.new_tensor(lengths)))
        scores = torch.rand((len(lengths), own.most), generator=generator, device=table.device)
        is_seen = torch.arange(own.most, device=table.device) < own.pages.seq_lens[:, None] // keys.stride
        chosen = sparse.top_k(scores.where(is_seen, -math.inf), most)
        samples.append(own._replace(window=most) if keys.chosen is None else own._replace(chosen=chosen))
    if weight is not None and is_absorbed:
        queries, width, weight = (
            queries.new_empty(0, queries.shape[1], keys.width),
            attention_steps.matrix_of(weight)[3],
            None,
        )
    return like(generator, queries, len(lengths)), samples, scale, width, sinks, weight


def _route_by_table(generator: Generator, logits: Tensor, table: Tensor, input_ids: Tensor, *rest: Any) -> _Arguments:
    ids = torch.randint(len(table), (40,), generator=generator, device=table.device)
    return like(generator, logits, len(ids)), table, ids, *rest


def update_like(generator: Generator, update: Update, tokens: int = TOKENS) -> Update:
    sample = Update(tuple(like(generator, term, tokens) for term in update.terms))
    if update.rows is None or update.row_weights is None:
        return sample
    weights = like(generator, update.row_weights, tokens)
    return sample._replace(rows=like(generator, update.rows, weights.numel()), row_weights=weights)


def _spread_streams(
    generator: Generator, streams: Tensor, update: Update, mixing: Tensor | None, weight: Tensor
) -> _Arguments:
    tokens = 11  # more than a thread block has
    own_mixing = None if mixing is None else like(generator, mixing, tokens)
    return like(generator, streams, tokens), update_like(generator, update, tokens), own_mixing, weight


def _merge_streams(generator: Generator, streams: Tensor, products: Tensor, *rest: Any) -> _Arguments:
    products = like(generator, products)
    products[..., -1] = products[..., -1].abs() * streams[0].numel()
    return like(generator, streams), products, *rest


SAMPLERS: Mapping[str, Callable[..., _Arguments]] = {
    sampler.__name__[1:]: sampler
    for sampler in (
        _project_plain, _make_rows, _choose_keys, _sparse_attention, _route_by_table, _spread_streams, _merge_streams
    )
}  # fmt: skip


def variant(step: str, arguments: _Arguments) -> Hashable:
    """What a call's sizes choose, and its sample keeps."""
    if step == "sparse_attention":
        return _attention_variant(arguments[0], arguments[1], arguments[3], (*arguments, None, None)[5])
    if step == "choose_keys":
        return arguments[2].most > sparse_steps.SEGMENT, sparse_steps.shares_keys(arguments[0], arguments[2])
    return None


def outcome(step: str, arguments: _Arguments, result: Any) -> Any:
    """All that a call gave or wrote, in a form that doesn't depend on the back end."""
    if step == "spread_streams":
        return result[0], *result[1].sum(1).tensor_split([-1], 1)
    if step != "make_rows":
        return result
    jobs, _, compressions, _ = arguments
    caches = [job.slots[:2] for job in jobs if job.slots] + [(each.entries[1:], each.format) for each in compressions]
    return result, [sparse.decode_rows(*cache) for cache in caches], [each.recent for each in compressions]


def leeway(step: str, arguments: _Arguments) -> int:
    """Times the usual tolerance. One FP4 code that flips to its neighbour weighs more than any rounding."""
    jobs = [*arguments[0], *(arguments[2] if len(arguments) > 2 else ())] if step == "make_rows" else ()
    return 4 if any(job.transform.cast and job.transform.cast.element == "e2m1" for job in jobs) else 1
