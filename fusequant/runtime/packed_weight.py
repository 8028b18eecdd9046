"""A quantized weight as a module's state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.kernels import dispatch, forcing, npu, plans
from fusequant.kernels.ascend import weights as cube_layouts
from fusequant.kernels.ascend.layers import lay_out
from fusequant.kernels.ascend.support import require_formats
from fusequant.kernels.backend import WeightTensors
from fusequant.kernels.formats import (
    AMAX_FLOORS,
    DATA_DTYPES,
    FLOAT_DTYPES,
    SCALE_DTYPES,
    Quantized,
    Weight,
    ceil_div,
    input_scale_of,
    is_microscaled,
)
from fusequant.kernels.ops import checks
from fusequant.kernels.reference import casts, scales
from fusequant.runtime.recipes import Scheme

# Values handled at once, which bounds the FP32 temporaries.
_CPU_SLAB, _GPU_SLAB = 1 << 19, 1 << 24
_SAME_SIZE_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class PackedWeight(nn.Module):
    """A stack of matrices [..., rows, width], each with its own scale grid and, in NVFP4, its own tensor scale.

    Changing a model's dtype leaves these buffers alone: rounding codes or scales would change the weights in silence.

    On an NPU, `tensors` replaces the buffers with the cube's layout, once. Every other way in first restores them.
    """

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None
    input_scale: Tensor | None  # see `Weight`
    holds_experts = False
    _stays_plain = False
    _may_need_layout = True  # until `tensors` has looked

    def __init__(self, shape: Sequence[int], scheme: Scheme, device: torch.device | str | None = None) -> None:
        super().__init__()
        fmt = scheme.weights
        self.shape, self.format, self.takes_input_scales = torch.Size(shape), fmt, scheme.takes_input_scales
        self._activations = scheme.activations
        *stack, rows, width = self.shape
        if min(self.shape) <= 0:
            raise FuseQuantError(f"a weight needs positive sizes, not {tuple(self.shape)}")
        require_formats(torch.empty(0, device=device).device, fmt, scheme.activations)

        def zeros(*sizes: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros((*stack, *sizes), dtype=dtype, device=device)

        self.register_buffer("codes", zeros(rows, fmt.data_columns(width), dtype=DATA_DTYPES[fmt.element]))
        self.register_buffer("scales", zeros(*fmt.scales_shape(rows, width), dtype=SCALE_DTYPES[fmt.scale]))
        self.register_buffer("tensor_scale", zeros(dtype=torch.float32) if fmt.scale == "e4m3" else None)
        self.register_buffer("input_scale", None)

    def hold_input_scales(self) -> None:
        if self.input_scale is None:
            self.input_scale = torch.zeros(self.shape[:-2], dtype=torch.float32, device=self.codes.device)

    def extra_repr(self) -> str:
        return f"{tuple(self.shape)}, {self.format}"

    def _held(self) -> WeightTensors:
        buffers: Any = self._buffers  # attribute lookup on a module is slow
        return buffers["codes"], buffers["scales"], buffers["tensor_scale"], buffers["input_scale"]

    def tensors(self) -> WeightTensors:
        """For the layers' operators alone, since these may be in a back end's own layout."""
        if not torch.compiler.is_compiling() and self._may_need_layout:
            self._lay_out()
        return self._held()

    def _lay_out(self) -> None:
        device, width = self.codes.device, self.shape[-1]
        may_change = npu.is_npu(device) and not self._stays_plain
        if may_change and cube_layouts.needs_layout(self.format, width, self.holds_experts):
            if dispatch.choose(device).name != "ascend":
                return
            with torch.inference_mode(False):
                self.codes, self.scales = lay_out(self.part(), width, self._activations, self.holds_experts)
        self._may_need_layout = False

    def keep_plain(self) -> None:
        """For a weight that is read through `part` between its layer's calls."""
        self._stays_plain = True
        self._restore()

    def _restore(self) -> None:
        codes, sf, *_ = self._held()
        if npu.is_npu(codes.device):
            with torch.inference_mode(False):
                self.codes, self.scales = cube_layouts.plain(Quantized(codes, sf, self.format))
            self._may_need_layout = True

    def part(self, at: tuple[int, ...] = ()) -> Quantized:
        """A view of the whole stack, or of its part `at`."""
        self._restore()
        codes, sf, tensor_scale, input_scale = (None if tensor is None else tensor[at] for tensor in self._held())
        return Weight.of(codes, sf, tensor_scale, input_scale, self.format)  # type: ignore[arg-type]

    def store(self, packed: Quantized, at: tuple[int | slice, ...] = ()) -> None:
        """Copy in what has this format already."""
        self._restore()
        for own, given in zip(self._held(), (*packed, packed.tensor_scale, input_scale_of(packed)), strict=True):
            if own is not None and given is not None:
                own[at] = given

    def _slabs(
        self, prefix: tuple[int, ...] = ()
    ) -> Iterator[tuple[tuple[int, ...], tuple[int | slice, ...], tuple[int | slice, ...]]]:
        """Each slab's matrix, rows of codes and rows of scales, as indices."""
        if len(prefix) < len(self.shape) - 2:
            for i in range(self.shape[len(prefix)]):
                yield from self._slabs((*prefix, i))
            return
        height = self.format.block[0]
        step = ceil_div(_CPU_SLAB if self.codes.is_cpu else _GPU_SLAB, self.shape[-1] * height)
        for first in range(0, self.scales.shape[-2], step):
            rows = slice(first * height, (first + step) * height)
            yield prefix, (*prefix, rows), (*prefix, slice(first, first + step))

    @torch.no_grad()
    def assign(self, values: Tensor, name: str, at: tuple[int, ...] = (), least_amax: float = 0.0) -> None:
        """Quantize `values` into the whole stack, or into its part `at`. `name` is for errors.

        NVFP4's tensor scale is chosen for a largest magnitude of at least `least_amax`.
        """
        checks.tensor(name, values, FLOAT_DTYPES, self.shape[len(at) :])
        if values.is_meta:
            raise FuseQuantError(
                f"{name} has no data: it is offloaded or on the meta device. Load it into memory first"
            )
        # A CPU reduces a whole tensor four times as fast as it does given dimensions.
        least, most = values.aminmax() if values.ndim == 2 else (values.amin((-2, -1)), values.amax((-2, -1)))
        amax = torch.maximum(most, -least)
        if not amax.float().isfinite().all():
            raise FuseQuantError(f"{name} holds NaN or infinity, so it can't be quantized; check the checkpoint")
        self._restore()
        if self.tensor_scale is not None:
            self.tensor_scale[at] = scales.tensor_scale_for(amax.float().clamp(min=least_amax))
        for matrix, rows, scale_rows in self._slabs(at):
            slab, codes, sf = values[rows[len(at) :]].to(self.codes.device), self.codes[rows], self.scales[scale_rows]
            if self.tensor_scale is not None:
                # Only the CPU has a kernel for this, so no other back end is asked, even if it is forced.
                is_native = slab.is_cpu and forcing.wanted() in ("auto", "cpu")
                backend = dispatch.select(slab.device) if is_native else dispatch.BACKENDS["reference"]
                codes[:], sf[:] = backend.quantize_nvfp4(slab, self.format, self.tensor_scale[matrix])
            elif not is_microscaled(self.format):
                codes[:], sf[:] = casts.quantize(slab, self.format)
            else:
                floor = AMAX_FLOORS[self.format.element]
                values_of_slab = plans.realigned(slab.as_subclass(Tensor))
                plans.run(dispatch.select(slab.device).plan_cast, values_of_slab, self.format, floor, codes, sf, None)

    def dequantize(self, dtype: torch.dtype = torch.float32, at: tuple[int, ...] = ()) -> Tensor:
        """The decoded values of the whole stack, or of its part `at`."""
        self._restore()
        values = self.codes.new_empty(self.shape[len(at) :], dtype=dtype)
        for matrix, rows, scale_rows in self._slabs(at):
            tensor_scale = None if self.tensor_scale is None else self.tensor_scale[matrix]
            slab = Quantized(self.codes[rows], self.scales[scale_rows], self.format, tensor_scale)
            values[rows[len(at) :]] = casts.dequantize(slab)[:, : self.shape[-1]]
        return values

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(buffer: Tensor) -> Tensor:
            # Module.to converts floating-point tensors only; Module.type converts all.
            bits = buffer.view(_SAME_SIZE_INTEGERS[buffer.itemsize]) if buffer.is_floating_point() else buffer
            moved = fn(bits)
            return moved.contiguous().view(buffer.dtype) if moved.dtype == bits.dtype else buffer.to(moved.device)

        self._restore()
        self._may_need_layout = True  # it may be moving to an NPU
        return super()._apply(move_only, recurse)

    def __getstate__(self) -> dict[str, Any]:
        self._restore()
        return super().__getstate__()

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._restore()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self._restore()
        self._may_need_layout = True  # `assign=True` may move it
        errors = arguments[-1]
        if f"{prefix}input_scale" in state and self.takes_input_scales:
            self.hold_input_scales()
        wrong = [
            f"{prefix}{name} is {state[prefix + name].dtype}, but {self.format} holds it as {buffer.dtype}"
            for name, buffer in self.named_buffers()
            if prefix + name in state and state[prefix + name].dtype != buffer.dtype
        ]
        errors.extend(wrong)
        if not wrong:
            super()._load_from_state_dict(state, prefix, *arguments)
