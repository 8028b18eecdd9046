"""Runs the Ascend source that TileLang generates, on the CPU.

`core.cc` models a vector core's memories and pipes, and finds the faults that lowering lets through: buffers beyond the
capacity, accesses out of bounds or misaligned, and missing flags or barriers. `c_api/asc_simd.h` models the
instructions. Neither is the vendor's; `test_host_model.py` calibrates them on kernels that are known to work.
"""

import ctypes
import functools
import itertools
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from fusequant.kernels.ascend import compiler

CAPACITY = 248 * 1024
_HERE = Path(__file__).parent
_FLAGS = ("-std=c++20", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=off", "-fwrapv")
_folder = tempfile.TemporaryDirectory(prefix="ascend-model-")
_numbers = itertools.count()


class Fault(Exception):
    """What would be undefined on the chip. It is no RuntimeError, so that a first-use check doesn't swallow it."""


class Lowered(NamedTuple):
    source: str
    buffer_bytes: int


def _gxx(*arguments, source=None):
    from tilelang.env import TILELANG_TEMPLATE_PATH

    command = ["g++", *_FLAGS, f"-I{_HERE}", f"-I{TILELANG_TEMPLATE_PATH}", *map(str, arguments)]
    result = subprocess.run(command, input=source, text=True, capture_output=True, cwd=_folder.name)
    if result.returncode:
        raise Fault(result.stderr[:4000])


@functools.cache
def _core():
    """Optimized, and built once. Kernels then link to it, unoptimized and over a precompiled header."""
    _gxx("-O3", "-shared", _HERE / "core.cc", "-o", "core.so")
    _gxx("-x", "c++-header", _HERE / "prelude.h", "-o", "prelude.h.gch")
    core = ctypes.CDLL(f"{_folder.name}/core.so", ctypes.RTLD_GLOBAL)
    core.run_cores.restype = ctypes.c_char_p
    return core


def lower(function, pass_configs=None):
    import tilelang
    from tilelang import tvm

    with tvm.transform.PassContext(opt_level=3, config=pass_configs), tvm.target.Target("ascend") as target:
        artifact = tilelang.lower(function, target=target)
    (kernel,) = artifact.device_mod.functions.values()
    return Lowered(artifact.kernel_source, int(kernel.attrs["dyn_shared_memory_buf"]))


def _compiled(source):
    _core()
    library = f"{_folder.name}/kernel{next(_numbers)}.so"
    _gxx("-include", "prelude.h", "-shared", "-x", "c++", "-", "-o", library, source=source)
    return library


class Kernel:
    """Called as TileLang's own kernel would be. Sizes and strides that are variables are read off the tensors."""

    def __init__(self, function, lowered, cores=None):
        self.function, self.lowered, self._cores = function, lowered, cores
        name, signature = re.search(r"__vector__ void (\w+)\((.*)\) \{", lowered.source).groups()
        self._parameters = [parameter.rsplit(" ", 1) for parameter in signature.split(", ")]
        source = re.sub(r"#include .*", "", lowered.source)
        source = source.replace("(__ubuf__ uint8_t *)0;", "model::unified_buffer;")
        source = re.sub(r"__simd_vf__ .*\{", r"\g<0> model::begin_vector_function();", source)
        arguments = ", ".join(f"*({kind}*)(words + {i})" for i, (kind, _) in enumerate(self._parameters))
        self._path = _compiled(f'{source}extern "C" void run(const int64_t* words) {{ {name}({arguments}); }}')
        self._run = ctypes.CDLL(self._path).run

    def instructions(self):
        """The modelled functions that it calls. A conversion counts once for each pair of types."""
        symbols = subprocess.run(["nm", "-C", self._path], text=True, capture_output=True, check=True).stdout
        names = set(re.findall(r" (asc_\w+|vmula)[<(]", symbols))
        pairs = re.findall(r" vcvt(?:<\w+>)?\(Register<(\w+)>&, Register<(\w+)>", symbols)
        return names | {f"vcvt {source} to {target}" for target, source in pairs}

    def _bound(self, arguments):
        values = {}
        for parameter, argument in zip(self.function.params, arguments, strict=True):
            buffer = self.function.buffer_map.get(parameter)
            if buffer is None:
                if isinstance(argument, float) != (parameter.dtype == "float32"):
                    raise Fault(f"{parameter.name} is {parameter.dtype}, not {argument!r}")
                values[parameter.name] = argument
            elif argument is not None:
                if argument.ndim != len(buffer.shape) or argument.itemsize != max(buffer.dtype.bits // 8, 1):
                    raise Fault(f"{buffer.name} is {buffer.dtype}{buffer.shape}, not {argument.dtype}{argument.shape}")
                values[buffer.data.name] = argument.data_ptr()
                sizes = [*zip(buffer.shape, argument.shape, strict=True), *zip(buffer.strides, argument.stride())]  # noqa: B905
                values |= {size.name: value for size, value in sizes if hasattr(size, "name")}
        return values

    def __call__(self, *arguments):
        values = self._bound(arguments)
        layouts = {"float": "<fxxxx", "int32_t": "<ixxxx"}
        words = b"".join(struct.pack(layouts.get(kind, "<q"), values[name]) for kind, name in self._parameters)
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        extents = b"".join(struct.pack("<qq", tensor.data_ptr(), _span(tensor)) for tensor in tensors)
        cores, size = self._cores or values["cores"], ctypes.c_int64(self.lowered.buffer_bytes)
        if fault := _core().run_cores(self._run, words, cores, size, extents, len(tensors)):
            raise Fault(fault.decode())


def _span(tensor):
    return (
        1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    ) * tensor.itemsize


@functools.cache
def kernel_of(kernel_id):
    function = compiler.traced(kernel_id)
    return Kernel(function, lower(function, compiler.PASS_CONFIGS))


def build(kernel_id):
    """In place of `compiler.build`."""
    kernel = kernel_of(kernel_id)
    return [parameter.name for parameter in kernel.function.params], kernel
