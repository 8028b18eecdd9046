"""The PyTorch back end. It defines every kernel's result."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fusequant.kernels import backend
from fusequant.kernels.backend import LinearSpec, MatrixSpec, WeightTensors
from fusequant.kernels.formats import Format, Quantized, Weight
from fusequant.kernels.options import Norm, Prologue, SwiGLU
from fusequant.kernels.plans import QuantizedSpec, TensorSpec
from fusequant.kernels.reference import activations, casts, fused, layers, sparse, steps, streams
from fusequant.kernels.steps import (
    Angles,
    Compression,
    Groups,
    Limits,
    NewTokens,
    Pages,
    Projection,
    Reader,
    Rows,
    Update,
)


class Reference:
    """The base of every back end. Under graph capture its shapes are fixed, and it reads nothing on the host."""

    # A back end that has nothing to plan replaces these.
    linear = staticmethod(layers.linear)
    linear_of_codes = staticmethod(layers.linear_of_codes)
    mlp = staticmethod(layers.mlp)
    mlp_of_codes = staticmethod(layers.mlp_of_codes)
    routed_linear = staticmethod(layers.routed_linear)
    experts = staticmethod(layers.experts)
    experts_of_codes = staticmethod(layers.experts_of_codes)

    step_limits: Limits | None = None
    add_norm = staticmethod(steps.add_norm)
    total = staticmethod(steps.total)
    route = staticmethod(steps.route)
    weigh_streams = staticmethod(steps.weigh_streams)
    rope_and_store = staticmethod(steps.rope_and_store)
    prefill_attention = staticmethod(steps.prefill_attention)
    absorb_queries = staticmethod(steps.absorb_queries)
    decode_attention = staticmethod(steps.decode_attention)
    project = staticmethod(steps.project)
    norm_and_project = staticmethod(steps.norm_and_project)
    route_and_project = staticmethod(steps.route_and_project)
    project_plain = staticmethod(steps.project_plain)
    transform_rows = staticmethod(sparse.transform_rows)
    store_rows = staticmethod(sparse.store_rows)
    compress = staticmethod(sparse.compress)
    choose_keys = staticmethod(sparse.choose_keys)
    sparse_attention = staticmethod(sparse.sparse_attention)
    route_by_table = staticmethod(steps.route_by_table)
    spread_streams = staticmethod(streams.spread_streams)
    merge_streams = staticmethod(streams.merge_streams)

    def projects_many(self, projections: Sequence[Projection], top_k: int, gated: bool) -> bool:
        return False

    def add_norm_for(
        self,
        readers: Iterable[Reader],
        residual: Tensor,
        update: Update,
        multiplier: float,
        weight: Tensor,
        eps: float,
        router: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None, Mapping[int, Quantized]]:
        """Each reader casts for itself."""
        return *self.add_norm(residual, update, multiplier, weight, eps, router), {}

    def rope_and_attend(
        self,
        tokens: NewTokens,
        cache: Tensor,
        pages: Pages,
        scale: float,
        width: int,
        window: int | None,
        weight: Tensor | Quantized | None,
    ) -> Tensor:
        """One by one, for a back end that doesn't fuse them."""
        queries = self.rope_and_store(*tokens, cache)
        if weight is not None:
            queries = self.absorb_queries(queries, weight, tokens.rotary.query.rotated_from)
        return self.decode_attention(queries, cache, pages, scale, width, window, weight)

    def make_rows(
        self,
        jobs: Sequence[Rows],
        angles: Angles | None = None,
        compressions: Sequence[Compression] = (),
        groups: Groups | None = None,
    ) -> list[Tensor]:
        """One by one, for a back end that doesn't fuse them."""
        return sparse.make_rows(
            jobs,
            angles,
            compressions,
            groups,
            transform=self.transform_rows,
            store=self.store_rows,
            compress=self.compress,
        )

    def failures(self) -> str | None:
        return None

    def quantize_nvfp4(self, x: Tensor, fmt: Format, tensor_scale: Tensor) -> Quantized:
        return casts.quantize(x, fmt, tensor_scale)

    def weight(self, tensors: WeightTensors, layer: LinearSpec) -> Quantized:
        return Weight.of(*tensors, layer.weights)

    def plan_cast(
        self,
        x: MatrixSpec,
        fmt: Format,
        floor: float,
        data: TensorSpec | None,
        sf: TensorSpec,
        seed: TensorSpec | None,
    ) -> backend.CastPlan:
        return casts.cast

    def plan_cast_and_back(self, x: TensorSpec, fmt: Format, floor: float) -> backend.CastAndBackPlan:
        return casts.cast_and_back

    def plan_cast_back(self, x: QuantizedSpec, out: TensorSpec) -> backend.CastBackPlan:
        return casts.cast_back

    def plan_cast_lossless(self, x: QuantizedSpec, out: QuantizedSpec) -> backend.CastLosslessPlan:
        return casts.cast_lossless

    def plan_cast_with_scales(self, x: TensorSpec, out: QuantizedSpec) -> backend.CastWithScalesPlan:
        return casts.cast_with_scales

    def plan_unpack_e2m1(self, data: TensorSpec, out: TensorSpec) -> backend.UnpackPlan:
        return casts.unpack_e2m1

    def plan_swiglu(
        self, x: TensorSpec, options: SwiGLU[TensorSpec], out: MatrixSpec, floor: float
    ) -> backend.SwiGLUPlan:
        return fused.swiglu

    def plan_swiglu_backward(
        self,
        x: TensorSpec,
        grad: TensorSpec,
        options: SwiGLU[TensorSpec],
        x_grad: TensorSpec,
        weight_grad: TensorSpec | None,
        forward: TensorSpec | None,
    ) -> backend.SwiGLUBackwardPlan:
        return fused.swiglu_backward

    def plan_rms_norm_cast(
        self, x: TensorSpec, norm: Norm[TensorSpec], out: QuantizedSpec, floor: float
    ) -> backend.NormPlan:
        return fused.rms_norm_cast

    def plan_prologue(self, x: TensorSpec, options: Prologue[TensorSpec], out: QuantizedSpec) -> backend.ProloguePlan:
        return activations.prologue

    def plan_linear(self, x: TensorSpec, layer: LinearSpec) -> backend.LinearPlan:
        return lambda x, weight, bias: self.linear(x, self.weight(weight, layer), bias, layer.activations)

    def plan_linear_of_codes(
        self, x: QuantizedSpec, layer: LinearSpec, dtype: torch.dtype
    ) -> backend.LinearOfCodesPlan:
        return lambda x, weight, bias: self.linear_of_codes(x, self.weight(weight, layer), bias, dtype)

    def plan_mlp(self, x: TensorSpec, gate_up: LinearSpec, down: LinearSpec, clamp: float | None) -> backend.MLPPlan:
        def run(
            x: Tensor, first: WeightTensors, first_bias: Tensor | None, second: WeightTensors, bias: Tensor | None
        ) -> Tensor:
            weights = self.weight(first, gate_up), first_bias, self.weight(second, down), bias
            return self.mlp(x, *weights, down.activations, clamp)

        return run

    def plan_routed_linear(self, x: TensorSpec, indices: TensorSpec, layer: LinearSpec) -> backend.RoutedLinearPlan:
        return lambda x, indices, weight: self.routed_linear(x, indices, self.weight(weight, layer), layer.activations)

    def plan_experts(
        self,
        x: TensorSpec,
        indices: TensorSpec,
        weights: TensorSpec,
        gate_up: LinearSpec,
        down: LinearSpec,
        clamp: float | None,
    ) -> backend.ExpertsPlan:
        def run(x: Tensor, indices: Tensor, weights: Tensor, first: WeightTensors, second: WeightTensors) -> Tensor:
            stacks = self.weight(first, gate_up), self.weight(second, down)
            return self.experts(x, indices, weights, *stacks, down.activations, clamp)

        return run

    def plan_mlp_of_codes(
        self, x: QuantizedSpec, gate_up: LinearSpec, down: LinearSpec, clamp: float | None, dtype: torch.dtype
    ) -> backend.MLPOfCodesPlan:
        return lambda x, first, first_bias, second, bias: self.mlp_of_codes(
            x, self.weight(first, gate_up), first_bias, self.weight(second, down), bias, clamp, dtype
        )

    def plan_experts_of_codes(
        self,
        x: QuantizedSpec,
        indices: TensorSpec,
        weights: TensorSpec,
        gate_up: LinearSpec,
        down: LinearSpec,
        clamp: float | None,
        dtype: torch.dtype,
    ) -> backend.ExpertsOfCodesPlan:
        return lambda x, indices, weights, first, second: self.experts_of_codes(
            x, indices, weights, self.weight(first, gate_up), self.weight(second, down), clamp, dtype
        )
