import ast
import subprocess
import sys
from pathlib import Path

import pytest

import fusequant as fq

ROOT = Path(fq.__file__).parent
ABOVE_MODELS = ("fusequant.bench", "fusequant.cli", "fusequant.doctor", "fusequant.nn", "fusequant.ops")
FORBIDDEN = {
    "kernels": ("fusequant.runtime", "fusequant.models", "transformers", *ABOVE_MODELS),
    "runtime": ("fusequant.models", "transformers", *ABOVE_MODELS),
    "models": ABOVE_MODELS,
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test can't follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_imports_point_one_way(layer):
    names = [(path.name, name) for path in (ROOT / layer).rglob("*.py") for name in imported_names(path)]
    assert names
    assert [entry for entry in names if entry[1].startswith(FORBIDDEN[layer])] == []


def test_importing_loads_no_compiler_and_changes_no_setting():
    script = """
import sys, torch
settings = lambda: (torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads(),
                    torch.get_float32_matmul_precision(), torch.get_rng_state().tolist())
before = settings()
import fusequant as fq
fq.ops, fq.nn
assert "transformers" not in sys.modules
from fusequant import *
assert not {"tilelang", "cutlass", "tvm"} & set(sys.modules)
assert not torch.cuda.is_initialized() and settings() == before
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
