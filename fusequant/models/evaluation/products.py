"""Fast BF16 and FP16 products on a CPU.

PyTorch sums them in FP32 and rounds once. Without instructions for them, the `cpu` back end does the same about four
times as fast. If it can't be built, FP32's own kernels do.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusequant.kernels import dispatch

_HALVES = (torch.bfloat16, torch.float16)
_SLAB = 1 << 22  # weights widened at once


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if dispatch.choose(x.device).name == "cpu" and weight.is_contiguous() and x.shape[-1:] == weight.shape[1:]:
        return dispatch.CPU.linear(x.reshape(-1, x.shape[-1]), weight, bias, None).view(*x.shape[:-1], len(weight))
    wide, out, step = x.float(), x.new_empty(*x.shape[:-1], len(weight)), max(1, _SLAB // weight.shape[1])
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        out[..., rows] = F.linear(wide, weight[rows].float(), None if bias is None else bias[rows].float())
    return out


def _grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    out, start = x.new_zeros(len(x), weights.shape[2]), 0
    for weight, end in zip(weights, ends.tolist(), strict=True):
        if end > start:
            out[start:end] = _linear(x[start:end], weight.T)
        start = end
    return out


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


class _WideProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        plain = len(args) > 1 and all(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu for x in args[:2])
        if plain and args[0].dtype == args[1].dtype and args[0].dtype in _HALVES:
            if func is F.linear and args[1].ndim == 2:
                return _linear(*args, **kwargs)
            given = {name for name, value in kwargs.items() if value is not None}
            if func is torch._grouped_mm and given == {"offs"} and [x.ndim for x in args] == [2, 3]:
                return _grouped(args[0], args[1], kwargs["offs"])
            if func is F.scaled_dot_product_attention:
                named = {name: _widened(value) for name, value in kwargs.items()}
                return func(*map(_widened, args), **named).to(args[0].dtype)
        return func(*args, **kwargs)


def wide_products(device: torch.device) -> Any:
    """A context for running a model on `device`."""
    return _WideProducts() if device.type == "cpu" else contextlib.nullcontext()
