"""The GEMV from its own source, on emulated instructions and on a GPU."""

import functools

import pytest
import torch

from fusequant.kernels.cuda.gemm.backends import gemv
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


def results_of(device, name, projections, *arguments):
    inputs = {id(each.x): each.x.to(device) for each in projections}  # those that share an input go on doing so
    own = [moved(each, device)._replace(x=inputs[id(each.x)]) for each in projections]
    with poisoned():
        actual = getattr(gemv, name)(own, *moved(arguments, device))
    return moved(actual, "cpu"), getattr(reference, name)(projections, *arguments)


def tokens_of(count, width):
    return (torch.randn(count, width) * 2 ** torch.randn(count, 1).clamp(-2, 2)).to(BF16)


def projection(recipe, x, *shape, bias=None, routed=False):
    scheme = (SCHEMES | OTHERS)[recipe]
    return Projection(x, random_weight(scheme, *shape, x.shape[1]), scheme.activations, bias, routed)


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
    for tokens, width, terms, top_k, multiplier in [(1, 2048, 1, 6, 1.0), (1, 2400, 2, 11, 0.22), (1, 352, 0, 0, 1.0)]:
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
        gate_up = projection(shared_recipe, x, 2, 256), projection(recipe, x, 10, 2, 128, routed=True)
        (indices, weights, hidden), expected = on_both("route_and_project", gate_up, logits, bias, routing, 30.0, 0)
        assert torch.equal(indices, expected[0])
        torch.testing.assert_close(weights, expected[1], rtol=1e-5, atol=0)
        assert_products(recipe, hidden, expected[2], gated=True)
        down = projection(shared_recipe, hidden[0], 72), projection(recipe, hidden[1], 10, 72, routed=True)
        assert_products(recipe, *on_both("project", down, BF16, indices, False, None, True))


@recipes("fp8")
@pytest.mark.parametrize("counts", [(1,), pytest.param((2, 5, 8), marks=pytest.mark.matrix)], ids=str)
def test_routing_before_shared_and_routed_experts(on_both, recipe, counts):
    assert_routes_and_multiplies(on_both, recipe, recipe, counts)


@pytest.mark.matrix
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


def test_a_rank_s_share_of_the_experts(on_both):
    """It has experts 4 to 6. Logits differ in their last bits only, which the quick ranking would overwrite."""
    x, routing = tokens_of(1, 128), Routing("softmax", 3)
    logits = 1 + torch.tensor([[0, 1, 2, 3, 4, 60, 5, 40, 6, 20]]) * 2.0**-23
    gate_up = [projection("fp8", x, 3, 2, 16, routed=True)]
    (indices, weights, (hidden,)), expected = on_both("route_and_project", gate_up, logits, None, routing, None, 4)
    assert indices.tolist() == expected[0].tolist() == [[1, 3, 3]]
    torch.testing.assert_close(weights, expected[1], rtol=1e-5, atol=0)
    assert_products("fp8", [hidden[:1]], [expected[2][0][:1]])


def test_too_many_tokens_are_refused():
    with pytest.raises(ValueError, match="takes 8 tokens"):
        gemv.project([projection("fp8", tokens_of(9, 128), 16)], BF16)
