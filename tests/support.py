"""Inputs and comparisons that many tests share."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fusequant as fq
from fusequant.cli import main
from fusequant.kernels import plans

RECIPES = ("fp8", "mxfp8", "mxfp4", "nvfp4", "nvfp4-a4")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALE_FLAGS = {"fp32": {}, "pow2": {"round_sf": True}, "e8m0": {"round_sf": True, "use_packed_ue8m0": True}}


def activations(rows, width, dtype=torch.bfloat16):
    """Rows that span six decades, with outlier columns and a run of zeros, as real activations have."""
    x = torch.randn(rows, width) * 10 ** torch.empty(rows, 1).uniform_(-5, 1)
    x[:, 5::97] *= 60
    x[1::5, width // 2 :] = 0
    return x.to(dtype)


def with_non_finite(x):
    x = x.clone()
    for i, value in enumerate((math.nan, math.inf, -math.inf, -math.nan)):
        x[(i * 37) % len(x), (i * 151 + 3) % x.shape[1]] = value
    return x


def _poison(tensor):
    tensor.new_zeros(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(0x7F)
    return tensor


class poisoned(TorchFunctionMode):
    """Fills fresh tensors with NaN or huge values, so that an element that no kernel wrote shows."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in ("empty", "new_empty", "empty_like", "empty_strided"):
            _poison(result)
        return result

    def __enter__(self):
        """On a GPU, launch plans allocate past torch's functions."""
        self._quick_empty = empty = plans._quick_empty
        plans._quick_empty = empty and (lambda *arguments: _poison(empty(*arguments)))
        return super().__enter__()

    def __exit__(self, *exception):
        plans._quick_empty = self._quick_empty
        return super().__exit__(*exception)


def moved(value, device):
    """A copy on `device` with the same strides and misalignment."""
    if isinstance(value, torch.Tensor):
        storage = value.new_zeros(0, dtype=torch.uint8).set_(value.untyped_storage()).to(device, copy=True)
        return storage.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())
    if hasattr(value, "_fields"):
        return type(value)(*(moved(part, device) for part in value))
    if isinstance(value, fq.Quantized):
        return fq.Quantized(
            *moved(tuple(value), device), value.format, moved(value.tensor_scale, device), value.swizzled
        )
    return type(value)(moved(part, device) for part in value) if isinstance(value, (tuple, list)) else value


def both(device, function, *args, **kwargs):
    """The result of the kernels on `device`, and of the reference on the CPU."""
    results = []
    for backend, place in (("hopper", device), ("reference", "cpu")):
        with fq.set_backend(backend), poisoned():
            result = function(*moved(args, place), **{name: moved(value, place) for name, value in kwargs.items()})
        results.append(moved(result, "cpu"))
    return results


def assert_same_bytes(actual, expected):
    if not isinstance(expected, torch.Tensor):
        for a, b in zip(actual, expected, strict=True):
            assert_same_bytes(a, b)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[expected.itemsize]
    torch.testing.assert_close(actual.view(integers), expected.view(integers), rtol=0, atol=0)


def assert_same_values(actual, expected):
    """As `assert_same_bytes`, but any NaN stands for any other."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()


def run(capsys, *arguments):
    """The command line's exit code, standard output and standard error."""
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code or 0, *capsys.readouterr()
