"""The compile-time choices of the kernels. Sizes and strides are never among them."""

from typing import NamedTuple

import torch

from fusequant.kernels.formats import FP8_CHANNEL, INT8, MXFP4, MXFP8, NVFP4, Format
from fusequant.kernels.steps import Routing

WHOLE_ROW = 0  # as a block's width: one scale for a row of any length
MAX_EXPERTS = 1024  # routes are sorted by one thread block, with a thread for each expert
MOST_GROUPED_ROUTES = 64  # that a GEMV without a ring can choose, or among which it finds those to one expert
EXPERTS_A_BLOCK = 4  # whose logits one thread block of the norm finds
MOST_SPLITS = 64  # into which attention cuts a sequence
# What the GEMMs can decode, as decoding.cuh and float_scaled.cuh name it.
WEIGHT_NAMES = {NVFP4: "nvfp4", MXFP4: "mxfp4", MXFP8: "mxfp8", FP8_CHANNEL: "e4m3_rows", INT8: "int8_rows"} | {
    Format(element, (1, group), scale): f"{element}_{kind}"
    for element in ("int4", "uint4")
    for group in (32, 64, 128)
    for scale, kind in (("bf16", "bf16"), ("fp16", "f16"))
}


class Tiling(NamedTuple):
    """How a thread block covers a matrix.

    Each thread holds `depth` chunks of `chunk` consecutive values. `lanes` threads lie side by side and the rest
    lie below them. A thread's chunks are stacked down the rows, or, with `one_row`, laid along the block's only row.
    """

    chunk: int
    lanes: int
    threads: int
    depth: int = 1
    one_row: bool = False

    @property
    def rows(self) -> int:
        return 1 if self.one_row else self.threads // self.lanes * self.depth

    @property
    def columns(self) -> int:
        return self.lanes * self.chunk * (self.depth if self.one_row else 1)


class Operand(NamedTuple):
    """A matrix argument: plain values, or codes with their format and the dtype of their scales."""

    dtype: torch.dtype
    format: Format | None = None
    sf_dtype: torch.dtype = torch.float32


class NormCast(NamedTuple):
    format: Format
    with_input_scales: bool


class SwiGLUParts(NamedTuple):
    clamp: bool = False
    weighted: bool = False
    padded: bool = False
    counted: bool = False


class GemmTiling(NamedTuple):
    """`consumers` warpgroups each multiply `slabs` times 64 weight rows by `tokens` tokens.

    Shared memory holds `stages` steps of 128 along K, and a consumer starts `in_flight` of them before it waits.
    Without `wgmma`, which only Hopper has, each warp multiplies on its own. With `pieces`, a WGMMA takes at most that
    part of the tokens, and `in_flight` counts those. A tile that fits a `narrower` count multiplies only so many.
    """

    tokens: int
    consumers: int
    slabs: int
    stages: int = 0
    blocks_per_sm: int = 1
    in_flight: int = 1
    wgmma: bool = True
    pieces: int = 1
    narrower: tuple[int, ...] = ()

    @property
    def piece_tokens(self) -> int:
        return self.tokens // self.pieces

    @property
    def weight_rows(self) -> int:
        return 64 * self.consumers * self.slabs

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)


class SkinnyTiling(NamedTuple):
    """A warp multiplies `slabs` times 16 weight rows by `tokens` tokens, `depth` steps of 128 along K at a time.

    A thread block has `k_warps` by `row_warps` warps.
    """

    tokens: int
    slabs: int
    k_warps: int
    row_warps: int
    depth: int
    blocks_per_sm: int

    @property
    def weight_rows(self) -> int:
        return 16 * self.slabs * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.k_warps * self.row_warps


class Product(NamedTuple):
    """A GEMM over block-scaled weights. `operand` is the dtype of its tokens, and `dtype` the result's."""

    weights: Format
    operand: torch.dtype
    dtype: torch.dtype
    grouped: bool = False
    with_bias: bool = False
    with_row_scales: bool = False


class Epilogue(NamedTuple):
    source: torch.dtype
    dtype: torch.dtype
    aligned: bool
    with_bias: bool
    scaled: bool = False
    grouped: bool = False


class GemvPart(NamedTuple):
    weights: Format
    activations: Format | None
    width: int
    with_bias: bool = False
    routed: bool = False
    with_input_scales: bool = False
    with_next: bool = False

    @property
    def is_decoded(self) -> bool:
        """To 16 bits. Otherwise both sides are E4M3, or both INT8."""
        return self.weights in WEIGHT_NAMES and not (self.weights.is_per_row and self.activations)


class GemvTiling(NamedTuple):
    """A warp multiplies `slabs` times 16 weight rows by up to `slots` tokens, `depth` times 128 of K at once."""

    warps: int
    slabs: int
    depth: int
    slots: int
    blocks_per_sm: int

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def shared_bytes(self) -> int:
        """Of `Shared` in gemv.cuh."""
        return 4 * (self.slots * (116 * self.warps + 32) + MOST_GROUPED_ROUTES)


class RingTiling(NamedTuple):
    """`warps` split K, for up to `slots` tokens at a time. Three more warps copy the weights and add up."""

    warps: int
    slots: int
    shared_bytes: int
    blocks_per_sm: int = 1

    @property
    def threads(self) -> int:
        return 32 * (self.warps + 3)


class Scoring(NamedTuple):
    routing: Routing
    experts: int
    with_bias: bool


class Gemv(NamedTuple):
    """Products of `source` tokens in a `dtype` model. `routes` names a `Routing` in gemv.cuh."""

    parts: tuple[GemvPart, ...]
    source: torch.dtype
    dtype: torch.dtype
    gated: bool
    tiling: GemvTiling | RingTiling
    routes: str = "dense"
    index_dtype: torch.dtype = torch.int64
    scoring: Scoring | None = None
    with_norm: bool = False
    by_eights: bool = False  # dense tokens, of which there may then be more than slots
