"""A repeated call finds its launch plan, and must give what a first call would."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusequant as fq
from fusequant import ops
from fusequant.bench.operator_cases import CASES
from fusequant.kernels import plans, settings
from fusequant.kernels.cuda.jit import compiler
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
    plans.clear()
    earlier = case.call(ops, *moved(first, place))
    kept = moved(earlier, place)
    monkeypatch.setattr("fusequant.kernels.ops.checks.tensor", lambda *_, **__: pytest.fail("planned again"))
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
    plans.clear()
    first.to(place)(*moved(first_inputs, place))
    monkeypatch.setattr("fusequant.kernels.cuda.jit.compiler.kernel", lambda *_: pytest.fail("planned again"))
    assert_same_bytes(second(*moved(inputs, place)), expected)


def test_work_outside_the_launches_is_never_skipped(place):
    with fq.set_backend("reference"):
        layer, (x,) = layer_and_inputs("linear")
    cases = [(layer, x.mT.contiguous().mT), (copy.deepcopy(layer).float(), x)]  # a copy of x, and a cast of the bias
    for module, values in cases:
        module.to(place)(moved(values, place))
        repeated = module(moved(-values, place))
        plans.clear()
        assert_same_bytes(repeated, module(moved(-values, place)))


def test_swizzled_scales_are_refused_after_linear_ones_of_their_shape(place):
    with fq.set_backend("reference"):
        x = activations(128, 256)
        linear, swizzled = (moved(fq.nn.FP4Prologue("mxfp8", swizzled=flag)(x), place) for flag in (False, True))
    assert linear.sf.shape == swizzled.sf.shape and linear.sf.dtype == swizzled.sf.dtype
    ops.cast_back(linear, "fp32", (1, 32))
    with pytest.raises(fq.FuseQuantError, match="swizzled"):
        ops.cast_back(swizzled, "fp32", (1, 32))


@pytest.mark.parametrize(
    ("good", "bad"),
    [((32, 128), (32, 128.0)), ([32, 128], {32: 0, 128: 0}), ((32, 128), torch.tensor([32, 128]))],
    ids=str,
)
def test_an_argument_that_is_refused_is_refused_after_one_like_it(good, bad):
    x = activations(32, 128)
    ops.per_block_cast(x, "e4m3", good)
    with pytest.raises(fq.FuseQuantError, match="block_size"):
        ops.per_block_cast(x, "e4m3", bad)
    with pytest.raises(fq.FuseQuantError, match="not a tensor"):
        ops.per_block_cast(x, "e4m3", good, round_sf=torch.tensor(False))


def test_the_number_of_cores_reaches_a_layer_that_has_run(place, monkeypatch):
    with fq.set_backend("reference"):
        layer = fq.nn.QuantLinear.from_linear(torch.nn.Linear(128, 512, False))
    layer, x, blocks, bind = layer.to(place), activations(16, 128).to(place), [], compiler.kernel

    def watched(kernel_id, device):
        kernel = bind(kernel_id, device)
        return (lambda *what: blocks.append(what[-1]) or kernel(*what)) if "fp8_gemm" in kernel_id[0] else kernel

    monkeypatch.setattr(compiler, "kernel", watched)
    first = layer(x)
    ops.set_num_ai_cores(1)
    assert_same_bytes(layer(x), first)
    ops.reset_runtime_config()
    layer(x)
    assert blocks == [8, 2, 8]


def test_a_listing_neither_uses_plans_nor_leaves_its_own(place):
    x = activations(5, 256).to(place)
    for _ in range(2):
        with compiler.listing() as kernel_ids:
            unwritten = ops.per_token_cast(x, "e4m3", 128)
        assert len(kernel_ids) == 1 and not unwritten.data.view(torch.uint8).any()
        torch.testing.assert_close(
            ops.per_token_cast(x, "e4m3", 128).sf[:, 0] * 448, x[:, :128].abs().amax(1).float().clamp(min=1e-4)
        )


def test_a_plan_is_not_kept_if_a_setting_changed_while_it_was_built():
    def planner():
        changer = threading.Thread(target=ops.set_token_alignment, args=(next(alignments),))
        changer.start(), changer.join()
        return settings.get_token_alignment()

    alignments = iter((64, 128))
    assert plans.cached(planner) == 64
    ops.set_token_alignment(128)
    assert plans.cached(planner) == 128


def test_threads_get_what_they_would_alone(kernel_device, monkeypatch):
    """With room for few plans, so that they are built and dropped all the time."""
    inputs = [activations(rows, 256) for rows in (1, 2, 3, 4)]
    expected = [ops.per_token_cast(x, "e4m3", 128) for x in inputs]

    monkeypatch.setattr(plans, "_MOST_PLANS", 2)
    with fq.set_backend("hopper"), ThreadPoolExecutor(4) as pool:
        inputs = moved(inputs, kernel_device)
        ops.per_token_cast(inputs[0], "e4m3", 128)
        results = list(pool.map(lambda x: ops.per_token_cast(x, "e4m3", 128), inputs * 20))
    assert_same_bytes(moved(results, "cpu"), expected * 20)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["linear", "mlp", "experts"])
def test_a_plan_can_be_built_inside_a_capture_and_used_after_it(gpu, kind):
    layer, inputs = layer_and_inputs(kind)
    layer, inputs, graph = layer.to(gpu), moved(inputs, gpu), torch.cuda.CUDAGraph()
    expected = layer(*inputs)
    plans.clear()
    with torch.cuda.graph(graph):
        captured = layer(*inputs)
    graph.replay()
    assert_same_bytes((captured, layer(*inputs)), (expected, expected))


ENDS_TAKERS = {
    "swiglu_forward": lambda x, ends: ops.swiglu_forward(x, "bf16", ends),
    "swiglu_and_cast": lambda x, ends: ops.swiglu_forward_and_per_token_cast(x, "e4m3", 128, ends),
    "swiglu_backward": lambda x, ends: ops.swiglu_backward(x, x[:, :128], "bf16", ends),
    "prologue": lambda x, ends: fq.nn.FP4Prologue(swizzled=True)(x, ends),
}
BAD_ENDS = [([4, 2, 8], "never fall"), ([-1, 4, 8], "never fall"), ([4, 8, 300], "within the 8 rows")]


@pytest.mark.parametrize("name", ENDS_TAKERS)
def test_ends_that_fall_or_pass_the_last_row_are_refused_at_every_call(device, name):
    x = activations(8, 256).to(device)
    ENDS_TAKERS[name](x, torch.tensor([0, 4, 8], dtype=torch.int32, device=device))
    for ends, reason in BAD_ENDS:
        with pytest.raises(fq.FuseQuantError, match=f"expert.*{reason}"):
            ENDS_TAKERS[name](x, torch.tensor(ends, dtype=torch.int32, device=device))


def test_an_expert_without_rows_may_end_on_the_padding_after_the_last_row():
    x, ends = activations(8, 256), torch.tensor([8, 128], dtype=torch.int32)
    assert torch.equal(ops.swiglu_forward(x, "bf16", ends), ops.swiglu_forward(x, "bf16"))


def test_under_capture_any_ends_give_each_row_its_value_or_zeros(place, monkeypatch):
    monkeypatch.setattr("fusequant.kernels.ops.checks.is_capturing", lambda _: True)
    x = torch.randn(8, 256, device=place).bfloat16()
    whole = ops.swiglu_forward(x, "bf16")
    for ends in ([4, 2, 8], [-(2**31), 2**31 - 1, -1], [2**31 - 1, 0, 5]):
        for backend in ("hopper", "reference"):
            with fq.set_backend(backend):
                out = ops.swiglu_forward(x, "bf16", torch.tensor(ends, dtype=torch.int32, device=place))
            assert (torch.isclose(out, whole, 2**-7, 0).all(1) | (out == 0).all(1)).all()
