"""One DeepSeek-V3 expert layer (256 × 7168 × 2048, top 8) in fp8, against stock BF16 `grouped_mm`, in µs."""

from typing import Any

import torch
from torch import Tensor
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts

import fusequant as fq
from fusequant.bench.comparing import check_close
from fusequant.bench.timing import graph_us, wall_us
from fusequant.models.reports import tensor_bytes


def routed_tokens(tokens: int, config: Any) -> tuple[Tensor, Tensor, Tensor]:
    weights, indices = torch.rand(tokens, config.n_routed_experts, device="cuda").topk(config.num_experts_per_tok)
    return torch.randn(tokens, config.hidden_size, device="cuda", dtype=torch.bfloat16), indices, weights


def measure() -> list[dict[str, Any]]:
    config = DeepseekV3Config()
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        stock = DeepseekV3Experts(config).bfloat16()
    for parameter in stock.to_empty(device="cuda").parameters():
        parameter.normal_(0, 0.02)
    ours = fq.nn.QuantExperts.from_weights(stock.gate_up_proj, stock.down_proj)
    rows = []
    for tokens in (1, 16, 128, 4096):
        inputs = [routed_tokens(tokens, config) for _ in range(16 if tokens == 1 else 4)]
        with fq.set_backend("reference"):
            expected = ours(*inputs[0])
        check_close(f"the expert layer at {tokens} tokens", ours(*inputs[0]), expected, 0.01)
        check_close("the stock expert layer", stock(*inputs[0]), expected, 0.1)
        hit = sum(indices.unique().numel() for _, indices, _ in inputs) / len(inputs)
        row: dict[str, Any] = {"tokens": tokens}
        for mode, clock in (("eager", wall_us), ("graph", graph_us)):
            theirs, mine = clock(stock, inputs, 5), clock(ours, inputs, 5)
            row |= {f"stock {mode}": theirs, f"fp8 {mode}": mine, f"speed-up {mode}": theirs / mine}
        rows.append(row | {"weights GB/s": tensor_bytes(ours) * hit / config.n_routed_experts / row["fp8 graph"] / 1e3})
    return rows
