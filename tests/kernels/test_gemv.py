"""The GEMV from its own source, on emulated instructions and on a GPU."""

import functools

import pytest
import torch

from fusequant.kernels.cuda.gemm.backends import gemv, gemv_ring
from fusequant.kernels.cuda.specs import GemvPart
from fusequant.kernels.first_use import copied
from fusequant.kernels.formats import FP8_CHANNEL, Format
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.steps import Projection, Routing, Update
from fusequant.runtime.recipes import SCHEMES, Scheme
from tests.kernels.test_emulated_gemms import emulated, random_weight
from tests.kernels.test_layer_kernels import ONE_PRODUCT, assert_rows_close
from tests.support import moved, poisoned

BF16 = torch.bfloat16
OTHERS = {"zero points": Scheme(Format("uint4", (1, 128), "fp16")), "rows alone": Scheme(FP8_CHANNEL)}


def recipes(*usual):
    names = [name for name, scheme in (SCHEMES | OTHERS).items() if gemv.casts_to(scheme.activations)]
    cases = [pytest.param(name, marks=() if name in usual else pytest.mark.exhaustive) for name in names]
    return pytest.mark.parametrize("recipe", cases)


@pytest.fixture(params=["emulated", pytest.param("hopper", marks=pytest.mark.gpu)])
def on_both(request):
    act_as = functools.partial(emulated, request) if request.param == "emulated" else request.getfixturevalue("act_as")
    return functools.partial(results_of, act_as("sm_90a"))


@pytest.fixture
def no_ring(monkeypatch):
    """As on the other chips."""
    monkeypatch.setattr(gemv_ring, "MOST_TOKENS", 0)


@pytest.fixture
def any_ring(monkeypatch):
    """Even where it would be slower, so that few small experts do."""
    monkeypatch.setattr(gemv_ring, "_pays", lambda *_: True)


def results_of(device, name, projections, *arguments):
    inputs = {id(each.x): each.x.to(device) for each in projections}  # those that share an input go on doing so
    own = [copied(each, device)._replace(x=inputs[id(each.x)]) for each in projections]
    with poisoned():
        actual = getattr(gemv, name)(own, *moved(arguments, device))
    return moved(actual, "cpu"), getattr(reference, name)(projections, *arguments)


def tokens_of(count, width):
    return (torch.randn(count, width) * 2 ** torch.randn(count, 1).clamp(-2, 2)).to(BF16)


def projection(recipe, x, *shape, bias=None, routed=False, with_input_scales=False):
    scheme = (SCHEMES | OTHERS)[recipe]
    weight = random_weight(scheme, *shape, x.shape[1], with_input_scales=with_input_scales)
    return Projection(x, weight, scheme.activations, bias, routed)


def width_for(recipe, width):
    return width // 128 * 128 if recipe == "zero points" else width


def assert_products(recipe, actual, expected, gated=False):
    """The reference doesn't round INT4 to 16 bits, so roundings of the result, or of gate and up, can flip."""
    roundings = 2 + gated if (SCHEMES | OTHERS)[recipe].weights.is_int4 else 1
    for ours, theirs in zip(actual, expected, strict=True):
        assert_rows_close(ours, theirs.double(), ONE_PRODUCT * roundings)


@pytest.mark.matrix
@recipes("nvfp4")
def test_groups_of_tokens_through_three_weights(on_both, recipe):
    for tokens, width in [(3, 4448), (8, 416)]:
        x = tokens_of(tokens, width_for(recipe, width))
        projections = [projection(recipe, x, 150), projection(recipe, x, 40)]
        projections.append(projection(recipe, x, 33, bias=torch.randn(33).to(BF16) / 9))
        assert_products(recipe, *on_both("project", projections, BF16))


@recipes("fp8")
def test_the_norm_before_the_products(on_both, recipe):
    """The products are held to the kernel's own norm, so that a rounding there flips no code."""
    widest = [(1, 7168, 1, 0, 1.0)] * ((SCHEMES | OTHERS)[recipe].weights.bits == 4)
    usual = [(1, 2048, 1, 6, 1.0), (1, 2400, 2, 11, 0.22), (1, 352, 0, 0, 1.0)]
    for tokens, width, terms, top_k, multiplier in usual + widest:
        residual, *addends = (tokens_of(tokens, width := width_for(recipe, width)) for _ in range(1 + terms))
        routes = (tokens_of(tokens * top_k, width), torch.rand(tokens, top_k)) if top_k else ()
        if top_k:
            routes[0][1], routes[1][0, 1] = torch.nan, 0
        projections = [projection(recipe, residual, rows) for rows in (100, 40)]
        norm = Update(tuple(addends), *routes), multiplier, torch.randn(width).to(BF16), 1e-6
        actual, expected = on_both("norm_and_project", projections, *norm)
        for ours, theirs in zip(actual[:2], expected[:2], strict=True):
            assert_rows_close(ours, theirs.double(), 1e-3)
        assert_products(recipe, actual[2], reference.project([p._replace(x=actual[1]) for p in projections], BF16))


def assert_routes_and_multiplies(on_both, shared_recipe, recipe, counts):
    """Expert 3 takes every token."""
    routing, bias = Routing("sigmoid", 3, 2, 1, 2, True, 2.5), torch.tensor([0, 0, 0, 5.0, 0, 0, 0, 0, 0, 0])
    for tokens in counts:
        x, logits = tokens_of(tokens, width_for(recipe, 544)), torch.randn(tokens, 10)
        shared = projection(shared_recipe, x, 2, 256)._replace(next=random_weight(SCHEMES["fp8"], 72, 256))
        gate_up = shared, projection(recipe, x, 10, 2, 128, routed=True)
        (indices, weights, hidden), expected = on_both("route_and_project", gate_up, logits, bias, routing, 30.0, 0)
        assert torch.equal(indices, expected[0])
        torch.testing.assert_close(weights, expected[1], rtol=1e-5, atol=0)
        assert_products(recipe, hidden, expected[2], gated=True)
        down = projection(shared_recipe, hidden[0], 72), projection(recipe, hidden[1], 10, 72, routed=True)
        assert_products(recipe, *on_both("project", down, BF16, indices, False, None, True))


@recipes("fp8")
@pytest.mark.parametrize("counts", [(1,), pytest.param((2, 5, 8), marks=pytest.mark.matrix)], ids=str)
@pytest.mark.usefixtures("no_ring")
def test_routing_before_shared_and_routed_experts(on_both, recipe, counts):
    assert_routes_and_multiplies(on_both, recipe, recipe, counts)


@pytest.mark.matrix
@pytest.mark.usefixtures("no_ring")
def test_shared_and_routed_experts_in_different_formats(on_both):
    assert_routes_and_multiplies(on_both, "fp8", "mxfp4", (2,))


@pytest.mark.matrix
def test_more_routes_than_a_launch_takes_and_some_to_no_expert(on_both, monkeypatch):
    monkeypatch.setattr(gemv, "_GRID_HEIGHT", 41)
    x, indices = tokens_of(2, 64), torch.randint(-1, 5, (2, 25), dtype=torch.int32)
    routed, is_route = [projection("fp8", x, 4, 16, routed=True)], ((indices >= 0) & (indices < 4)).flatten()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "project", lambda own, dtype, _, run=reference.project: run(own, dtype, indices % 4))
        (actual,), (expected,) = on_both("project", routed, BF16, indices)
    assert_products("fp8", [actual[is_route]], [expected[is_route]])
    assert (actual[~is_route] > 1e38).all()  # the poison


@pytest.mark.matrix
@recipes("fp8", "nvfp4")
def test_one_token_s_down_with_a_warp_for_each_block(on_both, recipe):
    """The shared expert is twice as wide, as V2-Lite's is, and so takes two rounds."""
    hidden, indices = [tokens_of(*shape).float() for shape in [(1, 2816), (2, 1408)]], torch.tensor([[2, 0]])
    down = projection(recipe, hidden[0], 40), projection(recipe, hidden[1], 3, 40, routed=True)
    assert_products(recipe, *on_both("project", down, BF16, indices, False, None, True))


def test_a_rank_s_share_of_the_experts(on_both):
    """It has experts 4 to 6. Logits differ in their last bits only, which the quick ranking would overwrite."""
    x, routing = tokens_of(1, 128), Routing("softmax", 3)
    logits = 1 + torch.tensor([[0, 1, 2, 3, 4, 60, 5, 40, 6, 20]]) * 2.0**-23
    gate_up = [projection("fp8", x, 3, 2, 16, routed=True)]
    (indices, weights, (hidden,)), expected = on_both("route_and_project", gate_up, logits, None, routing, None, 4)
    assert indices.tolist() == expected[0].tolist() == [[1, 3, 3]]
    torch.testing.assert_close(weights, expected[1], rtol=1e-5, atol=0)
    assert_products("fp8", [hidden[:1]], [expected[2][0][:1]])


@pytest.mark.parametrize(("recipe", "most"), [("fp8", 32), ("int8", 8)])
def test_too_many_tokens_are_refused(recipe, most):
    too_many = [projection(recipe, tokens_of(most + 1, 128), 16)]
    assert not gemv.projects_many(too_many, 0, False)
    with pytest.raises(ValueError, match=f"takes {most} tokens"):
        gemv.project(too_many, BF16)


@pytest.mark.parametrize("recipe", ["fp8", pytest.param("nvfp4", marks=pytest.mark.matrix)])
@pytest.mark.parametrize(("tokens", "width"), [(27, 416), pytest.param(5, 2048, marks=pytest.mark.exhaustive)])
def test_dense_tokens_eight_at_a_time(on_both, recipe, tokens, width):
    x = tokens_of(tokens, width)
    projections = [projection(recipe, x, 40), projection(recipe, x, 17, bias=torch.randn(17).to(BF16) / 9)]
    assert gemv.projects_many(projections, 0, False)
    assert_products(recipe, *on_both("project", projections, BF16))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(BF16, 2.0**-50), (BF16, 2.0**50), pytest.param(torch.float16, 2.0**-3, marks=pytest.mark.matrix)],
)
def test_one_token_of_any_size_under_nvfp4(on_both, dtype, size):
    """Its scales multiply sums, so those must stay in range without them."""
    x = tokens_of(1, 416).to(dtype) * size
    assert_products("nvfp4", *on_both("project", [projection("nvfp4", x, 40)], dtype))


@pytest.mark.parametrize("size", [2.0**-120, 1, 2.0**20])
def test_int4_under_scales_of_any_size(on_both, size):
    """An identity picks out each weight. One row's scales are too large for the quick way, whatever the size."""
    x, weight = torch.eye(128)[5::16].to(BF16), random_weight(SCHEMES["int4"], 32, 128)
    weight.sf.mul_(size)[3].fill_(-0.5)
    weight.sf[20] = 0.498 if size == 1 else -weight.sf[20]
    (actual,), (expected,) = on_both("project", [Projection(x, weight, None)], BF16)
    assert torch.equal(actual, expected)


def assert_experts_in_the_ring(on_both, recipes, tokens, widths=(576, 256, 128), experts=5, with_input_scales=False):
    """This rank lacks the first expert, which the first token takes. Every token takes the last, and none the second.

    The widths are a token's, the shared expert's and a routed one's.
    """
    routing, bias = Routing("sigmoid", 3, normalized=True), torch.tensor([0, -5.0, *[0] * (experts - 2), 5.0])
    x, logits = tokens_of(tokens, width_for(recipes[1], widths[0])), torch.randn(tokens, experts + 1)
    logits[0, 0] = 9
    shared, routed = (functools.partial(projection, name, with_input_scales=with_input_scales) for name in recipes)
    gate_up = [*([shared(x, 2, widths[1])] if recipes[0] else []), routed(x, experts, 2, widths[2], routed=True)]
    assert gemv.projects_many(gate_up, 3, True)
    (indices, weights, hidden), expected = on_both("route_and_project", gate_up, logits, bias, routing, 30.0, 1)
    assert torch.equal(indices, expected[0])
    torch.testing.assert_close(weights, expected[1], rtol=1e-5, atol=0)
    is_here = indices.flatten() < experts

    def assert_written_rows(actual, expected, gated):
        assert not is_here.all() and (actual[-1][~is_here] > 1e38).all()  # the poison
        assert_products(recipes[1], *([*rows[:-1], rows[-1][is_here]] for rows in (actual, expected)), gated)

    assert_written_rows(hidden, expected[2], True)
    down = [*(shared(rows, 48) for rows in hidden[:-1]), routed(hidden[-1], experts, 48, routed=True)]
    assert gemv.projects_many([each._replace(x=x) for each in down], 3, False)
    assert_written_rows(*on_both("project", down, BF16, indices, False, None, True), False)


@recipes("fp8")
@pytest.mark.parametrize("tokens", [3, pytest.param(19, marks=pytest.mark.matrix)])
@pytest.mark.usefixtures("any_ring")
def test_experts_in_the_ring(on_both, recipe, tokens):
    assert_experts_in_the_ring(on_both, (recipe, recipe), tokens)


@pytest.mark.matrix
@pytest.mark.parametrize("tokens", [1, pytest.param(7, marks=pytest.mark.exhaustive)])
@pytest.mark.usefixtures("any_ring")
def test_wide_tokens_in_the_ring_share_its_columns(on_both, tokens):
    assert_experts_in_the_ring(on_both, ("nvfp4", "nvfp4"), tokens, (6880, 32, 64), 3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("recipes", "tokens", "options"),
    [
        (("fp8", "mxfp4"), 2, {}),
        ((None, "fp8"), 64, {"experts": 70, "widths": (256, 0, 128)}),
        (("int8", "int8"), 11, {"with_input_scales": True}),
    ],
    ids=["mixed", "no shared expert", "input scales"],
)
@pytest.mark.usefixtures("any_ring")
def test_other_layers_in_the_ring(on_both, recipes, tokens, options):
    assert_experts_in_the_ring(on_both, recipes, tokens, **options)


@pytest.mark.parametrize(
    ("recipe", "shape", "tokens", "arch", "slots"),
    [
        ("fp8", (64, 1408, 2048), 1, "sm_90a", None),
        ("fp8", (64, 1408, 2048), 2, "sm_90a", 8),
        ("fp8", (64, 1408, 2048), 40, "sm_90a", 16),
        ("nvfp4", (64, 1408, 2048), 40, "sm_90a", 8),
        ("fp8", (64, 1408, 2048), 48, "sm_90a", None),
        ("fp8", (128, 768, 2048), 64, "sm_90a", 16),
        ("fp8", (128, 768, 2048), 65, "sm_90a", None),
        ("fp8", (64, 1408, 2048), 8, "sm_120a", None),
        ("fp8", (64, 1400, 2048), 8, "sm_90a", None),
        ("fp8", (513, 1408, 2048), 8, "sm_90a", None),
        ("fp8", (256, 2048, 7168), 2, "sm_90a", None),
        ("nvfp4", (256, 2048, 7168), 1, "sm_90a", 1),
        ("nvfp4", (256, 2048, 7168), 16, "sm_90a", 4),
        ("nvfp4", (256, 2048, 7168), 17, "sm_90a", None),
        ("mxfp4", (32, 1408, 2080), 8, "sm_90a", None),
    ],
)
def test_what_takes_the_ring(recipe, shape, tokens, arch, slots):
    (experts, outputs, width), scheme = shape, SCHEMES[recipe]
    part = GemvPart(scheme.weights, scheme.activations, width, routed=True)
    tiling = gemv_ring.tiling([part], gemv_ring.Work(tokens, 6, experts, [outputs], True), arch)
    assert (tiling and tiling.slots) == slots
