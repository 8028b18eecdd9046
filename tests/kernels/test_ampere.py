"""The kernels of Ampere and Ada: from their source on emulated instructions, and from their PTX on a Hopper."""

import contextvars
import importlib
import operator

import pytest
import torch

from fusequant.doctor import checks
from fusequant.doctor.conversions import PROBES, conversion
from fusequant.kernels import dispatch, plans
from fusequant.kernels.cuda import attention_steps
from fusequant.kernels.cuda.ampere import Ampere
from fusequant.kernels.cuda.gemm.backends.base import Problem
from fusequant.kernels.cuda.gemm.backends.gemv import project
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.quant import elementwise
from fusequant.kernels.formats import Format, Quantized
from fusequant.kernels.reference import casts, elements
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.steps import Projection
from fusequant.runtime.recipes import SCHEMES
from tests.kernels import test_decoding_kernels as decoding
from tests.kernels import test_layer_kernels as fp8
from tests.kernels.host_model import warps
from tests.kernels.test_emulated_gemms import decoded
from tests.kernels.test_layer_kernels import ONE_PRODUCT, assert_rows_close
from tests.kernels.test_step_kernels import packed, scattered_pages
from tests.support import activations, assert_same_bytes, assert_same_values, moved, poisoned

pytestmark = pytest.mark.matrix
BF16, FP16 = torch.bfloat16, torch.float16
slow = pytest.mark.exhaustive


@pytest.fixture(params=["emulated", pytest.param("hopper", marks=pytest.mark.gpu)])
def device_as(request, monkeypatch):
    def set_up(arch):
        if request.param == "hopper":
            return request.getfixturevalue("act_as")(arch)
        device = request.getfixturevalue("host_model")
        monkeypatch.setattr(compiler, "_kernels", warps.Kernels())
        monkeypatch.setattr(compiler, "_assumed", contextvars.ContextVar("assumed", default=arch))
        return device

    return set_up


def gemm_and_weight(arch, recipe, index, *shape):
    scheme = SCHEMES[recipe]
    problem = Problem(scheme.weights, scheme.activations, BF16, shape, experts=shape[0] * (len(shape) == 4))
    weight = fp8.uneven_weights(*shape) if recipe == "fp8" else decoding.uneven_weights(scheme.weights, *shape)
    return Ampere().gemms([problem], arch)[index], weight


@pytest.mark.parametrize(
    ("arch", "recipe", "index", "dtype"),
    [
        ("sm_80", "fp8", 1, BF16),
        ("sm_89", "fp8", 0, torch.float32),
        ("sm_80", "nvfp4-a4", 2, BF16),
        ("sm_86", "mxfp8", 2, BF16),
        ("sm_80", "mxfp4", 0, BF16),
        *(pytest.param(arch, "fp8", index, FP16, marks=slow) for arch in ("sm_86", "sm_89") for index in (0, 1)),
        *(pytest.param("sm_80", "nvfp4", index, FP16, marks=slow) for index in range(3)),
        *(pytest.param("sm_89", recipe, index, BF16, marks=slow) for recipe in decoding.RECIPES for index in (1, 2)),
    ],
    ids=str,
)
def test_dense_gemms_with_ragged_sizes_and_a_bias(device_as, arch, recipe, index, dtype):
    """The first has more steps along K than any ring has stages, and the second fewer."""
    device, scheme = device_as(arch), SCHEMES[recipe]
    for tokens, outputs, width in [(3, 36, 928), (70, 131, 32)]:
        gemm, weight = gemm_and_weight(arch, recipe, index, 2, outputs, width)
        x, bias = activations(tokens, width).clamp(-99, 99).to(dtype), torch.randn(2 * outputs).to(dtype) / 99
        expected = decoding.as_cast(x, scheme.activations) @ decoding.decoded(weight).flatten(0, 1).double().T + bias
        assert_rows_close(decoding.run(device, gemm, scheme, x, weight, bias), expected, ONE_PRODUCT)


@pytest.mark.parametrize(
    ("arch", "recipe", "index"),
    [
        ("sm_86", "fp8", 0),
        ("sm_86", "mxfp4", 2),
        *(pytest.param("sm_80", recipe, index, marks=slow) for recipe in SCHEMES for index in (0, -1)),
    ],
)
def test_grouped_gemms_with_empty_and_ragged_experts(device_as, arch, recipe, index):
    device, scheme = device_as(arch), SCHEMES[recipe]
    gemm, weight = gemm_and_weight(arch, recipe, index, 4, 2, 40, 160)
    experts = torch.arange(4).repeat_interleave(torch.tensor([0, 67, 0, 2]))[torch.randperm(69)]
    x, matrices = activations(69, 160).clamp(-99, 99), decoded(weight, BF16).flatten(1, 2)
    expected = (matrices[experts] @ decoding.as_cast(x, scheme.activations)[..., None])[..., 0]
    assert_rows_close(decoding.run_routed(device, gemm, scheme, x, weight, experts), expected, ONE_PRODUCT)


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", *(pytest.param(each, marks=slow) for each in ("mxfp4", "mxfp8"))])
def test_gemvs_of_shared_and_routed_experts(device_as, recipe):
    device, fmt, x = device_as("sm_80"), SCHEMES[recipe].activations, (torch.randn(2, 416) * 2).to(BF16)
    projections = (
        Projection(x, packed(recipe, 2, 40, 416), fmt),
        Projection(x, packed(recipe, 3, 2, 24, 416), fmt, None, True),
    )
    arguments = projections, BF16, torch.tensor([[2, 0], [1, 2]]), True, 3.0
    with poisoned():
        actual = project(*moved(arguments, device))
    for ours, theirs in zip(actual, reference.project(*arguments), strict=True):
        assert_rows_close(ours, theirs.double(), ONE_PRODUCT)


def test_decode_attention_over_deepseek_s_latents(device_as):
    device, weight = device_as("sm_86"), packed("fp8", 2 * 256, 512)
    arguments = torch.randn(2, 2, 576).to(BF16), *scattered_pages([1, 70], 1, 576), 0.05, 128, None, weight
    with poisoned():
        actual = attention_steps.decode_attention(*moved(arguments, device))
    assert_rows_close(actual, reference.decode_attention(*arguments).double(), 2 * ONE_PRODUCT)


def test_the_software_conversions_give_every_e4m3_code_and_tie(device_as):
    device, fmt = device_as("sm_80"), Format("e4m3", (1, 128))
    every_bf16 = torch.arange(-(1 << 15), 1 << 15).short().view(BF16).float()
    ties = every_bf16[every_bf16.abs() < 512][::8]
    x = torch.cat([every_bf16, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    x = x[x.isfinite()][: x.isfinite().sum() // 128 * 128].view(-1, 128)
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn).view(2, 128)

    def cast(function, device):
        out = Quantized(torch.empty_like(x, dtype=codes.dtype).to(device), torch.ones(len(x), 1, device=device), fmt)
        function(x.to(device), out)
        return out.data.cpu()

    assert_same_bytes(
        cast(lambda *both: plans.run(elementwise.plan_cast_with_scales, *both), device),
        cast(casts.cast_with_scales, "cpu"),
    )
    values = torch.empty(2, 128, device=device)
    plans.run(elementwise.plan_cast_back, moved(Quantized(codes, torch.ones(2, 1), fmt), device), values)
    assert_same_values(values.cpu(), codes.float())


def test_the_quantizer_s_software_conversions_with_tensors_for_its_registers(monkeypatch):
    pytest.importorskip("cutlass")
    conversions = importlib.import_module("fusequant.kernels.cuda.quant.cute.conversions")
    operations = {"abs": torch.abs, "min": torch.fmin, "add.rn": operator.add, "mul.rn": operator.mul}
    monkeypatch.setattr(conversions, "real", lambda name, *operands: operations[name](*map(torch.as_tensor, operands)))
    monkeypatch.setattr(conversions, "bits", lambda value: value.view(torch.int32))
    monkeypatch.setattr(conversions, "from_bits", lambda word: word.view(torch.float32))
    monkeypatch.setattr(conversions, "select", torch.where)
    coarse = torch.arange(1 << 16, dtype=torch.int32) << 16
    values = torch.cat([coarse - 1, coarse, coarse + 1]).view(torch.float32).view(-1, 4)
    codes = conversions.encode_e4m3(values.unbind(1), "sm_80")[:, None].view(torch.float8_e4m3fn)
    assert_same_bytes(codes[~values.isnan()], elements.encode(values[~values.isnan()], "e4m3"))
    assert torch.equal(codes.float().isnan(), values.isnan())
    assert_same_values(torch.stack(conversions.decode_e4m3(codes.view(torch.int32)[:, 0], "sm_80"), 1), codes.float())


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89"])
class TestOnAHopper:
    @pytest.mark.parametrize(("verb", "kind"), PROBES)
    def test_a_conversion_on_every_input(self, act_as, arch, verb, kind):
        assert conversion(str(act_as(arch)), verb, kind) == "equal"

    @pytest.mark.parametrize("recipe", SCHEMES)
    @pytest.mark.parametrize("kind", ["QuantLinear", "QuantMLP", "QuantExperts"])
    def test_a_layer(self, act_as, arch, recipe, kind):
        device = act_as(arch)
        assert checks.layer(str(device), kind, recipe).startswith("off by")
        assert dispatch.choose(device) == ("ampere", None)

    @pytest.mark.parametrize("fused", [None, "swiglu", "rms_norm"])
    def test_a_prologue(self, act_as, arch, fused):
        device = act_as(arch)
        assert checks.prologue(str(device), "nvfp4", fused, False).startswith(("equal", "off by"))
        assert dispatch.choose(device) == ("ampere", None)
