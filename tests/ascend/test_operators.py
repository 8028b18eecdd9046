"""Each operator's generated source, on the host model, against the reference."""

import itertools
import math

import pytest
import torch

import fusequant as fq
from fusequant import ops
from fusequant.kernels.ascend.specs import Cast, Source
from fusequant.kernels.reference.activations import unswizzled
from fusequant.kernels.reference.casts import dequantize
from tests.ascend import host_model
from tests.support import (
    DTYPES,
    SCALE_FLAGS,
    activations,
    assert_same_bytes,
    assert_same_values,
    moved,
    poisoned,
    with_non_finite,
)

LAYOUTS = [flags | {"use_tma_aligned_col_major_sf": by} for flags in SCALE_FLAGS.values() for by in (False, True)]
ELEMENTS = ("e4m3", "e2m1")
# Tails on both sides with several tiles a core, whole tiles, and less than a register.
SIZES = ((83, 1122), (32, 512), (1, 2))
# The hidden, dense and expert widths of DeepSeek's V2-Lite, V3 and V4.
REAL_WIDTHS = (1408, 2048, 3072, 4096, 7168, 10944, 18432)


def both(function, *args, **kwargs):
    results = []
    for backend in ("ascend", "reference"):
        with fq.set_backend(backend), poisoned():
            results.append(function(*moved(args, "cpu"), **{name: moved(v, "cpu") for name, v in kwargs.items()}))
    return results


def same_bytes(function, *args, **kwargs):
    actual, expected = both(function, *args, **kwargs)
    assert_same_bytes(actual, expected)
    return actual


def by_reference(function, *args, **kwargs):
    with fq.set_backend("reference"):
        return function(*args, **kwargs)


def extremes(dtype=torch.bfloat16):
    """Rows from the subnormals to the largest values."""
    info = torch.finfo(dtype)
    sizes = torch.logspace(math.log2(info.tiny) - 6, math.log2(info.max), 96, 2, dtype=torch.float64)
    return ((torch.rand(96, 256) * 2 - 1) * sizes[:, None]).to(dtype)


def close_codes(actual, expected):
    """The exponential is approximate, so a few codes may be the reference's neighbours."""
    assert (actual.data.view(torch.uint8) != expected.data.view(torch.uint8)).float().mean() < 2e-3
    actual, expected = (dequantize(unswizzled(cast)) for cast in (actual, expected))
    assert actual.isnan().equal(expected.isnan())
    error = (actual - expected).nan_to_num().norm(dim=1)
    assert (error <= 0.02 * expected.nan_to_num().norm(dim=1)).all()


@pytest.mark.parametrize("fmt", ELEMENTS)
@pytest.mark.parametrize("group", [16, 32, 64, 128, "row"])
@pytest.mark.matrix
def test_per_token_cast_in_every_layout(fmt, group):
    for (rows, width), layout in itertools.product(SIZES, LAYOUTS):
        x = with_non_finite(activations(rows, width)) if rows > 1 else activations(rows, width)
        _, sf = same_bytes(ops.per_token_cast, x, fmt, width if group == "row" else group, **layout)
        assert sf.dtype == (torch.int16 if "use_packed_ue8m0" in layout else torch.float32)
        assert (sf.T if layout["use_tma_aligned_col_major_sf"] else sf).is_contiguous()


@pytest.mark.parametrize(("dtype", "fmt"), [*((dtype, "e4m3") for dtype in DTYPES), (torch.bfloat16, "e2m1")], ids=str)
def test_casts_hold_over_the_whole_range_of_a_dtype(dtype, fmt):
    for flags in SCALE_FLAGS.values():
        same_bytes(ops.per_token_cast, extremes(dtype), fmt, 32, **flags)


@pytest.mark.parametrize("fmt", ELEMENTS)
def test_every_tie_and_its_neighbours_round_as_the_reference_does(fmt):
    ties = torch.arange(1 << 16, dtype=torch.int32) << 16
    x = torch.stack([ties - 1, ties, ties + 1]).view(torch.float32).view(-1, 512)
    same_bytes(ops.per_token_cast_with_precomputed_sf, x, fmt, 128, torch.ones(len(x), 4))


def test_strided_and_misaligned_rows_and_nothing_outside_out_is_written():
    def cast_into(x, data, sf, **layout):
        by_columns = layout["use_tma_aligned_col_major_sf"]
        count = 9 if "use_packed_ue8m0" in layout else 17
        out = data[1:-1, 3:533], sf[1 : 1 + count, 2:21].T if by_columns else sf[1:20, 2 : 2 + count]
        ops.per_token_cast(x[:, 1:531], "e4m3", 32, out=out, **layout)
        return data, sf

    for layout in LAYOUTS:
        sf = torch.full((23, 23), 77, dtype=torch.int16 if "use_packed_ue8m0" in layout else torch.float32)
        same_bytes(cast_into, activations(19, 601), torch.ones(21, 540).to(torch.float8_e4m3fn), sf, **layout)
    same_bytes(ops.per_token_cast, activations(1, 64).expand(5, 64), "e4m3", 32)


def test_no_rows_launch_nothing(monkeypatch):
    monkeypatch.setattr("fusequant.kernels.ascend.compiler.build", None)
    data, sf = same_bytes(ops.per_token_cast, torch.empty(0, 96), "e4m3", 32, **SCALE_FLAGS["e8m0"])
    assert (data.shape, sf.shape, sf.dtype) == ((0, 96), (0, 2), torch.int16)
    assert ops.swiglu_forward(torch.empty(0, 96), "bf16").shape == (0, 48)


@pytest.mark.parametrize("fmt", ELEMENTS)
def test_stochastic_cast(fmt):
    def cast(x):
        torch.manual_seed(5)
        return ops.per_token_cast(x, fmt, 32, stochastic_cast=True)

    x = with_non_finite(activations(35, 706))
    assert not same_bytes(cast, x).data.view(torch.uint8).equal(ops.per_token_cast(x, fmt, 32).data.view(torch.uint8))


@pytest.mark.parametrize("block", [(1, 32), (1, 128), (128, 128)], ids=str)
def test_scales_alone_and_codes_alone(block):
    alone, given = ops.per_block_cast_with_sf_only, ops.per_block_cast_with_precomputed_sf
    if block[0] == 1:
        alone, given, block = ops.per_token_cast_with_sf_only, ops.per_token_cast_with_precomputed_sf, block[1]
    x = with_non_finite(activations(140, 642)).float()
    for layout in LAYOUTS:
        sf = same_bytes(alone, x, "e4m3", block, **layout)
        same_bytes(given, x.flip(0), "e4m3", block, sf, **layout)


def test_given_scales_at_the_ends_of_their_range():
    exponents = torch.arange(256, dtype=torch.uint8)[:, None]
    x = torch.randn(256, 32) * 2 ** (exponents - 127.0).clamp(max=125)
    same_bytes(ops.per_token_cast_with_precomputed_sf, x, "e4m3", 32, exponents, **SCALE_FLAGS["e8m0"])
    odd = torch.tensor([0.0, -0.0, math.nan, math.inf, -3.0, 1e-38, 1e-45, 3e37])[:, None]
    same_bytes(ops.per_token_cast_with_precomputed_sf, torch.randn(8, 32) * odd, "e2m1", 32, odd)


@pytest.mark.parametrize(("dtype", "fmt"), [(torch.bfloat16, "e2m1"), (torch.float16, "e4m3")], ids=str)
def test_cast_and_cast_back(dtype, fmt):
    def in_place(x, *arguments):
        ops.per_token_cast_and_cast_back(x[:, 2:-2], fmt, *arguments)
        return x

    for x, group, round_sf in itertools.product(
        (activations(35, 646, dtype), extremes(dtype)), (16, 128), (False, True)
    ):
        assert_same_values(*both(in_place, with_non_finite(x), group, round_sf))


@pytest.mark.parametrize(("fmt", "height"), [("e4m3", 128), ("e4m3", 32), ("e2m1", 32)])
def test_per_block_cast(fmt, height):
    x = with_non_finite(activations(261, 330))
    for width, layout in itertools.product((32, 128), LAYOUTS):
        same_bytes(ops.per_block_cast, x, fmt, (height, width), **layout)


@pytest.mark.parametrize(("height", "quantized"), [(32, False), (128, True)])
def test_per_channel_cast(height, quantized):
    x = with_non_finite(activations(261, 330))
    for flags, layout in zip(SCALE_FLAGS.values(), LAYOUTS[1::2], strict=True):
        source = by_reference(ops.per_token_cast, x, "e4m3", 128, **layout) if quantized else x
        same_bytes(ops.per_channel_cast, source, "e4m3", height, num_per_channels=128 if quantized else None, **flags)


def test_casts_of_quantized_input():
    x = with_non_finite(activations(35, 706))
    for layout, target in zip(LAYOUTS, LAYOUTS[::-1], strict=True):
        same_bytes(ops.per_token_cast, by_reference(ops.per_token_cast, x, "e2m1", 32, **layout), "e4m3", 128, **target)
    same_bytes(ops.per_token_cast, by_reference(ops.per_block_cast, x, "e2m1", (32, 128)), "e4m3", 64)


@pytest.mark.parametrize("block", [(32, 32), (1, 128), (128, 128)], ids=str)
def test_lossless_cast(block):
    x = torch.randn(140, 684) * 2 ** torch.randint(-3, 4, (140, 1)).float()
    x[:, :128] *= 2.0**-122
    for layout, target in zip(LAYOUTS[2:], LAYOUTS[:1:-1], strict=True):
        source = by_reference(ops.per_token_cast, with_non_finite(x), "e2m1", 32, **layout)
        same_bytes(ops.per_block_cast_lossless, source, "e4m3", (1, 32), block, **target)
    mixed = by_reference(ops.per_token_cast, x, "e2m1", 32)
    with pytest.raises(fq.FuseQuantError, match="can't be kept exactly"):
        ops.per_block_cast_lossless(mixed, "e4m3", (1, 32), block, round_sf=True)


@pytest.mark.parametrize(("fmt", "result"), [("e4m3", "bf16"), ("e2m1", "fp32")])
@pytest.mark.matrix
def test_cast_back_reads_every_layout(fmt, result, monkeypatch):
    x, casts = with_non_finite(activations(140, 642)), []
    for packer in ("cpu", "npu"):  # int16 words, and CUDA's int32
        with monkeypatch.context() as patch:
            patch.setattr("fusequant.kernels.npu.DEVICE_TYPE", packer)
            for layout in LAYOUTS if packer == "cpu" else LAYOUTS[4:]:
                casts += [by_reference(ops.per_token_cast, x, fmt, group, **layout) for group in (16, 128, 642)]
                casts.append(by_reference(ops.per_block_cast, x, fmt, (128, 32), **layout))
            if fmt == "e4m3":
                casts += [by_reference(ops.per_channel_cast, x, fmt, 32, **flags) for flags in SCALE_FLAGS.values()]
    casts.append(by_reference(ops.per_token_cast, extremes(), fmt, 32, round_sf=True))
    for cast in casts:
        assert_same_values(*both(ops.cast_back, cast, result, cast.format.block))
    data, sf = casts[0]
    assert_same_values(*both(ops.per_token_cast_back, (data, sf.repeat_interleave(2, 1)[:, ::2]), result, 16))


def test_every_code_decodes_under_every_exponent():
    codes, exponents = (
        torch.arange(256, dtype=torch.uint8).repeat(256, 1),
        torch.arange(256, dtype=torch.uint8)[:, None],
    )
    assert_same_values(*both(ops.cast_back, (codes.view(torch.float8_e4m3fn), exponents), "bf16", (1, 256)))
    same_bytes(ops.unpack_from_e2m1fn_x2, codes.view(2, 128, 256)[:, :9, :251], torch.float16)


def test_blocks_that_no_kernel_reads_go_to_the_reference(caplog):
    cast = torch.ones(6, 96).to(torch.float8_e4m3fn), torch.rand(2, 2)
    assert ops.cast_back(cast, "fp32", (3, 48)).equal(cast[1].repeat_interleave(3, 0).repeat_interleave(48, 1))
    assert "blocks of (3, 48)" in caplog.text
    with fq.set_backend("ascend"), pytest.raises(fq.FuseQuantError, match=r"blocks of \(3, 48\)"):
        ops.cast_back(cast, "fp32", (3, 48))


def routed(rows):
    """Three experts, one of them empty, with NaN in the padding after each."""
    ops.set_token_alignment(8)
    x, ends = (torch.randn(rows, 2 * 578) * 3).bfloat16(), torch.tensor([5, 8, 30], dtype=torch.int32)
    x[5:8] = x[30:] = math.nan
    x[0, :4] = torch.tensor([-200, 200, 0, -90])
    return x, {"psum_num_tokens_per_expert": ends, "topk_weights": torch.rand(rows), "routed_scaling_factor": 2.5}


def test_swiglu_with_routing_and_counts():
    def counted(x, **options):
        counts = torch.tensor([1, 2, 3, 4])
        return ops.swiglu_forward(x, "fp32", clamp_value=4.0, clamped_count=counts, **options), counts

    x, options = routed(37)
    (actual, counts), (expected, expected_counts) = both(counted, x, **options)
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=1e-30)
    assert counts.equal(expected_counts) and counts.min() > 1000


def test_swiglu_keeps_nan_and_infinity():
    actual, expected = both(ops.swiglu_forward, with_non_finite(activations(19, 1156)), "bf16", clamp_value=7.0)
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("fmt", ELEMENTS)
def test_swiglu_and_cast(fmt):
    x, options = routed(37)
    x, options = (x, options) if fmt == "e2m1" else (with_non_finite(x.nan_to_num()), {"clamp_value": 5.0})
    for group, layout in zip((16, 32, 64, 128, 32, 128), LAYOUTS, strict=True):
        actual, expected = both(ops.swiglu_forward_and_per_token_cast, x, fmt, group, **options, **layout)
        torch.testing.assert_close(actual.sf, expected.sf, rtol=2e-5, atol=0, equal_nan=True)
        close_codes(actual, expected)


def test_swiglu_backward():
    x, options = routed(37)
    x, grad = x.float(), torch.randn(37, 578)
    for given in (options | {"clamp_value": 4.0}, {}):
        results = both(ops.swiglu_backward, x, grad, "fp32", do_recompute=True, **given)
        for actual, expected in zip(*results, strict=True):
            slack = 1e-3 if expected.ndim == 1 else 1e-5  # sums, and a derivative that passes through zero
            torch.testing.assert_close(actual, expected, rtol=2e-5, atol=slack, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "with_residual"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, True)], ids=str
)
def test_rms_norm_and_cast(dtype, with_residual):
    for x, layout in zip((with_non_finite(activations(83, 1122, dtype)), extremes(dtype)), LAYOUTS[::5], strict=True):
        weight, residual = (
            torch.randn(x.shape[1]).to(dtype),
            (x * torch.randn(x.shape)).to(dtype) if with_residual else None,
        )
        actual, expected = both(ops.rms_norm_and_per_token_cast, x, weight, 1e-6, "e4m3", 32, residual, **layout)
        assert_same_bytes(actual[0], expected[0])
        assert_same_values(actual[1], expected[1])


@pytest.mark.parametrize(
    ("format", "fused"),
    [("nvfp4", None), ("nvfp4", "swiglu"), ("nvfp4", "rms_norm"), ("mxfp4", None), ("mxfp8", "rms_norm")],
)
def test_prologues(format, fused):
    inputs = [with_non_finite(activations(35, 1122)), *([] if fused else [extremes(), activations(3, 33)])]
    for x, swizzled, given in itertools.product(inputs, (False, True), (None, 0.01) if format == "nvfp4" else (None,)):
        weight = torch.randn(x.shape[1]).bfloat16() if fused == "rms_norm" else None
        actual, expected = both(
            fq.nn.FP4Prologue(format, fused, swizzled=swizzled, tensor_scale=given, weight=weight), x
        )
        if fused == "swiglu":
            close_codes(actual, expected)
        else:
            assert_same_bytes(actual, expected)
            assert_same_values(actual.tensor_scale, expected.tensor_scale)


@pytest.mark.parametrize("width", REAL_WIDTHS)
def test_real_widths(width):
    x = activations(3, width)
    cast = same_bytes(ops.per_token_cast, x, "e4m3", 32, **LAYOUTS[-1])
    same_bytes(ops.per_token_cast_back, cast, "bf16", 32)
    same_bytes(ops.per_token_cast, x, "e2m1", width)
    same_bytes(ops.per_block_cast, x, "e4m3", (128, 128))
    same_bytes(ops.per_channel_cast, x, "e4m3", 32)
    same_bytes(ops.rms_norm_and_per_token_cast, x, x[0], 1e-6, "e4m3", 128)
    close_codes(*both(ops.swiglu_forward_and_per_token_cast, activations(3, 2 * width), "e4m3", 128))


@pytest.mark.parametrize(
    "kernel_id",
    [
        ("casts:cast", Source("plain", torch.float32), Cast("e4m3", 128, "channels")),
        ("casts:cast", Source("swiglu", torch.float32, True), Cast("e4m3", 1, "blocks")),
        ("casts:evaluate", Source("swiglu", torch.float32, True), torch.float32, ("high",), False),
    ],
    ids=["tall", "swiglu and cast", "swiglu"],
)
def test_the_hungriest_kernels_fit_on_chip(kernel_id):
    """A kernel's buffers don't depend on the width, and the host model checks those of each that it runs."""
    assert host_model.CAPACITY / 2 < host_model.kernel_of(kernel_id).lowered.buffer_bytes <= host_model.CAPACITY
