"""Expert layers built from other libraries' grouped GEMMs, over the weights of one of ours.

Each peer's routes are sorted before the clock starts, and our kernels do the steps that it has none for.
"""

import functools
import importlib
import json
import operator
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusequant as fq
from fusequant.kernels.cuda.moe.routes import combine
from fusequant.runtime.packed_weight import PackedWeight

Prepared = Callable[[], Tensor]

_HUMMING_FORMATS: dict[str, Any] = {
    "nvfp4": (
        {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
        {"dtype": "bfloat16"},
    ),
    "mxfp4": (
        {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
        {"dtype": "float8e4m3", "group_size": 128},
    ),
    "int4": ({"dtype": "uint4", "group_size": 32}, {"dtype": "bfloat16"}),  # it too subtracts 8 from a code
}
HUMMING_RECIPES, HUMMING_LAYOUTS = tuple(_HUMMING_FORMATS), ("indexed", "grouped_contiguous")


@functools.cache
def installed(name: str) -> Any:
    """The module, or None."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"the columns of {name} stay empty: {error}", file=sys.stderr)
        return None


def warm_up(calls: Iterable[Callable[[], object]]) -> None:
    """All at once: a peer compiles a kernel for each shape at its first call, which takes it seconds."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(operator.call, calls))


def _sorted_rows(indices: Tensor, experts: int, alignment: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each route's row, each row's token, and each expert's first row, with every expert's rows padded."""
    chosen, order = indices.flatten().sort()
    counts = chosen.bincount(minlength=experts)
    dense, starts = (F.pad(each.cumsum(0), (1, 0)) for each in (counts, -(-counts // alignment) * alignment))
    rows = torch.arange(len(order), device=order.device) + (starts - dense)[chosen]
    row_tokens = rows.new_zeros(int(starts[-1])).index_put_((rows,), order // indices.shape[1])
    return rows[order.argsort()].view_as(indices).int(), row_tokens, starts


def _gathered(rows: Tensor, tokens: Tensor) -> Tensor:
    """In pieces of 16 bytes, which is fastest."""
    return rows.view(torch.complex128).index_select(0, tokens).view(rows.dtype)


def deep_gemm_experts(layer: fq.nn.QuantExperts, x: Tensor, indices: Tensor, weights: Tensor) -> Prepared:
    """DeepGEMM's contiguous layout, with tile-kernels' casts."""
    deep_gemm, casts = installed("deep_gemm"), installed("tile_kernels").quant
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()
    route_rows, row_tokens, _ = _sorted_rows(indices, layer.num_experts, alignment)
    row_experts = torch.full_like(row_tokens, -1).index_put_((route_rows.long(),), indices).int()

    def product(tokens: Any, weight: PackedWeight) -> Tensor:
        codes, scales = (part.flatten(1, -2) for part in weight.part())
        out = x.new_empty((len(row_tokens), codes.shape[1]))
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(tuple(tokens), (codes, scales), out, row_experts)
        return out

    def run() -> Tensor:
        codes, scales = casts.per_token_cast(x, "e4m3", 128, use_tma_aligned_col_major_sf=True)
        hidden = product((_gathered(codes, row_tokens), scales.T.index_select(1, row_tokens).T), layer.gate_up)
        cast = casts.swiglu_forward_and_per_token_cast(hidden, "e4m3", 128, use_tma_aligned_col_major_sf=True)
        return combine(product(cast, layer.down), route_rows, weights)

    return run


def humming_layer(recipe: str, outputs: int, width: int, experts: int | None = None) -> Any:
    weights, inputs = (config.copy() for config in _HUMMING_FORMATS[recipe])
    options = {"weight_config": weights, "input_config": inputs, "num_experts": experts, "torch_dtype": torch.bfloat16}
    with torch.device("cuda"):
        return importlib.import_module("humming.layer").HummingLayer(outputs, width, **options)


class HummingExperts:
    """It has one NVFP4 tensor scale for an expert's gate and up, so ours must have the same."""

    def __init__(self, layer: fq.nn.QuantExperts, recipe: str) -> None:
        self.experts, self.casts = layer.num_experts, layer.scheme.activations is not None
        self.gemms = [self._loaded(weight, recipe) for weight in (layer.gate_up, layer.down)]

    def _loaded(self, weight: PackedWeight, recipe: str) -> Any:
        codes, scales = (part.flatten(1, -2) for part in weight.part())
        gemm = humming_layer(recipe, codes.shape[1], weight.shape[-1], self.experts)
        gemm.weight.copy_(codes.view(torch.int32))
        gemm.weight_scale.copy_(scales.view(gemm.weight_scale.dtype))
        if weight.tensor_scale is not None:
            gemm.weight_scale_2.view(-1).copy_(weight.tensor_scale.view(self.experts, -1)[:, 0])
        gemm.transform()
        return gemm

    def _with_routes(self, gemm: Any, layout: str, indices: Tensor, top_k: int) -> Callable[..., Tensor]:
        from humming.testing.data import generate_moe_tensors
        from humming.tune import get_heuristics_config

        tuning = get_heuristics_config(gemm.humming_config, shape_m=indices.numel(), gemm_type=layout)
        _, *tables = generate_moe_tensors(indices, self.experts, layout, tuning["block_shape"][0])
        options = dict(zip(("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))
        options |= {"compute_config": json.dumps({"gemm_type": layout}), "tuning_config": json.dumps(tuning)}
        return lambda x, scales=None: gemm(x, input_scale=scales, top_k=top_k, valid_shape_m=indices.numel(), **options)

    def prepared(self, layout: str, x: Tensor, indices: Tensor, weights: Tensor) -> Prepared:
        route_rows, row_tokens, _ = _sorted_rows(indices, self.experts, 1)
        if layout == "indexed":
            route_rows = torch.arange(indices.numel(), device=x.device, dtype=torch.int32).view_as(indices)
        first = self._with_routes(self.gemms[0], layout, indices, indices.shape[1])
        second = self._with_routes(self.gemms[1], layout, indices, 1)

        def run() -> Tensor:
            tokens = fq.ops.per_token_cast(x, "e4m3", 128, round_sf=True) if self.casts else [x]
            hidden = first(*(part if layout == "indexed" else _gathered(part, row_tokens) for part in tokens))
            if self.casts:
                rows = second(*fq.ops.swiglu_forward_and_per_token_cast(hidden, "e4m3", 128, round_sf=True))
            else:
                rows = second(fq.ops.swiglu_forward(hidden, "bf16"))
            return combine(rows, route_rows, weights)

        return run
