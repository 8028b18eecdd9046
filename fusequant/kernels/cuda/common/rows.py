"""Small pieces that the steps share."""

from typing import Any

import tilelang.language as T

from fusequant.kernels.cuda.common.chunks import Chunks


def keep_shared_buffers_apart() -> None:
    """TileLang would let one take another's place, while a slower warp still uses the first."""
    T.annotate_pass_configs({"tl.disable_shared_memory_reuse": True})


@T.macro
def round_to(scratch: Chunks, values: Any) -> None:
    scratch.pack(0, values)
    scratch.unpack(0, values)


@T.macro
def normalize(scratch: Chunks, values: Any, inverse_rms: Any, weights: Any) -> None:
    """With the unfused module's two roundings."""
    for i in T.unroll(scratch.size):
        values[i] *= inverse_rms
    round_to(scratch, values)
    for i in T.unroll(scratch.size):
        values[i] *= weights[i]
    round_to(scratch, values)
