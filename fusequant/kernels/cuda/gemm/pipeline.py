"""What the tiled GEMMs share: the order of tiles, the ring of stages, and the warps that fill it.

Thread blocks are persistent. Producer warps fill the stages, each 128 of K deep: one with codes by TMA, which reads
zeros past a ragged edge, and one or two with scales by cp.async, which needs no padding between experts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilelang.language as T
import torch
from tilelang.layout import make_full_bank_swizzled_layout, make_half_bank_swizzled_layout, make_linear_layout

from fusequant.kernels.cuda.common import chunks
from fusequant.kernels.cuda.common.chunks import pinned
from fusequant.kernels.cuda.specs import GemmTiling

# Of cuTensorMapEncodeTiled: the data type; then no interleave, no swizzle, L2 promotion to 256 bytes, and zero fill.
_BYTES, _READ_AHEAD = 0, (0, 0, 3, 0)
HEADER = chunks.HEADER + "".join(
    Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("fragments.cuh", "decoding.cuh")
)
BLOCK = 128
_BAND = 8  # token tiles that run together, and so share a weight tile through L2
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # of a producer and of a consumer, by the number of consumers


@dataclass
class Work:
    matrix: Any
    weight_row: Any
    out_column: Any
    first_token: Any
    token_count: Any
    token_tile: Any
    out_row: Any
    first_k: Any
    k_count: Any


@T.macro
def divide(a: Any, b: Any) -> tuple[Any, Any]:
    quotient = pinned(T.truncdiv(a, b))
    return quotient, pinned(a - quotient * b)


@dataclass
class Schedule:
    """Numbers the output tiles. Producer and consumers each walk the same list.

    With `splits`, K is cut into that many parts, whose products lie one below the other in `out`.
    """

    tiling: GemmTiling
    tiles: Any
    tokens: Any
    outputs: Any
    parts: Any
    k_blocks: Any
    splits: Any = None

    @property
    def per_part(self) -> Any:
        return T.ceildiv(self.outputs, self.tiling.weight_rows)

    @T.inline
    def token_tiles(self) -> Any:
        count = T.ceildiv(self.tokens, self.tiling.tokens) if self.tiles is None else self.tiles[0, 0]
        return count if self.splits is None else count * self.splits

    @T.inline
    def work(self, index: Any, token_tiles: Any) -> Work:
        per_band = self.per_part * self.parts * _BAND
        band, within = divide(index, per_band)
        weight_tile, in_band = divide(within, T.min(token_tiles - band * _BAND, _BAND))
        part, in_part = divide(weight_tile, self.per_part)
        weight_row = in_part * self.tiling.weight_rows
        if self.splits is None:
            token_tile, split, first_k, k_count = band * _BAND + in_band, 0, 0, self.k_blocks
        else:
            token_tile, split = divide(band * _BAND + in_band, self.splits)
            first_k = pinned(T.truncdiv(split * self.k_blocks, self.splits))
            k_count = pinned(T.truncdiv((split + 1) * self.k_blocks, self.splits) - first_k)
        if self.tiles is None:
            expert, first = 0, token_tile * self.tiling.tokens
            count = T.min(self.tokens - first, self.tiling.tokens)
        else:
            expert, first = self.tiles[1 + token_tile, 0], self.tiles[1 + token_tile, 1]
            count = self.tiles[1 + token_tile, 2]
        matrix, out_row = expert * self.parts + part, split * self.tokens + first
        return Work(matrix, weight_row, part * self.outputs, first, count, token_tile, out_row, first_k, k_count)


class Stages:
    """The barriers of a ring of stages, and this thread's place in it. A stage is free once its `readers` arrive.

    Its writers are the codes' warp, and each lane of the `scale_warps`.
    """

    def __init__(self, stages: int, readers: int, scale_warps: int = 1) -> None:
        self.stages, self.scale_warps = stages, scale_warps
        self.full = T.alloc_barrier([1 + 32 * scale_warps] * stages)
        self.empty = T.alloc_barrier([readers] * stages)
        self.place = T.alloc_local((2,), T.int32)  # stage, phase

    @T.inline
    def start(self) -> None:
        self.place[0] = 0
        self.place[1] = 0

    @T.inline
    def claim(self) -> Any:
        stage = self.place[0]
        T.assume(stage >= 0 and stage < self.stages)
        T.mbarrier_wait_parity(self.empty[stage], self.place[1] ^ 1)
        return stage

    @T.inline
    def await_filled(self) -> Any:
        stage = self.place[0]
        T.mbarrier_wait_parity(self.full[stage], self.place[1])
        return stage

    @T.inline
    def advance(self) -> None:
        self.place[0] += 1
        if self.place[0] == self.stages:
            self.place[0] = 0
            self.place[1] ^= 1


def _swizzled(tile: Any, row_bytes: int) -> Any:
    return (make_full_bank_swizzled_layout if row_bytes == 128 else make_half_bank_swizzled_layout)(tile)


class Ring(Stages):
    """The stages in shared memory.

    Tokens lie in swizzled panels, as the matrix units read them: a stage has one, or two for 16-bit values. Weights are
    swizzled too, unless threads read them to decode them.
    """

    def __init__(
        self,
        tiling: GemmTiling,
        w_dtype: torch.dtype,
        x_dtype: torch.dtype,
        with_scales: bool,
        swizzled_w: bool,
        scale_warps: int = 1,
    ) -> None:
        super().__init__(tiling.stages, 128 * tiling.consumers, scale_warps)
        self.tiling, self.panels, self.swizzled_w = tiling, x_dtype.itemsize, swizzled_w
        self.w_bytes, x_bytes = (BLOCK // 2 if dtype == torch.int8 else BLOCK for dtype in (w_dtype, x_dtype))
        self.x_columns = x_bytes // x_dtype.itemsize
        self.w = T.alloc_shared((self.stages, tiling.weight_rows, self.w_bytes), T.dtype(w_dtype))
        self.x = T.alloc_shared((self.stages * self.panels, tiling.tokens, self.x_columns), T.dtype(x_dtype))
        # For tokens, then for consumers' weights.
        self.scales = T.alloc_shared((self.stages, tiling.tokens + 4), T.float32) if with_scales else None
        if tiling.wgmma:
            self.w_descriptor, self.x_descriptor = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
        w_layout = _swizzled(self.w, self.w_bytes) if swizzled_w else make_linear_layout(self.w)
        T.annotate_layout({self.w: w_layout, self.x: _swizzled(self.x, x_bytes)})

    @T.inline
    def describe(self) -> None:
        """128-byte swizzle, with groups of eight rows 64 × 16 bytes apart."""
        if self.tiling.wgmma:
            if self.swizzled_w:
                T.initialize_wgmma_descriptor(self.w_descriptor, T.address_of(self.w[0, 0, 0]), 1, 1, 64)
            T.initialize_wgmma_descriptor(self.x_descriptor, T.address_of(self.x[0, 0, 0]), 1, 1, 64)


@T.macro
def arrive_once(barriers: Any, stage: Any) -> None:
    """One arrival for the whole warp."""
    T.sync_warp()
    if T.get_thread_binding() % 32 == 0:
        T.mbarrier_arrive(barriers[stage])


@T.macro
def _copy_reading_ahead(ring: Ring, work: Work, w: Any, stage: Any, byte: Any) -> None:
    """Like `T.tma_copy` of unswizzled weights, but L2 fetches 256 bytes of a row at a time. That has no such option."""
    matrices, rows, row_bytes = w.shape
    strides = 1, T.int64(row_bytes), T.int64(rows) * T.int64(row_bytes)
    box, steps = (ring.w_bytes, ring.tiling.weight_rows, 1), (1, 1, 1)
    if T.shuffle_elect(32):
        T.mbarrier_expect_tx(ring.full[stage], ring.tiling.weight_rows * ring.w_bytes)
        T.tma_load(
            T.create_tma_descriptor(_BYTES, 3, w.data, row_bytes, rows, matrices, *strides, *box, *steps, *_READ_AHEAD),
            ring.full[stage], T.address_of(ring.w[stage, 0, 0]), byte, work.weight_row, work.matrix, 0,
        )  # fmt: skip


@T.macro
def produce_codes(ring: Ring, work: Work, x: Any, w: Any, read_ahead: bool = False, gated: bool = False) -> None:
    """When `gated`, a stage holds rows of `work.matrix`'s gate, and below them the same rows of its up.

    Without an `x`, other warps bring the tokens.
    """
    half = ring.tiling.weight_rows // 2
    row, token, tiling = work.weight_row, work.first_token, ring.tiling
    for k in T.unroll(work.k_count, unroll_factor=1):
        stage, byte = ring.claim(), (work.first_k + k) * ring.w_bytes
        if read_ahead:
            _copy_reading_ahead(ring, work, w, stage, byte)
        elif gated:
            for part in T.unroll(2, explicit=True):
                T.tma_copy(
                    w[2 * work.matrix + part, row : row + half, byte : byte + ring.w_bytes],
                    ring.w[stage, part * half : (part + 1) * half, :],
                    barrier=ring.full[stage],
                )
        else:
            T.tma_copy(
                w[work.matrix, row : row + tiling.weight_rows, byte : byte + ring.w_bytes],
                ring.w[stage, :, :],
                barrier=ring.full[stage],
            )
        if x is not None:
            for panel in T.unroll(ring.panels, explicit=True):
                column = ((work.first_k + k) * ring.panels + panel) * ring.x_columns
                T.tma_copy(
                    x[token : token + tiling.tokens, column : column + ring.x_columns],
                    ring.x[stage * ring.panels + panel, :, :],
                    barrier=ring.full[stage],
                )
        arrive_once(ring.full, stage)
        ring.advance()


def copy_word(to: Any, source: Any) -> Any:
    return T.call_extern("handle", "tl::cp_async_gs<4>", T.address_of(to), T.address_of(source))


def _scale_slot(tiling: GemmTiling, token: Any) -> Any:
    """Where a token's scale lies in its stage: the scales that one consumer thread needs are adjacent, in fours."""
    return token if tiling.tokens == 8 else token // 16 * 16 + token % 8 // 2 * 4 + token % 16 // 8 * 2 + token % 2


@T.macro
def produce_scales(
    ring: Ring, work: Work, x_scale: Callable[[Any, Any], Any], copy_w_scales: Callable[[Any, Any], None]
) -> None:
    """`x_scale(row, k)` names a token's FP32 scale, and `copy_w_scales(stage, k)` starts the weights' copies."""
    lane, tiling = T.get_thread_binding() % 32, ring.tiling
    for k in T.unroll(work.k_count, unroll_factor=1):  # unrolled, its addresses overflow the producer's registers
        stage = ring.claim()
        for i in T.unroll(T.ceildiv(tiling.tokens, 32)):
            token = i * 32 + lane
            if token < tiling.tokens:
                row = pinned(work.first_token + T.min(token, work.token_count - 1))
                copy_word(ring.scales[stage, _scale_slot(tiling, token)], x_scale(row, work.first_k + k))
        copy_w_scales(stage, work.first_k + k)
        T.cp_async_barrier_noinc(ring.full[stage])
        ring.advance()


@T.macro
def _first_to_hold(counts: tuple[int, ...], tokens: Any, multiply: Callable[[int], None]) -> None:
    if len(counts) == 1:  # noqa: SIM114 (only this is known while tracing)
        multiply(counts[0])
    elif tokens <= counts[0]:
        multiply(counts[0])
    else:
        _first_to_hold(counts[1:], tokens, multiply)


@T.macro
def narrowed(tiling: GemmTiling, work: Work, multiply: Callable[[int], None]) -> None:
    """Calls `multiply` with the least of the tiling's token counts that holds this tile's. Each gets its own code."""
    if len(tiling.narrower) > 0:
        # Read through a shuffle, the compiler knows that a warp agrees on it.
        _first_to_hold((*tiling.narrower, tiling.tokens), pinned(T.shfl_sync(work.token_count, 0)), multiply)
    else:
        multiply(tiling.tokens)


@T.macro
def run(
    ring: Any,
    schedule: Schedule,
    blocks: Any,
    first_producer: Callable[[Work], None],
    second_producer: Callable[[Work], None],
    consumer: Callable[[Work, Any], None],
    header: str = HEADER,
    multiplier: Callable[[Work], None] | None = None,
) -> None:
    """A kernel's body. Each role is called for each of this thread block's tiles, a consumer with its own number.

    A `multiplier` gets a warp of its own, where products go to tensor memory and not to the consumers' registers.
    """
    tiling, thread, block = ring.tiling, T.get_thread_binding(), T.get_block_binding(0)
    trades_registers = (tiling.consumers == 2 or tiling.pieces > 1) and tiling.blocks_per_sm == 1
    T.import_source(header)
    T.annotate_min_blocks_per_sm(tiling.blocks_per_sm)
    ring.start()
    T.pdl_sync()
    T.pdl_trigger()
    token_tiles = schedule.token_tiles()
    rounds = pinned(T.truncdiv(token_tiles * schedule.per_part * schedule.parts - block + blocks - 1, blocks))

    if thread >= 128 * tiling.consumers:
        if trades_registers:
            T.dec_max_nreg(_REGISTERS[tiling.consumers][0])
        if thread < 128 * tiling.consumers + 32:
            for i in T.serial(rounds):
                first_producer(schedule.work(i * blocks + block, token_tiles))
        elif thread >= tiling.threads - 32 * ring.scale_warps:
            for i in T.serial(rounds):
                second_producer(schedule.work(i * blocks + block, token_tiles))
            T.ptx_commit_group()
            T.ptx_wait_group(0)
        elif multiplier is not None:
            if thread < 128 * tiling.consumers + 64:
                for i in T.serial(rounds):
                    multiplier(schedule.work(i * blocks + block, token_tiles))
    else:
        if trades_registers:
            T.inc_max_nreg(_REGISTERS[tiling.consumers][1])
        ring.describe()
        # Read through a shuffle, the compiler knows that a warp agrees on it.
        group = T.shfl_sync(thread // 128, 0) if tiling.consumers > 1 else 0
        for i in T.serial(rounds):
            consumer(schedule.work(i * blocks + block, token_tiles), group)
