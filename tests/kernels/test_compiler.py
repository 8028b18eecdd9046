"""Every kernel compiles to machine code, with no GPU."""

import os
import subprocess
import sys

import pytest
import torch

from fusequant.kernels.cuda import compiler, elementwise, tilings
from fusequant.kernels.formats import Format
from fusequant.kernels.hopper import layers
from fusequant.kernels.hopper import tilings as gemm_tilings

pytestmark = pytest.mark.skipif(bool(compiler.missing_toolchain()), reason=str(compiler.missing_toolchain()))

BF16, FP32 = torch.bfloat16, torch.float32
PLAIN = elementwise.operand(BF16)
FP8 = elementwise.operand(torch.float8_e4m3fn, Format("e4m3", (1, 128)))
FP4 = elementwise.operand(torch.int8, Format("e2m1", (1, 32), "e8m0"), torch.int32)
SORT = "cuda.programs.routing:sort_routes", torch.int64
PROGRAMS = [
    elementwise.cast_program(PLAIN, FP8.format, FP32, 7168, True, "nearest"),
    elementwise.cast_program(FP8, FP4.format, torch.int32, 7168, False, "stochastic"),
    elementwise.cast_program(PLAIN, Format("e4m3", (128, 128)), FP32, 7168, True, "nearest"),
    elementwise.rescale_program(FP4, PLAIN, True),
    elementwise.lossless_program(FP4, Format("e4m3", (32, 32)), FP32, True),
    elementwise.swiglu_program(BF16, FP8, True, (True, True, True, True)),
    elementwise.swiglu_backward_program((BF16,) * 3, 2048, True, (True, True, True, False), True),
    elementwise.norm_program(BF16, FP8, 7168, True, True),
    SORT,
    ("cuda.programs.routing:dispatch", BF16, FP8, tilings.DISPATCH),
    ("cuda.programs.routing:combine", BF16, FP32, tilings.COMBINE),
    *(layers.gemm_program(tiling, BF16, False, False) for tiling in gemm_tilings.DENSE),
    *(layers.gemm_program(tiling, BF16, True, False) for tiling in gemm_tilings.GROUPED),
    layers.gemm_program(gemm_tilings.DENSE[0], FP32, False, True),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program[0])
def test_compiles_for_hopper(program):
    (kernel,) = compiler.build([program])
    source = kernel.get_kernel_source()
    assert "cudaGridDependencySynchronize" in source
    # With dependent launch, a load that the compiler may hoist could read the previous kernel's unfinished output.
    assert "__restrict__" not in source
    if program[0].startswith("hopper"):
        assert "wgmma_ss" in source and "tma_load" in source


def test_processes_share_the_disk_cache_and_keep_standard_output_clean(tmp_path):
    script = f"import torch; from fusequant.kernels.cuda import compiler; compiler.prepare([{SORT}])"
    environment = os.environ | {"TILELANG_CACHE_DIR": str(tmp_path / "a cache"), compiler.PRINT_SOURCE: "1"}

    def start(preamble=""):
        command = [sys.executable, "-c", preamble + script]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def finish(process):
        output, errors = process.communicate()
        assert (process.returncode, output) == (0, ""), errors
        assert "sort_routes_kernel" in errors

    for process in [start(), start()]:
        finish(process)
    finish(start("import tilelang.contrib.nvcc as n; n.compile_cuda = None; "))
