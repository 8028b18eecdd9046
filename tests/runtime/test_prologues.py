import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusequant as fq
from fusequant.kernels.cuda.moe import routes
from fusequant.kernels.formats import MXFP4, MXFP8, NVFP4
from fusequant.kernels.plans import spec_of
from fusequant.kernels.reference.casts import dequantize, quantize
from tests.kernels.host_model.stand_ins import swizzled_offsets
from tests.support import activations, assert_same_bytes, poisoned, relative_error

FORMATS = {"nvfp4": NVFP4, "mxfp4": MXFP4, "mxfp8": MXFP8}


@pytest.mark.parametrize("name", FORMATS)
def test_it_is_the_recipe_s_cast_after_the_stock_step(name):
    x, norm = activations(6, 200).view(2, 3, 200), nn.RMSNorm(200, 1e-6, dtype=torch.bfloat16)
    norm.weight.data.normal_()
    assert_same_bytes(fq.nn.FP4Prologue(name)(x), quantize(x, FORMATS[name]))
    gate, up = x.float().chunk(2, -1)
    for module, values in [
        (fq.nn.FP4Prologue(name, "swiglu", clamp=0.5), F.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)),
        (
            fq.nn.FP4Prologue(name, "rms_norm", weight=norm.weight),
            F.rms_norm(x.float(), (200,), None, 1e-6).bfloat16() * norm.weight.data,
        ),
    ]:
        assert relative_error(dequantize(copy.deepcopy(module)(x)), dequantize(quantize(values, FORMATS[name]))) < 1e-3


def test_a_given_tensor_scale_serves_every_row():
    x = activations(5, 64)
    cast = fq.nn.FP4Prologue(tensor_scale=0.25)(x)
    assert cast.tensor_scale.tolist() == [[0.25]] * 5
    assert_same_bytes(cast, quantize(x, NVFP4, torch.tensor(0.25)))


@pytest.mark.parametrize(
    ("ends", "starts"),
    [(None, {0: 0}), ([0, 1, 130, 130, 200], {0: 0, 1: 128, 130: 384, 200: 512}), ([999, 3], {0: 0})],
)
def test_swizzled_scales_lie_where_the_docs_say_and_padding_is_zero(ends, starts, monkeypatch):
    monkeypatch.setattr("fusequant.kernels.ops.checks.is_capturing", lambda _: True)  # so that any ends get through
    x, scale_rows = activations(260, 80), torch.zeros(260, dtype=torch.long)
    for first, start in starts.items():
        scale_rows[first:] = start + torch.arange(260 - first)
    with poisoned():
        cast = fq.nn.FP4Prologue(swizzled=True)(x, ends and torch.tensor(ends, dtype=torch.int32))
    expected = torch.zeros(cast.sf.numel(), dtype=torch.uint8)
    expected[swizzled_offsets(scale_rows, 5)] = quantize(x, NVFP4).sf.view(torch.uint8)
    assert cast.swizzled and cast.sf.shape[1] == 8 and torch.equal(cast.sf.view(torch.uint8).flatten(), expected)


def test_sorted_rows_are_cut_into_tiles(kernel_device):
    ends = torch.tensor([0, 1, 130, 7, 200], dtype=torch.int32, device=kernel_device)
    tiles = routes.plan_tiles(spec_of(ends), 260, 128)(ends).cpu()
    assert tiles[1 : 1 + tiles[0, 0]].tolist() == [[1, 0, 1], [2, 1, 128], [2, 129, 1], [4, 130, 70], [5, 200, 60]]


@pytest.mark.parametrize(("recipe", "swizzled"), [("nvfp4-a4", True), ("mxfp4", False)])
def test_a_prologue_and_a_linear_compile_as_one_graph(device, recipe, swizzled):
    torch.compiler.reset()
    linear = fq.nn.QuantLinear.from_linear(nn.Linear(416, 200, False), recipe)
    chain = nn.Sequential(fq.nn.FP4Prologue(linear.scheme, swizzled=swizzled), linear).to(device)
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((3, 2, 416), (4, 50, 416), (0, 2, 416)):
        x = torch.randn(shape, device=device).bfloat16()
        assert torch.equal(compiled(x), chain(x))


def test_a_swiglu_cast_feeds_an_fp8_linear(kernel_device):
    linear, x = fq.nn.QuantLinear.from_linear(nn.Linear(144, 200, False)), torch.randn(5, 288).bfloat16()
    cast = fq.nn.SwiGLUCast()(x)
    expected = dequantize(cast) @ linear.weight.dequantize().T
    assert linear(cast, dtype=torch.float32).dtype == torch.float32
    with fq.set_backend("hopper"):
        actual = linear.to(kernel_device)(fq.nn.SwiGLUCast()(x.to(kernel_device)))
    assert relative_error(actual, expected) < 3e-3


X, ENDS = torch.randn(4, 64), torch.tensor([4], dtype=torch.int32)


def feed(cast, width=64, recipe="nvfp4-a4", **options):
    return fq.nn.QuantLinear(width, 8, False, recipe)(cast, **options)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("format must be one of", lambda: fq.nn.FP4Prologue("fp8")),
        ("FP32 scales", lambda: fq.nn.FP4Prologue(fq.Format("e2m1", (1, 32)))),
        ("fused must be", lambda: fq.nn.FP4Prologue("nvfp4", "gelu")),
        ("clamp goes with", lambda: fq.nn.FP4Prologue(clamp=1.0)),
        ("needs the norm's weight", lambda: fq.nn.FP4Prologue("nvfp4", "rms_norm")),
        ("tensor_scale goes with NVFP4", lambda: fq.nn.FP4Prologue("mxfp4", tensor_scale=1.0)),
        *(("tensor_scale must be", lambda s=s: fq.nn.FP4Prologue(tensor_scale=s)) for s in (0, math.nan, 1e39)),
        ("weight must have shape", lambda: fq.nn.FP4Prologue("nvfp4", "rms_norm", weight=torch.ones(3))(X)),
        ("x must have dtype", lambda: fq.nn.FP4Prologue()(X.long())),
        ("at least one value", lambda: fq.nn.FP4Prologue()(X[:, :0])),
        ("gate half", lambda: fq.nn.FP4Prologue("nvfp4", "swiglu")(X[:, :63])),
        ("needs swizzled=True", lambda: fq.nn.FP4Prologue()(X, ENDS)),
        ("expert_ends must have dtype", lambda: fq.nn.FP4Prologue(swizzled=True)(X, ENDS.long())),
        ("layer's own scheme", lambda: feed(fq.nn.FP4Prologue("mxfp4")(X), recipe="mxfp4")),
        ("x.data must have shape", lambda: feed(fq.nn.FP4Prologue()(X), 32)),
        ("for QuantExperts", lambda: feed(fq.nn.FP4Prologue(swizzled=True)(X, ENDS - 2))),
        # Here the scales have the shape that they would have without ends.
        ("for QuantExperts", lambda: feed(fq.nn.FP4Prologue(swizzled=True)(torch.ones(129, 64), ENDS - 3))),
        ("dtype goes with quantized input", lambda: feed(X, dtype=torch.float16)),
    ],
)
def test_a_mistake_is_named(message, call):
    with pytest.raises(fq.FuseQuantError, match=message):
        call()
