"""Building and choosing the CPU's kernels, and replaying them."""

import os
import platform
import subprocess
import sys

import pytest
import torch

import fusequant as fq
from fusequant.kernels import dispatch, forcing
from fusequant.kernels.cache import CACHE_VARIABLE
from fusequant.kernels.cpu import Cpu, build
from fusequant.kernels.cpu.graph import CpuGraph
from fusequant.kernels.formats import Format
from tests.support import activations

SCRIPT = """
import torch, fusequant as fq
with fq.set_backend("cpu"):
    layer = fq.nn.QuantLinear.from_linear(torch.nn.Linear(64, 8), "nvfp4")
    print(layer(torch.ones(64)).shape[0])
"""


@pytest.fixture
def fresh(monkeypatch):
    """A back end that has loaded nothing yet."""
    backend = Cpu()
    monkeypatch.setattr(dispatch, "CPU", backend)
    monkeypatch.setitem(dispatch.BACKENDS, "cpu", backend)
    for cached in dispatch._choose, forcing.say_once:
        cached.cache_clear()
    yield backend
    dispatch._choose.cache_clear()


def layer_and_input():
    return fq.nn.QuantLinear.from_linear(torch.nn.Linear(64, 8), "nvfp4"), activations(3, 64)


@pytest.mark.parametrize("lacking", ["compiler", "cache"])
def test_without_it_the_reference_runs_with_one_note(fresh, monkeypatch, tmp_path, caplog, lacking):
    (tmp_path / "file").touch()
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / ("file" if lacking == "cache" else "folder")))
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    layer, x = layer_and_input()
    result = layer(x)
    with fq.set_backend("reference"):
        assert torch.equal(result, layer(x))
    (note,) = [record.message for record in caplog.records if record.name == "fusequant"]
    assert ("C++17 compiler" if lacking == "compiler" else CACHE_VARIABLE) in note
    assert dispatch.choose(x.device).name == "reference"
    with fq.set_backend("cpu"), pytest.raises(fq.FuseQuantError, match="cpu back end was forced"):
        layer(x)


@pytest.mark.skipif(len(build.instruction_sets()) < 2, reason="this machine has one instruction set")
def test_a_set_that_disagrees_gives_way_to_the_next(fresh, monkeypatch):
    (best, second, *_), linear = build.instruction_sets(), fresh.linear
    monkeypatch.setattr(
        fresh, "linear", lambda *given: linear(*given) * (1.001 if fresh.instruction_set == best else 1)
    )
    choice = dispatch.choose(torch.device("cpu"))
    assert (choice.name, fresh.instruction_set) == ("cpu", second) and f"{best} code failed" in choice.fallback


def test_it_refuses_another_device_when_forced():
    with fq.set_backend("cpu"), pytest.raises(fq.FuseQuantError, match="on cuda:0"):
        dispatch.choose(torch.device("cuda", 0))


def test_nvfp4_is_packed_on_a_cpu_while_a_gpu_s_back_end_is_forced():
    linear = torch.nn.Linear(64, 8)
    with fq.set_backend("hopper"):
        forced = fq.nn.QuantLinear.from_linear(linear, "nvfp4")
    assert torch.equal(forced.weight.codes, fq.nn.QuantLinear.from_linear(linear, "nvfp4").weight.codes)


def test_flushing_subnormals_changes_no_weight():
    layer = fq.nn.QuantLinear(128, 1, False, fq.Scheme(Format("e4m3", (1, 128))))
    layer.weight.codes.view(torch.uint8).fill_(1)
    layer.weight.scales.fill_(1)
    torch.set_flush_denormal(True)
    try:
        assert [layer(torch.ones(tokens, 128))[0].item() for tokens in (1, 5)] == [128 * 2**-9] * 2
        assert torch.tensor(1e-30) * 1e-10 == 0
    finally:
        torch.set_flush_denormal(False)


@torch.no_grad()
def test_a_graph_replays_kernels_and_the_operators_between_them():
    (layer, x), seen = layer_and_input(), torch.zeros(3, 4, dtype=torch.bfloat16)

    def step():
        hidden = layer((x * 2).T.contiguous().T)
        seen.copy_(hidden[:, 4:])
        return hidden.sigmoid().max(1)

    graph = CpuGraph()
    result = graph.capture(step)
    x.copy_(activations(3, 64) + 1)
    graph.replay()
    replayed = [part.clone() for part in (*result, seen)]
    assert all(map(torch.equal, replayed, (*step(), seen)))


@pytest.mark.matrix
def test_two_processes_start_at_once_on_an_odd_path(tmp_path):
    cache = tmp_path / "a $b é: cache"
    environment = os.environ | {CACHE_VARIABLE: str(cache)}
    processes = [
        subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    assert [process.communicate()[0] for process in processes] == ["8\n"] * 2
    assert sorted(path.suffix for path in cache.iterdir() if path.suffix != ".lock") == [".so"]


@pytest.mark.matrix
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
@pytest.mark.parametrize(("name", "own"), [("AVX512", ()), ("AMX", ("tdpbf16ps", "vpdpbusd"))])
def test_it_compiles_on_any_x86(name, own):
    code = subprocess.run(["objdump", "-d", build.built(name)], capture_output=True, text=True, check=True).stdout
    assert all(f"{each} " in code for each in ("vpermps", "vcvtph2ps", "vfmadd231ps", *own)) and "%zmm31" in code


@pytest.mark.parametrize(
    ("has_tiles", "is_allowed", "setting", "best"),
    [
        (True, True, "", "AMX"),
        (False, True, "", "AVX512"),
        (True, False, "", "AVX512"),
        (True, True, "avx512", "AVX512"),
    ],
)
def test_amx_needs_the_cpu_the_system_and_the_user_to_agree(monkeypatch, has_tiles, is_allowed, setting, best):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_tiles)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: is_allowed)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", setting)
    assert build.instruction_sets()[0] == best


@pytest.mark.matrix
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's runtime")
def test_the_kernels_are_clean_under_address_sanitizer():
    def found(name):
        return subprocess.run(["g++", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()

    environment = os.environ | {
        "CXXFLAGS": "-fsanitize=address",
        "LD_PRELOAD": f"{found('libasan.so')} {found('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    tests = os.path.join(os.path.dirname(__file__), "test_cpu_kernels.py")
    # Without capture, the sanitizer's report survives the end of the process.
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
