"""Which experts Hopper's GEMV streams through a ring, and how. The sizes here are those of gemv_ring.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

from fusequant.kernels.cuda.chips import CHIPS, HOPPER
from fusequant.kernels.cuda.specs import GemvPart, RingTiling
from fusequant.kernels.formats import SCALE_DTYPES, ceil_div

MOST_TOKENS = 64
_MOST_EXPERTS = _MOST_ROUTES = 512
_MOST_ROUTES_AN_EXPERT = 4  # on average. At six, the grouped GEMMs take 4 to 11% less of a V2-Lite layer, on an H100
_MOST_STAGES, _RING_START = 8, 5120
_IN_FLIGHT = 88 << 10  # bytes of weights, for each multiprocessor
# More than half of a multiprocessor's. Two thread blocks would land on those that come free first, and none on others.
_LEAST_SHARED_BYTES = 115 << 10
# In a matrix of four bits, for one token. The ring starts later: V2-Lite takes 2 µs more in it, and V3 8 µs less.
_LEAST_WEIGHTS_ALONE = 1 << 23


class Work(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    outputs: Sequence[int]  # of each product
    gated: bool


def _scale_bytes(part: GemvPart) -> int:
    """Of half a slab."""
    fmt = part.weights
    return (1 if fmt.block[0] > 1 else 8) * fmt.scales_shape(1, part.width)[1] * SCALE_DTYPES[fmt.scale].itemsize


def _slab_bytes(part: GemvPart) -> int:
    return 2 * ((part.width * part.weights.bits + _scale_bytes(part) + 63) // 128 * 128 + 64)


def _suits(parts: Sequence[GemvPart], work: Work) -> bool:
    """Slabs are whole, and a bulk copy takes a multiple of 16 bytes."""
    are_plain = all(not p.with_bias and (p.weights.block[0] > 1 or _scale_bytes(p) % 16 == 0) for p in parts)
    are_few = work.tokens <= MOST_TOKENS and work.tokens * work.top_k <= _MOST_ROUTES and work.experts <= _MOST_EXPERTS
    return are_plain and are_few and all(count % 16 == 0 for count in work.outputs)


def _pays(routed: GemvPart, work: Work) -> bool:
    if work.tokens == 1:
        return routed.weights.bits == 4 and work.outputs[-1] * routed.width >= _LEAST_WEIGHTS_ALONE
    return work.tokens <= 8 or work.tokens * work.top_k <= _MOST_ROUTES_AN_EXPERT * work.experts


def tiling(parts: Sequence[GemvPart], work: Work, arch: str) -> RingTiling | None:
    """The routed product is the last. Wide tokens get few slots, with which many would read an expert several times."""
    if arch != HOPPER or not _suits(parts, work) or not _pays(parts[-1], work):
        return None
    # A second eight tokens pass over a slab again, which costs too much if that decodes it.
    most_slots = 1 if work.tokens == 1 else 8 if work.tokens <= 8 or parts[-1].is_decoded else 16
    blocks = ceil_div(parts[-1].width, 128)
    warps = max(ceil_div(blocks, ceil_div(blocks, 8 if most_slots == 16 and blocks <= 16 else 16)), 4)
    depth = ceil_div(max(part.width for part in parts), 128 * warps)
    room = 32 if warps <= 13 else 16  # in a warp's registers, for one token's block each
    slots = next((count for count in (16, 8, 4, 2) if count <= most_slots and count * depth <= room), 1)
    sizes = [_slab_bytes(part) + 512 * warps * ceil_div(slots, 8) for part in parts]
    stages = min(ceil_div(_IN_FLIGHT, _slab_bytes(parts[-1])), _MOST_STAGES)
    least, most = _RING_START + 2 * max(sizes), CHIPS[HOPPER].shared_bytes
    if work.tokens > slots**2 or least > most:
        return None
    return RingTiling(warps, slots, min(max(_RING_START + stages * sizes[-1], least, _LEAST_SHARED_BYTES), most))
