"""The reference on an NPU, where weights may be in the cube's layouts."""

from collections.abc import Callable
from typing import Any

from fusequant.kernels import reference
from fusequant.kernels.ascend import weights
from fusequant.kernels.formats import Quantized


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in reference.__all__:
        raise AttributeError(name)

    def call(x: Any, *rest: Any) -> Any:
        restored = (weights.plain(part) if isinstance(part, Quantized) else part for part in rest)
        return getattr(reference, name)(x, *restored)

    return call
