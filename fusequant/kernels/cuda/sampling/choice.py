"""The sampler's two kernels. Many blocks turn a row's logits into keys, and then one block chooses among them."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import HEADER, extern, extern_value, matrix, pinned, vector
from fusequant.kernels.cuda.common.scalars import SCALARS_HEADER, header_of, kind, start

_HEADER = HEADER + SCALARS_HEADER + header_of(__file__)


def rank_logits(dtype: torch.dtype) -> Any:
    @T.prim_func
    def rank_logits(
        logits: matrix("logits", dtype),
        seen: matrix("seen", torch.uint8),
        settings: vector("settings", torch.float32),
        keys: matrix("keys", torch.uint32),
        peaks: matrix("peaks", torch.uint32),
        penalizes: T.int32,
    ) -> None:
        at = T.address_of
        with T.Kernel(peaks.shape[0], T.ceildiv(peaks.shape[1], 8), threads=256) as (row, _):
            start(_HEADER)
            extern(
                f"rank_logits<{kind(dtype)}>", at(logits[row, 0]), at(seen[row * penalizes, 0]), penalizes,
                at(settings[0]), logits.shape[1], at(keys[row, 0]), at(peaks[row, 0]),
            )  # fmt: skip

    return rank_logits


def choose_tokens(warps: int) -> Any:
    """The other arguments are `Sampler`'s."""

    @T.prim_func
    def choose_tokens(
        keys: matrix("keys", torch.uint32),
        peaks: matrix("peaks", torch.uint32),
        noise: matrix("noise", torch.float32),
        settings: vector("settings", torch.float32),
        seen: matrix("seen", torch.uint8),
        is_end: vector("is_end", torch.uint8),
        padding: vector("padding", torch.int64),
        report: matrix("report", torch.int64),
        top_k: T.int32,
        samples: T.int32,
        penalizes: T.int32,
        pads: T.int32,
    ) -> None:
        at = T.address_of
        with T.Kernel(peaks.shape[0], threads=32 * warps) as row:
            shared = T.alloc_shared((128,), T.uint64)
            start(_HEADER)
            winner = pinned(
                extern_value(
                    "int32", f"choose_token<{warps}>", at(shared[0]), at(keys[row, 0]), at(peaks[row, 0]),
                    peaks.shape[1], at(noise[row * samples, 0]), samples, at(settings[0]), top_k,
                )
            )  # fmt: skip
            if T.get_thread_binding() == 0:
                chosen = pinned(T.max(winner, 0))
                report[0, row] = T.if_then_else(T.And(pads != 0, report[1, row] == 0), padding[row], T.int64(chosen))
                report[2, row] = T.int64(winner < 0)
                if is_end[chosen] != 0:
                    report[1, row] = 0
                if penalizes != 0:
                    seen[row, chosen] = 1

    return choose_tokens
