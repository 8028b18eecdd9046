"""All of a decode step's attention in one launch, on clusters of thread blocks: rope, the cache write, and any
absorption, through to the merged result.

Each token is the last of a sequence of its own. So no other row of the cache changes, and all are read before the wait.
"""

import functools
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.attention import absorb, decode
from fusequant.kernels.cuda.attention.rope import Row, read_from, written_to
from fusequant.kernels.cuda.common.chunks import Chunks, extern, extern_value, held, matrix, pinned, vector
from fusequant.kernels.cuda.common.scalars import header_of, kind
from fusequant.kernels.cuda.specs import Operand
from fusequant.kernels.steps import Head, Rotary

CLUSTER_HEADER = header_of(__file__, "cluster")
_HEADER = absorb.HEADER + CLUSTER_HEADER
_LATENT_WARP = 7
_NEW = 77 * 512  # where the new row and two rotated queries lie in shared memory, behind `LatentStep::Shared`


def grouped_step(dtype: torch.dtype, rotary: Rotary, group: int, splits: int) -> Any:
    """`cache` has a row for each head of each slot. A cluster's `splits` blocks share one key head of one token."""
    (width, normed, _), source = rotary.key, _HEADER + header_of(__file__, "grouped_step")
    choices = f"{kind(dtype)}, {width}, {group}, {normed > 0:d}, {rotary.rotated}, {splits}, {decode.STAGES}"
    mail_bytes = 64 + 4096 * (width // 64 + 1) if splits > 1 else 0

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
            shared = T.alloc_shared(((decode.ring_bytes(2 * width) + mail_bytes) // 4,), T.uint32)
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


def latent_step(dtype: torch.dtype, rotary: Rotary, with_input_scale: bool, weight: Operand) -> Any:
    """For DeepSeek's widths. The last warp also makes the new latent, and the first three apply rope."""
    step, source = f"LatentStep<{kind(dtype)}>::", _HEADER + header_of(__file__, "latent_step")
    (query_width, _, own), (row_width, rank, _) = rotary[:2]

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
        at = T.address_of
        with T.Kernel(8, q.shape[1] // (2 * query_width), q.shape[0], threads=256, cluster_dims=8) as (
            part,
            unit,
            token,
        ):
            T.import_source(source)
            T.annotate_min_blocks_per_sm(2)  # half the registers, so that it fits beside the kernel ahead
            warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
            shared, weights = (
                T.alloc_shared((_NEW + 704,), T.dtype(dtype)),
                absorb.Weights(weight, codes, scales, tensor_scale, 4, 4),
            )
            keys, values = T.alloc_local((2, 32), T.uint32), T.alloc_local((2, 16), T.uint32)
            query, pair = Chunks(dtype, 8, True), T.alloc_local((2,), T.dtype(dtype))
            latent = Row(dtype, Head(rank, rank, rank), part // 4)
            T.pdl_trigger()
            length, position, slot = pinned(seq_lens[token]), pinned(positions[token]), pinned(slot_mapping[token])
            sequence = functools.partial(decode.sequence_of, cache, 0, 1, block_table, token, length, length)
            head = pinned(unit * 2 + warp // 4)
            top, left = pinned(head * 2 * own + warp % 4 * 32), pinned(part * 64)
            T.assume(top >= 0 and left >= 0 and left <= rank - 64)
            for d in T.unroll(8):
                weights.load(d, top + lane % 4 * 8 + d, left + lane // 4 * 8, rank, True)
            for d in T.unroll(8):
                row, column = d // 4 * 16 + d % 2 * 8 + lane // 4, d // 2 % 2 * 32 + lane % 4 * 8
                weights.load(8 + d, top + own + row, left + column, rank, True)
            pages = pinned(extern_value("int32", step + "pages_of", sequence()))
            extern(step + "start", at(shared[0]), sequence(), pages)
            cos, sin = cos_sin_cache[position, lane], cos_sin_cache[position, 32 + lane]
            for lot in T.unroll(2):
                weights.decode(2 + lot)
                extern(f"as_operands<{kind(dtype)}, false, 1>", held(values, lot, 0), held(weights.values))
                extern(step + "make_now", held(values, lot, 0))
            for lot in T.unroll(2):
                weights.decode(lot)
                extern(f"as_operands<{kind(dtype)}, true, 2>", held(keys, lot, 0), held(weights.values))
            latent.load_norm(k_norm)
            extern("await_mailboxes")
            T.pdl_sync()
            if warp == _LATENT_WARP:
                latent.load(k, token, 0)
            query.load(0, q, token, head * query_width + warp % 4 * 32 + lane % 4 * 8, q.shape[1], True)
            for i in T.unroll(2):
                place = read_from(rotary, lane, i)
                if warp < 2:
                    pair[i] = q[token, (unit * 2 + warp) * query_width + own + place]
                elif warp == 2:
                    pair[i] = k[token, rank + place]
            extern(step + "absorb", at(shared[0]), held(query.registers), held(keys))
            if warp == _LATENT_WARP:
                latent.norm(eps)
                latent.cast(rotary.cast, input_scale if with_input_scale else None)
                latent.store(shared, None, _NEW, rank)
                if part % 4 == 0 and unit == 0:
                    latent.store(cache, slot, 0, rank)
            elif warp <= 2:
                for i in T.unroll(2):
                    place = written_to(rotary, lane, i)
                    rotated = T.float32(pair[i]) * cos + T.float32(pair[1 - i]) * sin * (2 * i - 1)
                    shared[_NEW + rank + (warp + 1) % 3 * 64 + place] = rotated
                    if warp == 2 and part == 0 and unit == 0:
                        cache[slot, rank + place] = rotated
            T.sync_threads()
            extern(
                step + "attend", at(shared[0]), sequence(),
                pages, at(shared[_NEW + row_width]), at(shared[_NEW]), scale * decode.LOG2_E,
            )  # fmt: skip
            extern(step + "finish", at(shared[0]), held(values), at(out[token, unit * 2 * own]))

    return latent_step
