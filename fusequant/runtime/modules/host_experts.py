"""Routed experts that stay in main memory, while the rest of their model is on an accelerator."""

import copy
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from fusequant.kernels.cpu.graph import CpuGraph
from fusequant.kernels.dispatch import CPU
from fusequant.kernels.formats import Quantized
from fusequant.runtime.modules.base import QuantModule, refuse_dtype
from fusequant.runtime.modules.experts import QuantExperts

_Module = TypeVar("_Module", bound=nn.Module)
_Section = Callable[[], Sequence[Tensor]]
_MOST_REPLAYED = 8  # tokens, since a recording holds its tensors, and more hide Python's time
_STREAMED_BYTES = 1 << 29  # on the GPU at once
# A thread's multiply-adds in the time that one byte crosses from pageable memory. On a Xeon: 35 or 75 G/s, and 6 GB/s.
_PRODUCTS_A_BYTE, _PRODUCTS_A_BYTE_WITH_AMX = 5, 12


def _copy_of(module: _Module, experts: slice, device: torch.device) -> _Module:
    """Each of its tensors has a row for each expert."""
    part = copy.copy(module)
    for kind in ("_buffers", "_parameters"):
        held = vars(module)[kind].items()
        vars(part)[kind] = {name: None if rows is None else rows[experts].to(device) for name, rows in held}
    vars(part)["_modules"] = {name: _copy_of(child, experts, device) for name, child in module.named_children()}
    return part


class _RoundTrip:
    """One call's tokens and routes to the CPU, and its result back. A decode graph repeats it, on the same tensors."""

    def __init__(self, experts: QuantExperts, *inputs: Tensor) -> None:
        self.experts, self.inputs, self.device = experts, inputs, inputs[0].device
        self.sent: list[Tensor] = []
        self.result: Tensor | None = None
        self.graph: CpuGraph | None = None

    def send(self) -> Sequence[Tensor]:
        if not self.sent:  # not sooner, since a capture can't allocate pinned memory
            is_pinned = self.device.type == "cuda"
            *self.sent, self.out = (
                torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=is_pinned)
                for like in (*self.inputs, self.inputs[0])
            )
            self.arrival = None if self.device.type == "cpu" else torch.Event(self.device)
        for own, given in zip(self.sent, self.inputs, strict=True):
            own.copy_(given, non_blocking=True)
        if self.arrival is not None:
            self.arrival.record(torch.accelerator.current_stream(self.device))
        return ()

    def _forward(self) -> None:
        self.out.copy_(QuantExperts.forward(self.experts, *self.sent))

    def _can_replay(self) -> bool:
        """The reference reads the routes in Python."""
        is_native = self.experts._backend(self.out.dtype).name == "cpu"
        return is_native and self.experts.alpha is None and len(self.out) <= _MOST_REPLAYED

    def compute(self) -> Sequence[Tensor]:
        if self.arrival is not None:
            self.arrival.synchronize()
        if self.graph is not None:
            self.graph.replay()
        elif self.result is not None and self._can_replay():
            (graph := CpuGraph()).capture(self._forward)
            self.graph = graph
        else:
            self._forward()
        if self.result is None:
            self.result = torch.empty_like(self.out, device=self.device)
        return [self.result.copy_(self.out, non_blocking=True)]


class HostExperts(QuantExperts):
    """A few tokens come to the weights. For many, the weights go to the GPU, some experts at a time."""

    @classmethod
    def of(cls, experts: QuantModule) -> Self:
        vars(own := object.__new__(cls)).update(vars(experts.cpu()))
        return own

    @staticmethod
    def within(model: nn.Module) -> set[nn.Module]:
        """Every such layer, and its parts."""
        return {part for layer in model.modules() if isinstance(layer, HostExperts) for part in layer.modules()}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.to` leaves it where it is."""
        return self

    def _most_routes(self, dtype: torch.dtype) -> float:
        """That the CPU computes in the time that the weights take to cross."""
        has_tiles = dtype == torch.bfloat16 and not CPU.unsupported_reason and CPU.instruction_set == "AMX"
        products = (_PRODUCTS_A_BYTE_WITH_AMX if has_tiles else _PRODUCTS_A_BYTE) * torch.get_num_threads()
        return self.num_experts * self.scheme.weights.bytes_per_value() * products

    def _streams(self, x: Tensor, indices: Tensor) -> bool:
        return x.is_cuda and indices.numel() > self._most_routes(x.dtype)

    def _streamed(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        most = _STREAMED_BYTES * self.num_experts // sum(tensor.nbytes for tensor in self.buffers())
        # Equal parts run the same kernels.
        count = max(size for size in range(1, min(max(most, 1), self.num_experts) + 1) if self.num_experts % size == 0)
        total = torch.zeros_like(x, dtype=torch.float32)
        for first in range(0, self.num_experts, count):
            part = _copy_of(self, slice(first, first + count), x.device)
            part.num_experts = count
            total += QuantExperts.forward(part, x, indices - first, weights)
            del part  # before the next one arrives
        return total.to(x.dtype)

    def beside(
        self,
        other: _Section,
        x: Tensor,
        indices: Tensor,
        weights: Tensor,
        eagerly: Callable[[_Section], Sequence[Tensor]] = lambda section: section(),
    ) -> list[Tensor]:
        """Its result, and those of `other`, which the accelerator computes meanwhile.

        `eagerly` runs the parts that no graph can hold.
        """
        if self._streams(x, indices):
            return [*eagerly(lambda: [self._streamed(x, indices, weights)]), *other()]
        trip = _RoundTrip(self, x, indices, weights)
        eagerly(trip.send)
        others = other()
        return [*eagerly(trip.compute), *others]

    def forward(
        self,
        hidden_states: Tensor | Quantized,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        if not isinstance(hidden_states, Tensor) or top_k_index is None or top_k_weights is None:
            return super().forward(hidden_states, top_k_index, top_k_weights, dtype=dtype)
        refuse_dtype(dtype)
        return self.beside(tuple, hidden_states, top_k_index, top_k_weights)[0]
