"""The CuTe DSL conversions and activation quantizers against the reference. Only a GPU can run them."""

import copy

import pytest
import torch

import fusequant as fq
from fusequant.doctor.conversions import PROBES, conversion
from fusequant.kernels.reference.activations import unswizzled
from fusequant.kernels.reference.casts import dequantize
from tests.support import activations, assert_same_bytes, assert_same_values, both, with_non_finite

pytestmark = pytest.mark.gpu
FORMATS = ("nvfp4", "mxfp4", "mxfp8", fq.Format("e4m3", (1, 128), "pow2"))
LAYOUTS = pytest.mark.parametrize("swizzled", [False, True], ids=["linear", "swizzled"])


def on_both(device, module, *inputs):
    return both(device, lambda x, *rest: copy.deepcopy(module).to(x.device)(x, *rest), *inputs)


def assert_same_cast(actual, expected):
    assert_same_bytes(actual.data, expected.data)
    (assert_same_values if expected.sf.dtype == torch.float32 else assert_same_bytes)(actual.sf, expected.sf)
    if expected.tensor_scale is not None:
        assert_same_values(actual.tensor_scale, expected.tensor_scale)


def sparse_extremes(rows, width):
    sizes = 2.0 ** torch.randint(-133, 127, (rows, width)).float() * torch.empty(rows, width).uniform_(-2, 2)
    return sizes.where(
        torch.rand(rows, width) < 2 ** -torch.arange(rows)[:, None].remainder(11).float(), 0.0
    ).bfloat16()


def ties(rows, width, format):
    """Every value but a block's first is halfway between two codes, and every scale is a power of two."""
    is_fp4 = format in ("nvfp4", "mxfp4")
    codes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) if is_fp4 else torch.arange(127, dtype=torch.uint8)
    codes = codes if is_fp4 else codes.view(torch.float8_e4m3fn).float()
    x = ((codes[1:] + codes[:-1]) / 2)[torch.randint(len(codes) - 1, (rows, width))] * torch.randn(rows, width).sign()
    x[:, ::16] = codes[-1]
    if format == "nvfp4":
        x[:, :16] = 2688
    return (x * 2.0 ** torch.randint(-8, 8, (rows, 1))).bfloat16()


@pytest.mark.parametrize(("verb", "kind"), PROBES)
def test_a_conversion_on_every_input(gpu, verb, kind):
    assert conversion(str(gpu), verb, kind) == "equal"


@LAYOUTS
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_cast_gives_the_reference_s_bytes(gpu, format, swizzled):
    module, shape = fq.nn.FP4Prologue(format, swizzled=swizzled), (131, 7168)
    x = activations(*shape)
    for inputs in (
        x,
        torch.zeros_like(x),
        -x * 0,
        sparse_extremes(*shape),
        ties(*shape, format),
        with_non_finite(x),
        x[:0],
    ):
        assert_same_cast(*on_both(gpu, module, inputs))


@pytest.mark.parametrize(
    ("format", "swizzled", "dtype"),
    [("nvfp4", True, torch.bfloat16), ("mxfp4", False, torch.float16), ("mxfp8", True, torch.float32)],
)
def test_any_shape_and_placement(gpu, format, swizzled, dtype):
    module = fq.nn.FP4Prologue(format, swizzled=swizzled)
    for rows, width in [(1, 1), (3, 77), (130, 48), (2, 10944), (2, 40000)]:
        assert_same_cast(*on_both(gpu, module, activations(rows, width, dtype)))
    wide = activations(6, 400, dtype)
    for x in (wide[:, 1:257], wide[:, 16:272], wide.T, wide.view(2, 3, 400)):
        assert_same_cast(*on_both(gpu, module, x))


def test_a_given_tensor_scale_saturates_and_flushes(gpu):
    assert_same_cast(*on_both(gpu, fq.nn.FP4Prologue(tensor_scale=1e-3), with_non_finite(activations(70, 1408))))


@pytest.mark.parametrize(
    ("format", "swizzled", "width"), [("nvfp4", True, 7168), ("mxfp4", False, 333), ("mxfp8", True, 1408)]
)
class TestFused:
    def test_after_rms_norm(self, gpu, format, swizzled, width):
        module = fq.nn.FP4Prologue(format, "rms_norm", swizzled=swizzled, weight=torch.randn(width).bfloat16())
        x = activations(131, width)
        for inputs in (x, x * 0, sparse_extremes(131, width), ties(131, width, format), activations(2050, width)):
            assert_same_cast(*on_both(gpu, module, inputs))

    def test_after_swiglu(self, gpu, format, swizzled, width):
        """The exponential is approximate, so a rare value lands on the neighbouring code."""
        module = fq.nn.FP4Prologue(format, "swiglu", swizzled=swizzled, clamp=7.0)
        actual, expected = on_both(gpu, module, (torch.randn(131, 2 * width) * 4).bfloat16())
        assert (actual.data.view(torch.uint8) != expected.data.view(torch.uint8)).float().mean() < 1e-3
        values, wanted = (dequantize(unswizzled(result)) for result in (actual, expected))
        assert (values - wanted).norm() < 5e-3 * wanted.norm()
        # Where the gate is large the sigmoid is exactly 1, and nothing is approximate.
        module.clamp = None
        for up in (activations(131, width), torch.zeros(131, width).bfloat16(), ties(131, width, format)):
            assert_same_cast(*on_both(gpu, module, torch.cat([torch.full_like(up, 64), up], 1)))


@pytest.mark.parametrize("ends", [[0, 1, 128, 257, 257, 300], [300], [5, 2, 999, -1], [0, 0]])
def test_scales_are_padded_expert_by_expert(gpu, ends, monkeypatch):
    monkeypatch.setattr("fusequant.kernels.ops.checks.is_capturing", lambda _: True)  # so that any ends get through
    inputs = activations(300, 1408), torch.tensor(ends, dtype=torch.int32)
    assert_same_cast(*on_both(gpu, fq.nn.FP4Prologue(swizzled=True), *inputs))


def test_more_than_2_to_the_31_values():
    module, x = fq.nn.FP4Prologue(swizzled=True), torch.empty(2400 * 128, 7168, dtype=torch.bfloat16, device="cuda")
    whole = module(x.normal_())
    with fq.set_backend("reference"):
        expected = module(x[-128:])
    assert_same_bytes((whole.data[-128:], whole.sf[-128:]), expected)
