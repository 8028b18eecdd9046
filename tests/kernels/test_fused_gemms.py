"""Hopper's GEMMs that gather tokens, apply SwiGLU or widen their weights, against exact products."""

import pytest
import torch
from torch import nn

import fusequant as fq
from fusequant.kernels.cuda import hopper
from fusequant.kernels.cuda.backend import plan_sort
from fusequant.kernels.cuda.gemm.backends.base import Job, Problem, multiply, plan_pair, tensors_of
from fusequant.kernels.first_use import copied
from fusequant.kernels.formats import MXFP4, Format
from fusequant.kernels.plans import spec_of
from fusequant.kernels.reference import layers
from fusequant.runtime.recipes import SCHEMES, Scheme
from tests.kernels.test_decoding_kernels import run, run_routed, uneven_weights
from tests.kernels.test_emulated_gemms import POWERS_OF_TWO, decoded, random_weight
from tests.kernels.test_layer_kernels import ONE_PRODUCT, TWO_PRODUCTS, assert_rows_close, on_both, routes
from tests.support import activations, assert_same_bytes, poisoned, relative_error

BF16, FP16 = torch.bfloat16, torch.float16
FP8, NVFP4, INT4 = (SCHEMES[name] for name in ("fp8", "nvfp4", "int4"))
AWQ = Scheme(Format("uint4", (1, 128), "fp16"))
# With an odd count of tiles, neighbours of one expert and of two, and last tiles on either side of a warp's 16 rows.
SIZES = torch.tensor([0, 1, 127, 129, 0, 16, 400, 3, 65])


def ids(value):
    return f"{type(value).__name__}{tuple(value.tiling)[:2]}" if hasattr(value, "tiling") else str(value)


@pytest.fixture(autouse=True)
def _few_thread_blocks(monkeypatch):
    """So that each works through many tiles."""
    monkeypatch.setattr("fusequant.kernels.settings.usable_multiprocessors", lambda device: 4)


def routed_pair(device, gemm, scheme, hidden, width, dtype=BF16, clamp=None):
    """The rows of an expert layer from the fused GEMM, and from its two products with a launch between them."""
    count, experts = len(SIZES), torch.arange(len(SIZES)).repeat_interleave(SIZES)
    x, indices = (
        torch.randn(len(experts), hidden).to(device, dtype),
        experts[torch.randperm(len(experts)), None].to(device),
    )
    shapes, formats = ((count, 2, width, hidden), (count, hidden, width)), (scheme.weights, scheme.activations, dtype)
    gate_up, down = (tensors_of(copied(random_weight(scheme, *shape), device)) for shape in shapes)
    first = Job(Problem(*formats, shapes[0], experts=count), spec_of(x), len(x), clamp)
    second = Job(Problem(*formats, shapes[1], "swiglu", experts=count), first.result, len(x), clamp)
    assert gemm.fuses(first.problem)
    with poisoned():
        tables = plan_sort(gemm, first.problem, spec_of(indices))(indices)
        apart = gemm.plan(second)(gemm.plan(first)(x, gate_up, None, tables), down, None, tables)
        return plan_pair(gemm, first, second)(x, gate_up, down, tables), apart


@pytest.mark.gpu
@pytest.mark.parametrize("gemm", hopper.PREFILL_DENSE, ids=ids)
@pytest.mark.parametrize(
    ("recipe", "dtype"), [("fp8", BF16), ("fp8", FP16), ("fp8-channel", BF16), ("int8", BF16)], ids=str
)
def test_dense_products_of_ragged_sizes(gpu, gemm, recipe, dtype):
    scheme = SCHEMES[recipe]
    for tokens, shape in [(1, (576, 2048)), (17, (64, 16)), (129, (328, 1552)), (1161, (2, 384, 128))]:
        x, weight = activations(tokens, shape[-1]).clamp(-99, 99).to(dtype), random_weight(scheme, *shape)
        values = layers.as_activations(x, scheme.activations, dtype).double()
        expected = values @ decoded(weight, dtype).flatten(0, -2).T
        assert_rows_close(run(gpu, gemm, scheme, x, weight), expected, ONE_PRODUCT)


@pytest.mark.parametrize(
    ("gemm", "scheme", "shape"),
    [
        (hopper.PREFILL_GROUPED, FP8, (2, 128, 400)),
        (hopper.PREFILL_GROUPED, FP8, (328, 1296)),
        (hopper.PREFILL_GROUPED, SCHEMES["int8"], (2, 200, 400)),
        (hopper.PREFILL_GROUPED, SCHEMES["fp8-channel"], (328, 400)),
        (hopper.STREAMED, NVFP4, (2, 203, 768)),
        (hopper.STREAMED, INT4, (131, 2816)),
        (hopper.STREAMED, AWQ, (131, 1024)),
        (hopper.STREAMED, SCHEMES["mxfp4"], (2, 200, 1024)),
        (hopper.STREAMED_IN_FP8, SCHEMES["mxfp4"], (2, 203, 2560)),
        (hopper.STREAMED, SCHEMES["nvfp4-a4"], (2, 200, 256)),
    ],
    ids=ids,
)
def test_grouped_products_with_empty_and_ragged_experts(kernel_device, gemm, scheme, shape):
    count, experts = len(SIZES), torch.arange(len(SIZES)).repeat_interleave(SIZES)
    experts, weight = experts[torch.randperm(len(experts))], random_weight(scheme, count, *shape)
    x, indices = activations(len(experts), shape[-1]).clamp(-99, 99), experts[:, None].to(kernel_device)
    problem = Problem(scheme.weights, scheme.activations, BF16, (count, *shape), experts=count)
    assert gemm.fits(problem)
    with poisoned():
        tables = plan_sort(gemm, problem, spec_of(indices))(indices)
        actual = multiply(gemm, problem, x.to(kernel_device), copied(weight, kernel_device), None, tables)
    by_expert = layers.as_activations(x, scheme.activations, BF16).double() @ decoded(weight, BF16).flatten(1, -2).mT
    assert_rows_close(actual[tables.route_rows[:, 0]], by_expert[experts, torch.arange(len(x))], ONE_PRODUCT)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gemm", "scheme", "hidden", "width", "dtype", "clamp"),
    [
        (hopper.PREFILL_GROUPED, FP8, 400, 384, BF16, None),
        (hopper.PREFILL_GROUPED, POWERS_OF_TWO, 1024, 128, FP16, 0.25),
        (hopper.STREAMED, NVFP4, 768, 256, FP16, 0.25),
        (hopper.STREAMED, INT4, 256, 768, BF16, None),
        (hopper.DECODING_GROUPED[1], NVFP4, 352, 256, BF16, 0.25),
        (hopper.DECODING_GROUPED[2], AWQ, 384, 128, FP16, None),
        (hopper.DECODING_GROUPED[3], INT4, 352, 384, BF16, None),
    ],
    ids=ids,
)
def test_swiglu_in_the_epilogue_gives_what_its_own_launch_does(gpu, gemm, scheme, hidden, width, dtype, clamp):
    fused, apart = routed_pair(gpu, gemm, scheme, hidden, width, dtype, clamp)
    assert relative_error(fused, apart) < ONE_PRODUCT / 3


@pytest.mark.parametrize(("recipe", "tokens"), [("fp8", 600), ("nvfp4", 600), ("int4", 7), (AWQ, 70)], ids=str)
def test_layers_that_fuse(kernel_device, recipe, tokens):
    linears = nn.Linear(256, 256, False), nn.Linear(256, 256, False), nn.Linear(256, 256, False)
    mlp = fq.nn.QuantMLP.from_linears(*linears, recipe, clamp=1.0)
    experts = fq.nn.QuantExperts.from_weights(torch.randn(6, 512, 256) / 16, torch.randn(6, 256, 256) / 16, recipe)
    x, (indices, weights) = (torch.randn(tokens, 256) * 2).bfloat16(), routes(tokens, 3, 8)
    x[0, 3], indices[0] = torch.nan, 1
    for layer, inputs in ((mlp, (x,)), (experts, (x, indices - 1, weights))):  # two of the indices name no expert
        actual, expected = on_both(kernel_device, layer, *inputs)
        assert actual.isnan().any(1).tolist() == [token == 0 for token in range(tokens)]
        assert relative_error(actual[1:], expected[1:]) < TWO_PRODUCTS


@pytest.mark.parametrize(("dtype", "clamp"), [(BF16, None), (FP16, 0.25)], ids=str)
def test_few_tokens_through_mxfp4_experts(kernel_device, dtype, clamp):
    weights = torch.randn(6, 1024, 512) / 22, torch.randn(6, 512, 512) / 22
    layer, (indices, factors) = fq.nn.QuantExperts.from_weights(*weights, "mxfp4", clamp=clamp), routes(24, 3, 8)
    x = torch.randn(24, 512).to(dtype)
    x[0, 3], indices[0] = torch.nan, 1
    actual, expected = on_both(kernel_device, layer, x, indices - 1, factors)  # two of the indices name no expert
    assert actual.isnan().any(1).tolist() == [token == 0 for token in range(24)]
    assert relative_error(actual[1:], expected[1:]) < TWO_PRODUCTS


@pytest.mark.gpu
def test_an_identity_returns_streamed_mxfp4_exactly(gpu):
    """One block has the least scale, which is a subnormal, and one row has a NaN scale."""
    width = 1536
    weight, expert_of_token = uneven_weights(MXFP4, 4, 2, 200, width, span=40), torch.randint(4, (width,))
    weight.sf.view(torch.uint8)[:, 0, 5, 3], weight.sf.view(torch.uint8)[1, 1, 7, 40] = 0, 255
    x = torch.eye(width, dtype=BF16) * 4
    actual = run_routed(gpu, hopper.STREAMED_IN_FP8, SCHEMES["mxfp4"], x, weight, expert_of_token)
    expected = (decoded(weight, BF16).flatten(1, 2)[expert_of_token, :, torch.arange(width)] * 4).to(BF16)
    expected[expert_of_token == 1, 207] = torch.nan
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("recipe", "tokens"), [("int4", 7), ("mxfp4", 7), ("int4", 200)])
def test_experts_gather_tokens_of_any_stride(kernel_device, recipe, tokens):
    layer = fq.nn.QuantExperts.from_weights(torch.randn(6, 1024, 512) / 22, torch.randn(6, 512, 512) / 22, recipe)
    layer, wide = layer.to(kernel_device), torch.randn(tokens, 528).to(kernel_device, BF16)
    routing = [each.to(kernel_device) for each in routes(tokens, 3, 6)]
    with fq.set_backend("hopper"):
        for x in (wide[:, 8:520], wide[:, 1:513], wide[:1, :512].expand(tokens, -1)):
            assert_same_bytes(layer(x, *routing), layer(x.contiguous(), *routing))


@pytest.mark.parametrize("span", [3, 40])
def test_an_identity_returns_widened_mxfp4_exactly(kernel_device, span):
    """The wide span is more than E4M3 holds. One row starts with zeros, and one has a NaN scale."""
    width = 1152 if kernel_device.type == "cuda" else 128
    weight = uneven_weights(MXFP4, 2, 12, width, span=span)
    weight.data[0, 5, :32], weight.sf.view(torch.uint8)[0, 5, :2] = 0, 0
    weight.sf.view(torch.uint8)[1, 7, 3] = 255
    actual = run(kernel_device, hopper.WIDENED, SCHEMES["mxfp4"], torch.eye(width, dtype=BF16), weight)
    expected = decoded(weight, BF16).flatten(0, 1).T.to(BF16)
    expected[:, 19] = torch.nan
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", "mxfp4"])
def test_results_repeat_and_a_new_token_count_compiles_nothing(gpu, recipe, monkeypatch):
    mlp = fq.nn.QuantMLP.from_linears(*(nn.Linear(512, 512, False, gpu) for _ in range(3)), recipe)
    experts = fq.nn.QuantExperts.from_weights(*(torch.randn(8, n, 512, device=gpu) / 16 for n in (1024, 512)), recipe)
    for tokens in (1, 9, 65, 130, 9000):
        x, routing = torch.randn(tokens, 512, device=gpu).bfloat16(), [each.cuda() for each in routes(tokens, 3, 8)]
        first = mlp(x), experts(x, *routing)
        monkeypatch.setattr("fusequant.kernels.cuda.jit.compiler.build", lambda *what: pytest.fail(f"compiled {what}"))
        for _ in range(5):
            assert_same_bytes((mlp(x), experts(x, *routing)), first)
