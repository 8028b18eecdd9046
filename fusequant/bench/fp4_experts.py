"""The DeepSeek-V3 expert layer in FP4, against our fp8 and the better of humming-kernels' two layouts, in µs."""

import functools
from typing import Any

import fusequant as fq
from fusequant.bench import peers
from fusequant.bench.experts import TOKENS, checked_result, peer_us, routed_tokens, stock_layer, weight_rate
from fusequant.bench.timing import graph_us

CHARTED = {"× humming": "FP4 experts / humming-kernels"}


def quantized(stock: Any, recipe: str) -> fq.nn.QuantExperts:
    """With one NVFP4 tensor scale for gate and up, which humming-kernels needs."""
    count, hidden, width = stock.down_proj.shape
    layer = fq.nn.QuantExperts(count, hidden, width, recipe, device="cuda")
    amax = max(abs(bound.item()) for bound in stock.gate_up_proj.aminmax())
    layer.gate_up.assign(stock.gate_up_proj.unflatten(1, (2, width)), "gate_up_proj", least_amax=amax)
    layer.down.assign(stock.down_proj, "down_proj")
    return layer


def measure() -> list[dict[str, Any]]:
    stock, rows = stock_layer(), []
    fp8 = quantized(stock, "fp8")
    for recipe in peers.HUMMING_RECIPES:
        ours = quantized(stock, recipe)
        humming = peers.installed("humming") and peers.HummingExperts(ours, recipe)
        for tokens in TOKENS:
            inputs = routed_tokens(tokens, stock.config)
            expected = checked_result(ours, inputs[0])
            mine, in_fp8 = (graph_us(layer, inputs, 5) for layer in (ours, fp8))
            theirs = humming and min(
                peer_us(f"humming's {layout} layer", functools.partial(humming.prepared, layout), inputs, expected)
                for layout in peers.HUMMING_LAYOUTS
            )
            rows.append(
                {"recipe": recipe, "tokens": tokens, "layer": mine, "weights GB/s": weight_rate(ours, inputs, mine)}
                | {"fp8": in_fp8, "× fp8": in_fp8 / mine, "humming": theirs, "× humming": theirs and theirs / mine}
            )
    return rows
