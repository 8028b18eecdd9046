"""The CPU back end: C++ kernels, compiled at first use for the machine's instruction set."""

import functools

import torch

from fusequant.errors import FuseQuantError
from fusequant.kernels import first_use, samples
from fusequant.kernels.cpu import build
from fusequant.kernels.cpu.library import Library
from fusequant.kernels.cpu.steps import CpuSteps
from fusequant.kernels.formats import INT4, INT8, MXFP4, MXFP8, NVFP4, Format
from fusequant.kernels.reference.layers import linear

_CHECKED = Format("e4m3", (128, 128)), MXFP8, MXFP4, NVFP4, INT4, INT8


class Cpu(CpuSteps):
    """It can run once `unsupported_reason` is None."""

    instruction_set: str

    def __init__(self) -> None:
        self._faults: first_use.Faults = {}

    def failures(self) -> str | None:
        return first_use.summary(self._faults)

    def _agrees(self) -> bool:
        """These reach all the code that differs between instruction sets."""
        generator = torch.Generator().manual_seed(0)
        x = samples.random_values(generator, 19, 256).float()
        weights = [samples.random_weight(fmt, (9, 256), False, generator) for fmt in _CHECKED]
        return all(
            first_use.is_close(self.linear(rows, weight, None, NVFP4), linear(rows, weight, None, NVFP4), 1e-5)
            for weight in weights
            for rows in (x, x[:7], x[:1])
        )

    @functools.cached_property
    def unsupported_reason(self) -> str | None:
        for name in build.instruction_sets():
            try:
                self.instruction_set, self.library = name, Library(build.built(name))
            except (FuseQuantError, OSError) as error:
                reason = str(error)
                continue
            if first_use.passes(self._faults, name, f"the CPU's {name} code", torch.device("cpu"), self._agrees):
                return None
            reason = f"its {name} kernels failed their first-use check"
        return reason
