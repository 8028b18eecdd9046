"""Launchers for the casts, SwiGLU and RMSNorm. Each has the signature of its twin in `reference`."""

import ctypes
import functools
import threading
from typing import Any

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.jit.compiler import Kernel, Program, call_on_device, launch
from fusequant.kernels.cuda.specs import WHOLE_ROW, Operand, SwiGLUParts
from fusequant.kernels.formats import DATA_DTYPES, Format, Quantized, logical_shape
from fusequant.kernels.options import Norm, SwiGLU
from fusequant.kernels.reference.casts import NOT_LOSSLESS, is_capturing

_SHUFFLED_WIDTHS = (1, 16, 32, 64, 128)
_per_thread = threading.local()


def rows_aligned(width: int, *tensors: Tensor | None) -> bool:
    """Whether every chunk is whole and every row starts on 16 bytes, so that vector accesses are safe."""
    offsets = width
    for tensor in tensors:
        if tensor is not None:
            offsets |= tensor.data_ptr() | tensor.stride(0) * tensor.itemsize
    return offsets % 16 == 0


def realigned(x: Tensor) -> Tensor:
    """Keeps an oddly placed input from needing the slow, ragged variant of a cast, which a kernel pack doesn't hold."""
    usable = x.stride(1) == 1 and rows_aligned(0, x)
    return x if usable else x.clone(memory_format=torch.contiguous_format)


@functools.cache
def operand(dtype: torch.dtype, fmt: Format | None = None, sf_dtype: torch.dtype = torch.float32) -> Operand:
    """Formats that need the same code get the same operand, and so the same compiled kernel."""
    if fmt is not None and fmt.block[0] == 1 and fmt.block[1] not in _SHUFFLED_WIDTHS:
        fmt = fmt._replace(block=(1, WHOLE_ROW))
    return Operand(dtype, fmt, sf_dtype)


def _unpacked(x: Tensor | Quantized) -> tuple[Tensor, Tensor | None, Operand]:
    if isinstance(x, Tensor):
        return x, None, operand(x.dtype)
    data, sf = x
    whole_rows = sf.shape[1] == 1 and x.format.block[1] >= logical_shape(x)[1]
    return data, sf, operand(data.dtype, x.format, sf.dtype) if whole_rows else Operand(data.dtype, x.format, sf.dtype)


@functools.cache
def cast_program(source: Operand, fmt: Format, sf_dtype: torch.dtype, width: int, aligned: bool, mode: str) -> Program:
    if fmt.block == (1, 1):
        fmt = fmt._replace(block=(1, WHOLE_ROW))
    target = operand(DATA_DTYPES[fmt.element], fmt, sf_dtype)
    tiling = tilings.for_cast((target.format or fmt).block, width, mode)
    return "cuda.quant.casts:cast", source, target, tiling, aligned, mode


def cast(
    x: Tensor | Quantized, fmt: Format, floor: float, data: Tensor | None, sf: Tensor, seed: Tensor | None = None
) -> None:
    values, x_sf, source = _unpacked(x)
    rows, width = logical_shape(values)
    mode = "scales" if data is None else "nearest" if seed is None else "stochastic"
    program = cast_program(source, fmt, sf.dtype, width, rows_aligned(width, values, data), mode)
    launch(program, values, x_sf, data, sf, seed, rows, width, floor)


def cast_and_back(x: Tensor, fmt: Format, floor: float) -> None:
    rows, width = x.shape
    program = cast_program(operand(x.dtype), fmt, torch.float32, width, rows_aligned(width, x), "round_trip")
    launch(program, x, None, None, None, None, rows, width, floor)


@functools.cache
def rescale_program(source: Operand, target: Operand, aligned: bool) -> Program:
    return "cuda.quant.casts:rescale", source, target, tilings.for_rescale(source, target), aligned


def cast_with_scales(x: Tensor, out: Quantized) -> None:
    data, sf, target = _unpacked(out)
    rows, width = x.shape
    launch(rescale_program(operand(x.dtype), target, rows_aligned(width, x, data)), x, sf, data, rows, width)


def cast_back(x: Quantized, out: Tensor) -> None:
    data, sf, source = _unpacked(x)
    rows, width = out.shape
    launch(rescale_program(source, operand(out.dtype), rows_aligned(width, data, out)), data, sf, out, rows, width)


def unpack_e2m1(data: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    program = rescale_program(operand(data.dtype), operand(out.dtype), rows_aligned(width, data, out))
    launch(program, data, None, out, rows, width)


@functools.cache
def lossless_program(source: Operand, fmt: Format, sf_dtype: torch.dtype, aligned: bool) -> Program:
    target = operand(torch.float8_e4m3fn, fmt, sf_dtype)
    return "cuda.quant.casts:cast_lossless", source, target, tilings.for_lossless(fmt.block), aligned


@functools.lru_cache(64)
def _stream(identity: tuple[int, int, int]) -> torch.Stream:
    return torch.Stream(*identity)


def _run_and_check_lossless(kernel: Kernel, data: Tensor, *arguments: Any) -> None:
    if is_capturing(data):
        call_on_device(kernel, data, *arguments, 0)
        return
    # The kernel writes its verdict straight to pinned host memory, which saves clearing and copying a device flag.
    if not hasattr(_per_thread, "lost"):
        _per_thread.memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=data.is_cuda)
        _per_thread.lost = ctypes.c_int32.from_address(_per_thread.memory.data_ptr())
    lost = _per_thread.lost
    lost.value = 0
    call_on_device(kernel, data, *arguments, ctypes.addressof(lost))
    if data.is_cuda:
        _stream(torch._C._cuda_getCurrentStream(data.get_device())).synchronize()
    if lost.value:
        raise FuseQuantError(NOT_LOSSLESS)


def cast_lossless(x: Quantized, out: Quantized) -> None:
    data, sf, source = _unpacked(x)
    rows, width = out.data.shape
    program = lossless_program(source, out.format, out.sf.dtype, rows_aligned(width, data, out.data))
    launch(program, data, sf, *out, rows, width, through=_run_and_check_lossless)


def _parts(options: SwiGLU) -> tuple[bool, bool, bool, bool]:
    clamp, row_weights, _, expert_ends, _, clamp_counts = options
    return clamp is not None, row_weights is not None, expert_ends is not None, clamp_counts is not None


@functools.cache
def swiglu_program(dtype: torch.dtype, target: Operand, aligned: bool, parts: tuple[bool, ...]) -> Program:
    tiling = tilings.for_swiglu(dtype, target)
    return "cuda.quant.swiglu:swiglu", dtype, target, tiling, aligned, SwiGLUParts(*parts)


def swiglu(x: Tensor, options: SwiGLU, out: Tensor | Quantized, floor: float = 0.0) -> None:
    data, sf, target = _unpacked(out)
    rows, width = logical_shape(data)
    clamp, row_weights, weight_factor, expert_ends, alignment, clamp_counts = options
    program = swiglu_program(x.dtype, target, rows_aligned(width, x, data), _parts(options))
    launch(
        program, x, data, sf, row_weights, expert_ends, clamp_counts,
        rows, width, alignment, clamp or 0.0, weight_factor, floor,
    )  # fmt: skip


@functools.cache
def swiglu_backward_program(
    dtypes: tuple[torch.dtype, ...], width: int, aligned: bool, parts: tuple[bool, ...], recompute: bool
) -> Program:
    named = SwiGLUParts(*parts)
    tiling = tilings.for_swiglu_backward(width, named.weighted)
    return "cuda.quant.swiglu:swiglu_backward", *dtypes, tiling, aligned, named, recompute


def swiglu_backward(
    x: Tensor, grad: Tensor, options: SwiGLU, x_grad: Tensor, weight_grad: Tensor | None, forward: Tensor | None
) -> None:
    rows, width = grad.shape
    dtypes, aligned = (x.dtype, grad.dtype, x_grad.dtype), rows_aligned(width, x, grad, x_grad, forward)
    launch(
        swiglu_backward_program(dtypes, width, aligned, _parts(options), forward is not None),
        x, grad, x_grad, forward, weight_grad, options.row_weights, options.expert_ends,
        rows, width, options.alignment, options.clamp or 0.0, options.weight_factor,
    )  # fmt: skip


@functools.cache
def norm_program(dtype: torch.dtype, target: Operand, width: int, aligned: bool, with_residual: bool) -> Program:
    return "cuda.quant.norm:rms_norm_cast", dtype, target, tilings.for_norm(width), aligned, with_residual


def rms_norm_cast(x: Tensor, norm: Norm, out: Quantized, floor: float) -> None:
    data, sf, target = _unpacked(out)
    rows, width = x.shape
    weight, eps, residual, summed = norm
    aligned = rows_aligned(width | weight.data_ptr(), x, residual, summed, data)
    program = norm_program(x.dtype, target, width, aligned, residual is not None)
    launch(program, x, weight, residual, summed, data, sf, rows, width, eps, floor)
