"""One DeepSeek-V3 expert layer (256 × 7168 × 2048, top 8) in fp8, against stock BF16 and DeepGEMM, in µs."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts

import fusequant as fq
from fusequant.bench import peers
from fusequant.bench.compare import check_close
from fusequant.bench.timing import best_in_turns, graph_us, wall_us
from fusequant.models.reports import tensor_bytes

TOKENS, _MOST_TOKENS, EXPERTS = (1, 16, 128, 4096), 32768, 256
CHARTED = {"speed-up graph": "fp8 experts / stock BF16", "× DeepGEMM": "fp8 experts / DeepGEMM"}
Routed = tuple[Tensor, Tensor, Tensor]


def routed_tokens(tokens: int, config: Any) -> list[Routed]:
    def one() -> Routed:
        scores = torch.rand(tokens, EXPERTS, device="cuda")
        weights, indices = scores.topk(config.num_experts_per_tok)
        return torch.randn(tokens, config.hidden_size, device="cuda", dtype=torch.bfloat16), indices, weights

    return [one() for _ in range(16 if tokens == 1 else 4 if tokens < TOKENS[-1] else 2 if tokens in TOKENS else 1)]


def stock_layer(experts: int = EXPERTS) -> Any:
    config = DeepseekV3Config(n_routed_experts=experts)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        stock = DeepseekV3Experts(config).bfloat16()
    for parameter in stock.to_empty(device="cuda").parameters():
        parameter.normal_(0, 0.02)
    return stock


def checked_result(layer: fq.nn.QuantExperts, routed: Routed) -> Tensor:
    with fq.set_backend("reference"):  # in parts, since it holds every route's row in FP32
        expected = torch.cat([layer(*part) for part in zip(*(each.split(TOKENS[-1]) for each in routed), strict=True)])
    check_close(f"the {layer.scheme} expert layer at {len(expected)} tokens", layer(*routed), expected, 0.01)
    return expected


def peer_clock(name: str, calls: Sequence[peers.Prepared], expected: Tensor) -> Callable[[], float]:
    check_close(name, calls[0](), expected, 0.03)
    return functools.partial(graph_us, operator.call, [(call,) for call in calls], 5)


def weight_rate(layer: fq.nn.QuantExperts, inputs: Sequence[Routed], microseconds: float) -> float:
    """Of the experts that were hit, in GB/s."""
    hit = sum(indices.unique().numel() for _, indices, _ in inputs) / len(inputs)
    return tensor_bytes(layer) * hit / layer.num_experts / microseconds / 1e3


def _beside_stock(stock: Any, ours: fq.nn.QuantExperts, inputs: Sequence[Routed]) -> dict[str, float | None]:
    row: dict[str, float | None] = {}
    for mode, clock in (("eager", wall_us), ("graph", graph_us)):
        theirs, mine = stock and clock(stock, inputs, 5), clock(ours, inputs, 5)
        row |= {f"stock {mode}": theirs, f"fp8 {mode}": mine, f"speed-up {mode}": theirs and theirs / mine}
    return row | {"weights GB/s": weight_rate(ours, inputs, mine)}


def _beside_deep_gemm(ours: fq.nn.QuantExperts, inputs: Sequence[Routed], expected: Tensor) -> dict[str, float | None]:
    """Its contiguous layout pads each expert to 128 rows, so it is meant for many tokens."""
    if len(expected) < TOKENS[-1] or not (peers.installed("deep_gemm") and peers.installed("tile_kernels")):
        return {"DeepGEMM": None, "× DeepGEMM": None}
    peer = peer_clock("DeepGEMM", [peers.deep_gemm_experts(ours, *each) for each in inputs], expected)
    times = best_in_turns({"ours": functools.partial(graph_us, ours, inputs, 5), "theirs": peer})
    return {"DeepGEMM": times["theirs"], "× DeepGEMM": times["theirs"] / times["ours"]}


def measure() -> Iterator[dict[str, Any]]:
    stock = stock_layer()
    ours, config = fq.nn.QuantExperts.from_weights(stock.gate_up_proj, stock.down_proj), stock.config
    for tokens in (*TOKENS, _MOST_TOKENS):
        if tokens == _MOST_TOKENS:
            stock = None  # it would need 25 GB beside its 23 GB of weights
        inputs = routed_tokens(tokens, config)
        expected = checked_result(ours, inputs[0])
        if stock:
            check_close("the stock expert layer", stock(*inputs[0]), expected, 0.1)
        yield {"tokens": tokens} | _beside_stock(stock, ours, inputs) | _beside_deep_gemm(ours, inputs, expected)
