"""The casts under one tensor scale, and the layers that take a cast, on the Ascend back end."""

import pytest
import torch

import fusequant as fq
from fusequant import ops
from tests.kernels.test_decoding_kernels import small_experts, small_mlp
from tests.kernels.test_layer_kernels import TWO_PRODUCTS, routes
from tests.support import activations, assert_same_bytes, relative_error, with_non_finite


def by_reference(function, *arguments):
    with fq.set_backend("reference"):
        return function(*arguments)


@pytest.mark.parametrize("given", [None, torch.tensor(0.01)])
def test_nvfp4_under_one_scale(given):
    x = with_non_finite(activations(35, 202))
    with fq.set_backend("ascend"):
        assert_same_bytes(ops.nvfp4_cast(x, given, True), by_reference(ops.nvfp4_cast, x, given, True))


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4-a4"])
def test_an_mlp_has_kernels_and_experts_say_that_they_have_none(recipe, caplog):
    mlp, experts = (by_reference(build, recipe, 256, 128) for build in (small_mlp, small_experts))
    x, routed = torch.randn(9, 256).bfloat16(), routes(9, 2)
    expected = by_reference(mlp, x), by_reference(experts, x, *routed)
    with fq.set_backend("ascend"):
        codes = fq.nn.FP4Prologue(mlp.scheme, swizzled=True)(x)
        assert relative_error(mlp(codes), expected[0]) < TWO_PRODUCTS
        with pytest.raises(fq.FuseQuantError, match="routes only unquantized tokens"):
            experts(codes, *routed)
    assert_same_bytes(experts(codes, *routed), expected[1])
    assert "routes only unquantized tokens" in caplog.text
