"""CUDA graphs for a function that calibration calls thousands of times, each of some hundred tiny kernels."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from fusequant.runtime.decoder.graph_runner import CAPTURE_LOCK, capturing

Function = Callable[..., tuple[Tensor, ...]]


class _Graph:
    def __init__(self, function: Function, arguments: tuple[Hashable, ...], stream: torch.cuda.Stream) -> None:
        self.inputs = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
        self.graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with CAPTURE_LOCK, torch.cuda.stream(stream):
            function(*self.inputs)  # cuBLAS can't set itself up during a capture
            with capturing(self.graph):
                self.outputs = function(*self.inputs)
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, arguments: tuple[Hashable, ...]) -> tuple[Tensor, ...]:
        for own, given in zip(self.inputs, arguments, strict=True):
            if isinstance(own, Tensor) and isinstance(given, Tensor):
                own.copy_(given)
        self.graph.replay()
        return tuple(each.clone() for each in self.outputs)


_HELD: ContextVar[tuple[dict[Hashable, _Graph], torch.cuda.Stream] | None] = ContextVar("graphs", default=None)


@contextlib.contextmanager
def keeping_graphs(device: torch.device) -> Iterator[None]:
    """Inside it, `replayed` uses graphs if `device` is a GPU. They are freed at its end."""
    if device.type != "cuda":
        yield
        return
    token = _HELD.set(({}, torch.cuda.Stream(device)))
    try:
        with torch.cuda.device(device):
            yield
    finally:
        _HELD.reset(token)


def replayed(function: Function, *arguments: Hashable) -> tuple[Tensor, ...]:
    """`function(*arguments)`, which must change no argument, and neither read a value on the host nor send one."""
    if (held := _HELD.get()) is None:
        return function(*arguments)
    (graphs, stream), key = held, (function, *(each.shape if isinstance(each, Tensor) else each for each in arguments))
    if key not in graphs:
        graphs[key] = _Graph(function, arguments, stream)
    return graphs[key](arguments)
