"""Plans for the casts, SwiGLU and RMSNorm, whose kernels are in `casts`, `swiglu` and `norm`."""

import ctypes
import functools
import threading

import torch
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels import backend
from fusequant.kernels.backend import Matrix, MatrixSpec
from fusequant.kernels.capture import is_capturing
from fusequant.kernels.cuda import tilings
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.jit.compiler import KernelId
from fusequant.kernels.cuda.specs import WHOLE_ROW, Operand, SwiGLUParts
from fusequant.kernels.formats import DATA_DTYPES, Format, Quantized, logical_shape
from fusequant.kernels.options import Norm, SwiGLU
from fusequant.kernels.plans import QuantizedSpec, TensorSpec, rows_aligned
from fusequant.kernels.reference.casts import NOT_LOSSLESS

_SHUFFLED_WIDTHS = (1, 16, 32, 64, 128)
_per_thread = threading.local()


@functools.cache
def operand(dtype: torch.dtype, fmt: Format | None = None, sf_dtype: torch.dtype = torch.float32) -> Operand:
    """Formats that need the same code get the same operand, and so the same compiled kernel."""
    if fmt is not None and fmt.block[0] == 1 and fmt.block[1] not in _SHUFFLED_WIDTHS:
        fmt = fmt._replace(block=(1, WHOLE_ROW))
    return Operand(dtype, fmt, sf_dtype)


def _unpacked(x: MatrixSpec) -> tuple[TensorSpec, Operand]:
    if isinstance(x, TensorSpec):
        return x, operand(x.dtype)
    data, sf, fmt = x[:3]
    whole_rows = sf.shape[1] == 1 and fmt.block[1] >= logical_shape(data)[1]
    return data, (operand if whole_rows else Operand)(data.dtype, fmt, sf.dtype)


@functools.cache
def cast_kernel(source: Operand, fmt: Format, sf_dtype: torch.dtype, width: int, aligned: bool, mode: str) -> KernelId:
    if fmt.block == (1, 1):
        fmt = fmt._replace(block=(1, WHOLE_ROW))
    target = operand(DATA_DTYPES[fmt.element], fmt, sf_dtype)
    tiling = tilings.for_cast((target.format or fmt).block, width, mode)
    return "cuda.quant.casts:cast", source, target, tiling, aligned, mode


def plan_cast(
    x: MatrixSpec, fmt: Format, floor: float, data: TensorSpec | None, sf: TensorSpec, seed: TensorSpec | None
) -> backend.CastPlan:
    values, source = _unpacked(x)
    rows, width = logical_shape(values)
    mode = "scales" if data is None else "nearest" if seed is None else "stochastic"
    kernel_id = cast_kernel(source, fmt, sf.dtype, width, rows_aligned(width, values, data), mode)
    kernel = compiler.kernel(kernel_id, values.device)
    if isinstance(x, TensorSpec):
        return lambda x, _, floor, data, sf, seed: kernel(x, None, data, sf, seed, rows, width, floor)
    return lambda x, _, floor, data, sf, seed: kernel(*x, data, sf, seed, rows, width, floor)


def plan_cast_and_back(x: TensorSpec, fmt: Format, floor: float) -> backend.CastAndBackPlan:
    rows, width = x.shape
    kernel_id = cast_kernel(operand(x.dtype), fmt, torch.float32, width, rows_aligned(width, x), "round_trip")
    kernel = compiler.kernel(kernel_id, x.device)
    return lambda x, _, floor: kernel(x, None, None, None, None, rows, width, floor)


@functools.cache
def rescale_kernel(source: Operand, target: Operand, aligned: bool) -> KernelId:
    return "cuda.quant.casts:rescale", source, target, tilings.for_rescale(source, target), aligned


def plan_cast_with_scales(x: TensorSpec, out: QuantizedSpec) -> backend.CastWithScalesPlan:
    (data, target), (rows, width) = _unpacked(out), x.shape
    kernel = compiler.kernel(rescale_kernel(operand(x.dtype), target, rows_aligned(width, x, data)), x.device)
    return lambda x, out: kernel(x, out[1], out[0], rows, width)


def plan_cast_back(x: QuantizedSpec, out: TensorSpec) -> backend.CastBackPlan:
    (data, source), (rows, width) = _unpacked(x), out.shape
    kernel = compiler.kernel(rescale_kernel(source, operand(out.dtype), rows_aligned(width, data, out)), out.device)
    return lambda x, out: kernel(x[0], x[1], out, rows, width)


def plan_unpack_e2m1(data: TensorSpec, out: TensorSpec) -> backend.UnpackPlan:
    rows, width = out.shape
    kernel_id = rescale_kernel(operand(data.dtype), operand(out.dtype), rows_aligned(width, data, out))
    kernel = compiler.kernel(kernel_id, out.device)
    return lambda data, out: kernel(data, None, out, rows, width)


@functools.cache
def lossless_kernel(source: Operand, fmt: Format, sf_dtype: torch.dtype, aligned: bool) -> KernelId:
    target = operand(torch.float8_e4m3fn, fmt, sf_dtype)
    return "cuda.quant.casts:cast_lossless", source, target, tilings.for_lossless(fmt.block), aligned


@functools.lru_cache(64)
def _stream(identity: tuple[int, int, int]) -> torch.Stream:
    return torch.Stream(*identity)


def plan_cast_lossless(x: QuantizedSpec, out: QuantizedSpec) -> backend.CastLosslessPlan:
    (data, source), (rows, width) = _unpacked(x), out.data.shape
    kernel_id = lossless_kernel(source, out.format, out.sf.dtype, rows_aligned(width, data, out.data))
    device, is_cuda = data.device, data.device.type == "cuda"
    kernel = compiler.kernel(kernel_id, device)

    def cast(x: Quantized, out: Quantized) -> None:
        if is_cuda and is_capturing(device):
            kernel(*x, *out, rows, width, 0)
            return
        # The kernel writes its verdict straight to pinned host memory, which saves clearing and copying a device flag.
        if not hasattr(_per_thread, "lost"):
            _per_thread.memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=torch.cuda.is_available())
            _per_thread.lost = ctypes.c_int32.from_address(_per_thread.memory.data_ptr())
        lost = _per_thread.lost
        lost.value = 0
        kernel(*x, *out, rows, width, ctypes.addressof(lost))
        if is_cuda:
            _stream(torch._C._cuda_getCurrentStream(device.index)).synchronize()
        if lost.value:
            raise FuseQuantError(NOT_LOSSLESS)

    return cast


def _parts(options: SwiGLU[TensorSpec]) -> tuple[bool, bool, bool, bool]:
    clamp, row_weights, _, expert_ends, _, clamp_counts = options
    return clamp is not None, row_weights is not None, expert_ends is not None, clamp_counts is not None


@functools.cache
def swiglu_kernel(dtype: torch.dtype, target: Operand, aligned: bool, parts: tuple[bool, ...]) -> KernelId:
    tiling = tilings.for_swiglu(dtype, target)
    return "cuda.quant.swiglu:swiglu", dtype, target, tiling, aligned, SwiGLUParts(*parts)


def plan_swiglu(x: TensorSpec, options: SwiGLU[TensorSpec], out: MatrixSpec, floor: float) -> backend.SwiGLUPlan:
    (data, target), is_cast = _unpacked(out), isinstance(out, QuantizedSpec)
    rows, width = logical_shape(data)
    kernel = compiler.kernel(swiglu_kernel(x.dtype, target, rows_aligned(width, x, data), _parts(options)), x.device)
    numbers = rows, width, options.alignment, options.clamp or 0.0, options.weight_factor

    def swiglu(x: Tensor, options: SwiGLU[Tensor], out: Matrix, floor: float) -> None:
        data, sf = out if is_cast else (out, None)
        kernel(x, data, sf, options.row_weights, options.expert_ends, options.clamp_counts, *numbers, floor)

    return swiglu


@functools.cache
def swiglu_backward_kernel(
    dtypes: tuple[torch.dtype, ...], width: int, aligned: bool, parts: tuple[bool, ...], recompute: bool
) -> KernelId:
    named = SwiGLUParts(*parts)
    tiling = tilings.for_swiglu_backward(width, named.weighted)
    return "cuda.quant.swiglu:swiglu_backward", *dtypes, tiling, aligned, named, recompute


def plan_swiglu_backward(
    x: TensorSpec,
    grad: TensorSpec,
    options: SwiGLU[TensorSpec],
    x_grad: TensorSpec,
    weight_grad: TensorSpec | None,
    forward: TensorSpec | None,
) -> backend.SwiGLUBackwardPlan:
    rows, width = grad.shape
    dtypes, aligned = (x.dtype, grad.dtype, x_grad.dtype), rows_aligned(width, x, grad, x_grad, forward)
    kernel_id = swiglu_backward_kernel(dtypes, width, aligned, _parts(options), forward is not None)
    kernel = compiler.kernel(kernel_id, x.device)
    numbers = rows, width, options.alignment, options.clamp or 0.0, options.weight_factor
    return lambda x, grad, options, x_grad, weight_grad, forward: kernel(
        x, grad, x_grad, forward, weight_grad, options.row_weights, options.expert_ends, *numbers
    )


@functools.cache
def norm_kernel(dtype: torch.dtype, target: Operand, width: int, aligned: bool, with_residual: bool) -> KernelId:
    return "cuda.quant.norm:rms_norm_cast", dtype, target, tilings.for_norm(width), aligned, with_residual


def plan_rms_norm_cast(x: TensorSpec, norm: Norm[TensorSpec], out: QuantizedSpec, floor: float) -> backend.NormPlan:
    (data, target), (rows, width), (weight, eps, residual, summed) = _unpacked(out), x.shape, norm
    aligned = weight.offset == 0 and rows_aligned(width, x, residual, summed, data)
    kernel = compiler.kernel(norm_kernel(x.dtype, target, width, aligned, residual is not None), x.device)
    return lambda x, norm, out, floor: kernel(x, norm.weight, norm.residual, norm.summed, *out, rows, width, eps, floor)
