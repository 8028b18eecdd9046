import pytest
import torch

import fusequant as fq
from fusequant.kernels import dispatch, forcing
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.support import layer_obstacle
from fusequant.runtime.recipes import SCHEMES

GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch):
    def set_up(capability, toolchain=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
        monkeypatch.setattr(compiler, "missing_toolchain", lambda: toolchain)

    caches = dispatch._choose, forcing.say_once, forcing._from_environment, compiler._gpu_architecture
    for cache in caches:
        cache.cache_clear()
    yield set_up
    for cache in caches:
        cache.cache_clear()


def obstacle_of(recipe, width=128, dtype=torch.bfloat16):
    return layer_obstacle(SCHEMES[recipe].weights, SCHEMES[recipe].activations, (width,), 8, dtype)


@pytest.mark.parametrize(
    ("capability", "name", "other"),
    [((9, 0), "hopper", "blackwell"), ((10, 0), "blackwell", "hopper"), ((12, 0), "blackwell", "hopper")],
)
def test_the_device_picks(pretend, caplog, capability, name, other):
    pretend(capability)
    assert dispatch.choose(torch.device("cpu")) == ("reference", None)
    assert {dispatch.choose(GPU, obstacle_of(recipe)) for recipe in SCHEMES} == {(name, None)}
    assert not caplog.records
    with fq.set_backend(other), pytest.raises(fq.FuseQuantError, match=f"not a {other.capitalize()} GPU"):
        dispatch.choose(GPU)


@pytest.mark.parametrize(
    ("capability", "toolchain", "obstacle", "reason"),
    [
        ((8, 9), None, None, "none of sm_90a"),
        ((9, 0), "nvcc was not found", None, "nvcc"),
        ((9, 0), None, obstacle_of("nvfp4", dtype=torch.float32), "use torch.bfloat16"),
        ((9, 0), None, obstacle_of("mxfp4", 48), "multiples of 32"),
        ((9, 0), None, obstacle_of("fp8", 100), "multiples of 16"),
    ],
)
def test_a_fallback_is_said_once_and_a_forced_back_end_raises(pretend, caplog, capability, toolchain, obstacle, reason):
    pretend(capability, toolchain)
    choices = [dispatch.choose(torch.device("cuda", index), obstacle) for index in (0, 0, 1)]
    assert all(choice.name == "reference" and reason in choice.fallback for choice in choices)
    assert [reason in record.getMessage() for record in caplog.records] == [True]
    with fq.set_backend("hopper"), pytest.raises(fq.FuseQuantError, match=reason):
        dispatch.choose(GPU, obstacle)


def test_the_environment_forces_a_back_end(pretend, monkeypatch):
    pretend((9, 0))
    monkeypatch.setattr(forcing, "_forced", None)
    monkeypatch.setenv("FUSEQUANT_BACKEND", "fastest")
    with pytest.raises(fq.FuseQuantError, match="FUSEQUANT_BACKEND"):
        dispatch.choose(GPU)
    monkeypatch.setenv("FUSEQUANT_BACKEND", "reference")
    assert dispatch.choose(GPU) == ("reference", None)
