"""A mixture-of-experts block from `fq.nn`, which needs no transformers.

python examples/moe_block.py
"""

import torch
from torch import Tensor, nn

import fusequant as fq

EXPERTS, HIDDEN, WIDTH, TOP_K = 8, 256, 128, 2


class Block(nn.Module):
    def __init__(self, router: nn.Linear, gate_up: Tensor, down: Tensor, scheme: str) -> None:
        super().__init__()
        self.norm, self.router = nn.RMSNorm(HIDDEN), router
        self.experts = fq.nn.QuantExperts.from_weights(gate_up, down, scheme)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        weights, index = self.router(normed).softmax(-1).topk(TOP_K)
        return x + self.experts(normed, index, weights)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
router = nn.Linear(HIDDEN, EXPERTS, bias=False)
gate_up = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / HIDDEN**0.5
down = torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5
x = torch.randn(16, HIDDEN, dtype=torch.bfloat16, device=device)

with torch.no_grad():
    fp8, nvfp4 = (Block(router, gate_up, down, scheme).to(device, x.dtype)(x) for scheme in ("fp8", "nvfp4"))
print(f"NVFP4 differs from FP8 by {(nvfp4 - fp8).norm() / fp8.norm():.1%}")
