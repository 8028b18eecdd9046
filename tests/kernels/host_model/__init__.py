"""Runs the CUDA source that TileLang generates on the CPU, so that CI checks the elementwise kernels' results.

It covers indexing, guards, shuffles and rounding. It says nothing of speed or races. The GEMMs and the CuTe DSL's
activation quantizer are replaced by stand-ins that read the same arguments; `warps` runs the GEMMs themselves.
"""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

from fusequant.kernels.cuda.jit import compiler
from tests.kernels.host_model import stand_ins

_CACHE = Path(__file__).parents[3] / ".pytest_cache" / "host_model"
# -Og drops the headers' unused functions, which an unoptimized build would spend most of its time on.
_FLAGS = "-w", "-fPIC", "-Og", "-ffp-contract=off", "-fno-gnu-unique", "-fsanitize=alignment", "-fno-sanitize-recover"
_ONE_LAUNCH = threading.Lock()  # a kernel has one set of registers and shared memory
_SCALARS = {"int": ctypes.c_int32, "float": ctypes.c_float, "int64_t": ctypes.c_int64}


@functools.cache
def unsupported_reason():
    return compiler.missing_toolchain() or (None if shutil.which("g++") else "g++ was not found")


def lower(function, arch="sm_90a"):
    import tilelang

    target = tilelang.tvm.target.Target(compiler.target(arch))
    with target, tilelang.transform.PassContext(opt_level=3, config=compiler.pass_configs(function)):
        return tilelang.lower(function, target=target)


def _built(source, suffix, *options):
    """What g++ makes of the source, from a cache that the test processes share."""
    path = _CACHE / f"{hashlib.sha256(repr((source, _FLAGS, options)).encode()).hexdigest()}{suffix}"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            Path(scratch, "k.cpp").write_text(source)
            subprocess.run(["g++", *_FLAGS, *options, "k.cpp", "-o", "built"], cwd=scratch, check=True)
            os.replace(f"{scratch}/built", path)
    return path


@functools.cache
def _precompiled_header():
    """Every kernel includes the same headers, so they are parsed once."""
    from tilelang.contrib import nvcc

    plan = subprocess.run([nvcc.get_nvcc_compiler(), "-dryrun", "-c", "k.cpp"], capture_output=True, text=True).stderr
    folders = sorted({f"-I{folder}" for folder in re.findall(r'"(?:-I|-isystem" ")([^"]+)"', plan)})
    includes = "".join(f"#include <cuda_{kind}.h>\n" for kind in ("bf16", "fp16", "fp8"))
    source = Path(__file__).with_name("threads.h").read_text() + includes
    return *folders, "-include", str(_built(source, ".h.gch", *folders, "-x", "c++-header").with_suffix(""))


def library(source):
    return ctypes.CDLL(str(_built(source, ".so", "-shared", *_precompiled_header())))


def _with_distinct_sizes(function):
    """TileLang names a size after the last variable that held it, so two can share a name."""
    from tilelang import tvm

    sizes = (size for buffer in function.buffer_map.values() for size in (*buffer.shape, *buffer.strides))
    for i, size in enumerate(size for size in sizes if hasattr(size, "name")):
        tvm.script.ir_builder.IRBuilder.name(f"size{i}", size)
    return function


def _evaluated(expression, values):
    from tilelang import tvm

    if isinstance(expression, int):
        return expression
    known = {v: tvm.tirx.IntImm(v.dtype, values[v.name]) for v in tvm.tirx.analysis.undefined_vars(expression)}
    return int(tvm.arith.Analyzer().simplify(tvm.tirx.stmt_functor.substitute(expression, known)))


def _tensor_map(values, dtype, rank, pointer, *fields):
    """As async_units.h reads it, after the checks that cuda.h lists for cuTensorMapEncodeTiled."""
    bits, rank, base = {0: 8, 6: 16, 9: 16, 14: 4}[int(dtype)], int(rank), values[pointer.name]
    fields = [_evaluated(field, values) for field in fields]
    sizes, strides, box, steps = (fields[i * rank : (i + 1) * rank] + [1] * (3 - rank) for i in range(4))
    interleave, swizzle, _, fill = fields[4 * rank :]
    assert all(offset % (32 if bits == 4 else 16) == 0 for offset in (base, *strides[1:rank]))
    assert max(box) <= 256 and box[2] == 1 and steps == [1] * 3 and interleave == fill == 0
    assert bits > 4 or (sizes[0] % 128 == 0 and box[0] == 128)
    return (ctypes.c_int64 * 12)(base, bits, *sizes, *strides, *box, swizzle)


class HostKernel:
    def __init__(self, kernel_id, arch="sm_90a"):
        self.function = _with_distinct_sizes(compiler.traced(kernel_id, arch))
        lowered = lower(self.function, arch)
        (device_function,) = lowered.device_mod.functions.values()
        (host_function,) = lowered.host_mod.functions.values()
        self.tensor_maps = dict(host_function.attrs.get("tma_descriptor_args", {}))
        self.extents = device_function.attrs["thread_extent"]
        self.shared_bytes = int(device_function.attrs.get("dyn_shared_memory_buf", 0))
        source = re.sub(r"#include <tl_templates.*", "", lowered.kernel_source)
        source = re.sub(r"extern __shared__ \S+ (\w+) (\w+)\[\];", r"\1* \2 = (\1*)host::shared_memory;", source)
        source = source.replace("__grid_constant__ const CUtensorMap", "const TensorMap*")
        name, signature = re.search(r"__global__ void (\w+)\((.*)\);", source).groups()
        self.parameters = [parameter.rsplit(" ", 1) for parameter in signature.split(", ")]
        call = f"{name}({', '.join(name for _, name in self.parameters)})"
        entry = f'extern "C" auto launch(int* shape_, {signature}) {{ return host::run(shape_, [&] {{ {call}; }}); }}'
        self.library = library(self._adapted(source) + entry)
        self.launch = self.library.launch
        self.launch.restype = ctypes.c_char_p

    def _adapted(self, source):
        return source

    def _bind(self, arguments):
        """The value of each name in the kernel's signature, checked as TileLang's launcher checks it."""
        values = {}
        for parameter, argument in zip(self.function.params, arguments, strict=True):
            buffer = self.function.buffer_map.get(parameter)
            if buffer is None:
                values[parameter.name] = argument
            elif argument is not None:
                values[buffer.name] = argument.data_ptr()
                if buffer.dtype.bits == 4:  # its sizes count codes
                    assert argument.itemsize == 1 and argument.is_contiguous(), buffer.name
                    argument = torch.empty(*argument.shape[:-1], 2 * argument.shape[-1], device="meta")
                else:
                    assert buffer.dtype.as_torch() == argument.dtype, buffer.name
                sizes = zip(buffer.shape, argument.shape, strict=True)
                for declared, actual in (*sizes, *zip(buffer.strides, argument.stride(), strict=False)):
                    if hasattr(declared, "name"):
                        values[declared.name] = actual
                    elif hasattr(declared, "value"):
                        assert int(declared) == actual or argument.shape[-1] == 1, buffer.name
        return values

    def __call__(self, *arguments):
        values = self._bind(arguments)
        maps = {name.name: _tensor_map(values, *fields[2:]) for name, fields in self.tensor_maps.items()}
        values |= {name: ctypes.addressof(fields) for name, fields in maps.items()}
        axes = "blockIdx.x", "blockIdx.y", "blockIdx.z", "threadIdx.x"
        shape = [_evaluated(self.extents.get(axis, 1), values) for axis in axes]
        assert min(shape) > 0 and max(shape[1:3]) < 65536, f"CUDA refuses a launch of {shape}"
        passed = [_SCALARS.get(kind, ctypes.c_void_p)(values[name]) for kind, name in self.parameters]
        with _ONE_LAUNCH:
            fault = self.launch((ctypes.c_int * 5)(*shape, self.shared_bytes), *passed)
        assert fault is None, fault


class _Kernels(dict):
    """Stands in for the compiler's table of loaded kernels."""

    def __contains__(self, key):
        return True

    def __missing__(self, key):
        from tests.kernels.host_model import clusters, warps

        if key[0][0].startswith("cuda.attention.whole_step:"):
            return clusters.kernel(*key)
        # These have no stand-ins.
        if key[0][0].startswith(("cuda.attention.sparse:", "cuda.attention.absorb:", "cuda.gemm.widening:")):
            return warps.Kernels()[key]
        self[key] = stand_ins.for_kernel(key[0]) or _host_kernel(key[0])
        return self[key]


_host_kernel = functools.cache(HostKernel)
KERNELS = _Kernels()
DEVICE = torch.device("cpu")
