"""The GEMMs and layers for NVFP4, MXFP4 and MXFP8 weights against the reference."""

import pytest
import torch
from torch import nn

import fusequant as fq
from fusequant.kernels.cuda.backend import plan_sort
from fusequant.kernels.cuda.blackwell.gemms import decoding
from fusequant.kernels.cuda.gemm.backends.base import Problem, multiply
from fusequant.kernels.cuda.gemm.backends.decoding import MXFP4InFP8
from fusequant.kernels.cuda.hopper import (
    CAST_DENSE,
    DECODING_DENSE,
    DECODING_GROUPED,
    MXFP4_DENSE,
    MXFP4_GROUPED,
)
from fusequant.kernels.formats import MXFP4, NVFP4, Quantized
from fusequant.kernels.plans import spec_of
from fusequant.kernels.reference import scales
from fusequant.kernels.reference.casts import dequantize, quantize
from fusequant.runtime.recipes import SCHEMES
from tests.kernels.test_layer_kernels import ONE_PRODUCT, TWO_PRODUCTS, assert_rows_close, on_both, routes
from tests.support import activations, assert_same_bytes, moved, poisoned, relative_error

BF16 = torch.bfloat16
RECIPES = ("nvfp4", "nvfp4-a4", "mxfp4", "mxfp8")


def every_pair(gemms, *for_mxfp4):
    pairs = [(recipe, gemm) for recipe in RECIPES for gemm in (*gemms, decoding("sm_120a"))]
    pairs += [("mxfp4", gemm) for gemm in for_mxfp4]
    names = [f"{recipe}-{e.tiling.weight_rows}x{e.tile_rows}-{type(e).__name__}" for recipe, e in pairs]
    return pytest.mark.parametrize(("recipe", "gemm"), pairs, ids=names)


def fitted(width, gemm):
    return width + -width % 128 if isinstance(gemm, MXFP4InFP8) else width


def uneven_weights(fmt, *shape, span=3):
    """Blocks and matrices differ in size, so that reading the wrong scale shows."""
    sizes = 2 ** torch.empty(*shape[:-1], shape[-1] // 16).uniform_(-span, span).repeat_interleave(16, -1)
    values = torch.randn(shape) * 0.01 * sizes * 2 ** torch.randn(*shape[:-2], 1, 1)
    outer = scales.tensor_scale_for(values.abs().amax((-2, -1))) if fmt == NVFP4 else None
    return Quantized(*quantize(values, fmt, None if outer is None else outer[..., None, None]), fmt, outer)


def decoded(weight):
    values = dequantize(Quantized(*weight, weight.format))
    return values if weight.tensor_scale is None else values * weight.tensor_scale[..., None, None]


def as_cast(x, fmt):
    return (x if fmt is None else dequantize(quantize(x, fmt))).double()


def run(device, gemm, scheme, x, weight, bias=None, sorted_routes=None):
    shape = (*weight.data.shape[:-1], x.shape[1])
    problem = Problem(scheme.weights, scheme.activations, x.dtype, shape, "plain", bias is not None)
    if sorted_routes is not None:
        problem = problem._replace(experts=shape[0])
    with poisoned():
        return multiply(gemm, problem, *moved((x, weight, bias), device), sorted_routes).cpu()


def run_routed(device, gemm, scheme, x, weight, expert_of_token):
    problem = Problem(scheme.weights, scheme.activations, BF16, (), experts=len(weight.data))
    indices = expert_of_token[:, None].to(device)
    sorted_routes = plan_sort(gemm, problem, spec_of(indices))(indices)
    return run(device, gemm, scheme, x, weight, None, sorted_routes)[sorted_routes.route_rows.cpu()[:, 0]]


@every_pair((*DECODING_DENSE, CAST_DENSE[1]), MXFP4_DENSE[-1])
@pytest.mark.matrix
class TestEveryDenseTiling:
    def test_ragged_sizes(self, kernel_device, recipe, gemm):
        scheme = SCHEMES[recipe]
        for tokens, outputs, width in [(1, 576, 2080), (17, 64, 32), (129, 331, 1568), (700, 200, 128)]:
            width = fitted(width, gemm)
            x, weight = activations(tokens, width), uneven_weights(scheme.weights, 2, outputs, width)
            expected = as_cast(x, scheme.activations) @ decoded(weight).flatten(0, 1).double().T
            assert_rows_close(run(kernel_device, gemm, scheme, x, weight), expected, ONE_PRODUCT)
            fq.ops.set_num_ai_cores(2)  # so that each block works through many tiles

    @pytest.mark.parametrize("span", [3, 40])
    def test_an_identity_returns_the_decoded_weights_exactly(self, kernel_device, recipe, gemm, span):
        """2688 is what NVFP4 holds with a tensor scale of 1. The wide span is more than E4M3 holds."""
        scheme, size = SCHEMES[recipe], 2688 if recipe == "nvfp4-a4" else 1
        width = fitted(416, gemm)
        weight = uneven_weights(scheme.weights, 200, width, span=span)
        if weight.tensor_scale is not None and size > 1:
            weight.tensor_scale.fill_(2.0**-9)
        actual = run(kernel_device, gemm, scheme, torch.eye(width, dtype=BF16) * size, weight)
        assert torch.equal(actual, (decoded(weight).T * size).to(BF16))


@every_pair(DECODING_GROUPED, *MXFP4_GROUPED)
@pytest.mark.matrix
def test_every_grouped_tiling(kernel_device, recipe, gemm):
    fq.ops.set_num_ai_cores(2)
    scheme, sizes = SCHEMES[recipe], torch.tensor([0, 1, 127, 129, 0, 16, 400, 3])
    expert_of_token = torch.arange(8).repeat_interleave(sizes)[torch.randperm(sizes.sum())]
    width = fitted(352, gemm)
    x, weight = activations(len(expert_of_token), width), uneven_weights(scheme.weights, 8, 2, 328, width)
    actual = run_routed(kernel_device, gemm, scheme, x, weight, expert_of_token)
    by_expert = as_cast(x, scheme.activations) @ decoded(weight).flatten(1, 2).double().mT
    assert_rows_close(actual, by_expert[expert_of_token, torch.arange(len(x))], ONE_PRODUCT)


@pytest.mark.gpu
@pytest.mark.parametrize(("recipe", "gemm"), [("nvfp4", DECODING_GROUPED[-1]), ("mxfp4", MXFP4_GROUPED[-1])])
def test_experts_on_either_side_of_each_narrower_tile(gpu, recipe, gemm):
    fq.ops.set_num_ai_cores(2)
    sizes = torch.tensor([count + more for count in (*gemm.tiling.narrower, gemm.tile_rows) for more in (0, 1)])
    scheme, expert_of_token = SCHEMES[recipe], torch.arange(len(sizes)).repeat_interleave(sizes)
    x, weight = activations(len(expert_of_token), 384), uneven_weights(scheme.weights, len(sizes), 2, 200, 384)
    actual = run_routed(gpu, gemm, scheme, x, weight, expert_of_token)
    by_expert = as_cast(x, scheme.activations) @ decoded(weight).flatten(1, 2).double().mT
    assert_rows_close(actual, by_expert[expert_of_token, torch.arange(len(x))], ONE_PRODUCT)


@pytest.mark.gpu
@pytest.mark.parametrize("gemm", MXFP4_GROUPED, ids=lambda gemm: str(gemm.tile_rows))
@pytest.mark.parametrize("span", [3, 40])
def test_an_identity_returns_mxfp4_experts_exactly(gpu, gemm, span):
    """A row is longer than the ring of scales. One is zero at first, and one has a NaN scale."""
    fq.ops.set_num_ai_cores(2)
    width = 2432
    weight, expert_of_token = uneven_weights(MXFP4, 4, 2, 200, width, span=span), torch.randint(4, (width,))
    weight.data[0, 0, 5, :96], weight.sf.view(torch.uint8)[0, 0, 5, :6] = 0, 0
    weight.sf.view(torch.uint8)[1, 1, 7, 40] = 255
    actual = run_routed(gpu, gemm, SCHEMES["mxfp4"], torch.eye(width, dtype=BF16), weight, expert_of_token)
    expected = decoded(weight).flatten(1, 2)[expert_of_token, :, torch.arange(width)].to(BF16)
    expected[expert_of_token == 1, 207] = torch.nan
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("scheme", "dtype", "bias"),
    [
        (SCHEMES["nvfp4"], torch.float16, True),
        (SCHEMES["mxfp4"], torch.float32, True),
        (fq.Scheme(MXFP4), BF16, False),
        (fq.Scheme(MXFP4, MXFP4), BF16, False),
    ],
    ids=str,
)
def test_other_dtypes_and_schemes(kernel_device, scheme, dtype, bias):
    layer = fq.nn.QuantLinear.from_linear(nn.Linear(384, 4400, bias), scheme)
    for x in (torch.randn(1, 384), torch.randn(70, 385)[:, 1:], torch.randn(384, 9).T, torch.randn(600, 384)):
        assert relative_error(*on_both(kernel_device, layer, x.to(dtype))) < ONE_PRODUCT


def small_mlp(recipe, hidden=288, width=160):
    linears = nn.Linear(hidden, width, False), nn.Linear(hidden, width, False), nn.Linear(width, hidden, False)
    return fq.nn.QuantMLP.from_linears(*linears, recipe, clamp=1.0)


def small_experts(recipe, hidden=288, width=160):
    sizes = 2 ** torch.randn(12, 2, 1, 1)  # gate and up of one expert get different tensor scales
    gate_up = (torch.randn(12, 2, width, hidden) * sizes / 16).flatten(1, 2)
    return fq.nn.QuantExperts.from_weights(gate_up, torch.randn(12, hidden, width) / 16, recipe)


@pytest.mark.parametrize("recipe", RECIPES)
class TestLayers:
    def test_mlp(self, kernel_device, recipe):
        for tokens in (5, 150):
            x = (torch.randn(tokens, 288) * 3).bfloat16()
            assert relative_error(*on_both(kernel_device, small_mlp(recipe), x)) < TWO_PRODUCTS

    def test_experts(self, kernel_device, recipe):
        layer = small_experts(recipe)
        for tokens in (3, 30, 100, 700):
            indices, weights = routes(tokens, 3, 14)  # two of the indices name no expert
            x = torch.randn(tokens, 288).bfloat16()
            assert relative_error(*on_both(kernel_device, layer, x, indices - 1, weights)) < TWO_PRODUCTS

    def test_a_nan_token_spoils_no_other(self, kernel_device, recipe):
        for tokens in (8, 100):
            x = torch.randn(tokens, 288).bfloat16()
            x[0, 3] = torch.nan
            for out in on_both(kernel_device, small_experts(recipe), x, *routes(tokens, 3)):
                assert out.isnan().any(1).tolist() == [token == 0 for token in range(tokens)]

    @pytest.mark.gpu
    def test_results_repeat_and_a_new_token_count_compiles_nothing(self, recipe, monkeypatch):
        mlp, experts = small_mlp(recipe).cuda(), small_experts(recipe).cuda()
        for tokens in (1, 9, 65, 130, 9000):
            x, *routing = moved((torch.randn(tokens, 288).bfloat16(), *routes(tokens, 3)), "cuda")
            first = mlp(x), experts(x, *routing)
            monkeypatch.setattr(
                "fusequant.kernels.cuda.jit.compiler.build", lambda *what: pytest.fail(f"compiled {what}")
            )
            torch.cuda.set_sync_debug_mode("error")
            try:
                later = mlp(x), experts(x, *routing)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert_same_bytes(later, first)


def test_mxfp4_layers_on_the_fp8_cores(kernel_device):
    scheme, gemm = SCHEMES["mxfp4"], MXFP4_DENSE[-1]
    experts = small_experts(scheme, 384, 256)
    for tokens in (60, 150, 700):
        x, (indices, weights) = torch.randn(tokens, 384).bfloat16(), routes(tokens, 3, 14)
        assert relative_error(*on_both(kernel_device, experts, x, indices - 1, weights)) < TWO_PRODUCTS
    weight, codes = uneven_weights(MXFP4, 200, 384), quantize(activations(300, 384), scheme.activations)
    problem = Problem(MXFP4, scheme.activations, BF16, (200, 384), "linear")
    with poisoned():
        actual = multiply(gemm, problem, *moved((codes, weight), kernel_device)).cpu()
    assert_rows_close(actual, dequantize(codes).double() @ decoded(weight).double().T, ONE_PRODUCT)


def test_input_scales_serve_where_they_are_not_zero(kernel_device):
    """They are small enough to saturate, so that a wrong one shows."""
    mlp, experts = small_mlp("nvfp4-a4"), small_experts("nvfp4-a4")
    for weight in (mlp.gate_up, mlp.down, experts.gate_up, experts.down):
        weight.hold_input_scales()
        weight.input_scale.uniform_(5e-5, 4e-4)
    experts.gate_up.input_scale[::3], experts.down.input_scale[1::3], experts.gate_up.input_scale[1, 0] = 0, 0, 0
    for tokens in (3, 700):
        x, (indices, weights) = torch.randn(tokens, 288).bfloat16(), routes(tokens, 3, 14)
        assert relative_error(*on_both(kernel_device, mlp, x)) < TWO_PRODUCTS
        assert relative_error(*on_both(kernel_device, experts, x, indices - 1, weights)) < TWO_PRODUCTS


@pytest.mark.parametrize("swizzled", [False, True], ids=["linear", "swizzled"])
@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_a_prologue_feeds_a_linear(kernel_device, recipe, swizzled):
    linear = fq.nn.QuantLinear.from_linear(nn.Linear(416, 200, False), recipe)
    chain = nn.Sequential(fq.nn.FP4Prologue(linear.scheme, swizzled=swizzled), linear)
    for tokens in (3, 150):
        x = activations(2 * tokens, 416).view(2, tokens, 416)
        actual, expected = on_both(kernel_device, chain, x)
        with fq.set_backend("reference"):
            assert torch.equal(expected, linear(x))
        assert_rows_close(actual, expected.double(), ONE_PRODUCT)


@pytest.mark.gpu
def test_expert_tensor_of_more_than_2_to_the_31_bytes():
    layer, alone = (fq.nn.QuantExperts(count, 7168, 2048, "mxfp4", device="cuda") for count in (160, 1))
    for name in ("gate_up", "down"):
        packed = getattr(layer, name)
        packed.assign(torch.randn(packed.shape[1:], device="cuda") * 0.02, name, (159,))
        getattr(alone, name).load_state_dict({key: value[159:] for key, value in packed.state_dict().items()})
    for tokens in (3, 4000):
        x, weights = torch.randn(tokens, 7168, device="cuda").bfloat16(), torch.ones(tokens, 1, device="cuda")
        last = torch.full((tokens, 1), 159, device="cuda")
        with fq.set_backend("reference"):
            expected = alone(x, last * 0, weights)
        assert relative_error(layer(x, last, weights), expected) < TWO_PRODUCTS
