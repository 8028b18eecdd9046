import math

import pytest
import torch

import fusequant as fq
from fusequant.kernels.formats import NVFP4
from fusequant.kernels.reference import casts, fused
from fusequant.runtime.calibration.gradients import mixed_over_tokens, row_feedback
from fusequant.runtime.calibration.layers import Projection, calibrate_experts, calibrate_linear
from fusequant.runtime.calibration.moments import Moments, shared_by_experts
from fusequant.runtime.calibration.rounding import nearest, round_with_feedback
from fusequant.runtime.packed_weight import PackedWeight
from fusequant.runtime.recipes import SCHEMES
from tests.support import assert_same_values, relative_error


def rounded(weight, x, gradients=(), name="nvfp4"):
    scheme = fq.Scheme(SCHEMES[name].weights)
    packed = PackedWeight(weight.shape, scheme)
    calibrate_linear(Projection(packed, weight), scheme, torch.stack([x, x])[:, :, None], None, gradients)
    return packed.dequantize()


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4", "int8"])
def test_rows_make_up_for_each_other_along_the_directions_that_matter(name):
    weight, x, directions = torch.randn(400, 70), torch.randn(1024, 70), torch.block_diag(*torch.randn(2, 6, 200))
    weight[15] = 0
    together, alone = (rounded(weight, x, each, name) for each in ([torch.randn(2, 16, 64, 12) @ directions], ()))
    assert (directions @ (together - weight)).norm() < 0.6 * (directions @ (alone - weight)).norm()
    assert not together[15].any()


def test_errors_cancel_over_the_tokens_that_are_averaged():
    weight, x = torch.randn(30, 64), torch.randn(8, 128, 64)
    gradients, means = [torch.randn(2, 8, 1, 30).expand(-1, -1, 128, -1)], x.mean(1)
    together, alone = (means @ (rounded(weight, x.flatten(0, 1), each) - weight).T for each in (gradients, ()))
    assert together.norm() < 0.75 * alone.norm()


def test_the_mixed_gram_is_that_of_each_sequences_weight_gradient():
    batches = [torch.randn(3, 10, 7), torch.randn(4, 1, 7)]
    gradients, x = (
        [torch.randn(2, *each.shape[:2], 5) for each in batches],
        torch.cat([b.flatten(0, 1) for b in batches]),
    )
    of_weights = torch.cat([(g.mT @ each).flatten(0, 2) for g, each in zip(gradients, batches, strict=True)])
    assert relative_error(mixed_over_tokens(x, gradients, None).T @ x, of_weights.T @ of_weights) < 1e-5


def test_rows_that_count_alike_or_that_fill_no_turns_are_rounded_at_once():
    assert row_feedback([torch.randn(2, 16, 64, 64)]) is None
    assert row_feedback([torch.randn(2, 16, 64, 1).expand(-1, -1, -1, 63)]) is None


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_gradients_that_say_nothing_change_nothing(value):
    weight, x = torch.randn(16, 32), torch.randn(64, 32)
    assert_same_values(rounded(weight, x, [torch.full((2, 4, 16, 16), value)]), rounded(weight, x))


def test_a_block_takes_the_best_of_all_scales():
    weight, tensor_scale = torch.randn(2000, 16), torch.full((1, 1), 2e-3)
    result = round_with_feedback(weight[None, None], Moments(torch.eye(16)[None], None), NVFP4, tensor_scale)
    every = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None, None] * tensor_scale
    least = (nearest(weight / every, "e2m1") * every - weight).square().sum(2).amin(0).sum()
    assert least * 0.999 < (casts.dequantize(result) - weight).square().sum() < least * 1.01


def test_routed_experts_undo_part_of_the_error_in_the_stream_that_they_add_to():
    scheme, x, routing = fq.Scheme(SCHEMES["fp8"].weights), torch.randn(6000, 32), torch.full((2, 6000, 2), 0.5)
    first, second = torch.randn(2, 2, 16, 32) / 6, torch.randn(2, 1, 32, 16)
    gate_up, down = PackedWeight(first.shape, scheme), PackedWeight((2, 32, 16), scheme)
    gate_up.holds_experts = down.holds_experts = True
    hidden = torch.cat([fused.activate(x @ each.flatten(0, 1).T, None) for each in first], 1)
    stream, error = torch.randn(6000, 32) * 8, hidden @ torch.randn(32, 32) * 0.1
    projections, streams = (Projection(gate_up, first), Projection(down, second)), torch.stack([stream, stream + error])
    wanted, actual = calibrate_experts(*projections, scheme, None, torch.stack([x, x]), routing, stream=streams)
    assert 0.4 < (error + actual - wanted).norm() / error.norm() < 0.75


def test_the_experts_correction_undoes_part_of_a_drift_and_nothing_else():
    actual = torch.randn(4000, 32)
    original = actual + actual @ torch.randn(32, 32) * 0.05
    gram, correction = shared_by_experts(original, actual)
    assert relative_error(gram, actual.T @ actual / 4000) < 1e-5
    assert 0.75 < (actual @ correction.T - original).norm() / (actual - original).norm() < 0.85
    for same in (actual, actual * 0):
        assert_same_values(shared_by_experts(same, same)[1], torch.eye(32))
