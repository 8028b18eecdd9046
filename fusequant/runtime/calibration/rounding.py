"""Rounding with error feedback (GPTQ: Frantar et al., 2022), for a batch of matrices at once.

The original weight W meets inputs X, and the rounded Q meets Y, which is X after the errors of earlier layers and the
activation cast. With YᵀY = LᵀL for a lower triangular L, ‖XWᵀ - YQᵀ‖² is a constant plus ‖L(W - Q)ᵀ + B‖², where
LᵀB = Yᵀ(X - Y)Wᵀ. Row j of that depends on the columns up to j alone, so each column in turn takes the codes that
cancel most of what the earlier ones left. An output that owes R beside XWᵀ adds YᵀR to LᵀB.

Columns are held as rows here, so that each is contiguous.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fusequant.kernels.formats import (
    AMAX_FLOORS,
    LARGEST,
    MANTISSA_BITS,
    SCALE_DTYPES,
    SMALLEST_NORMAL,
    Format,
    Quantized,
)
from fusequant.kernels.reference import elements, integers, scales
from fusequant.runtime.calibration.gradients import TURNS
from fusequant.runtime.calibration.graphs import replayed
from fusequant.runtime.calibration.moments import Moments

_PANEL = 128  # columns whose errors reach the later ones in one product; every block width divides it
# Multiples of a block's usual scale to try, largest first. The fine ones put its largest value between the codes 3
# and 7, and are near enough to each other to reach every E4M3 scale on the way.
_FINE_STRETCHES = tuple(2 ** (step / 10) for step in range(8, -3, -1))
_MOST_IN_FULL = 4  # scales to try with feedback. For more, that gains nothing on unseen text, at many times the cost.
_POWER_OF_TWO_STRETCHES = (1.0, 0.5)
_INT4_STRETCHES = (1.06, 1.0, 0.94, 0.88)
# A scale for a whole row is set before any error is fed back, so it leaves some room. The row is then swept in steps.
_ROW_HEADROOM, _ROW_STEP = 1.05, 16


def nearest(values: Tensor, element: str) -> Tensor:
    """The nearest value that the element can hold. It equals encoding and decoding, in five cheap passes."""
    if element == "int8":
        return values.round().clamp_(-128, 127)
    clamped = values.clamp(-LARGEST[element], LARGEST[element])
    power = elements.power_of_two_below(clamped).clamp_(min=SMALLEST_NORMAL[element])
    # In a sum with a number this large, FP32 keeps only the bits that the element has.
    shift = 1.5 * 2 ** (23 - MANTISSA_BITS[element])
    return clamped.add_(power, alpha=shift).sub_(power, alpha=shift)


def scales_for(amax: Tensor, fmt: Format, tensor_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each block's scale, and the multiplier from values to codes, which is 0 where the scale is."""
    scale, multiplier = scales.choose(amax, fmt, AMAX_FLOORS[fmt.element], tensor_scale)
    return scale, multiplier.nan_to_num(posinf=0.0)


def _stretches(fmt: Format) -> tuple[float, ...]:
    if fmt.element != "e2m1" or fmt.block[0] > 1:
        return (1.0,)
    return _POWER_OF_TWO_STRETCHES if fmt.scale in ("pow2", "e8m0") else _FINE_STRETCHES


def _column_order(energy: Tensor, size: int) -> Tensor:
    """Loud columns go first, while most others are still free to make up for them. Blocks stay together."""
    blocks = energy.unflatten(1, (-1, size))
    first = torch.arange(0, energy.shape[1], size, device=energy.device)[:, None]
    within = blocks.argsort(dim=2, descending=True, stable=True) + first
    return _take(within, blocks.sum(2).argsort(dim=1, descending=True, stable=True)).flatten(1)


def _take(stack: Tensor, order: Tensor) -> Tensor:
    """Each matrix's rows in its own order."""
    offsets = torch.arange(len(stack), device=stack.device)[:, None] * stack.shape[1]
    return stack.flatten(0, 1).index_select(0, (order + offsets).flatten()).view(stack.shape)


def _factor(gram: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """L, and whether it exists. Where it doesn't, the identity stands in, which feeds no error back."""
    backwards = order.flip(1)
    gram = _take(gram, backwards).gather(2, backwards[:, None].expand_as(gram))
    # On an H200, the batched solver takes twice as long for V3's width.
    lower, failure = (torch.stack(each) for each in zip(*map(torch.linalg.cholesky_ex, gram), strict=True))
    lower[failure != 0] = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return lower.mT.flip(1, 2), failure == 0


def _candidates(target: Tensor, fmt: Format, tensor_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The scales to try on a block, with their multipliers and zero points, each [batch, scales, rows]."""
    if fmt.is_int4:
        extremes = torch.stack([target.amin(1), target.amax(1)], -1)[:, None]
        stretched = torch.cat([extremes * stretch for stretch in _INT4_STRETCHES], 1)
        scale, zero = (each[..., 0] for each in integers.parameters(stretched, fmt))
        return scale, scale.reciprocal().nan_to_num(0.0, 0.0, 0.0), zero
    if fmt.is_per_row and tensor_scale is not None:
        return torch.ones_like(tensor_scale), tensor_scale.reciprocal(), torch.zeros_like(tensor_scale)
    amax = target.abs().amax(1, keepdim=True)
    if fmt.block[0] > 1:
        amax = amax.unflatten(2, (-1, fmt.block[0])).amax(3).repeat_interleave(fmt.block[0], 2)
    scale, multiplier = scales_for(torch.cat([amax * stretch for stretch in _stretches(fmt)], 1), fmt, tensor_scale)
    return scale, multiplier, torch.zeros_like(scale)


def _least(loss: Tensor, scale: Tensor) -> Tensor:
    """The place of each row's best scale, for losses that are in the units of the codes."""
    return (loss * (scale / scale[:, :1]).square()).where(scale != 0, math.inf).min(1, keepdim=True).indices


def _best_alone(target: Tensor, importance: Tensor, scale: Tensor, multiplier: Tensor, element: str) -> Tensor:
    """Which scale rounds each row of a block best, with no feedback among its columns."""
    losses = []
    for each in multiplier.split(1, 1):
        values = target * each
        losses.append(importance[:, None] @ nearest(values, element).sub_(values).square_())
    return _least(torch.cat(losses, 1), scale)


def _round_block(target: Tensor, factor: Tensor, fmt: Format, tensor_scale: Tensor | None) -> tuple[Tensor, ...]:
    """One block's codes [batch, columns, rows], less their zero points; its scales; and those zero points."""
    count, size, rows = target.shape
    scale, multiplier, zero = _candidates(target, fmt, tensor_scale)
    diagonal = factor.diagonal(0, 1, 2)
    feedback, importance = factor / diagonal[..., None], diagonal.square()
    if scale.shape[1] > _MOST_IN_FULL:
        kept = _best_alone(target, importance, scale, multiplier, fmt.element)
        scale, multiplier, zero = (each.gather(1, kept) for each in (scale, multiplier, zero))
    lowest, highest = -zero.flatten(1), integers.LAST - zero.flatten(1)
    # Columns lead, so that one is contiguous across the batch and the scales tried.
    errors = (target.transpose(0, 1).contiguous()[:, :, None] * multiplier).flatten(2)
    codes, loss = torch.empty_like(errors), torch.zeros_like(errors[0])
    for j in range(size):
        wanted = torch.bmm(feedback[:, j : j + 1, : j + 1], errors[: j + 1].transpose(0, 1))[:, 0]
        codes[j] = rounded = wanted.round().clamp_(lowest, highest) if fmt.is_int4 else nearest(wanted, fmt.element)
        errors[j].sub_(rounded)
        loss.addcmul_(wanted.sub_(rounded).square_(), importance[:, j, None])
    best = _least(loss.view_as(scale), scale)
    chosen = codes.view(size, count, -1, rows).gather(2, best.expand(size, -1, -1, -1))
    return chosen[:, :, 0].transpose(0, 1), scale.gather(1, best), zero.gather(1, best)


def _step(fmt: Format) -> int:
    return _ROW_STEP if fmt.is_per_row else fmt.block[1]


def _sweep(
    weights: Tensor, factor: Tensor, carried: Tensor, fmt: Format, tensor_scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and zero points of `weights`, which are left holding their errors."""
    width, size = weights.shape[1], _step(fmt)
    corners = factor.unflatten(2, (-1, size)).unflatten(1, (-1, size)).diagonal(0, 1, 3).permute(3, 0, 1, 2)
    identity = torch.eye(size, dtype=factor.dtype, device=factor.device).expand_as(corners)
    inverses = torch.linalg.solve_triangular(corners, identity, upper=False).contiguous()
    codes, block_scales, zeros = torch.empty_like(weights), [], []
    for start in range(0, width, _PANEL):
        panel = slice(start, start + _PANEL)
        carried[:, panel] += factor[:, panel, :start] @ weights[:, :start]
        for first in range(start, min(width, panel.stop), size):
            block, index = slice(first, first + size), first // size
            owed = torch.baddbmm(carried[:, block], factor[:, block, start:first], weights[:, start:first])
            target = torch.baddbmm(weights[:, block], inverses[index], owed)
            codes[:, block], scale, zero = replayed(_round_block, target, corners[index], fmt, tensor_scale)
            unit = scale if tensor_scale is None else scale * tensor_scale
            weights[:, block].addcmul_(codes[:, block], unit, value=-1)
            block_scales.append(scale)
            zeros.append(zero)
    return codes, torch.cat(block_scales, 1), torch.cat(zeros, 1)


def _sweep_in_turns(
    weights: Tensor, factor: Tensor, carried: Tensor, fmt: Format, tensor_scale: Tensor | None, feedback: Tensor
) -> tuple[Tensor, ...]:
    """As `_sweep`, with every eighth row at a time. Each turn makes up for the errors of the turns before."""
    (chunks, size, _), is_kept = feedback.shape, weights.any(1, keepdim=True)
    best, results = weights + torch.linalg.solve_triangular(factor, carried, upper=False), []
    errors = weights.new_empty(*weights.shape[:2], chunks, 0)
    for turn, shares in enumerate(feedback.chunk(TURNS, 1)):
        rows = slice(turn, size * chunks, TURNS)
        owed = torch.einsum("bwce,cre->bwcr", errors, shares[..., : errors.shape[3]]).flatten(2) * is_kept[..., rows]
        left, scale = best[..., rows] + owed, None if tensor_scale is None else tensor_scale[..., rows]
        results.append(_sweep(left := left.contiguous(), factor, torch.zeros_like(left), fmt, scale))
        errors = torch.cat([errors, (left - owed).unflatten(2, (chunks, -1))], 3)
    return tuple(torch.stack(each, 3).flatten(2) for each in zip(*results, strict=True))


def _carried(columns: Tensor, moments: Moments, parts: int) -> Tensor:
    """LᵀB, for the padded `columns`."""
    (_, drift, owed), width = moments, moments.gram.shape[1]
    carried = torch.zeros_like(columns[:, :width]) if drift is None else drift @ columns[:, :width]
    if owed is not None:
        owed = owed.unflatten(2, (parts, -1))
        carried.unflatten(2, (parts, -1))[..., : owed.shape[3]] += owed
        carried *= columns.any(1, keepdim=True)  # a row that was pruned stays so
    return F.pad(carried, (0, 0, 0, columns.shape[1] - width))


def round_with_feedback(
    weights: Tensor, moments: Moments, fmt: Format, tensor_scale: Tensor | None, feedback: Tensor | None = None
) -> Quantized:
    """Quantize FP32 [batch, parts, rows, width]. The parts share their inputs; `tensor_scale` is [batch, parts].

    With `feedback`, which `row_feedback` gives, rows also make up for each other.
    """
    (_, parts, rows, width), height, size = weights.shape, fmt.block[0], _step(fmt)
    gram = F.pad(moments.gram, (0, -width % size) * 2) if width % size else moments.gram
    order = _column_order(gram.diagonal(0, 1, 2), size)
    gram.diagonal(0, 1, 2)[:, width:] = 1
    factor, exists = _factor(gram, order)
    columns = F.pad(weights, (0, -width % size, 0, -rows % height)).flatten(1, 2).mT.contiguous()
    if moments.drift is None and moments.owed is None:
        carried = torch.zeros_like(columns)
    else:
        carried = _take(_carried(columns, moments, parts), order)
        carried = torch.linalg.solve_triangular(factor.mT, carried, upper=True).contiguous()
        carried[~exists] = 0
    of_rows = None if tensor_scale is None else tensor_scale.repeat_interleave(columns.shape[2] // parts, 1)[:, None]
    if fmt.is_per_row:
        of_rows = scales_for(columns.abs().amax(1, keepdim=True) * _ROW_HEADROOM, fmt, None)[0]
    work = _take(columns, order), factor, carried, fmt, of_rows
    codes, scale, zero = _sweep(*work) if feedback is None else _sweep_in_turns(*work, feedback)
    codes = _take(codes, order.argsort(1)).mT.unflatten(1, (parts, -1))[:, :, :rows, :width]
    blocks = order[:, ::size].argsort(1)
    scale, zero = (_take(each, blocks).mT.unflatten(1, (parts, -1))[:, :, ::height] for each in (scale, zero))
    if fmt.is_int4:
        return integers.packed(codes + zero.repeat_interleave(size, 3)[..., :width], scale, zero, fmt)
    if fmt.is_per_row and of_rows is not None:
        scale = of_rows.mT.unflatten(1, (parts, -1))
    data = torch.stack([elements.encode(matrices.contiguous(), fmt.element) for matrices in codes])
    return Quantized(data, scales.stored(scale.contiguous(), fmt.block, SCALE_DTYPES[fmt.scale]), fmt, tensor_scale)
