"""All of a decode step's attention in one launch, on clusters of thread blocks: rope, the cache write, and any
absorption, through to the merged result.

Each token is the last of a sequence of its own. So no other row of the cache changes, and all are read before the wait.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.attention import decode
from fusequant.kernels.cuda.attention.absorb import Weights
from fusequant.kernels.cuda.attention.rope import Row, read_from, written_to
from fusequant.kernels.cuda.attention_steps import ring_bytes
from fusequant.kernels.cuda.common.chunks import extern, extern_value, held, matrix, pinned, vector
from fusequant.kernels.cuda.common.rows import keep_shared_buffers_apart
from fusequant.kernels.cuda.common.scalars import SCALARS_HEADER, header_of, kind
from fusequant.kernels.cuda.specs import Operand
from fusequant.kernels.steps import Head, Rotary

CLUSTER_HEADER = header_of(__file__, "cluster")
_HEADER = decode.HEADER + SCALARS_HEADER + CLUSTER_HEADER
_LATENT_WARP = 7


def grouped_step(dtype: torch.dtype, rotary: Rotary, group: int, splits: int, stages: int) -> Any:
    """`cache` has a row for each head of each slot. A cluster's `splits` blocks share one key head of one token."""
    (width, normed, _), source = rotary.key, _HEADER + header_of(__file__, "grouped_step")
    function = f"grouped_step<{kind(dtype)}, {width}, {group}, {normed > 0:d}, {rotary.rotated}, {splits}, {stages}>"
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
            shared = T.alloc_shared(((ring_bytes(2 * width, stages) + mail_bytes) // 4,), T.uint32)
            T.pdl_trigger()
            position, row = pinned(positions[token]), pinned(slot_mapping[token] * key_heads + head)
            extern(
                function, at(shared[0]), split,
                at(q[token, head * group * width]), at(k[token, head * width]), at(v[token, head * width]),
                at(q_norm[0]) if normed else 0, at(k_norm[0]) if normed else 0, eps, at(cos_sin_cache[position, 0]),
                at(cache[row, 0]),
                decode.sequence_of(cache, head, key_heads, block_table, token, seq_lens[token], window),
                scale * decode.LOG2_E, at(out[token, head * group * width]),
            )  # fmt: skip
            T.pdl_sync()  # as in `split_kv_attention`

    return grouped_step


def latent_step(
    dtype: torch.dtype, rotary: Rotary, with_input_scale: bool, weight: Operand, width: int, heads: int, stages: int
) -> Any:
    """A cluster has so many `heads` of one token. One warp also makes the new latent, and a few others apply rope."""
    (query_width, _, own), (row_width, rank, _) = rotary[:2]
    step, source = f"LatentStep<{kind(dtype)}, {heads}, {stages}>::", _HEADER + header_of(__file__, "latent_step")
    shared_bytes = stages * 36864 + 44544  # of `LatentStep::Shared`, rounded up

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
        keep_shared_buffers_apart()
        with T.Kernel(8, q.shape[1] // (heads * query_width), q.shape[0], threads=256, cluster_dims=8) as (
            part,
            unit,
            token,
        ):
            T.import_source(source)
            T.annotate_min_blocks_per_sm(2)  # half the registers, so that it fits beside the kernel ahead
            thread, shared = T.get_thread_binding(), T.alloc_shared((shared_bytes // 4,), T.uint32)
            new_row, tails = T.alloc_shared((1, row_width), T.dtype(dtype)), T.alloc_shared((heads, 64), T.dtype(dtype))
            keys = Weights(weight, codes, scales, tensor_scale, own // 32, heads)
            values = Weights(weight, codes, scales, tensor_scale, width // 32, heads)
            queries, results = T.alloc_local((heads * own // 32,), T.float32), T.alloc_local((heads,), T.float32)
            latent, pair = Row(dtype, Head(rank, rank, rank), part // 4), T.alloc_local((2,), T.dtype(dtype))
            T.pdl_trigger()
            length, position, slot = pinned(seq_lens[token]), pinned(positions[token]), pinned(slot_mapping[token])
            extern(step + "start", at(shared[0]), decode.sequence_of(cache, 0, 1, block_table, token, length, length))
            first_head = unit * heads
            top, column = pinned(first_head * (own + width) + thread // 8), pinned(part * 64 + thread % 8 * 8)
            for h in T.unroll(heads):
                for d in T.unroll(own // 32):
                    keys.load(h * own // 32 + d, top + h * (own + width) + d * 32, column, rank, True)
                for d in T.unroll(width // 32):
                    values.load(h * width // 32 + d, top + h * (own + width) + own + d * 32, column, rank, True)
            warp, lane = thread // 32, thread % 32
            cos, sin = cos_sin_cache[position, lane], cos_sin_cache[position, 32 + lane]
            if warp == _LATENT_WARP:
                latent.load_norm(k_norm)
            extern("await_mailboxes")
            T.pdl_sync()
            if warp == _LATENT_WARP:
                latent.load(k, token, 0)
            extern(step + f"read_queries<{own // 32}>", held(queries), at(q[token, first_head * query_width]))
            for i in T.unroll(2):
                place = read_from(rotary, lane, i)
                if warp < heads:
                    pair[i] = q[token, (first_head + warp) * query_width + own + place]
                elif warp == heads:
                    pair[i] = k[token, rank + place]
            for h in T.unroll(heads):
                keys.decode(h)
                extern(step + f"absorb<{own // 32}>", at(shared[0]), h, held(queries), held(keys.values))
            if warp == _LATENT_WARP:
                latent.norm(eps)
                latent.cast(rotary.cast, input_scale if with_input_scale else None)
                latent.store(new_row, 0, 0, rank)
                if part % 4 == 0 and unit == 0:
                    latent.store(cache, slot, 0, rank)
            elif warp <= heads:
                for i in T.unroll(2):
                    place = written_to(rotary, lane, i)
                    rotated = T.float32(pair[i]) * cos + T.float32(pair[1 - i]) * sin * (2 * i - 1)
                    if warp < heads:
                        tails[warp, place] = rotated
                    else:
                        new_row[0, rank + place] = rotated
                        if part == 0 and unit == 0:
                            cache[slot, rank + place] = rotated
            T.sync_threads()
            extern(
                step + "attend", at(shared[0]), decode.sequence_of(cache, 0, 1, block_table, token, length, length),
                at(tails[0, 0]), at(new_row[0, 0]), scale * decode.LOG2_E,
            )  # fmt: skip
            T.sync_threads()
            if thread < 64 * heads:
                extern(step + "merge", at(shared[0]))
            T.sync_threads()
            for h in T.unroll(heads):
                values.decode(h)
                results[h] = extern_value(
                    "float32", step + f"expand<{width // 32}>", at(shared[0]), h, held(values.values)
                )
            extern(step + f"finish<{width // 32}>", at(shared[0]), held(results), at(out[token, first_head * width]))

    return latent_step
