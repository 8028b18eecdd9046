"""The names of the instructions that kernels compile to. Every kernel is also held to its chip's limits."""

import math
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import fusequant
from fusequant.kernels.cuda.chips import chip_of
from fusequant.kernels.cuda.jit import compiler, cute_compiler
from tests.kernels.host_model import lower

_C_LINKAGE = 'extern "C"'
_HEADERS = (
    "registers", "fragments", "decoding", "float_scaled", "casting", "block_scaled", "tensor_memory", "mxfp4_fp8",
    "decode", "scalars", "rows", "sparse", "sparse_wgmma", "top_k", "streams", "plain", "choice",
    "merge", "absorb", "cluster", "grouped_step", "latent_step", "router", "gemv_tokens", "gemv_weights", "gemv",
)  # fmt: skip
_HOPPER_HEADERS = (
    "cpp_bodies", "swiglu", "prefill_fp8", "streamed", "streamed_cast", "widening", "gathering", "prefill", "gemv_ring",
)  # fmt: skip
_REGISTERS, _TENSOR_MEMORY_COLUMNS = 65536, 512  # of a multiprocessor


class Source(NamedTuple):
    text: str
    threads: int
    dynamic_shared_bytes: int


def source_of(kernel_id, arch):
    lowered = lower(compiler.traced(kernel_id, arch), arch)
    (attributes,) = (function.attrs for function in lowered.device_mod.functions.values())
    threads = math.prod(int(attributes["thread_extent"].get(f"threadIdx.{side}", 1)) for side in "xyz")
    return Source(lowered.kernel_source, threads, int(attributes.get("dyn_shared_memory_buf", 0)))


def exceeded_limits(source, usage, code, chip):
    """`usage` is what ptxas says of the kernel. Registers are handed out in eights."""
    registers, static = int(re.search(r"Used (\d+) registers", usage)[1]), re.search(r"(\d+) bytes smem", usage)
    columns = sum(map(int, re.findall(r"tmem_allocate\S*\(.*, (\d+)\);", source.text)))
    assert bool(columns) == any(name.startswith("UTC") for name in code)
    needs = {
        "shared memory": (source.dynamic_shared_bytes + int(static[1] if static else 0), chip.shared_bytes),
        "registers": (math.ceil(registers / 8) * 8 * source.threads, _REGISTERS),
        "tensor memory": (columns, _TENSOR_MEMORY_COLUMNS * chip.tensor_memory),
    }
    return [f"{name}: {needed} of {limit}" for name, (needed, limit) in needs.items() if needed > limit]


def _by_function(cubin):
    tool = next(file for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm").locate()
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.run([tool, "-c", file.name], capture_output=True, text=True, check=True).stdout
    sections = re.split(r"\.section\s+\.text\.(\w+)", text)[1:]
    bodies = zip(sections[::2], sections[1::2], strict=True)
    return {name: set(re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", body)) for name, body in bodies}


def _compile_together(sources, arch):
    """As one file, since nvcc spends longer on TileLang's headers than on a kernel."""
    from tilelang import env
    from tilelang.contrib import nvcc

    includes = dict.fromkeys(re.findall(r"^#include .*", "\n".join(sources), re.MULTILINE))
    chip, target = chip_of(arch), compiler.target(arch)
    names = *["before_fp8"] * (not chip.fp8), *_HEADERS, *["multistage", "before_hopper"] * (not chip.tma)
    names += _HOPPER_HEADERS * (arch == "sm_90a")
    headers = [next(Path(fusequant.__file__).parent.rglob(f"{name}.cuh")).read_text() for name in names]
    kernels = [re.sub(r"\w+_kernel\(", "k(", text[text.index(_C_LINKAGE) :]) for text in sources]
    # Dynamic shared memory is declared `extern`, so two kernels can't give one name two types.
    kernels = [f"namespace n{i} {{{text.replace(_C_LINKAGE, '')}}}" for i, text in enumerate(kernels)]
    options = ["-std=c++20", f"-I{env.TILELANG_TEMPLATE_PATH}", f"-I{env.CUTLASS_INCLUDE_DIR}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text("\n".join([*includes, *headers, *kernels]))
        codes = f"-gencode=arch=compute_{target['arch'][3:]},code={target.get('code', [target['arch']])[0]}"
        command = [nvcc.get_nvcc_compiler(), "-cubin", "-w", "--resource-usage", codes, *options]
        result = subprocess.run([*command, "k.cu"], cwd=folder, capture_output=True, text=True)
        # ptxas only remarks on it when it has to run WGMMAs one at a time, or to ignore a register count.
        assert result.returncode == 0 and "Performance Loss" not in result.stderr, result.stderr
        found = _by_function(Path(folder, "k.cubin").read_bytes())
    names = [next(name for name in found if re.match(rf"_ZN\dn{i}\dk", name)) for i in range(len(sources))]
    return [(found[name], re.search(rf"entry function '{name}'(?s:.*?)(Used .*)", result.stderr)[1]) for name in names]


def instructions(targets):
    """For TileLang kernels, each with its architectures. A kernel's source is made once, for the last of them."""
    sources = {kernel_id: source_of(kernel_id, archs[-1]) for kernel_id, archs in targets.items()}
    for arch in sorted({arch for archs in targets.values() for arch in archs}):
        kernel_ids = [kernel_id for kernel_id, archs in targets.items() if arch in archs]
        compiled = _compile_together([sources[kernel_id].text for kernel_id in kernel_ids], arch)
        for kernel_id, (code, usage) in zip(kernel_ids, compiled, strict=True):
            exceeded = exceeded_limits(sources[kernel_id], usage, code, chip_of(arch))
            assert not exceeded, (kernel_id, arch, exceeded)
            yield kernel_id, arch, code


def cute_instructions_of(kernel_id, arch):
    library = cute_compiler.library(kernel_id, arch).read_bytes()
    (code,) = _by_function(library[library.rindex(b"\x7fELF") :]).values()
    return code
