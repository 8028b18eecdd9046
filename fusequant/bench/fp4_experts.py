"""The DeepSeek-V3 expert layer in 4 bits, against our fp8 and the better of humming-kernels' two layouts, in µs."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import fusequant as fq
from fusequant.bench import peers
from fusequant.bench.experts import EXPERTS, TOKENS, checked_result, peer_clock, routed_tokens, stock_layer, weight_rate
from fusequant.bench.timing import best_in_turns, graph_us

CHARTED = {"× humming": "FP4 experts / humming-kernels"}
_QUANTIZED_EXPERTS = 16


def quantized(stock: Any, recipe: str) -> fq.nn.QuantExperts:
    """With one NVFP4 tensor scale for gate and up, which humming-kernels needs.

    Quantizing is slow, so `stock` has few experts. The others are those with their rows rotated, and no two are alike.
    """
    count, hidden, width = stock.down_proj.shape
    few, layer = (fq.nn.QuantExperts(n, hidden, width, recipe, device=stock.down_proj.device) for n in (count, EXPERTS))
    amax = max(abs(bound.item()) for bound in stock.gate_up_proj.aminmax())
    few.gate_up.assign(stock.gate_up_proj.unflatten(1, (2, width)), "gate_up_proj", least_amax=amax)
    few.down.assign(stock.down_proj, "down_proj")
    for source, target in ((few.gate_up, layer.gate_up), (few.down, layer.down)):
        packed = source.part()
        for turn in range(EXPERTS // count):
            shifts = 128 * turn, 128 * turn // source.format.block[0]
            codes, sf = (p.view(torch.uint8).roll(n, -2).view(p.dtype) for p, n in zip(packed, shifts, strict=True))
            rotated = fq.Quantized(codes, sf, source.format, packed.tensor_scale)
            target.store(rotated, (slice(turn * count, (turn + 1) * count),))
    return layer


def _rows(stock: Any, recipe: str, fp8: fq.nn.QuantExperts) -> Iterator[dict[str, Any]]:
    ours, routed = quantized(stock, recipe), {tokens: routed_tokens(tokens, stock.config) for tokens in TOKENS}
    humming = peers.installed("humming") and peers.HummingExperts(ours, recipe)
    layouts = peers.HUMMING_LAYOUTS if humming else ()
    calls = {(n, layout): [humming.prepared(layout, *each) for each in routed[n]] for n in TOKENS for layout in layouts}
    peers.warm_up(each[0] for each in calls.values())
    for tokens, inputs in routed.items():
        expected = checked_result(ours, inputs[0])
        clocks: dict[str, Any] = {
            name: functools.partial(graph_us, layer, inputs, 5) for name, layer in ((recipe, ours), ("fp8", fp8))
        }
        clocks |= {each: peer_clock(f"humming's {each} layer", calls[tokens, each], expected) for each in layouts}
        times = best_in_turns(clocks)
        mine, in_fp8, theirs = times.pop(recipe), times.pop("fp8"), min(times.values(), default=None)
        yield (
            {"recipe": recipe, "tokens": tokens, "layer": mine, "weights GB/s": weight_rate(ours, inputs, mine)}
            | {"fp8": in_fp8, "× fp8": in_fp8 / mine, "humming": theirs, "× humming": theirs and theirs / mine}
        )


def measure() -> Iterator[dict[str, Any]]:
    stock = stock_layer(_QUANTIZED_EXPERTS)
    fp8 = quantized(stock, "fp8")
    for recipe in peers.HUMMING_RECIPES:
        yield from _rows(stock, recipe, fp8)
