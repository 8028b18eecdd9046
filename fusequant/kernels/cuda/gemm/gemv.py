"""Up to three products in one launch, for few tokens, where launches and the reading of weights set the time.

A thread block takes one or two slabs of 16 weight rows, gate's and up's or adjacent ones, and the tokens or routes
that meet them. Its warps split K, load their weights before the previous launch has ended, cast their own part of the
tokens, and add up in a fixed order. Routes need no sorting, and the row of one that names no expert is not written.

With `by_eights`, dense weights stay in registers while up to 32 tokens pass them, eight at a time.

Before the products a thread block can add an update to the residual and normalize it, or choose the tokens' experts.

With a `RingTiling`, Hopper takes a shared expert and routed ones for up to 64 tokens. Each multiprocessor then has one
thread block, which counts all routes and takes an even run of the slabs that they need. Bulk copies bring those
through a ring in shared memory, and each meets up to 16 of its expert's tokens, which stay in registers.
"""

from typing import Any

import tilelang.language as T
import torch

from fusequant.kernels.cuda.common.chunks import extern, matrix, vector
from fusequant.kernels.cuda.common.scalars import SCALARS_HEADER, header_of, kind
from fusequant.kernels.cuda.gemm.cpp_bodies import sources
from fusequant.kernels.cuda.gemm.weights import FULL_HEADER
from fusequant.kernels.cuda.moe.router import ROUTER_HEADER, router_type
from fusequant.kernels.cuda.specs import WEIGHT_NAMES, Gemv, GemvPart, RingTiling
from fusequant.kernels.formats import AMAX_FLOORS, DATA_DTYPES, NVFP4, SCALE_DTYPES

_OWN_HEADERS = (header_of(__file__, name) for name in ("gemv_tokens", "gemv_weights", "gemv"))
_HEADER = "".join((FULL_HEADER, SCALARS_HEADER, ROUTER_HEADER, *_OWN_HEADERS))
_RING_HEADER = _HEADER + sources("cpp_bodies", "gemv_ring")


def _scheme(part: GemvPart, dtype: torch.dtype) -> str:
    fmt, cast = part.weights, part.activations
    scale_width = 32 if fmt.is_per_row else max(fmt.block[1], 32)
    choices = (
        "fq::gemv::decoded" if part.is_decoded else f"fq::gemv::in_{fmt.element}",
        f"fq::{WEIGHT_NAMES[fmt]}" if part.is_decoded else 0,
        fmt.bits,
        part.width,
        scale_width,
        0 if fmt.is_per_row else fmt.scales_shape(1, scale_width)[1] * SCALE_DTYPES[fmt.scale].itemsize,
        kind(torch.float16 if not part.is_decoded else torch.bfloat16 if cast else dtype),
        0 if cast is None else "fq::gemv::whole_row" if cast.is_per_row else cast.block[1],
        int(cast is not None and cast.scale != "fp32"),
    )
    return f"fq::gemv::Scheme<{', '.join(map(str, choices))}>"


def _function(config: Gemv) -> str:
    tiling, index = config.tiling, str(config.index_dtype).removeprefix("torch.")
    space, *sides = ("gemv::ring", 1, 1) if isinstance(tiling, RingTiling) else ("gemv", tiling.slabs, tiling.depth)
    shape = (
        tiling.warps, *sides, tiling.slots, kind(config.source), kind(config.dtype),
        int(config.gated), int(config.with_norm), int(config.by_eights), f"fq::gemv::{config.routes}",
        router_type(config.scoring, config.dtype) if config.scoring else f"{index}_t",
    )  # fmt: skip
    schemes = ", ".join(_scheme(part, config.dtype) for part in config.parts)
    return f"{space}::Kernel<fq::gemv::Shape<{', '.join(map(str, shape))}>, {schemes}>::run<{tiling.shared_bytes}>"


def _first(tensor: Any, is_used: bool = True) -> Any:
    return T.address_of(tensor[(0,) * len(tensor.shape)]) if is_used else extern("gemv::none")


def _stride(tensor: Any, side: int = 0) -> Any:
    return T.int32(tensor.strides[side])


def _part(config: Gemv, part: GemvPart, first_block: Any, later: Any, *tensors: Any) -> Any:
    (x, codes, scales, outer, bias, out), with_outer = tensors, part.weights == NVFP4 or part.with_input_scales
    pointers = *map(_first, (x, codes, scales)), _first(outer, with_outer), _first(bias, part.with_bias), _first(out)
    experts = T.max(codes.shape[0] >> int(config.gated), 1) if part.routed else 0
    sizes = x.shape[0], _stride(x), experts, codes.shape[1], _stride(out), first_block
    ahead = (*map(_first, later), *(each.shape[0] for each in later)) if part.with_next else ()
    return extern("gemv::make<fq::gemv::Part>", *pointers, *sizes, *ahead)


def _launch(
    config: Gemv, limit: Any, indices: Any, groups: Any, logits: Any, bias: Any, weights: Any, first: Any
) -> Any:
    fields = [limit, *(T.float32(AMAX_FLOORS[element]) for element in ("e4m3", "int8"))]
    if config.routes != "dense":
        fields += _first(indices), *indices.shape, _stride(indices), _stride(indices, 1), *groups
    if config.scoring:
        fields += _first(logits), _stride(logits), _first(bias, config.scoring.with_bias), _first(weights)
        fields += T.float32(config.scoring.routing.factor), first
    return extern("gemv::make<fq::gemv::Launch>", *fields)


def _norm(config: Gemv, tensors: Any, top_k: Any, terms: Any, multiplier: Any, eps: Any) -> Any:
    if not config.with_norm:
        return extern("gemv::make<fq::gemv::Norm>")
    fields = _first(tensors[0]), _stride(tensors[0]), *map(_first, tensors[1:]), top_k, terms, multiplier, eps
    return extern("gemv::make<fq::gemv::Norm>", *fields)


def gemv(config: Gemv) -> Any:
    """What `config` leaves out may be None. `top_k` and `terms` are as in `add_norm`, whose residual is `x0`."""

    def types(i: int) -> tuple[Any, ...]:
        fmt = config.parts[min(i, len(config.parts) - 1)].weights
        matrices, rows, columns, scale_rows, scale_columns = (T.dynamic(f"w{i}_{size}") for size in "mnkab")
        return (
            matrix(f"x{i}", config.source),
            T.Tensor((matrices, rows, columns), T.dtype(DATA_DTYPES[fmt.element])),
            T.Tensor((matrices, scale_rows, scale_columns), T.dtype(SCALE_DTYPES[fmt.scale])),
            vector(f"outer{i}", torch.float32),
            vector(f"bias{i}", config.dtype),
            matrix(f"out{i}", torch.float32 if config.gated else config.dtype),
        )

    def parts(first_blocks: Any, later: Any, *tensors: Any) -> list[Any]:
        return [
            _part(config, part, first_blocks[i], later, *tensors[6 * i : 6 * i + 6])
            for i, part in enumerate(config.parts)
        ]

    (a, b, c), dtype = map(types, range(3)), config.dtype

    @T.prim_func
    def gemv(
        x0: a[0], w0: a[1], sf0: a[2], outer0: a[3], bias0: a[4], out0: a[5],
        x1: b[0], w1: b[1], sf1: b[2], outer1: b[3], bias1: b[4], out1: b[5],
        x2: c[0], w2: c[1], sf2: c[2], outer2: c[3], bias2: c[4], out2: c[5],
        indices: matrix("indices", config.index_dtype, any_strides=True), logits: matrix("logits", torch.float32),
        router_bias: vector("router_bias", torch.float32), route_weights: matrix("route_weights", torch.float32),
        first_expert: T.int32,
        rows: matrix("rows", dtype), row_weights: matrix("row_weights", torch.float32),
        first_term: matrix("first_term", dtype), second_term: matrix("second_term", dtype),
        norm_weight: vector("norm_weight", dtype), summed: matrix("summed", dtype), normed: matrix("normed", dtype),
        top_k: T.int32, terms: T.int32, multiplier: T.float32, eps: T.float32,
        next_w: vector("next_w", torch.uint8), next_sf: vector("next_sf", torch.uint8),
        grid_width: T.int32, grid_height: T.int32, first_block1: T.int32, first_block2: T.int32,
        first_route_row: T.int32, are_grouped: T.int32, rows_a_route: T.float32, limit: T.float32,
    ) -> None:  # fmt: skip
        with T.Kernel(grid_width, grid_height, threads=config.tiling.threads):
            T.import_source(_RING_HEADER if isinstance(config.tiling, RingTiling) else _HEADER)
            T.annotate_min_blocks_per_sm(config.tiling.blocks_per_sm)
            shared = T.alloc_shared((config.tiling.shared_bytes // 4,), T.uint32)
            extern(
                _function(config), T.address_of(shared[0]),
                _launch(
                    config, limit, indices, (first_route_row, are_grouped, rows_a_route),
                    logits, router_bias, route_weights, first_expert,
                ),
                _norm(
                    config, (rows, row_weights, first_term, second_term, norm_weight, summed, normed),
                    top_k, terms, multiplier, eps,
                ),
                *parts(
                    (0, first_block1, first_block2), (next_w, next_sf),
                    x0, w0, sf0, outer0, bias0, out0, x1, w1, sf1, outer1, bias1, out1, x2, w2, sf2, outer2, bias2, out2
                ),
            )  # fmt: skip
            T.pdl_sync()  # for thread blocks that had no work; this also makes TileLang launch it as a dependent

    return gemv
