"""Attention over V3.2's 2,048 chosen keys, and its indexer, beside FlashMLA and TileLang's example, in µs."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import fusequant as fq
from fusequant.bench import peers
from fusequant.bench.compare import check_close
from fusequant.bench.timing import best_in_turns, graph_us
from fusequant.kernels import dispatch
from fusequant.kernels.reference import sparse
from fusequant.kernels.steps import PAGE_SIZE, Keys, Pages, RowFormat

Row = dict[str, str | float | None]
_HEADS, _WIDTH, _RANK, _TOP_K, _SCALE = 128, 576, 512, 2048, 192**-0.5
_FP8_ROW, _INDEX_ROW = RowFormat(torch.bfloat16, _WIDTH, _RANK, 128), RowFormat(torch.bfloat16, 128, 128, 128, True)
# Sequences, their length, and each one's queries. Over FP8 rows, a chunk is four blocks of 1,820 and a smaller one.
_DECODES = (1, 32768, 1), (32, 32768, 1), (128, 8192, 2)
_CASES = *_DECODES, (1, 8192, 8192), (1, 32768, 2048), (1, 131072, 1820), (1, 131072, 910)
_CHECKED, _DECODE_QUERIES = 64, 2  # queries of a sequence


def _keys(sequences: int, length: int, each: int, fmt: RowFormat, device: torch.device) -> Keys:
    """Pages lie in order, since TileLang's example takes no others."""
    rows = torch.randn(sequences * length, 1, fmt.width, dtype=torch.bfloat16, device=device)
    table = torch.arange(len(rows) // PAGE_SIZE, dtype=torch.int32, device=device).view(sequences, -1)
    seq_lens = torch.arange(length - each + 1, length + 1, dtype=torch.int32, device=device).repeat(sequences)
    return Keys(sparse.encode_rows(rows, fmt), fmt, Pages(table, seq_lens))


def _flash_mla(flash: Any, queries: Tensor, keys: Keys, rows: Tensor, chosen: Tensor) -> Callable[[], Tensor]:
    """Only its decoding reads FP8 rows. SGLang's package keeps the kernels for Hopper as legacy ones."""
    options = {"use_legacy": True} if hasattr(flash, "has_legacy") else {}
    slots = sparse.slots_of(keys.pages.block_table, chosen.clamp(min=0)).int().where(chosen >= 0, -1)
    if keys.format is None or queries.shape[1] > _DECODE_QUERIES:
        given = queries.flatten(0, 1), rows, slots.view(-1, 1, _TOP_K), _SCALE
        return lambda: flash.flash_mla_sparse_fwd(*given, **options)[0]
    rope, codes, scales, _ = keys.cache.split(keys.format.sizes, 2)
    cache = torch.cat([codes, scales, rope], 2).view(torch.float8_e4m3fn).unflatten(0, (-1, PAGE_SIZE))
    arguments = queries, cache, None, None, _RANK, flash.get_mla_metadata()[0], None, _SCALE
    return lambda: flash.flash_mla_with_kvcache(*arguments, is_fp8_kvcache=True, indices=slots, **options)[0]


def _tilelang(example: Any, queries: Tensor, keys: Keys, rows: Tensor, chosen: Tensor) -> Callable[[], Tensor]:
    """It reads BF16 rows. Its interface copies from the host, which a graph can't, so this calls the kernel."""
    rows, cached = rows.unflatten(0, (len(queries), -1)), keys.pages.seq_lens[:1] - 1
    given = queries, rows, chosen.where(chosen >= 0, rows.shape[1])[:, :, None], cached
    return lambda: example.sparse_mla_fwd(*given, _HEADS, _RANK, _WIDTH - _RANK, _TOP_K, 1, 1, _SCALE)[0]


# The first that is installed is the peer. The example comes from a folder on PYTHONPATH.
_PEERS = {"FlashMLA": ("flash_mla", _flash_mla), "TileLang": ("sparse_mla_fwd_pipelined", _tilelang)}


def _graph_us(call: Callable[[], Tensor], each: int) -> float:
    """A graph's own launch takes as long as one short call."""
    return graph_us(operator.call, [(call,)] * (8 if each <= _DECODE_QUERIES else 1), 5)


def _times(queries: Tensor, keys: Keys, rows: Tensor, chosen: Tensor) -> dict[str, float]:
    """`queries` and `chosen` have a row for each sequence, and `rows` are the keys in BF16."""
    flat, keys = queries.flatten(0, 1), keys._replace(chosen=chosen.flatten(0, 1))
    calls = {"ours": lambda: dispatch.BACKENDS["hopper"].sparse_attention(flat, [keys], _SCALE, _RANK)}
    for name, (module, prepare) in _PEERS.items():
        if peer := peers.installed(module):
            calls[name] = prepare(peer, queries, keys, rows, chosen)
    last, (table, seq_lens) = slice(-min(each := queries.shape[1], _CHECKED), None), keys.pages
    own = keys._replace(pages=Pages(table[-1:], seq_lens[last]), chosen=chosen[-1, last])
    expected = sparse.sparse_attention(flat[last], [own], _SCALE, _RANK)
    for name, call in calls.items():
        check_close(f"{name} attention", call().reshape(len(flat), -1)[last], expected, 0.02)
    return best_in_turns({name: functools.partial(_graph_us, call, each) for name, call in calls.items()})


def _rows(sequences: int, length: int, each: int, device: torch.device) -> Iterator[Row]:
    queries, index, weights = (
        torch.randn(sequences * each, *shape, dtype=torch.bfloat16, device=device)
        for shape in ((_HEADS, _WIDTH), (64, 128), (64,))
    )
    index_keys, coded = (_keys(sequences, length, each, fmt, device) for fmt in (_INDEX_ROW, _FP8_ROW))
    choose = functools.partial(dispatch.BACKENDS["hopper"].choose_keys, index, weights, index_keys, _TOP_K)
    queries, chosen = (part.unflatten(0, (sequences, each)) for part in (queries, choose()))
    rows, choosing = sparse.decode_rows(coded.cache, _FP8_ROW), _graph_us(choose, each)
    for keys in (coded, coded._replace(cache=rows, format=None)):
        ours = (times := _times(queries, keys, rows, chosen)).pop("ours")
        yield {
            "work": f"{'decode' if each <= _DECODE_QUERIES else 'prefill'}: {sequences} × {each:,} queries",
            "keys": f"{length:,}, {'FP8' if keys.format else 'BF16'}",
            "indexer and top-k": choosing,
            "attention": ours,
            "TFLOPS": 2 * _HEADS * (_WIDTH + _RANK) * int((chosen >= 0).sum()) / ours / 1e6,
            **{name: times.get(name) for name in _PEERS},
            "× the peer": next((time / ours for time in times.values()), None),
        }


def measure() -> Iterator[Row]:
    with fq.set_backend("hopper"):  # so that a kernel which fails its check raises
        for case in _CASES:
            yield from _rows(*case, torch.device("cuda", 0))
