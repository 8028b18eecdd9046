"""How Hopper's tensor cores sum FP8 products. It differs from an FP32 sum by about 1e-4, which can flip a later cast.

Each 32 products are added to the running sum at once. All are aligned to the largest exponent and cut to 13
fractional bits, and so is the result.
"""

import torch

_BITS, _STEP, _BLOCK = 13, 32, 128


def _leading_power(values, smallest):
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    return power.clamp(min=smallest) * (values != 0)


def _unit(power):
    return power.clamp(min=2.0**-40) * 2.0**-_BITS


def _block_sum(x, w):
    total = torch.zeros(len(x), len(w))
    for a, b in zip(x[:, None].split(_STEP, -1), w[None].split(_STEP, -1), strict=True):
        largest = (_leading_power(a, 2**-6) * _leading_power(b, 2**-6)).amax(-1)
        unit = _unit(torch.maximum(largest, _leading_power(total, 0)))
        total = ((a * b).div_(unit[..., None]).trunc_().sum(-1) + (total / unit).trunc()) * unit
        unit = _unit(_leading_power(total, 0))
        total = (total / unit).trunc() * unit
    return total


def product(x, x_sf, w, w_sf):
    """x @ w.T in FP32, with 1×128 and 128×128 scales. A stack of matrices gives its products side by side."""
    if w.ndim == 3:
        return torch.cat([product(x, x_sf, *matrix) for matrix in zip(w, w_sf, strict=True)], 1)
    w_sf = w_sf.repeat_interleave(_BLOCK, 0)[: len(w)]
    blocks = zip(x.float().split(_BLOCK, 1), w.float().split(_BLOCK, 1), x_sf.T, w_sf.T, strict=True)
    return sum(_block_sum(a, b) * torch.outer(a_scale, b_scale) for a, b, a_scale, b_scale in blocks)
