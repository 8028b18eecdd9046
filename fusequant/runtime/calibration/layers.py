"""Fills a layer's packed weights from its inputs, and gives its outputs.

Inputs and outputs are FP32 pairs [2, tokens, ...]: first as the unquantized model has them, then as the model has them
with every earlier layer quantized. Each layer is rounded to bring the second back to the first.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.formats import Quantized
from fusequant.kernels.reference import fused, scales
from fusequant.runtime.calibration.moments import Moments, Sample, estimate, measure
from fusequant.runtime.calibration.rounding import nearest, round_with_feedback, scales_for
from fusequant.runtime.packed_weight import PackedWeight
from fusequant.runtime.recipes import Scheme

# Values in the weights, moments and inputs of the experts that are rounded together.
_CPU_BATCH, _GPU_BATCH = 1 << 25, 1 << 29
_CPU_SLAB = 1 << 17  # values cast at once, which then stay in cache
# Room above the largest value seen. E4M3 block scales span 15 octaves, so an unused one costs no precision.
_WEIGHT_HEADROOM, _INPUT_HEADROOM = 2.0, 2.0
_FEW_TOKENS = 256  # too few to tell how large an expert's inputs get


class Projection(NamedTuple):
    """A packed weight to fill, with its original values [experts, parts, rows, width] on any device."""

    packed: PackedWeight
    values: Tensor
    bias: Tensor | None
    least_amax: Tensor  # [experts, parts]; see `PackedWeight.assign`


def _amax(values: Tensor) -> Tensor:
    return values.abs().amax() if values.numel() else values.new_zeros(())


def _input_scale(amax: Tensor, scheme: Scheme) -> Tensor | None:
    """Inputs that were all zero say nothing, and the scale 0 leaves each row its own."""
    return scales.tensor_scale_for(amax * _INPUT_HEADROOM).where(amax > 0, 0.0) if scheme.takes_input_scales else None


def after_cast(x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Tensor:
    """The numbers that enter the product, as the reference layers have them but with no codes in between."""
    if (fmt := scheme.activations) is None or not len(x):
        return x
    width, out = x.shape[1], x.new_empty(x.shape)
    step = max(1, _CPU_SLAB // width) if x.is_cpu else len(x)
    for rows, result in zip(x.split(step), out.split(step), strict=True):
        blocks = scales.to_blocks(rows, fmt.block)[:, 0]
        amax, tensor_scale = blocks.abs().amax(2, keepdim=True), None
        if fmt.scale == "e4m3":
            tensor_scale = scales.tensor_scale_for(amax.amax(1, keepdim=True))
            tensor_scale = tensor_scale if input_scale is None else input_scale.where(input_scale > 0, tensor_scale)
        scale, multiplier = scales_for(amax, fmt, tensor_scale)
        values = nearest(blocks * multiplier, fmt.element).mul_(scale)
        result.copy_((values if tensor_scale is None else values.mul_(tensor_scale)).flatten(1)[:, :width])
    return out


def _tensor_scale(packed: PackedWeight, amax: Tensor, least: Tensor) -> Tensor | None:
    return None if packed.tensor_scale is None else scales.tensor_scale_for(amax.maximum(least)) * _WEIGHT_HEADROOM


def _store(packed: PackedWeight, at: tuple[slice, ...], result: Quantized) -> None:
    data, sf = result.data.reshape(packed.codes[at].shape), result.sf.reshape(packed.scales[at].shape)
    tensor_scale = None if result.tensor_scale is None else result.tensor_scale.reshape(data.shape[:-2])
    packed.store(Quantized(data, sf, result.format, tensor_scale), at)


def _set_input_scale(packed: PackedWeight, at: tuple[int, ...], scale: Tensor | None) -> None:
    if scale is not None:
        packed.hold_input_scales()
        packed.input_scale[at] = scale  # type: ignore[index]


def calibrate_linear(projection: Projection, scheme: Scheme, x: Tensor) -> Tensor:
    """[2, tokens, groups, width] to [2, tokens, groups, rows / groups]. Each group meets its own rows."""
    packed, (groups, width) = projection.packed, x.shape[2:]
    values = projection.values.to(x.device, torch.float32).reshape(groups, -1, width)
    input_scale = _input_scale(_amax(x), scheme)
    original, actual = x[0], after_cast(x[1].flatten(0, 1), scheme, input_scale).view_as(x[1])
    # Groups that share a block of scales must be rounded together, on the inputs of all.
    count = 1 if values.shape[1] % packed.format.block[0] else groups
    samples = map(Sample, original.reshape(-1, count, width).unbind(1), actual.reshape(-1, count, width).unbind(1))
    tensor_scale = _tensor_scale(packed, _amax(values), projection.least_amax)
    each = None if tensor_scale is None else tensor_scale.expand(count, 1)
    result = round_with_feedback(values.view(count, 1, -1, width), estimate(list(samples)), packed.format, each)
    _store(packed, (), Quantized(*result, packed.format, tensor_scale))
    _set_input_scale(packed, (), input_scale)
    pairs = (original, values), (actual, packed.dequantize().view_as(values))
    out = torch.stack([torch.einsum("tgw,grw->tgr", *pair) for pair in pairs])
    return out if projection.bias is None else out.add_(projection.bias)


def _round_experts(
    projection: Projection, experts: range, samples: Sequence[Sample], prior: Moments | None = None
) -> list[tuple[Tensor, Tensor]]:
    """Each expert's original and actual products."""
    packed, chunk = projection.packed, slice(experts.start, experts.stop)
    values = projection.values[chunk].to(packed.codes.device, torch.float32)
    tensor_scale = _tensor_scale(packed, values.abs().amax((2, 3)), projection.least_amax[chunk])
    result = round_with_feedback(values, estimate(samples, prior), packed.format, tensor_scale)
    _store(packed, (chunk,) if packed.holds_experts else (), result)
    return [
        (
            F.linear(sample.original, weight.flatten(0, 1), projection.bias),
            F.linear(sample.actual, packed.dequantize(at=_at(packed, expert)).flatten(0, -2), projection.bias),
        )
        for expert, weight, sample in zip(experts, values, samples, strict=True)
    ]


def _at(packed: PackedWeight, expert: int) -> tuple[int, ...]:
    return (expert,) if packed.holds_experts else ()


def _batches(gate_up: Projection, visits: Sequence[int], on_cpu: bool) -> list[range]:
    count, _, rows, width = gate_up.values.shape
    each = max(rows, width) * (2 * rows + 2 * width + 2 * sum(visits) // count)
    step = max(1, (_CPU_BATCH if on_cpu else _GPU_BATCH) // each)
    return [range(first, min(count, first + step)) for first in range(0, count, step)]


def calibrate_experts(
    gate_up: Projection, down: Projection, scheme: Scheme, clamp: float | None, x: Tensor, routing: Tensor
) -> Tensor:
    """SwiGLU experts, from x [2, tokens, hidden] and each expert's routing weight [2, tokens, experts].

    A dense MLP is one expert with the weight 1.
    """
    input_scale = _input_scale(_amax(x), scheme)
    _set_input_scale(gate_up.packed, (), input_scale)
    original, actual, out = x[0], after_cast(x[1], scheme, input_scale), torch.zeros_like(x)
    prior = measure(Sample(original, actual))[0] if routing.shape[2] > 1 else None
    tokens = [column.nonzero()[:, 0] for column in (routing != 0).any(0).T]
    visits = [len(rows) for rows in tokens]
    for experts in _batches(gate_up, visits, x.is_cpu):
        samples = [Sample(original[tokens[e]], actual[tokens[e]], routing[1, tokens[e], e].abs()) for e in experts]
        for i, products in enumerate(_round_experts(gate_up, experts, samples, prior)):
            wanted, hidden = (fused.activate(product, clamp) for product in products)
            scale = _input_scale(torch.maximum(_amax(wanted), _amax(hidden)), scheme)
            _set_input_scale(down.packed, _at(down.packed, experts[i]), scale)
            samples[i] = Sample(wanted, after_cast(hidden, scheme, scale), samples[i].importance)
        for expert, products in zip(experts, _round_experts(down, experts, samples), strict=True):
            for total, weights, product in zip(out, routing[:, tokens[expert], expert], products, strict=True):
                total.index_add_(0, tokens[expert], product.mul_(weights[:, None]))
    if (held := down.packed.input_scale) is not None and down.packed.holds_experts:
        held[held.new_tensor(visits) < _FEW_TOKENS] = held.amax()
    return out
