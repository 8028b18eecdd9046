"""The FP8 GEMM and the expert path against the reference."""

import copy

import pytest
import torch
from torch import nn

import fusequant as fq
from fusequant.kernels.cuda import hopper
from fusequant.kernels.cuda.blackwell import gemms as blackwell
from fusequant.kernels.cuda.gemm.backends.base import Problem
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.cuda.moe import routes as routing
from fusequant.kernels.formats import Format, Quantized
from fusequant.kernels.reference.casts import dequantize, quantize
from fusequant.kernels.reference.fused import activate
from tests.kernels.host_model import accumulator
from tests.support import DTYPES, activations, assert_same_bytes, both, moved, poisoned, relative_error

WEIGHTS, ACTIVATIONS = Format("e4m3", (128, 128)), Format("e4m3", (1, 128))
DENSE = [gemm.tiling for gemm in (*hopper.FP8_DENSE, *blackwell.fp8("sm_120a"), *blackwell.fp8("sm_100a"))]
GROUPED = [gemm.tiling for gemm in (*hopper.FP8_GROUPED, *blackwell.fp8("sm_120a"), *blackwell.fp8("sm_100a"))]
# Rounding a result to BF16 costs 2^-9 a value, and WGMMA keeps about 14 bits within each 128 of K.
ONE_PRODUCT = 3e-3
# Two products with a cast between them: a hidden value that lands on the neighbouring code moves by 2^-4.
TWO_PRODUCTS = 1e-2


def uneven_weights(*shape):
    """Every block has a scale of its own, so that reading the wrong one shows."""
    weights = quantize(torch.randn(shape) * 0.02, WEIGHTS)
    return Quantized(weights.data, weights.sf * 2 ** torch.empty_like(weights.sf).uniform_(-2, 2), WEIGHTS)


def assert_rows_close(actual, expected, tolerance):
    errors = (actual.double().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    assert errors.max() < tolerance


def run_gemm(x, weight, bias, tiles, tiling, dtype):
    with poisoned():
        out = torch.empty(len(x.data) + 2, weight.data.shape[-2] * 2, dtype=dtype, device="cuda")
    before, (data, sf) = out.clone(), (part.flatten(0, -3).cuda() for part in weight)
    kernel_id = "cuda.gemm.fp8:fp8_gemm", tiling, dtype, tiles is not None, bias is not None
    # With three thread blocks, each works through many tiles.
    compiler.launch(kernel_id, *moved(x, "cuda"), data, sf, moved(bias, "cuda"), tiles, out[1:-1], 2, 3)
    assert_same_bytes(out[[0, -1]], before[[0, -1]])
    return out[1:-1]


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", DENSE, ids=str)
@pytest.mark.parametrize(
    ("dtype", "with_bias"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, True)]
)
def test_dense_gemm_in_every_tiling(tiling, dtype, with_bias):
    for tokens, outputs, width in [(1, 576, 2048), (17, 64, 16), (129, 331, 1552), (1161, 200, 128)]:
        x, weight = quantize(activations(tokens, width).clamp(-99, 99), ACTIVATIONS), uneven_weights(2, outputs, width)
        bias = torch.randn(2 * outputs).to(dtype) if with_bias else None
        expected = dequantize(x).double() @ dequantize(weight).flatten(0, 1).double().T + (bias if with_bias else 0)
        assert_rows_close(run_gemm(x, weight, bias, None, tiling, dtype), expected, ONE_PRODUCT)


@pytest.mark.gpu
def test_the_accumulator_model_is_the_hardware_s():
    x, weight = quantize(activations(20, 400), ACTIVATIONS), uneven_weights(2, 200, 400)
    actual = run_gemm(x, weight, torch.zeros(400), None, DENSE[1], torch.float32)
    assert_rows_close(actual, accumulator.product(*x, *weight), 2e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", GROUPED, ids=str)
def test_grouped_gemm_in_every_tiling(tiling):
    sizes = torch.tensor([0, 1, 127, 129, 0, 16, 400, 3])
    expert_of_row = torch.arange(8).repeat_interleave(sizes)
    x, weight = quantize(activations(len(expert_of_row), 400), ACTIVATIONS), uneven_weights(8, 2, 328, 400)
    tiles = routing.sort(expert_of_row[:, None].cuda(), 8, tiling.tokens).tiles
    parts = zip(dequantize(x).split(sizes.tolist()), dequantize(weight).flatten(1, 2), strict=True)
    expected = torch.cat([rows.double() @ matrix.double().T for rows, matrix in parts])
    assert_rows_close(run_gemm(x, weight, None, tiles, tiling, torch.bfloat16), expected, ONE_PRODUCT)


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(1, 8, 256), (700, 6, 64), (33, 11, 1024), (5, 1, 1)])
def test_routes_are_sorted_into_tiles(kernel_device, tokens, top_k, experts):
    indices = torch.randint(-1, experts + 1, (tokens, top_k + 1))[:, 1:]
    route_rows, tiles, row_tokens, row_experts, ends = (
        t.cpu() for t in routing.sort(moved(indices, kernel_device), experts, 16, True)
    )
    routed = (indices >= 0) & (indices < experts)
    assert (route_rows[~routed] == -1).all()
    assert route_rows[routed].sort().values.tolist() == list(range(routed.sum()))
    expert, first, count = tiles[1 : 1 + tiles[0, 0]].long().T
    assert first.tolist() == (count.cumsum(0) - count).tolist()
    assert ((count > 0) & (count <= 16)).all()
    assert expert.repeat_interleave(count)[route_rows[routed]].tolist() == indices[routed].tolist()
    assert row_tokens[route_rows[routed]].tolist() == routed.nonzero()[:, 0].tolist()
    assert row_experts[route_rows[routed]].tolist() == indices[routed].tolist()
    assert not row_tokens[routed.sum() :].any() and not row_experts[routed.sum() :].any()
    assert ends.tolist() == indices[routed].bincount(minlength=experts).cumsum(0).tolist()


def on_both(device, layer, *inputs):
    return both(device, lambda x, *rest: copy.deepcopy(layer).to(x.device)(x, *rest), *inputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear(kernel_device, dtype):
    layer = fq.nn.QuantLinear.from_linear(nn.Linear(400, 576, bias=dtype != torch.bfloat16))
    for x in (activations(1, 400, dtype), activations(70, 401, dtype)[:, 1:], activations(400, 9, dtype).T):
        assert relative_error(*on_both(kernel_device, layer, x)) < ONE_PRODUCT


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [100, 515, 2048])
@pytest.mark.parametrize(("outputs", "width"), [(4096, 2048), (576, 2048), (2048, 10944)])
def test_linear_at_real_sizes(tokens, outputs, width):
    layer = fq.nn.QuantLinear.from_linear(nn.Linear(width, outputs, bias=False, device="cuda"))
    layer.weight.scales.mul_(torch.rand_like(layer.weight.scales) + 0.5)
    x = activations(tokens, width).cuda()
    with fq.set_backend("hopper"), poisoned():
        actual = layer(x)
    with fq.set_backend("reference"):
        assert_rows_close(actual, layer(x).double().cpu(), ONE_PRODUCT)


@pytest.mark.parametrize("tokens", [9, 64, 129])
def test_a_narrow_weight_splits_k(kernel_device, tokens):
    layer, x = fq.nn.QuantLinear(4240, 331, True), activations(tokens, 4240).clamp(-99, 99)
    layer.weight.codes[:], layer.weight.scales[:] = uneven_weights(331, 4240)
    layer.bias.data.normal_()
    problem = Problem(WEIGHTS, ACTIVATIONS, x.dtype, (331, 4240), with_bias=True)
    offered = hopper.Hopper().gemms([problem], "sm_90a")
    assert hopper.Hopper().pick(offered, problem, tokens, 132) in hopper.FP8_SPLIT
    product = dequantize(quantize(x, ACTIVATIONS)).double() @ layer.weight.dequantize().double().T
    assert_rows_close(on_both(kernel_device, layer, x)[0], product + layer.bias.to(x.dtype), ONE_PRODUCT)


@pytest.mark.parametrize(("scale", "bias", "clamp"), [("fp32", False, None), ("pow2", True, 1.0)])
def test_mlp(kernel_device, scale, bias, clamp):
    scheme = fq.Scheme(WEIGHTS._replace(scale=scale), ACTIVATIONS._replace(scale=scale))
    linears = nn.Linear(256, 336, bias), nn.Linear(256, 336, bias), nn.Linear(336, 256, bias)
    layer = fq.nn.QuantMLP.from_linears(*linears, scheme, clamp=clamp)
    assert relative_error(*on_both(kernel_device, layer, (torch.randn(3, 11, 256) * 3).bfloat16())) < TWO_PRODUCTS


@pytest.mark.parametrize(
    ("scale", "dtype", "clamp"),
    [("fp32", torch.bfloat16, None), ("pow2", torch.float16, 1.0), ("fp32", torch.float32, 1.0)],
)
def test_few_tokens_are_cast_inside_the_gemm(kernel_device, scale, dtype, clamp):
    scheme, bias = fq.Scheme(WEIGHTS._replace(scale=scale), ACTIVATIONS._replace(scale=scale)), clamp is not None
    linears = nn.Linear(2336, 352, bias), nn.Linear(2336, 352, bias), nn.Linear(352, 2336, bias)
    mlp, linear = fq.nn.QuantMLP.from_linears(*linears, scheme, clamp=clamp), fq.nn.QuantLinear(2336, 331, bias, scheme)
    linear.weight.codes[:], linear.weight.scales[:] = uneven_weights(331, 2336)
    x = activations(8, 2336, dtype).clamp(-99, 99)
    x[6, 2300] = torch.inf
    for layer, inputs, tolerance in ((linear, x, ONE_PRODUCT), (mlp, torch.randn(3, 2336).to(dtype), TWO_PRODUCTS)):
        actual, expected = on_both(kernel_device, layer, inputs)
        assert torch.equal(actual.isnan(), expected.isnan())
        # FP32 shows a single code that differs from the reference's cast.
        exact = layer is linear and dtype == torch.float32
        assert_rows_close(actual.nan_to_num(), expected.nan_to_num().double(), 1e-5 if exact else tolerance)


def small_experts():
    layer = fq.nn.QuantExperts(12, 272, 144)
    for packed in (layer.gate_up, layer.down):
        packed.codes[:], packed.scales[:] = uneven_weights(*packed.shape)
    return layer


def routes(tokens, top_k, experts=12):
    weights, indices = torch.rand(tokens, experts).topk(top_k)
    return indices, weights


def experts_summed_as_on_hopper(layer, x, indices, weights):
    def product(values, packed, expert):
        cast = quantize(values, ACTIVATIONS)
        return accumulator.product(*cast, packed.codes[expert], packed.scales[expert]).to(x.dtype)

    out = torch.zeros(x.shape, dtype=torch.float64)
    for expert in indices.unique():
        token, slot = (indices == expert).nonzero().T
        hidden = activate(product(x[token], layer.gate_up, expert), None)
        out[token] += product(hidden, layer.down, expert).double() * weights[token, slot, None]
    return out


@pytest.mark.parametrize(
    ("tokens", "top_k", "dtype"),
    [
        (1, 2, torch.bfloat16),
        (16, 10, torch.bfloat16),
        (333, 3, torch.bfloat16),
        (40, 2, torch.float16),
        (7, 2, torch.float32),
    ],
)
def test_experts(kernel_device, tokens, top_k, dtype):
    x, layer, chosen = torch.randn(tokens, 272).to(dtype), small_experts(), routes(tokens, top_k)
    actual, expected = on_both(kernel_device, layer, x, *chosen)
    assert_rows_close(actual, experts_summed_as_on_hopper(layer, x, *chosen), ONE_PRODUCT)
    assert_rows_close(actual, expected.double(), 3 * TWO_PRODUCTS)
    if tokens > 1:  # this bound is for an average over rows
        assert relative_error(actual, expected) < TWO_PRODUCTS


@pytest.mark.parametrize("index", [11, 12, -1])
def test_every_token_to_the_last_expert_or_to_none(kernel_device, index):
    indices, weights = torch.full((130, 2), index, dtype=torch.int32), torch.rand(130, 2).bfloat16()
    actual, expected = on_both(kernel_device, small_experts(), torch.randn(130, 272).bfloat16(), indices, weights)
    if index == 11:
        assert relative_error(actual, expected) < TWO_PRODUCTS
    else:
        assert not actual.any() and not expected.any()


@pytest.mark.parametrize(("recipe", "index_dtype"), [("fp8", torch.int64), ("mxfp4", torch.int32)])
def test_few_routes_go_unsorted(kernel_device, recipe, index_dtype, monkeypatch):
    plan = routing.plan_sort
    monkeypatch.setattr(
        routing, "plan_sort", lambda *key: plan(*key) if compiler.is_listing() else pytest.fail("sorted")
    )
    layer = fq.nn.QuantExperts.from_weights(torch.randn(5, 320, 288) / 8, torch.randn(5, 288, 160), recipe, clamp=2.0)
    indices = torch.tensor([[4, -1, 5, 0], [0, 7, 2**30, 4], [9, 1, -3, 2]], dtype=index_dtype).T
    x, weights = torch.randn(4, 289).bfloat16()[:, 1:], torch.rand(4, 3)
    weights[2] = torch.nan  # of routes to no expert
    actual, expected = on_both(kernel_device, layer, x, indices, weights)
    assert_rows_close(actual, expected.double(), ONE_PRODUCT)
    assert not actual[2].any()


def test_a_nan_token_spoils_no_other(kernel_device):
    x = torch.randn(20, 272).bfloat16()
    x[7, 3] = torch.nan
    for out in on_both(kernel_device, small_experts(), x, *routes(20, 3)):
        assert out.isnan().any(1).tolist() == [token == 7 for token in range(20)]


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "mxfp4"])
def test_weights_are_packed_alike(kernel_device, recipe):
    def pack(weight):
        layer = fq.nn.QuantLinear(*weight.shape[::-1], False, recipe, device=weight.device)
        layer.weight.assign(weight, "weight")
        return layer.weight.codes, layer.weight.scales

    for width in (400, 77):
        assert_same_bytes(*both(kernel_device, pack, (torch.randn(200, width) * 0.02).bfloat16()))


@pytest.mark.gpu
def test_expert_tensor_of_more_than_2_to_the_31_bytes():
    layer = fq.nn.QuantExperts(160, 7168, 2048, device="cuda")
    alone = fq.nn.QuantExperts(1, 7168, 2048, device="cuda")
    for name in ("gate_up", "down"):
        packed = getattr(layer, name)
        packed.assign(torch.randn(packed.shape[1:], device="cuda") * 0.02, name, (159,))
        getattr(alone, name).load_state_dict({key: value[159:] for key, value in packed.state_dict().items()})
    x, weights = torch.randn(3, 7168, device="cuda").bfloat16(), torch.ones(3, 1, device="cuda")
    last = torch.full((3, 1), 159, device="cuda")
    with fq.set_backend("reference"):
        expected = alone(x, last * 0, weights)
    assert relative_error(layer(x, last, weights), expected) < TWO_PRODUCTS


@pytest.mark.gpu
def test_experts_repeat_exactly_and_never_wait_for_the_host():
    layer, inputs = small_experts().cuda(), moved((torch.randn(500, 272).bfloat16(), *routes(500, 4)), "cuda")
    first = layer(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [layer(*inputs) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first, out) for out in later)


@pytest.mark.gpu
def test_a_new_token_count_compiles_nothing(monkeypatch):
    experts = small_experts().cuda()
    linear = fq.nn.QuantLinear.from_linear(nn.Linear(2048, 4096, bias=False, device="cuda"))

    def run(tokens):
        x = torch.randn(tokens, 2048, device="cuda").bfloat16()
        return linear(x), experts(x[:, :272], *moved(routes(tokens, 3), "cuda"))

    run(1)
    monkeypatch.setattr(
        "fusequant.kernels.cuda.jit.compiler.build", lambda kernel_ids, _: pytest.fail(f"compiled {kernel_ids}")
    )
    for tokens in (2, 17, 65, 130, 1000, 5001):
        assert all(out.isfinite().all() for out in run(tokens))


@pytest.mark.gpu
def test_kernels_follow_the_current_stream():
    layer = fq.nn.QuantLinear.from_linear(nn.Linear(256, 256, bias=False, device="cuda"))
    values = torch.randn(4, 256, device="cuda").bfloat16()
    expected, x = layer(values), torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        actual = layer(x.copy_(values))
    torch.cuda.synchronize()
    assert torch.equal(actual, expected)
