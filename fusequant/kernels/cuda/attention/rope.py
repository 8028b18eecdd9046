"""Norms of queries and keys, their rotation, and the cache write. A warp takes one head of one token."""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common import scaling
from fusequant.kernels.cuda.common.chunks import Chunks, begin, matrix, max_nan, pinned, vector
from fusequant.kernels.cuda.common.row_cast import RowCast
from fusequant.kernels.cuda.common.rows import normalize, round_to
from fusequant.kernels.cuda.specs import Tiling
from fusequant.kernels.formats import AMAX_FLOORS, DATA_DTYPES, LEAST_TENSOR_SCALE, Format
from fusequant.kernels.steps import Head, Rotary

_WARPS, _CHUNK = 4, 8
_TILING = Tiling(_CHUNK, 32, 32)


def read_from(rotary: Rotary, pair: Any, i: Any) -> Any:
    """Where value `i` of a pair lies among the rotated ones."""
    return pair + rotary.rotated // 2 * i if rotary.pairing == "halves" else 2 * pair + i


def written_to(rotary: Rotary, pair: Any, i: Any) -> Any:
    return 2 * pair + i if rotary.pairing == "pairs" else pair + rotary.rotated // 2 * i


class Row:
    """A warp's row, in chunks of 256 values. With `only`, that chunk comes first, and no other is cast or stored."""

    def __init__(self, dtype: torch.dtype, head: Head, only: Any = None) -> None:
        self.dtype, self.head, self.depth = dtype, head, -(-head.width // (32 * _CHUNK))
        self.first, self.kept = 0 if only is None else only, self.depth if only is None else 1
        self.chunks, self.scratch = Chunks(dtype, _CHUNK, True, self.depth), Chunks(dtype, _CHUNK, True)
        self.values, self.others = T.alloc_local((_CHUNK,), T.float32), T.alloc_local((_CHUNK,), T.float32)
        self.common, self.weights = T.alloc_local((1,), T.float32), Chunks(dtype, _CHUNK, True, self.depth)

    def column(self, d: Any) -> Any:
        return ((d + self.first) % self.depth * 32 + T.get_thread_binding() % 32) * _CHUNK

    @T.inline
    def load(self, source: Any, token: Any, first: Any) -> None:
        for d in T.unroll(self.depth):
            self.chunks.load(d, source, token, first + self.column(d), first + self.head.width, True)

    @T.inline
    def store(self, target: Any, row: Any, first: Any, width: int) -> None:
        for d in T.unroll(self.kept):
            self.chunks.store(d, target, row, first + self.column(d), first + width, True)

    @T.inline
    def reduce_normed(self, term: Any, combine: Any) -> None:
        self.common[0] = 0.0
        for d in T.unroll(self.depth):
            self.chunks.unpack(d, self.values)
            if self.column(d) < self.head.normed:
                for i in T.unroll(_CHUNK):
                    self.common[0] = combine(self.common[0], term(self.values[i]))
        scaling.shuffle_reduce(self.common, 0, 5, combine)

    @T.inline
    def load_norm(self, weight: Any) -> None:
        if self.head.normed:
            for d in T.unroll(self.depth):
                self.weights.load(d, weight, None, self.column(d), self.head.normed, True)

    @T.inline
    def norm(self, eps: Any) -> None:
        self.reduce_normed(lambda value: value * value, scaling.add)
        for d in T.unroll(self.depth):
            if self.column(d) < self.head.normed:
                self.chunks.unpack(d, self.values)
                self.weights.unpack(d, self.others)
                normalize(self.scratch, self.values, T.rsqrt(self.common[0] / self.head.normed + eps), self.others)
                self.chunks.pack(d, self.values)

    @T.inline
    def rotate(self, rotary: Rotary, shared: Any, cos_sin_cache: Any, position: Any) -> None:
        warp, half = T.get_thread_binding() // 32, rotary.rotated // 2
        for writing in T.unroll(2, explicit=True):
            for d in T.unroll(self.depth):
                first = self.column(d) - self.head.rotated_from
                if first >= 0 and first < rotary.rotated:
                    if writing == 0:
                        self.chunks.unpack(d, self.values)
                        for i in T.unroll(_CHUNK):
                            shared[warp, first + i] = self.values[i]
                    else:
                        for i in T.unroll(_CHUNK):
                            j = first + i
                            pair = j // 2 if rotary.pairing == "pairs" else j % half
                            a, b = shared[warp, read_from(rotary, pair, 0)], shared[warp, read_from(rotary, pair, 1)]
                            cos, sin = cos_sin_cache[position, pair], cos_sin_cache[position, half + pair]
                            is_second = j % 2 == 1 if rotary.pairing == "pairs" else j >= half
                            self.values[i] = T.Select(is_second, b * cos + a * sin, a * cos - b * sin)
                        self.chunks.pack(d, self.values)
            T.sync_warp()

    @T.inline
    def _cast_nvfp4(self, codes: Chunks, tensor_scale: Any) -> Any:
        peak, block_scale = T.alloc_local((_CHUNK,), T.float32), Chunks(torch.float8_e4m3fn, _CHUNK, True)
        peak[0] = 0.0
        for i in T.unroll(_CHUNK):
            peak[0] = max_nan(peak[0], T.abs(self.values[i]))
        peak[0] = max_nan(peak[0], T.shfl_xor(peak[0], 1)) / 6 / tensor_scale
        for i in T.unroll(1, _CHUNK):
            peak[i] = peak[0]
        round_to(block_scale, peak)
        peak[1] = T.Select(peak[0] == 0, T.float32(0), 1 / tensor_scale / peak[0])
        for i in T.unroll(_CHUNK):
            self.values[i] *= peak[1]
        codes.pack(0, self.values)
        return peak[0] * tensor_scale

    @T.inline
    def cast_whole_and_back(self, fmt: Format, input_scale: Any) -> None:
        cast = RowCast(fmt, _CHUNK)
        self.reduce_normed(T.abs, max_nan)
        cast.choose(self.common[0], None if input_scale is None else input_scale[0])
        for d in T.unroll(self.kept):
            if self.column(d) < self.head.normed:
                self.chunks.unpack(d, self.values)
                cast.round(self.values)
                for i in T.unroll(_CHUNK):
                    self.values[i] *= cast.scale
                self.chunks.pack(d, self.values)

    @T.inline
    def cast_and_back(self, fmt: Format, input_scale: Any) -> None:
        codes, scale = Chunks(DATA_DTYPES[fmt.element], _CHUNK, True), T.alloc_local((1,), T.float32)
        if fmt.scale == "e4m3":
            self.reduce_normed(T.abs, max_nan)
            self.common[0] = max_nan(self.common[0] / 2688, T.float32(LEAST_TENSOR_SCALE))
            if input_scale is not None:
                self.common[0] = T.Select(input_scale[0] > 0, input_scale[0], self.common[0])
        for d in T.unroll(self.kept):
            self.chunks.unpack(d, self.values)
            for i in T.unroll(_CHUNK):
                self.values[i] = T.Select(self.column(d) < self.head.normed, self.values[i], T.float32(0))
            if fmt.scale == "e4m3":
                scale[0] = self._cast_nvfp4(codes, self.common[0])
            else:
                floor = T.float32(AMAX_FLOORS[fmt.element])
                scale[0] = scaling.quantize_chunk(self.values, codes, _TILING, fmt, floor)
            codes.unpack(0, self.values)
            for i in T.unroll(_CHUNK):
                self.values[i] *= scale[0]
            if self.column(d) < self.head.normed:
                self.chunks.pack(d, self.values)

    @T.inline
    def prepare(self, rotary: Rotary, eps: Any, shared: Any, cos_sin_cache: Any, position: Any) -> None:
        if self.head.normed:
            self.norm(eps)
        self.rotate(rotary, shared, cos_sin_cache, position)

    @T.inline
    def cast(self, fmt: Format | None, input_scale: Any) -> None:
        if fmt is not None:
            cast = self.cast_whole_and_back if fmt.is_per_row else self.cast_and_back
            cast(fmt, input_scale)


def rope_and_store(dtype: torch.dtype, rotary: Rotary, with_input_scale: bool) -> Any:
    """`cache` has a row for each head of each slot."""

    @T.prim_func
    def rope_and_store(
        q: matrix("q", dtype),
        k: matrix("k", dtype),
        v: matrix("v", dtype),
        q_norm: vector("q_norm", dtype),
        k_norm: vector("k_norm", dtype),
        input_scale: vector("input_scale", torch.float32),
        positions: vector("positions", torch.int32),
        cos_sin_cache: matrix("cos_sin_cache", torch.float32),
        slot_mapping: vector("slot_mapping", torch.int32),
        cache: matrix("cache", dtype),
        queries: matrix("queries", dtype),
        eps: T.float32,
    ) -> None:
        heads, key_heads = q.shape[1] // rotary.query.width, k.shape[1] // rotary.key.width
        with T.Kernel(q.shape[0], T.ceildiv(heads + key_heads, _WARPS), threads=32 * _WARPS) as (token, group):
            shared = T.alloc_shared((_WARPS, rotary.rotated), T.float32)
            unit = pinned(group * _WARPS + T.get_thread_binding() // 32)
            slot, position = pinned(slot_mapping[token]), pinned(positions[token])
            key, query = Row(dtype, rotary.key), Row(dtype, rotary.query)
            key.load_norm(k_norm)
            query.load_norm(q_norm)
            begin()
            if unit < key_heads:
                row = pinned(slot * key_heads + unit)
                key.load(k, token, unit * rotary.key.width)
                key.prepare(rotary, eps, shared, cos_sin_cache, position)
                key.cast(rotary.cast, input_scale if with_input_scale else None)
                key.store(cache, row, 0, rotary.key.width)
                if not rotary.latent:
                    key.load(v, token, unit * rotary.key.width)
                    key.store(cache, row, rotary.key.width, rotary.key.width)
            elif unit < key_heads + heads:
                query.load(q, token, (unit - key_heads) * rotary.query.width)
                query.prepare(rotary, eps, shared, cos_sin_cache, position)
                query.store(queries, token, (unit - key_heads) * rotary.query.width, rotary.query.width)

    return rope_and_store
