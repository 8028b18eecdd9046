"""The weights of a hyper-connection. A thread holds one token's, through all rounds of Sinkhorn's normalization."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import begin, matrix, vector
from fusequant.kernels.steps import Sinkhorn

_THREADS = 32


def weigh_streams(sinkhorn: Sinkhorn) -> Any:
    count, eps = sinkhorn.streams, sinkhorn.eps

    @T.macro
    def normalize(mix: Any, line_step: int, step: int, offset: float) -> None:
        total = T.alloc_local((1,), T.float32)
        for line in T.unroll(count):
            total[0] = 0.0
            for i in T.unroll(count):
                total[0] += mix[line * line_step + i * step]
            total[0] = 1 / (total[0] + offset)
            for i in T.unroll(count):
                mix[line * line_step + i * step] *= total[0]

    @T.prim_func
    def weigh_streams(
        logits: matrix("logits", torch.float32),
        bias: vector("bias", torch.float32),
        scales: vector("scales", torch.float32),
        out: matrix("out", torch.float32),
    ) -> None:
        with T.Kernel(T.ceildiv(logits.shape[0], _THREADS), threads=_THREADS) as block:
            token = block * _THREADS + T.get_thread_binding()
            mix, largest = T.alloc_local((count * count,), T.float32), T.alloc_local((1,), T.float32)
            begin()
            if token < logits.shape[0]:
                for i in T.unroll(count * count):
                    mix[i] = logits[token, 2 * count + i] * scales[2] + bias[2 * count + i]
                for i in T.unroll(count):
                    out[token, i] = 1 / (1 + T.exp(-(logits[token, i] * scales[0] + bias[i]))) + eps
                    out[token, count + i] = 2 / (1 + T.exp(-(logits[token, count + i] * scales[1] + bias[count + i])))
                for row in T.unroll(count):
                    largest[0] = mix[row * count]
                    for i in T.unroll(count):
                        largest[0] = T.max(largest[0], mix[row * count + i])
                    for i in T.unroll(count):
                        mix[row * count + i] = T.exp(mix[row * count + i] - largest[0])
                normalize(mix, count, 1, 0.0)
                for i in T.unroll(count * count):
                    mix[i] += eps
                normalize(mix, 1, count, eps)
                for _ in T.unroll(sinkhorn.rounds - 1, unroll_factor=1):
                    normalize(mix, count, 1, eps)
                    normalize(mix, 1, count, eps)
                for i in T.unroll(count * count):
                    out[token, 2 * count + i] = mix[i]

    return weigh_streams
