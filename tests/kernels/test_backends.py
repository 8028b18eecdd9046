import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusequant as fq
from fusequant.bench.operator_cases import CASES
from fusequant.kernels import dispatch, forcing, settings
from fusequant.kernels.cuda.chips import CHIPS, chip_of
from fusequant.kernels.cuda.gemm.backends.base import Problem
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.support import layer_unsupported_reason
from fusequant.runtime.recipes import SCHEMES
from tests.support import relative_error

GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch):
    def set_up(capability, toolchain=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
        monkeypatch.setattr(compiler, "missing_toolchain", lambda *_: toolchain)

    caches = dispatch._choose, forcing.say_once, forcing._from_environment, compiler._gpu_architecture
    for cache in caches:
        cache.cache_clear()
    yield set_up
    for cache in caches:
        cache.cache_clear()


def unsupported_reason_of(recipe, width=128, dtype=torch.bfloat16):
    return layer_unsupported_reason(SCHEMES[recipe].weights, SCHEMES[recipe].activations, (width,), 8, dtype)


@pytest.mark.parametrize(
    ("capability", "name", "other"),
    [
        ((9, 0), "hopper", "blackwell"),
        *((c, "ampere", "hopper") for c in ((8, 0), (8, 6), (8, 9))),
        *((c, "blackwell", "hopper") for c in ((10, 0), (10, 3), (11, 0), (12, 0), (12, 1))),
    ],
)
def test_the_device_picks(pretend, caplog, capability, name, other):
    pretend(capability)
    assert dispatch.choose(torch.device("cpu")) == ("cpu", None)
    assert {dispatch.choose(GPU, unsupported_reason_of(recipe)) for recipe in SCHEMES} == {(name, None)}
    assert not caplog.records
    with fq.set_backend(other), pytest.raises(fq.FuseQuantError, match=f"not a {other.capitalize()} GPU"):
        dispatch.choose(GPU)


@pytest.mark.parametrize(
    ("capability", "toolchain", "unsupported_reason", "reason"),
    [
        ((7, 5), None, None, "none of sm_80"),
        ((13, 0), None, None, "none of sm_80"),
        ((9, 0), "nvcc was not found", None, "nvcc"),
        ((9, 0), None, unsupported_reason_of("nvfp4", dtype=torch.float32), "use torch.bfloat16"),
        ((9, 0), None, unsupported_reason_of("mxfp4", 48), "multiples of 32"),
        ((9, 0), None, unsupported_reason_of("fp8", 100), "multiples of 16"),
    ],
)
def test_a_fallback_is_said_once_and_a_forced_back_end_raises(
    pretend, caplog, capability, toolchain, unsupported_reason, reason
):
    pretend(capability, toolchain)
    choices = [dispatch.choose(torch.device("cuda", index), unsupported_reason) for index in (0, 0, 1)]
    assert all(choice.name == "reference" and reason in choice.fallback for choice in choices)
    assert [reason in record.getMessage() for record in caplog.records] == [True]
    with fq.set_backend("hopper"), pytest.raises(fq.FuseQuantError, match=reason):
        dispatch.choose(GPU, unsupported_reason)


@pytest.mark.parametrize(
    ("capability", "arch", "name"),
    [((8, 7), "sm_86", "ampere"), ((10, 7), "sm_100f", "blackwell"), ((12, 2), "sm_120f", "blackwell")],
)
def test_a_later_card_takes_its_family_s_portable_target_and_says_so(pretend, caplog, capability, arch, name):
    pretend(capability)
    assert (dispatch.choose(GPU).name, compiler.architecture(GPU)) == (name, arch)
    assert [record.getMessage().endswith(f"takes those for {arch}") for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("arch", "name", "target"),
    [
        ("sm_80", "ampere", {"arch": "sm_80", "code": ["sm_90"]}),
        ("sm_90a", "hopper", {"arch": "sm_90a"}),
        ("sm_100a", "blackwell", {"arch": "sm_90a"}),
        ("sm_120a", "blackwell", {"arch": "sm_90a"}),
    ],
)
def test_a_hopper_acts_as_another_chip_with_the_instructions_that_it_has(pretend, monkeypatch, arch, name, target):
    pretend((9, 0))
    monkeypatch.setenv(compiler.ACT_AS, arch)
    acted = compiler.architecture(GPU)
    assert dispatch.choose(GPU).name == name and compiler.target(acted) == {"kind": "cuda", **target}
    assert chip_of(acted).shared_bytes == CHIPS[arch].shared_bytes and not chip_of(acted).e2m1_conversions
    problems = [Problem(scheme.weights, scheme.activations, torch.bfloat16, (256, 256)) for scheme in SCHEMES.values()]
    offered = {type(gemm).__name__ for each in problems for gemm in dispatch.BACKENDS[name].gemms([each], acted)}
    assert not offered & {"TorchScaled", "WarpScaled", "TensorMemory"}


@pytest.mark.parametrize(
    ("capability", "arch", "message"), [((9, 0), "sm_75", "must be one of sm_80"), ((8, 0), "sm_89", "only a Hopper")]
)
def test_what_can_t_be_acted_is_refused(pretend, monkeypatch, capability, arch, message):
    pretend(capability)
    monkeypatch.setenv(compiler.ACT_AS, arch)
    with pytest.raises(fq.FuseQuantError, match=message):
        dispatch.choose(GPU)


def test_the_environment_forces_a_back_end(pretend, monkeypatch):
    pretend((9, 0))
    settings.update(backend=None)
    monkeypatch.setenv("FUSEQUANT_BACKEND", "fastest")
    with pytest.raises(fq.FuseQuantError, match="FUSEQUANT_BACKEND"):
        dispatch.choose(GPU)
    monkeypatch.setenv("FUSEQUANT_BACKEND", "reference")
    assert dispatch.choose(GPU) == ("reference", None)


class NoHostReads(TorchDispatchMode):
    """Refuses what a graph capture would: a value that reaches the host, and a shape that depends on one."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        masked = function is torch.ops.aten.index.Tensor and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        sized = torch.Tag.dynamic_output_shape in function.tags and function is not torch.ops.aten.index.Tensor
        counted = function is torch.ops.aten.repeat_interleave.Tensor
        assert not (masked or sized or counted or torch.Tag.data_dependent_output in function.tags), function
        return function(*args, **(kwargs or {}))


def reference_calls(recipe, device):
    """Layers, a prologue and every operator, each with its inputs bound."""
    x, ends = torch.randn(6, 256, device=device).bfloat16(), torch.tensor([2, 6], dtype=torch.int32, device=device)
    weights, indices = torch.rand(6, 4, device=device).topk(2)
    linears = [torch.nn.Linear(256, 256, device=device) for _ in range(3)]
    stacks = torch.randn(3, 256, 256, device=device), torch.randn(3, 256, 128, device=device)
    yield functools.partial(fq.nn.QuantLinear.from_linear(linears[0], recipe), x)
    yield functools.partial(fq.nn.QuantMLP.from_linears(*linears, recipe, clamp=1.0), x)
    yield functools.partial(fq.nn.QuantExperts.from_weights(*stacks, recipe), x, indices, weights)
    if recipe in ("mxfp8", "nvfp4-a4"):
        yield functools.partial(fq.nn.FP4Prologue(recipe, "swiglu", swizzled=True), x, ends)
    if recipe == "fp8":
        yield functools.partial(fq.ops.swiglu_forward, x, "bf16", ends)
        yield from (functools.partial(case.call, fq.ops, *case.inputs(x.clone())) for case in CASES)


@pytest.mark.parametrize("recipe", SCHEMES)
def test_under_capture_the_reference_reads_nothing_on_the_host(recipe, monkeypatch):
    calls = list(reference_calls(recipe, "cpu"))
    expected = [call() for call in calls[:3]]
    for module in ("reference.casts", "reference.layers", "ops.checks"):
        monkeypatch.setattr(f"fusequant.kernels.{module}.is_capturing", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("read on the host"))
    with NoHostReads():
        actual = [call() for call in calls]
    assert all(relative_error(*pair) < 1e-3 for pair in zip(actual, expected, strict=False))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", SCHEMES)
def test_the_reference_replays_from_a_graph(gpu, recipe):
    with fq.set_backend("reference"):
        calls, graph = list(reference_calls(recipe, gpu)), torch.cuda.CUDAGraph()
        expected = [call() for call in calls][:3]
        with torch.cuda.graph(graph):
            actual = [call() for call in calls]
    graph.replay()
    assert all(relative_error(*pair) < 1e-3 for pair in zip(actual, expected, strict=False))
