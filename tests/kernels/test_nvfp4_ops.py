"""The casts to NVFP4 under one tensor scale."""

import copy
import math

import pytest
import torch
from torch import nn
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

import fusequant as fq
from fusequant import ops
from fusequant.kernels.formats import LEAST_TENSOR_SCALE, NVFP4
from fusequant.kernels.reference.casts import quantize
from tests.kernels.host_model.stand_ins import swizzled_offsets
from tests.runtime.test_dequantize import pickled
from tests.support import DTYPES, activations, assert_same_bytes, poisoned, relative_error, with_non_finite

CASTS = (ops.nvfp4_cast, ops.swiglu_forward_and_nvfp4_cast)


def test_the_default_gives_torchao_s_bytes():
    x = torch.randn(40, 256).bfloat16()
    data, sf, scale = ops.nvfp4_cast(x)
    assert_same_bytes(scale, (x.abs().max().double() / 2688).float())
    assert_same_bytes((sf, data.view(torch.uint8)), nvfp4_quantize(x, 16, scale))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("given", [None, 0.01, torch.tensor([0.01])], ids=["own", "number", "tensor"])
def test_ragged_strided_and_non_finite_input(kernel_device, dtype, given):
    """On the host model this checks what the quantizer is passed, since a stand-in runs for it."""
    x = with_non_finite(activations(131, 210, dtype))
    largest = x[:, :202][x[:, :202].isfinite()].abs().max()
    scale = (largest.double() / 2688).float() if given is None else torch.tensor(0.01)
    expected = quantize(x[:, :202], NVFP4, scale)
    swizzled = torch.zeros(256 * 16, dtype=torch.uint8)
    swizzled[swizzled_offsets(range(131), 13)] = expected.sf.view(torch.uint8)
    for backend, place in (("reference", "cpu"), ("hopper", kernel_device)):
        arguments = x.to(place)[:, :202], given.to(place) if isinstance(given, torch.Tensor) else given
        for swizzle, sf in ((False, expected.sf), (True, swizzled.view(256, 16).view(expected.sf.dtype))):
            with fq.set_backend(backend), poisoned():
                actual = ops.nvfp4_cast(*arguments, swizzle)
            assert_same_bytes([part.cpu() for part in actual], (expected.data, sf, scale))
            assert actual.dequantize().isnan().sum() == expected.sf.float().isnan().sum() * 16 > 0


@pytest.mark.parametrize("given", [None, 0.002, torch.tensor(0.002)], ids=["own", "number", "tensor"])
def test_the_fused_cast_is_the_cast_of_swiglu(device, given):
    x, given = activations(37, 404).to(device), given.to(device) if isinstance(given, torch.Tensor) else given
    with poisoned():
        actual = ops.swiglu_forward_and_nvfp4_cast(x, given, True, clamp_value=3.0)
    expected = ops.nvfp4_cast(ops.swiglu_forward(x, "fp32", clamp_value=3.0), given, True)
    if device.type == "cpu":
        assert_same_bytes(actual, expected)
    else:  # two kernels' exponentials may differ in the last place, and so a few codes by a step
        assert (actual.data != expected.data).float().mean() < 2e-3
        assert relative_error(actual.dequantize(), expected.dequantize()) < 0.01


@pytest.mark.parametrize("cast", CASTS)
def test_zeros_and_no_rows_give_a_scale_that_can_be_passed_back(device, cast):
    for rows in (3, 0):
        x = torch.zeros(rows, 64, device=device)
        result = cast(x)
        assert result[2].item() == LEAST_TENSOR_SCALE and not result.dequantize().any() and len(result.data) == rows
        assert_same_bytes(cast(x, result[2]), result)
        assert cast(x, 0.5, True)[2].item() == 0.5


@pytest.mark.parametrize(("cast", "given"), [(CASTS[0], 0.01), (CASTS[0], torch.tensor(0.01)), (CASTS[1], None)])
def test_it_compiles_whole_for_any_row_count(device, cast, given):
    torch.compiler.reset()
    given = given.to(device) if isinstance(given, torch.Tensor) else given
    compiled = torch.compile(lambda x: cast(x, given, True), fullgraph=True, backend="aot_eager")
    for rows in (5, 131, 260):
        x = activations(rows, 128).to(device)
        actual, expected = compiled(x), cast(x, given, True)
        assert_same_bytes((*actual, actual.dequantize()), (*expected, expected.dequantize()))


@pytest.mark.gpu
@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("with_scale", [False, True])
def test_a_graph_reads_the_scale_at_each_replay(gpu, cast, with_scale):
    held, fresh = ([activations(131, 256).to(gpu), torch.rand((), device=gpu)][: 1 + with_scale] for _ in range(2))
    expected, graph = cast(*fresh), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = cast(*held)
    for old, new in zip(held, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    assert_same_bytes(actual, expected)


def test_under_capture_a_bad_scale_is_held_in_range(monkeypatch):
    monkeypatch.setattr("fusequant.kernels.ops.nvfp4.is_capturing", lambda _: True)
    scales = [ops.nvfp4_cast(torch.ones(2, 16), torch.tensor(bad))[2].item() for bad in (-1.0, math.nan, math.inf)]
    assert scales == [LEAST_TENSOR_SCALE, LEAST_TENSOR_SCALE, torch.finfo(torch.float32).max]


def test_the_result_is_copied_pickled_and_fed_to_a_layer():
    result = ops.nvfp4_cast(nn.Parameter(torch.randn(5, 64)), swizzle=True)
    linear = fq.nn.QuantLinear.from_linear(nn.Linear(64, 8, False), "nvfp4-a4")
    for same in (result, copy.deepcopy(result), pickled(result)):
        assert_same_bytes(same, result)
        assert (
            relative_error(linear(same, dtype=torch.float32), same.dequantize() @ linear.weight.dequantize().T) < 1e-6
        )


X = torch.ones(4, 64)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("x must have dtype", lambda: ops.nvfp4_cast(X.double())),
        ("x must be a tensor", lambda: ops.swiglu_forward_and_nvfp4_cast(None)),
        ("x must be a matrix", lambda: ops.nvfp4_cast(X[0])),
        ("multiple of 2", lambda: ops.nvfp4_cast(X[:, 1:])),
        ("multiple of 4", lambda: ops.swiglu_forward_and_nvfp4_cast(X[:, 2:])),
        ("clamp_value", lambda: ops.swiglu_forward_and_nvfp4_cast(X, 1.0, clamp_value=-1)),
        ("swizzle", lambda: ops.nvfp4_cast(X, None, "no")),
        ("tensor_scale must have dtype", lambda: ops.nvfp4_cast(X, torch.tensor(1))),
        ("tensor_scale must hold one value", lambda: ops.nvfp4_cast(X, X[:, :1])),
        ("tensor_scale must be on", lambda: ops.nvfp4_cast(X, torch.ones((), device="meta"))),
        *(
            ("tensor_scale must be", lambda scale=scale: ops.nvfp4_cast(X, scale))
            for bad in (0.0, -1.0, math.nan, math.inf)
            for scale in (bad, torch.tensor(bad))
        ),
    ],
)
def test_a_mistake_is_named(message, call):
    with pytest.raises(fq.FuseQuantError, match=message):
        call()
