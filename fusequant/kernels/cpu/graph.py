"""What a CUDA graph is to a GPU: a step's launches, recorded once and replayed without the Python between them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusequant.kernels.cpu.library import RECORDED

_Result = TypeVar("_Result")
_ALLOCATORS = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like, torch.ops.aten.empty_strided)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _refill(results: list[Tensor], call: Callable[[], object]) -> None:
    for result, fresh in zip(results, _tensors(call()), strict=True):
        result.copy_(fresh)


class _Recorder(TorchDispatchMode):
    """For PyTorch's operators between our kernels."""

    def __init__(self, calls: list[Callable[[], object]]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        call = functools.partial(func, *args, **kwargs or {})
        result = call()
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        is_view = all(tensor.untyped_storage().data_ptr() in given for tensor in _tensors(result))
        if func._schema.is_mutable:
            self.calls.append(call)
        elif not is_view and func.overloadpacket not in _ALLOCATORS:
            self.calls.append(functools.partial(_refill, _tensors(result), call))
        return result


class CpuGraph:
    """As on a GPU, the step must have fixed shapes and read nothing on the host. A replay rewrites its results."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []

    def capture(self, step: Callable[[], _Result]) -> _Result:
        """Runs it, too."""
        token = RECORDED.set(self._calls)
        try:
            with _Recorder(self._calls):
                return step()
        finally:
            RECORDED.reset(token)

    def replay(self) -> None:
        for call in self._calls:
            call()
