"""Rows for queries and caches: norm, rope, Hadamard transform and casts, and the compressors' pooling before them.

One launch does several jobs, each on thread blocks of its own. Rows that are written are bytes here, whatever their
format, and all arguments but the tables of angles and pages are contiguous.
"""

import itertools
from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import HEADER, extern, matrix, vector
from fusequant.kernels.cuda.common.scalars import SCALARS_HEADER, header_of, kind
from fusequant.kernels.cuda.sparse_steps import CompressionSpec, RowsSpec
from fusequant.kernels.steps import RowFormat

ROWS_HEADER = SCALARS_HEADER + header_of(__file__)
_WARPS = 8
_Tensors = tuple[Any, ...]


def row_type(fmt: RowFormat) -> str:
    return f"fq::Row<{kind(fmt.dtype)}, {fmt.width}, {fmt.coded}, {fmt.block}, {fmt.pow2:d}>"


def _types(spec: RowsSpec) -> str:
    how, cast = spec.transform, spec.transform.cast
    norm = f"fq::{how.norm or 'no'}_norm, {kind(spec.affine_dtype)}, {spec.affine}"
    rope = f"{how.rotated_from}, {how.rotated}, fq::{how.pairing}, {how.inverse:d}"
    rounding = f"fq::{cast.element}, {cast.block[1]}, {cast.scale != 'fp32':d}" if cast else "fq::f32, 8, 0"
    return f"{row_type(spec.format)}, fq::Transform<{norm}, {rope}, {how.hadamard:d}, {rounding}>"


def _start_of(tensor: Any, is_given: object = True) -> Any:
    return T.address_of(tensor[(0,) * len(tensor.shape)]) if is_given else 0


def _angles(angles: _Tensors, is_given: object) -> Any:
    positions, cos_sin_cache = (_start_of(tensor, is_given) for tensor in angles)
    return extern("angles_of", positions, cos_sin_cache, angles[1].strides[0] if is_given else 0)


def _transform(spec: RowsSpec, shared: Any, first: Any, tensors: _Tensors, angles: _Tensors) -> Any:
    (x, weight, bias, slots, scales, out), how = tensors, spec.transform
    return extern(
        f"transform_rows<{_types(spec)}>", _start_of(shared), first, x.shape[0], T.truncdiv(x.shape[1], how.width),
        _start_of(x), _start_of(weight, spec.affine), _start_of(bias, spec.affine > 1), T.float32(how.eps),
        _angles(angles, how.rotated), _start_of(slots, spec.to_slots), _start_of(scales, spec.with_scales),
        _start_of(out),
    )  # fmt: skip


def _compress(spec: CompressionSpec, shared: Any, first: Any, own: _Tensors, angles: _Tensors, groups: _Tensors) -> Any:
    sizes = groups[0].shape[0], groups[4].strides[0], groups[5].strides[0]
    return extern(
        f"compress<{_types(spec.entries)}, {kind(spec.bias_dtype)}, {spec.rate}, {spec.halves}>", _start_of(shared),
        first, own[0].shape[0], *map(_start_of, own[:4]), T.float32(spec.entries.transform.eps), _angles(angles, True),
        extern("groups_of", *map(_start_of, groups), *sizes), *map(_start_of, own[4:]),
    )  # fmt: skip


def make_rows(jobs: tuple[RowsSpec, ...], compressions: tuple[CompressionSpec, ...]) -> Any:
    dtype = jobs[0].format.dtype
    # A warp's row and its peaks, or an entry's and two addresses for each of its members.
    floats = [_WARPS * (spec.format.width * 9 // 8 + 3) for spec in jobs]
    floats += [spec.entries.format.width * 9 // 8 + 4 * spec.rate * spec.halves for spec in compressions]
    blocks_per_sm = 3 if compressions else 1  # their registers would crowd out a prefill's rows

    def job_types(i: int) -> _Tensors:
        affine_dtype = jobs[i].affine_dtype if i < len(jobs) else dtype
        affine = vector(f"weight{i}", affine_dtype), vector(f"bias{i}", affine_dtype)
        slots = vector(f"slots{i}", torch.int32), vector(f"scales{i}", torch.float32), matrix(f"out{i}", torch.uint8)
        return matrix(f"x{i}", dtype), *affine, *slots

    def compression_types(i: int) -> _Tensors:
        own = compressions[i : i + 1]
        bias_dtype, weight_dtype = (own[0].bias_dtype, own[0].entries.affine_dtype) if own else (dtype, dtype)
        given = matrix(f"values{i}", dtype), matrix(f"gates{i}", dtype), matrix(f"gate_bias{i}", bias_dtype)
        caches = matrix(f"recent{i}", torch.uint8), matrix(f"entries{i}", torch.uint8)
        return *given, vector(f"norm{i}", weight_dtype), *caches

    def firsts(tensors: _Tensors, groups: _Tensors) -> list[Any]:
        """Each job's first thread block, and last the number of all."""
        heads = (T.truncdiv(x.shape[1], spec.format.width) for spec, x in zip(jobs, tensors[::6], strict=False))
        blocks = [T.ceildiv(tensors[0].shape[0] * count, _WARPS) for count in heads]
        return [0, *itertools.accumulate(blocks + [tensors[0].shape[0] + groups[0].shape[0]] * len(compressions))]

    def prefetch_all(tensors: _Tensors, angles: _Tensors, groups: _Tensors) -> None:
        wanted = [groups[i] for i in (0, 2, 3) if compressions]
        for i, job in enumerate(jobs):
            wanted += *tensors[6 * i + 1 :][: job.affine], *tensors[6 * i + 3 :][: job.to_slots]
        for i in range(3, 3 + len(compressions)):
            wanted.append(tensors[6 * i + 3])
        for each in wanted:
            T.evaluate(extern("prefetch_bytes", _start_of(each), each.shape[0] * (each.dtype.bits // 8)))
        if rotated := max(job.transform.rotated for job in jobs):
            T.evaluate(extern("prefetch_angles", _angles(angles, True), tensors[0].shape[0], rotated))

    def run_all(shared: Any, tensors: _Tensors, angles: _Tensors, groups: _Tensors) -> None:
        first = iter(firsts(tensors, groups))
        for i, job in enumerate(jobs):
            T.evaluate(_transform(job, shared, next(first), tensors[6 * i : 6 * i + 6], angles))
        for i, spec in enumerate(compressions, 3):
            T.evaluate(_compress(spec, shared, next(first), tensors[6 * i : 6 * i + 6], angles, groups))

    (a, b, c), (d, e) = map(job_types, range(3)), map(compression_types, range(2))

    @T.prim_func
    def make_rows(
        x0: a[0], weight0: a[1], bias0: a[2], slots0: a[3], scales0: a[4], out0: a[5],
        x1: b[0], weight1: b[1], bias1: b[2], slots1: b[3], scales1: b[4], out1: b[5],
        x2: c[0], weight2: c[1], bias2: c[2], slots2: c[3], scales2: c[4], out2: c[5],
        values0: d[0], gates0: d[1], gate_bias0: d[2], norm0: d[3], recent0: d[4], entries0: d[5],
        values1: e[0], gates1: e[1], gate_bias1: e[2], norm1: e[3], recent1: e[4], entries1: e[5],
        positions: vector("positions", torch.int32), cos_sin_cache: matrix("cos_sin_cache", torch.float32),
        rows: vector("rows", torch.int32), sequences: vector("sequences", torch.int32),
        seq_lens: vector("seq_lens", torch.int32), slot_mapping: vector("slot_mapping", torch.int32),
        recent_table: matrix("recent_table", torch.int32), entry_table: matrix("entry_table", torch.int32),
    ) -> None:  # fmt: skip
        tensors = (
            x0, weight0, bias0, slots0, scales0, out0, x1, weight1, bias1, slots1, scales1, out1,
            x2, weight2, bias2, slots2, scales2, out2,
            values0, gates0, gate_bias0, norm0, recent0, entries0,
            values1, gates1, gate_bias1, norm1, recent1, entries1,
        )  # fmt: skip
        groups = rows, sequences, seq_lens, slot_mapping, recent_table, entry_table
        with T.Kernel(firsts(tensors, groups)[-1], threads=32 * _WARPS):
            shared = T.alloc_shared((max(floats),), T.float32)
            T.annotate_min_blocks_per_sm(blocks_per_sm)
            T.import_source(HEADER + ROWS_HEADER)
            T.pdl_trigger()
            prefetch_all(tensors, (positions, cos_sin_cache), groups)
            T.pdl_sync()
            run_all(shared, tensors, (positions, cos_sin_cache), groups)

    return make_rows
