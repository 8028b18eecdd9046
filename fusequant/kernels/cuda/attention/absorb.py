"""Around attention: queries back through `kv_b_proj`, and results forward through it.

A thread decodes its weights once, before the wait, and keeps them in registers for all its tokens.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.attention import decode, rope
from fusequant.kernels.cuda.common import scaling
from fusequant.kernels.cuda.common.chunks import Chunks, extern, extern_value, held, matrix, pinned, vector
from fusequant.kernels.cuda.common.integers import IntegerChunks, codes_of
from fusequant.kernels.cuda.common.scalars import SCALARS_HEADER, header_of, kind
from fusequant.kernels.cuda.specs import Operand
from fusequant.kernels.formats import NVFP4, Format
from fusequant.kernels.steps import Rotary

HEADER = decode.HEADER + SCALARS_HEADER + header_of(__file__)
_CHUNK, _TOKENS = 8, 32


def _has_one_scale(fmt: Format | None) -> bool:
    """For a tile of 32 rows by 64 columns."""
    return fmt is not None and not fmt.is_int4 and fmt.block[0] % 32 == 0 and fmt.block[1] % 64 == 0


def terms_of(fmt: Format | None) -> int:
    """How many 16-bit terms hold a factored weight exactly."""
    return 1 if fmt is None or fmt.scale in ("e4m3", "e8m0", "pow2") or _has_one_scale(fmt) else 2


class Weights:
    """A thread's `lots` of `count` runs of eight weights. `values` holds one lot at a time.

    If they are `factored`, `values` lacks NVFP4's tensor scale or a tile's one scale, and `factor` gives that.
    """

    def __init__(
        self,
        operand: Operand,
        codes: Any,
        scales: Any,
        tensor_scale: Any,
        count: int,
        lots: int = 1,
        factored: bool = False,
    ) -> None:
        self.factored, self.has_one_scale = factored, factored and _has_one_scale(operand.format)
        self.operand, self.codes, self.scales, self.tensor_scale = operand, codes, scales, tensor_scale
        fmt, self.count, runs = operand.format, count, lots * count
        self.chunks = Chunks(operand.dtype, _CHUNK, True, runs) if fmt is None else codes_of(fmt, _CHUNK, runs)
        self.factors = T.alloc_local((runs,), T.float32)
        self.values, self.one = T.alloc_local((count, _CHUNK), T.float32), T.alloc_local((_CHUNK,), T.float32)

    @T.inline
    def load(self, d: Any, row: Any, column: Any, width: int, live: Any) -> None:
        self.chunks.load(d, self.codes, row, column, width, live)
        self.factors[d] = 1.0
        if self.operand.format is not None:
            if live and column < width:
                if self.operand.sf_dtype == torch.float8_e4m3fn:
                    byte = extern_value("int32", "load_byte", T.address_of(self.scales[row, column // 16]))
                    self.factors[d] = scaling.float_of(byte << 20) * 2.0**120  # a scale is never negative
                    if not self.factored:
                        self.factors[d] *= self.tensor_scale[0]
                elif isinstance(self.chunks, IntegerChunks):
                    self.factors[d] = self.chunks.load_scale(d, self.scales, row, column)
                else:
                    self.factors[d] = scaling.load_scale(self.scales, self.operand, row, column)

    @T.inline
    def decode(self, lot: Any = 0) -> None:
        for d in T.unroll(self.count):
            self.chunks.unpack(lot * self.count + d, self.one)
            for i in T.unroll(_CHUNK):
                if self.has_one_scale:
                    self.values[d, i] = self.one[i]
                else:
                    self.values[d, i] = self.one[i] * self.factors[lot * self.count + d]

    def factor(self, d: int) -> Any:
        if self.has_one_scale:
            return self.factors[d]
        return self.tensor_scale[0] if self.factored and self.operand.format == NVFP4 else T.float32(1)


@T.macro
def _absorb(
    weights: Weights, queries: Any, out: Any, rows_a_head: Any, key_width: int, rotated: int, rank: int
) -> None:
    """A thread block has 64 columns of one head."""
    (part, head, group), thread, at = T.get_block_bindings(), T.get_thread_binding(), T.address_of
    shared, first = T.alloc_shared((128 * 68,), T.float32), pinned(group * _TOKENS)
    for d in T.unroll(weights.count):
        row, column = d // 4 * 128 + thread // 32 * 16 + thread % 4 * 4 + d % 4, part * 64 + thread % 32 // 4 * 8
        weights.load(d, pinned(head * rows_a_head + row), column, rank, row < key_width)
    weights.decode()
    extern(
        f"multiply_head<{kind(out.dtype.as_torch())}, true, {weights.count // 4}, {key_width}>",
        at(shared[0]), held(weights.values), at(queries[first, head * (key_width + rotated)]), queries.strides[0],
        out.shape[0] - first, at(out[first, head * (rank + rotated) + part * 64]), out.strides[0], rank - part * 64,
    )  # fmt: skip


def absorb_queries(dtype: torch.dtype, weight: Operand, key_width: int, rotated: int, rank: int) -> Any:
    """One more thread block for each head copies its rotated values."""

    @T.prim_func
    def absorb_queries(
        queries: matrix("queries", dtype),
        codes: matrix("codes", weight.dtype),
        scales: matrix("scales", weight.sf_dtype),
        tensor_scale: vector("tensor_scale", torch.float32),
        out: matrix("out", dtype),
        heads: T.int32,
        rows_a_head: T.int32,
    ) -> None:
        with T.Kernel(-(-rank // 64) + 1, heads, T.ceildiv(out.shape[0], _TOKENS), threads=256) as (part, head, group):
            T.import_source(HEADER)
            thread, tail = T.get_thread_binding(), Chunks(dtype, _CHUNK, True)
            T.pdl_trigger()
            if part * 64 < rank:
                weights = Weights(weight, codes, scales, tensor_scale, -(-key_width // 128) * 4)
                _absorb(weights, queries, out, rows_a_head, key_width, rotated, rank)
            else:
                T.pdl_sync()
                for j in T.unroll(-(-rotated // 64)):
                    token, left = group * _TOKENS + thread // 8, j * 64 + thread % 8 * 8
                    is_real = T.And(token < out.shape[0], left < rotated)
                    source, target = head * (key_width + rotated) + key_width, head * (rank + rotated) + rank
                    tail.load(0, queries, token, source + left, queries.shape[1], is_real)
                    tail.store(0, out, token, target + left, out.shape[1], is_real)

    return absorb_queries


def rope_and_absorb(dtype: torch.dtype, rotary: Rotary, with_input_scale: bool, weight: Operand) -> Any:
    """`rope_and_store` too, since neither needs the other's result.

    One more thread block for each head rotates its queries, and a last one makes some tokens' rows of the cache.
    """
    key_width, rank, half = rotary.query.rotated_from, rotary.key.normed, rotary.rotated // 2
    parts, depth = -(-rank // 64), -(-half // 8)

    @T.prim_func
    def rope_and_absorb(
        q: matrix("q", dtype),
        k: matrix("k", dtype),
        k_norm: vector("k_norm", dtype),
        input_scale: vector("input_scale", torch.float32),
        positions: vector("positions", torch.int32),
        cos_sin_cache: matrix("cos_sin_cache", torch.float32),
        slot_mapping: vector("slot_mapping", torch.int32),
        cache: matrix("cache", dtype),
        codes: matrix("codes", weight.dtype),
        scales: matrix("scales", weight.sf_dtype),
        tensor_scale: vector("tensor_scale", torch.float32),
        out: matrix("out", dtype),
        rows_a_head: T.int32,
        eps: T.float32,
    ) -> None:
        tokens, heads = out.shape[0], q.shape[1] // rotary.query.width
        with T.Kernel(parts + 2, heads, T.ceildiv(tokens, _TOKENS), threads=256) as (part, head, group):
            T.import_source(HEADER)
            thread, first = T.get_thread_binding(), pinned(group * _TOKENS)
            T.pdl_trigger()
            if part < parts:
                weights = Weights(weight, codes, scales, tensor_scale, -(-key_width // 128) * 4)
                _absorb(weights, q, out, rows_a_head, key_width, rotary.rotated, rank)
            elif part == parts:
                token, pairs = pinned(T.min(first + thread // 8, tokens - 1)), T.alloc_local((depth, 4), T.float32)
                position, source = pinned(positions[token]), pinned(head * rotary.query.width + key_width)
                T.pdl_sync()
                for d in T.unroll(depth):
                    for i in T.unroll(2):
                        pair = T.min(d * 8 + thread % 8, half - 1)
                        pairs[d, i] = q[token, source + rope.read_from(rotary, pair, i)]
                        pairs[d, 2 + i] = cos_sin_cache[position, i * half + pair]
                for d in T.unroll(depth):
                    if first + thread // 8 < tokens and d * 8 + thread % 8 < half:
                        for i in T.unroll(2):
                            column = head * rotary.key.width + rank + rope.written_to(rotary, d * 8 + thread % 8, i)
                            out[token, column] = pairs[d, i] * pairs[d, 2] + pairs[d, 1 - i] * pairs[d, 3] * (2 * i - 1)
            else:
                key, scratch = rope.Row(dtype, rotary.key), T.alloc_shared((8, rotary.rotated), T.float32)
                key.load_norm(k_norm)
                own = pinned(first + thread // 32 * heads + head)
                for turn in T.serial(T.ceildiv(T.min(first + _TOKENS, tokens) - own, 8 * heads)):
                    token = pinned(own + turn * 8 * heads)
                    slot, position = pinned(slot_mapping[token]), pinned(positions[token])
                    T.pdl_sync()
                    key.load(k, token, 0)
                    key.prepare(rotary, eps, scratch, cos_sin_cache, position)
                    key.cast(rotary.cast, input_scale if with_input_scale else None)
                    key.store(cache, slot, 0, rotary.key.width)

    return rope_and_absorb


def expand_latents(dtype: torch.dtype, weight: Operand, rank: int, width: int) -> Any:
    """A thread block has 16 of one head's `width` value rows, which are its last."""
    at = T.address_of

    @T.prim_func
    def expand_latents(
        latents: matrix("latents", dtype),
        codes: matrix("codes", weight.dtype),
        scales: matrix("scales", weight.sf_dtype),
        tensor_scale: vector("tensor_scale", torch.float32),
        out: matrix("out", dtype),
        heads: T.int32,
        rows_a_head: T.int32,
    ) -> None:
        tokens = out.shape[0]
        with T.Kernel(-(-width // 16), heads, T.ceildiv(tokens, _TOKENS), threads=256) as (part, head, group):
            T.import_source(HEADER)
            thread, weights = T.get_thread_binding(), Weights(weight, codes, scales, tensor_scale, 4)
            shared, first = T.alloc_shared((128 * 20,), T.float32), pinned(group * _TOKENS)
            T.pdl_trigger()
            for d in T.unroll(4):
                row, column = part * 16 + d % 2 * 8 + thread % 32 // 4, thread // 32 * 64 + d // 2 * 32 + thread % 4 * 8
                weights.load(d, pinned((head + 1) * rows_a_head - width + row), column, rank, row < width)
            weights.decode()
            extern(
                f"multiply_head<{kind(dtype)}, false, 1, {rank}>", at(shared[0]), held(weights.values),
                at(latents[first, head * rank]), latents.strides[0], tokens - first,
                at(out[first, head * width + part * 16]), out.strides[0], width - part * 16,
            )  # fmt: skip
            T.pdl_sync()  # as in `split_kv_attention`

    return expand_latents
