"""What rounding needs to know of a layer's inputs, and how far a small sample of them is trusted."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The constants were chosen by the error of Granite layers on text that their moments had not seen.
_DRIFT_SHARE = 0.35  # more suits text like the sample, but moves a weight further than plain rounding does
_EXPERTS_DRIFT_SHARE = 0.2  # each gets only some of the tokens that the fit was for
_BORROWED_ROWS = 0.5  # of the prior, for each column
_MIXED_SHARE = 0.5  # the mixed rows are fewer in effect, so the plain ones steady them
_LEAST_DAMPING = 0.01
_RELATIVE_DAMPING = 1e-3  # keeps FP32 able to factor the columns that are far louder than the rest
_GRAM_STRIP = 256


class Sample(NamedTuple):
    """Rows of input as the unquantized model gives them, as the quantized one does, and how much each counts."""

    original: Tensor | None  # None where the difference is corrected elsewhere, or not at all
    actual: Tensor
    importance: Tensor | None = None  # what multiplies the row's output
    owed: Tensor | None = None  # what the row's output should add to the original's, to undo an error beside it
    mixed: Tensor | None = None  # K times `actual`, where K says how much two rows' errors count together


class Moments(NamedTuple):
    """For original inputs X and actual inputs Y, `gram` is YᵀY, `drift` is Yᵀ(X - Y), and `owed` is Yᵀ times that."""

    gram: Tensor
    drift: Tensor | None
    owed: Tensor | None = None


def _gram(left: Tensor, right: Tensor) -> Tensor:
    """A product known to be symmetric, so that nearly half of it is copied."""
    width = left.shape[1]
    gram = left.new_empty(width, width)
    for start in range(0, width, _GRAM_STRIP):
        stop = start + _GRAM_STRIP
        gram[start:stop, start:] = left[:, start:stop].T @ right[:, start:]
        gram[stop:, start:stop] = gram[start:stop, stop:].T
    return gram


def measure(sample: Sample) -> tuple[Moments, float]:
    """The means over the rows, and how many rows of equal importance they are worth."""
    original, actual, importance, owed, mixed = sample
    share = actual.new_ones(len(actual)) if importance is None else importance.square()
    share = share / share.sum().clamp(min=torch.finfo(torch.float32).tiny)
    weighted, concentration = actual * share[:, None], share.square().sum().item()
    if mixed is not None:
        plain_level, mixed_level = ((each * actual).sum(0).median().item() for each in (weighted, mixed))
        if 0 < mixed_level < math.inf:
            weighted.lerp_(mixed / mixed_level * plain_level, _MIXED_SHARE)
    drift = None if original is None else weighted.T @ (original - actual)
    owed = None if owed is None else weighted.T @ owed
    return Moments(_gram(weighted, actual), drift, owed), concentration and 1 / concentration


def _cautious(moments: Moments, count: float, prior: Tensor | None = None, share: float = _DRIFT_SHARE) -> Moments:
    gram, drift, owed = moments
    width, energy = len(gram), gram.diagonal()
    if prior is not None:
        count += (borrowed := _BORROWED_ROWS * width)
        gram.lerp_(prior, borrowed / count)
    # The mean would follow a few outliers, and damp all other columns out of play.
    typical = torch.maximum(energy.median(), energy.mean() * _RELATIVE_DAMPING).item()
    if not (count and torch.finfo(torch.float32).tiny < typical < math.inf):
        identity = torch.eye(width, dtype=gram.dtype, device=gram.device)
        return Moments(identity, *(None if each is None else each.zero_() for each in (drift, owed)))
    gram /= typical
    energy.mul_(1 + _RELATIVE_DAMPING).add_(_LEAST_DAMPING + width / count)
    drift = None if drift is None else drift.mul_(share / typical)
    return Moments(gram, drift, None if owed is None else owed.div_(typical))


def estimate(samples: Sequence[Sample], prior: Tensor | None = None) -> Moments:
    """Stacked moments, of arbitrary scale. The fewer its rows, the more a gram leans on `prior` and the identity.

    Under the identity no error is fed back, and a weight is rounded for its own least error.
    """
    grams, *others = zip(*(_cautious(*measure(sample), prior) for sample in samples), strict=True)
    return Moments(torch.stack(grams), *(None if each[0] is None else torch.stack(each) for each in others))


def shared_by_experts(original: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
    """From all of a layer's tokens: their gram, and the C for which WC does on `actual` what W does on `original`.

    An expert's own few tokens give no better C, and would cost as much again for each expert.
    """
    moments, count = measure(Sample(original, actual))
    gram, drift, _ = _cautious(moments._replace(gram=moments.gram.clone()), count, share=_EXPERTS_DRIFT_SHARE)
    lower, failure = torch.linalg.cholesky_ex(gram)
    correction = torch.zeros_like(gram) if drift is None or failure else torch.cholesky_solve(drift, lower).T
    correction.diagonal().add_(1)
    return moments.gram, correction
