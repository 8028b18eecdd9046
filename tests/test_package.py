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


BACKENDS = ("reference", "cpu", "ascend", "cuda.hopper", "cuda.blackwell", "cuda.ampere", "cuda")


def backend_of(module):
    return next((name for name in BACKENDS if f"{module}.".startswith(f"fusequant.kernels.{name}.")), None)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_back_end_imports_another(backend):
    """Not even through a module that they share. All build on the reference, and NVIDIA's families on `cuda`."""
    files = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    files = {module.removesuffix(".__init__"): path for module, path in files.items()}
    allowed, reached = {None, "reference", backend, backend.split(".")[0]}, set()
    pending = [module for module in files if backend_of(module) == backend]
    assert pending
    while pending:
        reached.add(module := pending.pop())
        for name in imported_names(files[module]):
            name = name if name in files else name.rpartition(".")[0]
            assert backend_of(name) in allowed, f"{backend} reaches {name} through {module}"
            if name.startswith("fusequant.kernels") and name not in reached:
                pending.append(name)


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
