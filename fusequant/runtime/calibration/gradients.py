"""How much an error in a projection shows in the output of its attention, from the gradients of random probes.

Attention averages values over tokens, and sees a query only along the keys. So errors count together, across tokens
and across rows, and not each alone. The two are taken as Kronecker factors, as in YAQA (Tseng et al., 2025).

Gradients are [probes, sequences, length, rows], one for each batch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusequant.runtime.calibration.smoothing import clipped

TURNS = 8  # groups of rows that are rounded one after another. Four leave a tenth more error.
_MOST_ROWS = 384  # that make up for each other: whole heads of 64, 128, 192 or 256
_DAMPING = 0.02
_WORTHWHILE = 0.85  # of the error may be left. Queries and keys are left with under half, and values with nearly all.


def in_turns(rows: Tensor, size: int) -> Tensor:
    """[..., rows] as [..., chunks, size], with each chunk's rows in the order of their turns."""
    return rows.unflatten(-1, (-1, size // TURNS, TURNS)).mT.flatten(-2)


def row_feedback(gradients: Sequence[Tensor]) -> Tensor | None:
    """[chunks, size, size]: what each row adds of the errors of earlier turns. None where that would gain little."""
    rows = gradients[0].shape[-1]
    if not (size := max((n for n in range(TURNS, _MOST_ROWS + 1, TURNS) if rows % n == 0), default=0)):
        return None
    chunks = (in_turns(clipped(each.flatten(0, 2)), size).transpose(0, 1) for each in gradients)
    gram = torch.stack([each.mT @ each for each in chunks]).sum(0)
    energy = gram.diagonal(0, 1, 2)
    level = energy.mean(1, keepdim=True)
    gram /= level.where(level > 0, 1.0)[..., None]
    # A short sample shows directions that aren't there.
    energy += _DAMPING + size / sum(each.numel() // rows for each in gradients)
    lower, failure = torch.linalg.cholesky_ex(gram.flip(1, 2))
    factor = lower.mT.flip(1, 2).unflatten(1, (TURNS, -1))
    corners = factor.unflatten(3, (TURNS, -1)).diagonal(0, 1, 3).permute(0, 3, 1, 2)
    before, after = ((each * level).sum() for each in (energy, corners.square().flatten(1)))
    if failure.any() or not after < _WORTHWHILE * before:
        return None
    return torch.linalg.solve_triangular(corners, factor, upper=False).flatten(1, 2)


def mixed_over_tokens(x: Tensor, gradients: Sequence[Tensor], feedback: Tensor | None) -> Tensor:
    """KX for X [tokens, width], where K says how much the errors of two tokens count together."""
    parts = []
    for own, gradient in zip(x.split([each.shape[1:3].numel() for each in gradients]), gradients, strict=True):
        if feedback is not None:  # only what later rows can't make up for
            chunks = in_turns(gradient.flatten(0, 2), feedback.shape[1]).transpose(0, 1)
            chunks = torch.linalg.solve_triangular(feedback, chunks, upper=False, left=False, unitriangular=True)
            gradient = chunks.transpose(0, 1).reshape(gradient.shape)
        parts.append(((gradient @ gradient.mT).sum(0) @ own.unflatten(0, gradient.shape[1:3])).flatten(0, 1))
    return torch.cat(parts)
