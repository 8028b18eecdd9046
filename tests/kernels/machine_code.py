"""The names of the instructions that kernels compile to."""

import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import fusequant
from fusequant.kernels.cuda.jit import compiler, cute_compiler
from tests.kernels.host_model import lower

_C_LINKAGE = 'extern "C"'
_HEADERS = ("registers", "fragments", "decoding", "casting", "block_scaled", "mxfp4_fp8", "gemv", "decode")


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
    headers = [next(Path(fusequant.__file__).parent.rglob(f"{name}.cuh")).read_text() for name in _HEADERS]
    kernels = [re.sub(r"\w+_kernel\(", "k(", text[text.index(_C_LINKAGE) :]) for text in sources]
    # Dynamic shared memory is declared `extern`, so two kernels can't give one name two types.
    kernels = [f"namespace n{i} {{{text.replace(_C_LINKAGE, '')}}}" for i, text in enumerate(kernels)]
    options = ["-std=c++20", f"-I{env.TILELANG_TEMPLATE_PATH}", f"-I{env.CUTLASS_INCLUDE_DIR}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text("\n".join([*includes, *headers, *kernels]))
        command = [nvcc.get_nvcc_compiler(), "-cubin", "-w", f"-gencode=arch=compute_{arch[3:]},code={arch}", *options]
        result = subprocess.run([*command, "k.cu"], cwd=folder, capture_output=True, text=True)
        # ptxas only remarks on it when it has to run WGMMAs one at a time, or to ignore a register count.
        assert result.returncode == 0 and "Performance Loss" not in result.stderr, result.stderr
        found = _by_function(Path(folder, "k.cubin").read_bytes())
    return [next(code for name, code in found.items() if re.match(rf"_ZN\dn{i}\dk", name)) for i in range(len(sources))]


def instructions(targets):
    """For TileLang kernels, each with its architectures. A kernel's source is made once, for the last of them."""
    sources = {
        kernel_id: lower(compiler.trace(kernel_id), archs[-1]).kernel_source for kernel_id, archs in targets.items()
    }
    for arch in sorted({arch for archs in targets.values() for arch in archs}):
        kernel_ids = [kernel_id for kernel_id, archs in targets.items() if arch in archs]
        for kernel_id, code in zip(kernel_ids, _compile_together([sources[p] for p in kernel_ids], arch), strict=True):
            yield kernel_id, arch, code


def cute_instructions_of(kernel_id, arch):
    library = cute_compiler.library(kernel_id, arch).read_bytes()
    (code,) = _by_function(library[library.rindex(b"\x7fELF") :]).values()
    return code
