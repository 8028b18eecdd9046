"""A repeated call skips the operator's Python, and must give what the first would."""

import copy

import pytest
import torch

import fusequant as fq
from fusequant import ops
from fusequant.bench.operator_cases import CASES
from fusequant.kernels import replay
from tests.kernels.test_layer_kernels import routes, small_experts
from tests.support import activations, assert_same_bytes, moved, poisoned


@pytest.fixture
def place(kernel_device):
    with fq.set_backend("hopper"), poisoned():
        yield kernel_device


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_repeat_on_other_data_equals_a_first_call(place, case, monkeypatch):
    with fq.set_backend("reference"):
        first, second = (case.inputs(torch.randn(5, 256).bfloat16()) for _ in range(2))
    expected = case.call(ops, *moved(second, place))
    replay.forget()
    earlier = case.call(ops, *moved(first, place))
    kept = moved(earlier, place)
    monkeypatch.setattr("fusequant.kernels.ops.checks.tensor", lambda *_, **__: pytest.fail("not replayed"))
    actual = case.call(ops, *moved(second, place))
    assert_same_bytes(actual, expected)
    assert_same_bytes(earlier, kept)
    assert (type(actual), getattr(actual, "format", None)) == (type(expected), getattr(expected, "format", None))


def test_anything_that_picks_the_kernel_is_part_of_the_key(place):
    wide = activations(5, 288).to(place)
    for x in (wide[:, :256], wide[:, 1:257], wide[:, :256].contiguous(), wide[:4, :256], wide[:, :256].half()) * 2:
        actual = ops.per_token_cast(x, "e4m3", 128, use_tma_aligned_col_major_sf=True)
        assert not actual.sf.as_strided((actual.sf.stride(1) - len(x), 2), actual.sf.stride(), len(x)).any()
        torch.testing.assert_close(actual.sf[:, 0], x[:, :128].abs().amax(1).float().clamp(min=1e-4) / 448)
    ops.set_amax_clamp_for_quant("e4m3", clamp_min_value=448e3)
    assert ops.per_token_cast(x, "e4m3", 128, use_tma_aligned_col_major_sf=True).sf.unique().item() == 1e3


def test_side_effects_happen_every_time(place):
    x, counts = torch.randn(5, 256, device=place), torch.zeros(4, dtype=torch.int64, device=place)
    draws = [ops.per_token_cast(x, "e2m1", 32, stochastic_cast=True).data for _ in range(3)]
    assert not torch.equal(draws[1], draws[2])
    x, out = x.bfloat16(), None
    for call in range(1, 4):
        ops.swiglu_forward(x, "bf16", clamp_value=1.0, clamped_count=counts)
        assert counts[3] == call * 5 * 128
        assert ops.swiglu_forward(x.clone().requires_grad_(), "bf16").grad_fn is not None
        version = x._version
        ops.per_token_cast_and_cast_back(x, "e4m3", 128)
        assert x._version > version
        result = ops.per_token_cast(x, "e4m3", 128, out=out)
        assert out is None or (result.data is out.data and result.sf is out.sf)
        out = result


def test_a_repeat_still_refuses_to_lose_values(place):
    data, sf = torch.ones(2, 64, dtype=torch.int8, device=place), torch.ones(2, 4, device=place)
    ops.per_block_cast_lossless((data, sf), "e4m3", (1, 32), (128, 128), round_sf=True)
    sf[1, 1] = 2.0**-12
    with pytest.raises(fq.FuseQuantError, match="11 apart"):
        ops.per_block_cast_lossless((data, sf), "e4m3", (1, 32), (128, 128), round_sf=True)


def test_arguments_that_were_one_tensor_may_later_be_two(place):
    x, other, weight = (torch.randn(shape, device=place).bfloat16() for shape in ((5, 256), (5, 256), (256,)))
    for residual in (x, other):
        assert torch.equal(ops.rms_norm_and_per_token_cast(x, weight, 1e-6, "e4m3", 32, residual)[1], x + residual)


def layer_and_inputs(kind):
    x = torch.randn(1, 5, 272).bfloat16()
    if kind == "experts":
        return small_experts(), (x, *routes(5, 3))
    gate, up, down = (torch.nn.Linear(*sizes, dtype=x.dtype) for sizes in ((272, 144), (272, 144), (144, 272)))
    return fq.nn.QuantMLP.from_linears(gate, up, down) if kind == "mlp" else fq.nn.QuantLinear.from_linear(gate), (x,)


@pytest.mark.parametrize("kind", ["linear", "mlp", "experts"])
def test_a_repeat_in_another_layer_equals_a_first_call(place, kind, monkeypatch):
    with fq.set_backend("reference"):
        (first, first_inputs), (second, inputs) = (layer_and_inputs(kind) for _ in range(2))
    expected = second.to(place)(*moved(inputs, place))
    replay.forget()
    first.to(place)(*moved(first_inputs, place))
    monkeypatch.setattr("fusequant.kernels.cuda.gemm.engines.fp8.launch", lambda *_: pytest.fail("not replayed"))
    assert_same_bytes(second(*moved(inputs, place)), expected)


def test_work_outside_the_launches_is_never_skipped(place):
    with fq.set_backend("reference"):
        layer, (x,) = layer_and_inputs("linear")
    cases = [(layer, x.mT.contiguous().mT), (copy.deepcopy(layer).float(), x)]  # a copy of x, and a cast of the bias
    if place.type == "cuda":
        wide = fq.nn.QuantLinear.from_linear(torch.nn.Linear(512, 4096, bias=False, device=place))
        cases.append((wide, torch.randn(1024, 512).bfloat16()))  # cuBLAS
    for module, values in cases:
        module.to(place)(moved(values, place))
        repeated = module(moved(-values, place))
        replay.forget()
        assert_same_bytes(repeated, module(moved(-values, place)))
