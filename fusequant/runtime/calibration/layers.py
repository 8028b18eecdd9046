"""Fills a layer's packed weights from its inputs, and gives its outputs.

Inputs and outputs are FP32 pairs [2, tokens, ...]: first as the unquantized model has them, then as the model has them
with every earlier layer quantized. Each layer is rounded to bring the second back to the first. One whose output is
added to the residual stream is given that `stream` too, and also undoes a part of the error that is in it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.formats import NVFP4, Quantized
from fusequant.kernels.reference import fused, scales
from fusequant.runtime.calibration.gradients import mixed_over_tokens, row_feedback
from fusequant.runtime.calibration.moments import Sample, estimate, shared_by_experts
from fusequant.runtime.calibration.rounding import nearest, round_with_feedback, scales_for
from fusequant.runtime.calibration.routes import Visits, visits_of
from fusequant.runtime.calibration.smoothing import clipped, smoothing_scales
from fusequant.runtime.packed_weight import PackedWeight
from fusequant.runtime.recipes import Scheme

# Values in the weights, moments and inputs of the experts that are rounded together.
_CPU_BATCH = 1 << 25
_GPU_BYTES_A_VALUE = 64  # of its whole memory. A batch peaks near 9 bytes a value, and the activations need the rest.
_CPU_SLAB = 1 << 17  # values cast at once, which then stay in cache
# Room above the largest value seen. E4M3 block scales span 15 octaves, so an unused one costs no precision.
_WEIGHT_HEADROOM, _INPUT_HEADROOM = 2.0, 2.0
_FEW_TOKENS = 256  # too few to tell how large an expert's inputs get
# How much of the stream's error a fit aims to undo. A token's experts divide theirs, and each is damped on its own.
_DENSE_SHARE, _ROUTED_SHARE = 0.5, 1.0


class Stack(Protocol):
    """Original values [experts, parts, rows, width]: a tensor, or what reads some experts at a time."""

    def __getitem__(self, experts: slice) -> Tensor: ...


class Projection(NamedTuple):
    """A packed weight to fill, with its original values on any device."""

    packed: PackedWeight
    values: Stack
    bias: Tensor | None = None
    least_amax: float = 0.0  # see `PackedWeight.assign`
    shares_scale: bool = False  # its parts have one tensor scale
    is_filled: bool = False  # the source has this format, so its codes stay


def _amax(values: Tensor) -> Tensor:
    return values.abs().amax() if values.numel() else values.new_zeros(())


def _input_scale(amax: Tensor, scheme: Scheme) -> Tensor | None:
    """Inputs that were all zero say nothing, and the scale 0 leaves each row its own. Only NVFP4 gains from one."""
    if scheme.takes_input_scales and scheme.activations == NVFP4:
        return scales.tensor_scale_for(amax * _INPUT_HEADROOM).where(amax > 0, 0.0)
    return None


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


def _tensor_scale(projection: Projection, amax: Tensor) -> Tensor | None:
    """`amax` is [experts, parts]."""
    if projection.packed.tensor_scale is None:
        return None
    amax = amax.amax(1, keepdim=True).expand_as(amax) if projection.shares_scale else amax
    return scales.tensor_scale_for(amax.clamp(min=projection.least_amax)) * _WEIGHT_HEADROOM


def _store(packed: PackedWeight, at: tuple[slice, ...], result: Quantized) -> None:
    data, sf = result.data.reshape(packed.codes[at].shape), result.sf.reshape(packed.scales[at].shape)
    tensor_scale = None if result.tensor_scale is None else result.tensor_scale.reshape(data.shape[:-2])
    packed.store(Quantized(data, sf, result.format, tensor_scale), at)


def _set_input_scale(packed: PackedWeight, at: tuple[int, ...], scale: Tensor | None) -> None:
    if scale is not None:
        packed.hold_input_scales()
        packed.input_scale[at] = scale  # type: ignore[index]


def _at(packed: PackedWeight, expert: int) -> tuple[int, ...]:
    return (expert,) if packed.holds_experts else ()


def _beside(stream: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Each token's importance, and what it owes. A norm follows, so little that is added to a long row will show."""
    if stream is None:
        return None, None
    lengths = stream[0].norm(dim=1)
    return (lengths.median() / lengths).nan_to_num(1.0).clamp_(max=1), clipped(stream[0] - stream[1]) * _DENSE_SHARE


def calibrate_linear(
    projection: Projection, scheme: Scheme, x: Tensor, stream: Tensor | None = None, gradients: Sequence[Tensor] = ()
) -> Tensor:
    """[2, tokens, groups, width] to [2, tokens, groups, rows / groups]. Each group meets its own rows.

    `gradients`, for a single group, tell which errors of the output matter.
    """
    packed, (tokens, groups, width) = projection.packed, x.shape[1:]
    values = projection.values[:].to(x.device, torch.float32).reshape(groups, -1, width)
    input_scale = _input_scale(_amax(x), scheme)
    original, actual = x[0], after_cast(x[1].flatten(0, 1), scheme, input_scale).view_as(x[1])
    if not projection.is_filled:
        # Groups that share a block of scales must be rounded together, on the inputs of all.
        count = 1 if values.shape[1] % packed.format.block[0] else groups
        pairs = zip(*(each.reshape(-1, count, width).unbind(1) for each in (original, actual)), strict=True)
        feedback = row_feedback(gradients) if gradients and packed.format.block[0] == 1 else None
        mixed = mixed_over_tokens(actual[:, 0], gradients, feedback) if gradients else None
        moments = estimate([Sample(first, second, *_beside(stream), mixed) for first, second in pairs])
        tensor_scale = _tensor_scale(projection, _amax(values).view(1, 1))
        each = None if tensor_scale is None else tensor_scale.expand(count, 1)
        result = round_with_feedback(values.view(count, 1, -1, width), moments, packed.format, each, feedback)
        _store(packed, (), Quantized(*result, packed.format, tensor_scale))
    _set_input_scale(packed, (), input_scale)
    out = x.new_empty(2, tokens, groups, values.shape[1])
    out[0] = torch.einsum("tgw,grw->tgr", original, values)
    out[1] = torch.einsum("tgw,grw->tgr", actual, packed.dequantize().view_as(values))
    return out if projection.bias is None else out.add_(projection.bias)


def _round_experts(
    projection: Projection, experts: range, values: Tensor, samples: Sequence[Sample], prior: Tensor | None = None
) -> None:
    if not projection.is_filled:
        packed, tensor_scale = projection.packed, _tensor_scale(projection, values.abs().amax((2, 3)))
        result = round_with_feedback(values, estimate(samples, prior), packed.format, tensor_scale)
        _store(packed, (slice(experts.start, experts.stop),) if packed.holds_experts else (), result)


def _product(projection: Projection, expert: int, x: Tensor) -> Tensor:
    """With the expert's rounded weights."""
    packed = projection.packed
    return F.linear(x, packed.dequantize(at=_at(packed, expert)).flatten(0, -2), projection.bias)


def _batches(gate_up: PackedWeight, visits: Sequence[Visits], device: torch.device) -> list[range]:
    count, (rows, width) = len(visits), gate_up.shape[-2:]
    each = max(rows, width) * (2 * rows + 2 * width + 2 * sum(len(own.tokens) for own in visits) // count)
    most = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_A_VALUE if device.type == "cuda" else 0
    step = max(1, (most or _CPU_BATCH) // each)
    return [range(first, min(count, first + step)) for first in range(0, count, step)]


def _owed(error: Tensor, routing: Tensor, visits: Visits, expert: int) -> Tensor:
    """The expert's part of its tokens' `error`, before its routing weight multiplies it."""
    weights = routing[visits.tokens]
    share = (_ROUTED_SHARE if routing.shape[1] > 1 else _DENSE_SHARE) / (weights != 0).sum(1)
    return clipped(error) * (share / weights[:, expert]).nan_to_num(0.0, 0.0, 0.0)[:, None]


def calibrate_experts(
    gate_up: Projection,
    down: Projection,
    scheme: Scheme,
    clamp: float | None,
    x: Tensor,
    routing: Tensor,
    *,
    router: Tensor | None = None,
    stream: Tensor | None = None,
    smooth: bool = False,
) -> Tensor:
    """SwiGLU experts, from x [2, tokens, hidden] and each expert's routing weight [2, tokens, experts].

    A dense MLP is one expert with the weight 1. `router` is the router's weight, if that is known. With `smooth`,
    scales move from each expert's up projection to its down projection.
    """
    input_scale = _input_scale(_amax(x), scheme)
    _set_input_scale(gate_up.packed, (), input_scale)
    original, actual, out = x[0], after_cast(x[1], scheme, input_scale), torch.zeros_like(x)
    prior, correction = shared_by_experts(original, actual) if routing.shape[2] > 1 else (None, None)
    visits = visits_of(routing, None if router is None else x[1] @ router.T, down.packed.shape[-1])
    smooth = smooth and clamp is None and gate_up.bias is None and not (gate_up.is_filled or down.is_filled)
    for experts in _batches(gate_up.packed, visits, x.device):
        chunk = slice(experts.start, experts.stop)
        firsts, seconds = (each.values[chunk].to(x.device, torch.float32, copy=smooth) for each in (gate_up, down))
        wanted = [
            fused.activate(F.linear(original[tokens], first.flatten(0, 1), gate_up.bias), clamp)
            for (tokens, _), first in zip(visits[chunk], firsts, strict=True)
        ]
        for i in range(len(experts) if smooth else 0):
            factors = smoothing_scales(wanted[i] * visits[experts[i]].importance[:, None])
            firsts[i, 1] /= factors[:, None]
            wanted[i] /= factors
            seconds[i] *= factors
        samples = [
            Sample(original[tokens] if correction is None else None, actual[tokens], importance)
            for tokens, importance in visits[chunk]
        ]
        firsts = firsts if correction is None else firsts @ correction
        _round_experts(gate_up, experts, firsts, samples, prior)
        for i, expert in enumerate(experts):
            hidden, (tokens, importance) = (
                fused.activate(_product(gate_up, expert, samples[i].actual), clamp),
                visits[expert],
            )
            scale, owed = _input_scale(torch.maximum(_amax(wanted[i]), _amax(hidden)), scheme), None
            _set_input_scale(down.packed, _at(down.packed, expert), scale)
            if stream is not None:  # with the errors of the experts before
                error = (stream[0, tokens] - stream[1, tokens]).add_(out[0, tokens]).sub_(out[1, tokens])
                owed = _owed(error, routing[1], visits[expert], expert)
            # A routed expert has too few tokens to fit the errors of its inputs: on unseen text that adds to them.
            samples[i] = Sample(
                wanted[i] if correction is None else None, after_cast(hidden, scheme, scale), importance, owed
            )
        _round_experts(down, experts, seconds, samples)
        for expert, second, hidden, sample in zip(experts, seconds, wanted, samples, strict=True):
            tokens = visits[expert].tokens
            products = F.linear(hidden, second[0], down.bias), _product(down, expert, sample.actual)
            for total, weights, product in zip(out, routing[:, tokens, expert], products, strict=True):
                total.index_add_(0, tokens, product.mul_(weights[:, None]))
    if (held := down.packed.input_scale) is not None and down.packed.holds_experts and scheme.activations == NVFP4:
        routed = (routing != 0).any(0).sum(0)
        held[routed < _FEW_TOKENS] = held.amax()
    return out
