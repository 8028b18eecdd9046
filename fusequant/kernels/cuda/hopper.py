"""The Hopper back end: its GEMM back ends on TMA and WGMMA, and the rule that picks one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusequant.kernels.cuda import attention_steps, sparse_steps, steps
from fusequant.kernels.cuda.backend import Gemm, narrowest
from fusequant.kernels.cuda.checked import CheckedCuda, checked_step
from fusequant.kernels.cuda.chips import CHIPS, HOPPER
from fusequant.kernels.cuda.gemm.backends.base import GemmBackend, Problem
from fusequant.kernels.cuda.gemm.backends.decoding import SKINNY_DENSE, SKINNY_GROUPED, Decoding, MXFP4InFP8, Skinny
from fusequant.kernels.cuda.gemm.backends.fp8 import BlockFP8, CastingFP8, SplitFP8
from fusequant.kernels.cuda.gemm.backends.gemv import (
    Unsorted,
    norm_and_project,
    project,
    projects_many,
    route_and_project,
)
from fusequant.kernels.cuda.gemm.backends.prefill_fp8 import PrefillFP8, PrefillFP8Tiling, WidenedMXFP4
from fusequant.kernels.cuda.gemm.backends.streamed import Streamed, StreamedInFP8, StreamedTiling
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.specs import GemmTiling, SkinnyTiling
from fusequant.kernels.formats import MXFP4, Format, Quantized, ceil_div, is_microscaled
from fusequant.kernels.reference import steps as reference

_SHARED_BYTES = CHIPS[HOPPER].shared_bytes - 2048  # less the barriers
_MOST_CASTING_WEIGHTS = 1536 * 7168
_LEAST_WIDENING_TOKENS = 512
_LEAST_STREAMED_WEIGHTS = 1 << 24  # in an expert's gate and up, from which on even one token is worth sorting
_LEAST_SPLIT_WIDTH, _MOST_SPLIT_COLUMNS = 4096, 66 * 64
# The kernels that a Hopper too checks at first use, by the start of their names.
_CHECKED = ("cuda.quant.rows:", *sparse_steps.KERNELS)


FP8_DENSE = (
    BlockFP8(GemmTiling(8, 1, 1, 11, 2, 2)),
    BlockFP8(GemmTiling(16, 1, 1, 10, 2, 2)),
    BlockFP8(GemmTiling(32, 1, 1, 8, 2, 2)),
    BlockFP8(GemmTiling(64, 1, 1, 6, 2)),
    BlockFP8(GemmTiling(128, 2, 1, 6, 1, 2)),
    BlockFP8(GemmTiling(128, 2, 2, 4)),
)
# With the relative time that a tile takes, on an H200.
PREFILL_DENSE = {
    PrefillFP8(PrefillFP8Tiling(1, 64, 12, 4, 2, 1)): 1.0,
    PrefillFP8(PrefillFP8Tiling(2, 64, 8, 1, 1, 1)): 1.6,
    PrefillFP8(PrefillFP8Tiling(2, 128, 6, 2, 1, 1)): 2.3,
    PrefillFP8(PrefillFP8Tiling(2, 256, 4, 1, 1, 2)): 3.95,
}
PREFILL_GROUPED = PrefillFP8(PrefillFP8Tiling(2, 256, 4, 1, 2, 1))
WIDENED = WidenedMXFP4([*PREFILL_DENSE][-1].tiling)
STREAMED_IN_FP8, STREAMED = StreamedInFP8(StreamedTiling(4, 64)), Streamed(StreamedTiling(4, 128))
FP8_SPLIT = SplitFP8(FP8_DENSE[2].tiling), SplitFP8(GemmTiling(128, 1, 1, 8, 1, 2))
UNSORTED = Unsorted(16)
# For weights with at most a tile for each multiprocessor, and for taller ones.
CASTING = CastingFP8(SkinnyTiling(8, 1, 16, 1, 1, 1)), CastingFP8(SkinnyTiling(8, 1, 8, 1, 1, 2))
FP8_GROUPED = (
    BlockFP8(GemmTiling(16, 1, 1, 10, 2, 4)),
    BlockFP8(GemmTiling(32, 2, 1, 10)),
    BlockFP8(GemmTiling(64, 2, 1, 8)),
    BlockFP8(GemmTiling(96, 2, 2, 5)),
    BlockFP8(GemmTiling(144, 2, 2, 4)),
)
DECODING_DENSE = (
    *SKINNY_DENSE,
    Decoding(GemmTiling(64, 2, 1), _SHARED_BYTES, split=True),
    Decoding(GemmTiling(128, 2, 1), _SHARED_BYTES, split=True),
    Decoding(GemmTiling(128, 2, 2), _SHARED_BYTES, gates=True),
)
# Tokens that a kernel casts anyway can be interleaved for free, and then a tiled GEMM wins at 16 already.
CAST_DENSE = (SKINNY_DENSE[0], Decoding(GemmTiling(16, 2, 1), _SHARED_BYTES, split=True), *DECODING_DENSE[2:])
DECODING_GROUPED = (
    SKINNY_GROUPED[0],
    Decoding(GemmTiling(32, 2, 2), _SHARED_BYTES, gates=True),
    Decoding(GemmTiling(64, 2, 2), _SHARED_BYTES, gates=True),
    Decoding(GemmTiling(144, 2, 2, narrower=(128,)), _SHARED_BYTES, gates=True, gathers=True),
)
# With many tokens, MXFP4 takes the FP8 tensor cores, which are twice as fast and need half as much decoding.
MXFP4_DENSE = (*CAST_DENSE[:-1], MXFP4InFP8(GemmTiling(256, 2, 1, 4, in_flight=2, pieces=4)))
MXFP4_GROUPED = (
    Skinny(SkinnyTiling(8, 4, 4, 1, 1, 4)),
    MXFP4InFP8(GemmTiling(32, 4, 1, 8)),
    MXFP4InFP8(GemmTiling(64, 3, 1, 8)),
    MXFP4InFP8(GemmTiling(160, 3, 1, 6, pieces=3, narrower=(48, 96, 128, 144))),
)


def _for_few_fp8_tokens(problem: Problem) -> GemmBackend:
    if not CastingFP8.fits(problem) or problem.columns * problem.width > _MOST_CASTING_WEIGHTS:
        return FP8_DENSE[0]
    if problem.columns <= 132 * CASTING[0].tiling.weight_rows:
        return CASTING[0]
    return FP8_DENSE[0] if problem.source == "swiglu" else CASTING[1]  # every tile would repeat the exponentials


def _for_decoded_weights(problems: Sequence[Problem]) -> Sequence[GemmBackend]:
    problem = problems[0]
    is_fp8 = problem.activations == Format("e4m3", (1, 128), "pow2") and problem.source != "swizzled"
    in_fp8 = problem.weights == MXFP4 and is_fp8 and all(each.width % 128 == 0 for each in problems)
    if problem.experts:
        skinny, *tiled = MXFP4_GROUPED if in_fp8 else DECODING_GROUPED
        return (next((gemm for gemm in (STREAMED_IN_FP8, STREAMED) if all(map(gemm.fits, problems))), skinny), *tiled)
    if in_fp8:
        return (*MXFP4_DENSE, *[WIDENED] * WIDENED.fits(problem))
    return CAST_DENSE if problem.activations else DECODING_DENSE


def _sorting_or_dense(problems: Sequence[Problem]) -> Sequence[GemmBackend]:
    problem, takes_prefill = problems[0], all(map(PrefillFP8.fits, problems))
    if problem.is_decoded:
        return _for_decoded_weights(problems)
    if problem.experts:
        return (*FP8_GROUPED[:3], PREFILL_GROUPED) if takes_prefill else FP8_GROUPED
    wider = (*FP8_DENSE[1:4], *(PREFILL_DENSE if takes_prefill else FP8_DENSE[4:]))
    if problem.rows_format:
        return (FP8_DENSE[0], *wider)
    splits = FP8_SPLIT if problem.width >= _LEAST_SPLIT_WIDTH and problem.columns <= _MOST_SPLIT_COLUMNS else ()
    return (_for_few_fp8_tokens(problem), *wider, *splits)


def _dense_fp8(offered: Sequence[Gemm], problem: Problem, tokens: int, multiprocessors: int) -> Gemm:
    """The narrowest tile with which the GPU finishes in one wave: a tile's time grows with its width."""

    def load(gemm: BlockFP8 | PrefillFP8) -> float:
        cluster = gemm.tiling.cluster if isinstance(gemm, PrefillFP8) else 1
        tiles = ceil_div(tokens, gemm.tile_rows * cluster) * cluster
        return tiles * ceil_div(problem.columns, gemm.tiling.weight_rows) / multiprocessors

    split, most_load = (FP8_SPLIT[0], 3 / 8) if tokens <= 64 else (FP8_SPLIT[1], 1 / 4)
    if split in offered and load(split) <= most_load:
        return split
    if tokens > 64 and (prefills := [gemm for gemm in PREFILL_DENSE if gemm in offered]):
        return min(prefills, key=lambda gemm: math.ceil(load(gemm)) * PREFILL_DENSE[gemm])
    for gemm, most_load in zip(FP8_DENSE[1:4], (1, 2, 2), strict=True):
        if tokens <= gemm.tile_rows or load(gemm) <= most_load:
            return gemm
    return FP8_DENSE[4] if load(FP8_DENSE[4]) <= 1 else FP8_DENSE[5]


def _has_new_format(value: object) -> bool:
    """Whether these arguments name a format whose kernels a Hopper too checks at first use."""
    if isinstance(value, Quantized):
        value = value.format
    if isinstance(value, Format):
        return not is_microscaled(value)
    return isinstance(value, tuple | list) and any(map(_has_new_format, value))


def _checked_in_new_formats(twin: Callable[..., Any], step: Callable[..., Any]) -> Callable[..., Any]:
    checked = checked_step(twin, step)
    return lambda self, *arguments: checked(self, *arguments) if _has_new_format(arguments) else step(*arguments)


class Hopper(CheckedCuda):
    add_norm = staticmethod(steps.add_norm)
    route = staticmethod(steps.route)
    weigh_streams = staticmethod(steps.weigh_streams)
    rope_and_store = _checked_in_new_formats(reference.rope_and_store, attention_steps.rope_and_store)
    prefill_attention = staticmethod(attention_steps.prefill_attention)
    absorb_queries = _checked_in_new_formats(reference.absorb_queries, attention_steps.absorb_queries)
    decode_attention = _checked_in_new_formats(reference.decode_attention, attention_steps.decode_attention)
    project = _checked_in_new_formats(reference.project, project)
    projects_many = staticmethod(projects_many)
    norm_and_project = _checked_in_new_formats(reference.norm_and_project, norm_and_project)
    route_and_project = _checked_in_new_formats(reference.route_and_project, route_and_project)

    def rope_and_attend(self, *arguments: Any) -> Tensor:
        mixed = None if self.replaced_steps else attention_steps.rope_and_attend(*arguments)
        return super().rope_and_attend(*arguments) if mixed is None else mixed

    def has_run(self, kernel_id: compiler.KernelId) -> bool:
        return not (str(kernel_id[0]).startswith(_CHECKED) or _has_new_format(kernel_id))

    def is_sound(self, gemm: Gemm, problems: tuple[Problem, ...], device: torch.device) -> bool:
        is_new = _has_new_format(problems) or (problems[0].experts and len(problems) == 1)
        return not is_new or super().is_sound(gemm, problems, device)

    def gemms(self, problems: Sequence[Problem], arch: str) -> Sequence[Gemm]:
        takes_routes_unsorted = bool(problems[0].experts) and all(map(Unsorted.fits, problems))
        return (*_sorting_or_dense(problems), *[UNSORTED] * takes_routes_unsorted)

    def pick(self, offered: Sequence[Gemm], problem: Problem, rows: int, multiprocessors: int) -> Gemm:
        streams = isinstance(offered[0], Streamed) and problem.columns * problem.width >= _LEAST_STREAMED_WEIGHTS
        if offered[-1] == UNSORTED and ((rows <= UNSORTED.most_routes and not streams) or len(offered) == 1):
            return UNSORTED
        offered = [gemm for gemm in offered if gemm != WIDENED or rows >= _LEAST_WIDENING_TOKENS] or offered
        if problem.experts or rows <= 8:
            return narrowest(offered, problem, rows)
        if not problem.is_decoded:
            best = _dense_fp8(offered, problem, rows, multiprocessors)
            return best if best in offered else narrowest(offered, problem, rows)
        if rows > 64 and ceil_div(rows, 128) * ceil_div(problem.columns, 128) > multiprocessors:
            return offered[-1]
        return narrowest(offered, problem, rows)
