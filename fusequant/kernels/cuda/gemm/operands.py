"""A consumer's steps from packed weights in a stage to a product with them in registers."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fusequant.kernels.cuda.common.chunks import extern, held
from fusequant.kernels.cuda.gemm.pipeline import Ring
from fusequant.kernels.cuda.gemm.weights import Weights


@T.macro
def load_rows(ring: Ring, weights: Weights, stage: Any, row_of: Callable[[Any], Any], rows: Any) -> None:
    """`row_of(r)` is this thread's first or second row of the stage."""
    lane, size = T.get_thread_binding() % 32, 4 * weights.words
    for r in T.unroll(2):
        row = row_of(r)
        extern(f"load<{size}>", held(rows, r, 0), T.address_of(ring.w[stage, row, lane % 4 * size]))


@T.macro
def start_wgmma(ring: Ring, kind: str, a: Any, at: Any, panel: Any, to: Any, slab: Any) -> None:
    """to[slab] gains the product of a[at] and as many of a panel's tokens as it has room for."""
    name, tokens, totals = {"bf16": "bf16", "f16": "fp16"}[kind], ring.tiling.tokens, int(to.shape[1])
    T.warpgroup_fence_operand(a, at * 16, 16)
    T.warpgroup_arrive()
    for step in T.unroll(4):
        # Descriptors count in units of 16 bytes.
        T.ptx_wgmma_rs(
            "float32", f"m64n{2 * totals}k16", True, name, name, "fp32",
            a.data, at * 16 + step * 4, ring.x_descriptor.data, panel * tokens * 8 + step * 2,
            to.data, slab * totals, 1, 1, 1,
        )  # fmt: skip
    T.warpgroup_commit_batch()
