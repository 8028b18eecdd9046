"""A decode step's attention on clusters of thread blocks, which merge their own results. Two of these kernels are the
whole step, with rope, the cache write and any absorption.

Each token is the last of a sequence of its own. So no other row of the cache changes, and all are read before the wait.
"""

import functools
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.attention import absorb, decode
from fusequant.kernels.cuda.attention.rope import Row, read_from, written_to
from fusequant.kernels.cuda.common.chunks import Chunks, extern, held, matrix, pinned, vector
from fusequant.kernels.cuda.common.scalars import header_of, kind
from fusequant.kernels.cuda.specs import Operand
from fusequant.kernels.formats import NVFP4
from fusequant.kernels.steps import Head, Rotary

CLUSTER_HEADER = header_of(__file__, "cluster")
_HEADER = absorb.HEADER + CLUSTER_HEADER
_NEW = 77 * 512  # where the new row and two rotated queries lie in shared memory, behind `LatentStep::Shared`


def _mail_bytes(value_width: int, splits: int) -> int:
    """The barriers and inboxes of `merge_in_cluster`."""
    return 64 + 4096 * (-(-value_width // 64) + 1) if splits > 1 else 0


def grouped_step(dtype: torch.dtype, rotary: Rotary, group: int, splits: int) -> Any:
    """`cache` has a row for each head of each slot. A cluster's `splits` blocks share one key head of one token."""
    (width, normed, _), source = rotary.key, _HEADER + header_of(__file__, "grouped_step")
    choices = f"{kind(dtype)}, {width}, {group}, {normed > 0:d}, {rotary.rotated}, {splits}, {decode.STAGES}"

    @T.prim_func
    def grouped_step(
        q: matrix("q", dtype),
        k: matrix("k", dtype),
        v: matrix("v", dtype),
        q_norm: vector("q_norm", dtype),
        k_norm: vector("k_norm", dtype),
        positions: vector("positions", torch.int32),
        cos_sin_cache: matrix("cos_sin_cache", torch.float32),
        slot_mapping: vector("slot_mapping", torch.int32),
        cache: T.Tensor((T.dynamic("cache_rows"), 2 * width), T.dtype(dtype)),
        block_table: matrix("block_table", torch.int32),
        seq_lens: vector("seq_lens", torch.int32),
        out: matrix("out", dtype),
        window: T.int32,
        eps: T.float32,
        scale: T.float32,
    ) -> None:
        key_heads, at = k.shape[1] // width, T.address_of
        with T.Kernel(splits, key_heads, q.shape[0], threads=256, cluster_dims=splits) as (split, head, token):
            T.import_source(source)
            T.annotate_min_blocks_per_sm(2)
            shared = T.alloc_shared(((decode.ring_bytes(2 * width) + _mail_bytes(width, splits)) // 4,), T.uint32)
            T.pdl_trigger()
            position, row = pinned(positions[token]), pinned(slot_mapping[token] * key_heads + head)
            extern(
                f"grouped_step<{choices}>", at(shared[0]), split,
                at(q[token, head * group * width]), at(k[token, head * width]), at(v[token, head * width]),
                at(q_norm[0]) if normed else 0, at(k_norm[0]) if normed else 0, eps, at(cos_sin_cache[position, 0]),
                at(cache[row, 0]),
                decode.sequence_of(cache, head, key_heads, block_table, token, seq_lens[token], window),
                scale * decode.LOG2_E, at(out[token, head * group * width]),
            )  # fmt: skip
            T.pdl_sync()  # as in `split_kv_attention`

    return grouped_step


def clustered_attention(dtype: torch.dtype, width: int, value_width: int, splits: int) -> Any:
    """Of absorbed queries over latents, with the merge. The kernel ahead may still write each sequence's last row."""
    function = f"attend_in_cluster<{kind(dtype)}, {width}, {value_width}, {splits}, {decode.STAGES}>"

    @T.prim_func
    def clustered_attention(
        queries: T.Tensor((T.dynamic("query_rows"), width), T.dtype(dtype)),
        cache: T.Tensor((T.dynamic("cache_rows"), width), T.dtype(dtype)),
        block_table: matrix("block_table", torch.int32),
        seq_lens: vector("seq_lens", torch.int32),
        out: T.Tensor((T.dynamic("out_rows"), value_width), T.dtype(dtype)),
        heads: T.int32,
        scale: T.float32,
    ) -> None:
        at, grid = T.address_of, (splits, T.ceildiv(heads, 16), seq_lens.shape[0])
        with T.Kernel(*grid, threads=256, cluster_dims=splits) as (split, part, token):
            T.import_source(_HEADER + header_of(__file__, "grouped_step"))
            T.annotate_min_blocks_per_sm(2)
            shared = T.alloc_shared(((decode.ring_bytes(width) + _mail_bytes(value_width, splits)) // 4,), T.uint32)
            T.pdl_trigger()
            head, length = pinned(token * heads + part * 16), pinned(seq_lens[token])
            extern(
                function, at(shared[0]), split, at(queries[head, 0]), T.min(heads - part * 16, 16),
                decode.sequence_of(cache, 0, 1, block_table, token, length, length), scale * decode.LOG2_E,
                at(out[head, 0]),
            )  # fmt: skip
            T.pdl_sync()  # as in `split_kv_attention`

    return clustered_attention


def latent_step(
    dtype: torch.dtype, rotary: Rotary, with_input_scale: bool, weight: Operand, warps: int, blocks_per_sm: int
) -> Any:
    """For DeepSeek's widths. The first three warps also apply rope, and the last makes the new latent.

    If that is a ninth, it does so while the others decode their weights. With one block for each multiprocessor, it
    takes over half of the registers.
    """
    step, source = f"LatentStep<{kind(dtype)}, {warps > 8:d}>::", _HEADER + header_of(__file__, "latent_step")
    (query_width, _, own), (row_width, rank, _) = rotary[:2]
    is_nvfp4, terms = weight.format == NVFP4, absorb.terms_of(weight.format)
    gain = 1 if not is_nvfp4 else 256 if dtype == torch.bfloat16 else 128  # see `nvfp4_operands`

    @T.macro
    def operands(weights: absorb.Weights, lot: Any, out: Any, place: Any, terms: int, absorbs: bool = False) -> None:
        if is_nvfp4:
            codes, scales = weights.chunks.registers, weights.factors
            extern(
                f"{step}nvfp4_operands<{absorbs:d}>",
                held(out, place, 0), held(codes, 4 * lot, 0), held(scales, 4 * lot),
            )  # fmt: skip
        else:
            weights.decode(lot)
            extern(f"as_operands<{kind(dtype)}, {absorbs:d}, {terms}>", held(out, place, 0), held(weights.values))

    @T.prim_func
    def latent_step(
        q: matrix("q", dtype),
        k: matrix("k", dtype),
        k_norm: vector("k_norm", dtype),
        input_scale: vector("input_scale", torch.float32),
        positions: vector("positions", torch.int32),
        cos_sin_cache: matrix("cos_sin_cache", torch.float32),
        slot_mapping: vector("slot_mapping", torch.int32),
        cache: T.Tensor((T.dynamic("cache_rows"), row_width), T.dtype(dtype)),
        block_table: matrix("block_table", torch.int32),
        seq_lens: vector("seq_lens", torch.int32),
        codes: matrix("codes", weight.dtype),
        scales: matrix("scales", weight.sf_dtype),
        tensor_scale: vector("tensor_scale", torch.float32),
        out: matrix("out", dtype),
        eps: T.float32,
        scale: T.float32,
    ) -> None:
        at, grid = T.address_of, (8, q.shape[1] // (2 * query_width), q.shape[0])
        with T.Kernel(*grid, threads=32 * warps, cluster_dims=8) as (part, unit, token):
            T.import_source(source)
            T.annotate_min_blocks_per_sm(blocks_per_sm)
            warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
            shared = T.alloc_shared((_NEW + 704,), T.dtype(dtype))
            weights = absorb.Weights(weight, codes, scales, tensor_scale, 4, 4, True)
            keys, values = T.alloc_local((2, 16 * terms), T.uint32), T.alloc_local((2, 16), T.uint32)
            query, pair = Chunks(dtype, 8, True), T.alloc_local((2,), T.dtype(dtype))
            latent, factors = Row(dtype, Head(rank, rank, rank), part // 4), T.alloc_local((2,), T.float32)
            T.pdl_trigger()
            pages = pinned(block_table[token, T.min(lane, block_table.shape[1] - 1)])
            length, position, slot = pinned(seq_lens[token]), pinned(positions[token]), pinned(slot_mapping[token])
            sequence = functools.partial(decode.sequence_of, cache, 0, 1, block_table, token, length, length)
            head = pinned(unit * 2 + warp // 4)
            top, left = pinned(head * 2 * own + warp % 4 * 32), pinned(part * 64)
            T.assume(top >= 0 and left >= 0 and left <= rank - 64)
            if warp < 8:
                for d in T.unroll(8):
                    weights.load(d, top + lane % 4 * 8 + d, left + lane // 4 * 8, rank, True)
                for d in T.unroll(8):
                    row, column = d // 4 * 16 + d % 2 * 8 + lane // 4, d // 2 % 2 * 32 + lane % 4 * 8
                    weights.load(8 + d, top + own + row, left + column, rank, True)
                for i in T.unroll(2):
                    factors[i] = weights.factor(8 * i) * gain
            extern(step + "start", at(shared[0]), sequence(), pages)
            cos, sin = cos_sin_cache[position, lane], cos_sin_cache[position, 32 + lane]
            if warp < 8:
                for lot in T.unroll(2):
                    operands(weights, 2 + lot, values, lot, 1)
                    extern(step + "make_now", held(values, lot, 0))
                for lot in T.unroll(2):
                    operands(weights, lot, keys, lot, terms, True)
            latent.load_norm(k_norm)
            extern("await_mailboxes")
            T.pdl_sync()
            if warp == warps - 1:
                latent.load(k, token, 0)
            if warp < 8:
                query.load(0, q, token, head * query_width + warp % 4 * 32 + lane % 4 * 8, q.shape[1], True)
                for i in T.unroll(2):
                    place = read_from(rotary, lane, i)
                    if warp < 2:
                        pair[i] = q[token, (unit * 2 + warp) * query_width + own + place]
                    elif warp == 2:
                        pair[i] = k[token, rank + place]
                extern(step + f"absorb<{terms}>", at(shared[0]), held(query.registers), held(keys), factors[0])
            if warp <= 2:
                for i in T.unroll(2):
                    place = written_to(rotary, lane, i)
                    rotated = T.float32(pair[i]) * cos + T.float32(pair[1 - i]) * sin * (2 * i - 1)
                    shared[_NEW + rank + (warp + 1) % 3 * 64 + place] = rotated
                    if warp == 2 and part == 0 and unit == 0:
                        cache[slot, rank + place] = rotated
            if warps == 8:
                T.sync_threads()
            if warp == warps - 1:
                latent.norm(eps)
                latent.cast(rotary.cast, input_scale if with_input_scale else None)
                latent.store(shared, None, _NEW, rank)
                if part % 4 == 0 and unit == 0:
                    latent.store(cache, slot, 0, rank)
            if warps > 8:
                T.sync_threads()
            extern(
                step + "attend", at(shared[0]), sequence(),
                pages, at(shared[_NEW + row_width]), at(shared[_NEW]), scale * decode.LOG2_E,
            )  # fmt: skip
            extern(
                f"{step}finish<{is_nvfp4:d}>", at(shared[0]), held(values), factors[1], at(out[token, unit * 2 * own])
            )

    return latent_step
