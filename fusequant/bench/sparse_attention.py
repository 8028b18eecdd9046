"""Attention over V3.2's 2,048 chosen keys, and its indexer, beside FlashMLA and TileLang's examples, in µs."""

import functools
import operator
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import fusequant as fq
from fusequant.bench import peers
from fusequant.bench.compare import check_close
from fusequant.bench.timing import Inputs, best_in_turns, graph_us
from fusequant.kernels import dispatch
from fusequant.kernels.reference import sparse
from fusequant.kernels.steps import PAGE_SIZE, Keys, Pages, RowFormat

Row = dict[str, str | float | None]
_HEADS, _WIDTH, _RANK, _TOP_K, _SCALE = 128, 576, 512, 2048, 192**-0.5
_FP8_ROW, _INDEX_ROW = RowFormat(torch.bfloat16, _WIDTH, _RANK, 128), RowFormat(torch.bfloat16, 128, 128, 128, True)
# Sequences, their length, and each one's queries. FlashMLA decodes from an FP8 cache, and prefills from BF16.
_CASES = (1, 32768, 1), (32, 32768, 1), (128, 8192, 2), (1, 8192, 8192), (1, 32768, 2048)
_CHECKED = 64  # queries
_installed = functools.cache(peers.installed)  # which says each time what is missing


def _keys(sequences: int, length: int, each: int, fmt: RowFormat | None, device: torch.device) -> Keys:
    """Pages lie in order, since the peers' prefills take no others."""
    rows = torch.randn(sequences * length, 1, fmt.width if fmt else _WIDTH, dtype=torch.bfloat16, device=device)
    table = torch.arange(len(rows) // PAGE_SIZE, dtype=torch.int32, device=device).view(sequences, -1)
    seq_lens = torch.arange(length - each + 1, length + 1, dtype=torch.int32, device=device).repeat(sequences)
    return Keys(sparse.encode_rows(rows, fmt) if fmt else rows, fmt, Pages(table, seq_lens))


def _peers(queries: Tensor, keys: Keys, chosen: Tensor) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """TileLang's examples come from a folder on PYTHONPATH. They take BF16 prefills, the plain one only whole ones."""
    flash, example, pipelined = map(_installed, ("flash_mla", "sparse_mla_fwd", "sparse_mla_fwd_pipelined"))
    if flash and keys.format:
        sequences, (rope, codes, scales, _) = len(keys.pages.block_table), keys.cache.split(keys.format.sizes, 2)
        cache = torch.cat([codes, scales, rope], 2).view(torch.float8_e4m3fn).unflatten(0, (-1, PAGE_SIZE))
        slots = sparse.slots_of(keys.pages.block_table, chosen.unflatten(0, (sequences, -1))).int()
        given = queries.unflatten(0, (sequences, -1)), cache, None, None, _RANK, flash.get_mla_metadata()[0]
        options = {"softmax_scale": _SCALE, "is_fp8_kvcache": True, "indices": slots}
        yield "FlashMLA", lambda: flash.flash_mla_with_kvcache(*given, **options)[0]
    elif flash:
        yield "FlashMLA", lambda: flash.flash_mla_sparse_fwd(queries, keys.cache, chosen[:, None], _SCALE)[0]
    if keys.format:
        return
    prompt = queries[None], keys.cache[None], chosen.where(chosen >= 0, len(keys.cache))[None, :, None]
    if example and len(queries) == len(keys.cache):
        yield "TileLang", lambda: example.sparse_mla_fwd_interface(*prompt, _SCALE)[0]
    if pipelined:  # its interface copies from the host, which a graph can't
        cached, sizes = keys.pages.seq_lens[:1] - 1, (_HEADS, _RANK, _WIDTH - _RANK, _TOP_K)
        yield "TileLang, pipelined", lambda: pipelined.sparse_mla_fwd(*prompt, cached, *sizes, 1, 1, _SCALE)[0]


def _row(sequences: int, length: int, each: int, device: torch.device) -> Row:
    steps, tokens, is_decode = dispatch.BACKENDS["hopper"], sequences * each, each <= 2
    queries, index, weights = (
        torch.randn(tokens, *shape, dtype=torch.bfloat16, device=device)
        for shape in ((_HEADS, _WIDTH), (64, 128), (64,))
    )
    index_keys = _keys(sequences, length, each, _INDEX_ROW, device)
    choose = functools.partial(steps.choose_keys, index, weights, index_keys, _TOP_K)
    chosen = choose()
    keys = _keys(sequences, length, each, _FP8_ROW if is_decode else None, device)._replace(chosen=chosen)
    calls = {
        "ours": lambda: steps.sparse_attention(queries, [keys], _SCALE, _RANK),
        **dict(_peers(queries, keys, chosen)),
    }
    last = slice(-min(each, _CHECKED), None)
    own = keys._replace(pages=Pages(keys.pages.block_table[-1:], keys.pages.seq_lens[last]), chosen=chosen[last])
    expected = sparse.sparse_attention(queries[last], [own], _SCALE, _RANK)
    for name, call in calls.items():
        check_close(f"{name} attention", call().reshape(tokens, -1)[last], expected, 0.02)

    def inputs(call: Callable[[], Tensor]) -> Inputs:
        return [(call,)] * (8 if is_decode else 1)  # a graph's own launch takes as long as one short call

    clocks = {name: functools.partial(graph_us, operator.call, inputs(call), 5) for name, call in calls.items()}
    times = best_in_turns(clocks)
    ours, products = times.pop("ours"), 2 * _HEADS * (_WIDTH + _RANK) * int((chosen >= 0).sum())
    return {
        "work": f"{'decode' if is_decode else 'prefill'}: {sequences} × {each:,} queries, {length:,} keys",
        "indexer and top-k": graph_us(operator.call, inputs(choose), 5),
        "attention": ours,
        "TFLOPS": products / ours / 1e6,
        **{name: times.get(name) for name in ("FlashMLA", "TileLang", "TileLang, pipelined")},
        "× the best": min(times.values()) / ours if times else None,
    }


def measure() -> Iterator[Row]:
    with fq.set_backend("hopper"):  # so that a kernel which fails its check raises
        yield from (_row(*case, torch.device("cuda", 0)) for case in _CASES)
