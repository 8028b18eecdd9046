"""The DeepSeek-V3 expert layer in 4 bits, against our fp8 and the better of humming-kernels' two layouts, in µs."""

import functools
from collections.abc import Iterator
from typing import Any

import fusequant as fq
from fusequant.bench import peers
from fusequant.bench.experts import TOKENS, checked_result, peer_clock, routed_tokens, stock_layer, weight_rate
from fusequant.bench.timing import best_in_turns, graph_us

CHARTED = {"× humming": "FP4 experts / humming-kernels"}


def quantized(stock: Any, recipe: str) -> fq.nn.QuantExperts:
    """With one NVFP4 tensor scale for gate and up, which humming-kernels needs."""
    count, hidden, width = stock.down_proj.shape
    layer = fq.nn.QuantExperts(count, hidden, width, recipe, device="cuda")
    amax = max(abs(bound.item()) for bound in stock.gate_up_proj.aminmax())
    layer.gate_up.assign(stock.gate_up_proj.unflatten(1, (2, width)), "gate_up_proj", least_amax=amax)
    layer.down.assign(stock.down_proj, "down_proj")
    return layer


def measure() -> Iterator[dict[str, Any]]:
    stock = stock_layer()
    fp8 = quantized(stock, "fp8")
    for recipe in peers.HUMMING_RECIPES:
        ours = quantized(stock, recipe)
        layers = {recipe: ours, "fp8": fp8}
        humming = peers.installed("humming") and peers.HummingExperts(ours, recipe)
        for tokens in TOKENS:
            inputs = routed_tokens(tokens, stock.config)
            expected = checked_result(ours, inputs[0])
            clocks: dict[str, Any] = {
                name: functools.partial(graph_us, layer, inputs, 5) for name, layer in layers.items()
            }
            for layout in peers.HUMMING_LAYOUTS if humming else ():
                prepare = functools.partial(humming.prepared, layout)
                clocks[layout] = peer_clock(f"humming's {layout} layer", prepare, inputs, expected)
            times = best_in_turns(clocks)
            mine, in_fp8, theirs = times.pop(recipe), times.pop("fp8"), min(times.values(), default=None)
            yield (
                {"recipe": recipe, "tokens": tokens, "layer": mine, "weights GB/s": weight_rate(ours, inputs, mine)}
                | {"fp8": in_fp8, "× fp8": in_fp8 / mine, "humming": theirs, "× humming": theirs and theirs / mine}
            )
