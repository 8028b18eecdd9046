"""`QuantMLP` and `QuantExperts` on input that is cast already."""

import copy

import pytest
import torch
from torch import nn

import fusequant as fq
from fusequant import ops
from tests.kernels.test_blackwell import ARCHS, BLACKWELL, pretend  # noqa: F401
from tests.kernels.test_decoding_kernels import small_experts, small_mlp
from tests.kernels.test_layer_kernels import TWO_PRODUCTS, routes
from tests.support import assert_same_bytes, poisoned, relative_error

CASTING = ("fp8", "mxfp8", "mxfp4", "nvfp4-a4")
# Those that FP4Prologue casts to.
SWIZZLING = CASTING[1:]
ENDS = torch.tensor([0, 1, 130, 130, 131, 140, 140, 140, 141, 142, 150, 150], dtype=torch.int32)


def cast(layer, x, swizzled=False, ends=None):
    if str(layer.scheme) != "fp8":
        return fq.nn.FP4Prologue(layer.scheme, swizzled=swizzled)(x, ends)
    return ops.per_token_cast(x, "e4m3", 128, use_tma_aligned_col_major_sf=swizzled)


def one_route_each(rows):
    """The routes that `ENDS` stands for."""
    experts = torch.arange(13).repeat_interleave(ENDS.diff(prepend=ENDS[:1] * 0, append=torch.tensor([rows])))
    return experts[:, None], torch.ones(rows, 1)


@pytest.mark.parametrize("recipe", CASTING)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_layer_s_own_cast_gives_the_same_result(recipe, dtype):
    """Some routes name no expert, and the widths end in short blocks."""
    linears = nn.Linear(202, 74), nn.Linear(202, 74), nn.Linear(74, 202)
    mlp, experts = fq.nn.QuantMLP.from_linears(*linears, recipe, clamp=1.0), small_experts(recipe, 202, 74)
    options = {} if dtype == torch.bfloat16 else {"dtype": dtype}
    for tokens in (35, 0):
        x, (indices, weights) = torch.randn(tokens, 202).to(dtype) * 3, routes(tokens, 3, 14)
        for swizzled in (False, True):
            with poisoned():
                codes = cast(mlp, x, swizzled)
                actual = mlp(codes, **options), experts(codes, indices - 1, weights, **options)
            assert_same_bytes(actual, (mlp(x), experts(x, indices - 1, weights)))


@pytest.mark.parametrize("recipe", SWIZZLING)
def test_rows_that_are_sorted_by_expert_need_no_routes(recipe):
    experts, x = small_experts(recipe, 96, 32), torch.randn(160, 96).bfloat16()
    with poisoned():
        actual = experts(cast(experts, x, True, ENDS))
    assert torch.equal(actual, experts(x, *one_route_each(160)))
    assert actual[:150].any(1).all() and not actual[150:].any()
    assert experts(cast(experts, x[:0], True, ENDS * 0)).shape == (0, 96)


def test_leading_dimensions_an_odd_width_and_down_s_input_scale():
    mlp, experts = small_mlp("nvfp4-a4", 33, 32), small_experts("nvfp4-a4", 33, 32)
    for layer in (mlp, experts):
        layer.down.hold_input_scales()
        layer.down.input_scale.fill_(1e-5)
    x, routed = torch.randn(2, 3, 33).bfloat16(), [part.view(2, 3, 2) for part in routes(6, 2)]
    assert_same_bytes((mlp(cast(mlp, x)), experts(cast(mlp, x), *routed)), (mlp(x), experts(x, *routed)))


def test_one_scale_for_all_rows():
    mlp, x = small_mlp("nvfp4-a4", 64, 32), torch.randn(5, 64).bfloat16()
    codes = ops.nvfp4_cast(x, swizzle=True)
    mlp.gate_up.hold_input_scales()
    mlp.gate_up.input_scale.fill_(codes[2])
    assert_same_bytes(mlp(codes), mlp(x))


def test_a_block_compiles_as_one_graph(device):
    torch.compiler.reset()
    mlp, experts = small_mlp("nvfp4-a4", 128, 32).to(device), small_experts("nvfp4-a4", 128, 32).to(device)
    prologue = fq.nn.FP4Prologue(mlp.scheme, swizzled=True)

    def block(x, indices, weights, ends):
        codes = prologue(x)
        return mlp(codes), experts(codes, indices, weights), experts(prologue(x, ends))

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 160):
        inputs = torch.randn(tokens, 128).bfloat16(), *routes(tokens, 2), ENDS.clamp(max=tokens)
        inputs = [part.to(device) for part in inputs]
        assert_same_bytes(compiled(*inputs), block(*inputs))


def assert_as_the_reference(device, backend, recipe, counts, for_many_routes=TWO_PRODUCTS):
    layers = small_mlp(recipe, 384, 128), small_experts(recipe, 384, 128)
    mlp, experts = (copy.deepcopy(layer).to(device) for layer in layers)
    for tokens in counts:
        x, (indices, weights) = torch.randn(tokens, 384).bfloat16(), routes(tokens, 3, 14)
        expected = [layers[0](x), layers[1](x, indices - 1, weights)]
        with fq.set_backend(backend), poisoned():
            codes = cast(mlp, x.to(device), tokens > 100)
            actual = [mlp(codes), experts(codes, indices.to(device) - 1, weights.to(device))]
            if recipe in SWIZZLING and tokens > 150:
                actual.append(experts(cast(experts, x.to(device), True, ENDS.to(device))))
        if len(actual) == 3:
            expected.append(layers[1](x, *one_route_each(tokens)))
        dense, *routed = map(relative_error, actual, expected)
        assert dense < TWO_PRODUCTS and all(e < (for_many_routes if tokens > 150 else TWO_PRODUCTS) for e in routed)


@pytest.mark.parametrize("recipe", CASTING)
def test_on_hopper_s_kernels(kernel_device, recipe):
    assert_as_the_reference(kernel_device, "hopper", recipe, (2, 160))


@pytest.mark.matrix
@pytest.mark.parametrize("recipe", CASTING)
@pytest.mark.parametrize("arch", [*ARCHS, pytest.param("emulated", marks=pytest.mark.gpu)])
def test_on_blackwell_s(pretend, arch, recipe):  # noqa: F811
    # torch's grouped NVFP4 rounds before the outer scales too, as in `test_blackwell`.
    tolerance = 0.05 if (arch, recipe) == ("sm_100a", "nvfp4-a4") else TWO_PRODUCTS
    assert_as_the_reference(*pretend(arch), recipe, (8, 600), tolerance)
    assert BLACKWELL.failures() is None


@pytest.mark.gpu
def test_sorted_rows_replay_from_a_graph_with_other_ends(gpu):
    experts, x = small_experts("nvfp4-a4").to(gpu), torch.randn(160, 288, device=gpu).bfloat16()
    expected, ends, graph = experts(cast(experts, x, True, ENDS.to(gpu))), (ENDS // 2).to(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = experts(cast(experts, x, True, ends))
    ends.copy_(ENDS)
    graph.replay()
    assert_same_bytes(actual, expected)


X = torch.ones(160, 64)
MLP, EXPERTS = fq.nn.QuantMLP(64, 32, scheme="mxfp8"), fq.nn.QuantExperts(12, 64, 32, "mxfp8")


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("layer's own scheme", lambda: MLP(fq.nn.FP4Prologue()(X))),
        ("takes unquantized input", lambda: fq.nn.QuantMLP(64, 32, scheme="nvfp4")(fq.nn.FP4Prologue()(X))),
        ("x.data must have shape", lambda: MLP(cast(MLP, X[:, :32]))),
        ("x.data must be on", lambda: MLP(cast(MLP, X.to("meta")))),
        ("x.sf must have dtype", lambda: MLP(ops.per_token_cast(X, "e4m3", 32, None, False, True, True))),
        ("dtype must be", lambda: MLP(cast(MLP, X), dtype=torch.int8)),
        ("dtype goes with quantized input", lambda: MLP(X, dtype=torch.float16)),
        ("dtype goes with quantized input", lambda: EXPERTS(X, *routes(160, 2), dtype=torch.float16)),
        ("for QuantExperts and not QuantMLP", lambda: MLP(cast(MLP, X, True, ENDS))),
        ("needs top_k_index", lambda: EXPERTS(X)),
        ("needs top_k_index", lambda: EXPERTS(cast(MLP, X))),
        ("each of 160 tokens", lambda: EXPERTS(cast(MLP, X), *routes(5, 2))),
        ("routed already", lambda: EXPERTS(cast(MLP, X, True, ENDS), *routes(160, 2))),
        ("each of 12 experts, not 3", lambda: EXPERTS(cast(MLP, X, True, ENDS[:3]))),
    ],
)
def test_a_mistake_is_named(message, call):
    with pytest.raises(fq.FuseQuantError, match=message):
        call()
