"""The cast kernels give the reference's bytes."""

import itertools

import pytest
import torch

import fusequant as fq
from fusequant import ops
from fusequant.kernels.formats import AMAX_FLOORS
from tests.support import (
    DTYPES,
    SCALE_FLAGS,
    activations,
    assert_same_bytes,
    assert_same_values,
    both,
    with_non_finite,
)

FORMATS = ("e4m3", "e2m1")
BLOCKS = ((32, 32), (32, 128), (128, 32), (128, 128))


def cases(*axes):
    """Every combination, each with one ragged dtype in turn: the pieces that those exercise are shared."""
    return [(*case, DTYPES[i // len(axes[-1]) % 3]) for i, case in enumerate(itertools.product(*axes))]


def inputs(ragged_dtype, rows=37):
    """Strided and aligned; then ragged, misaligned and with non-finite values."""
    yield activations(rows, 640)[:, 16:592]
    if ragged_dtype:
        yield with_non_finite(activations(rows, 203, ragged_dtype))[:, 1:]


def thinned(all_cases):
    """The ragged variant of a kernel for every other case. Two of each five still reach every value of every axis."""
    marks = [() if i % 5 in (0, 3) or len(all_cases) < 10 else pytest.mark.exhaustive for i in range(len(all_cases))]
    return [pytest.param(*case[:-1], case[-1] if i % 2 else None, marks=marks[i]) for i, case in enumerate(all_cases)]


@pytest.mark.parametrize(
    ("fmt", "group", "scale", "dtype"), thinned(cases(FORMATS, (16, 32, 64, 128, None), SCALE_FLAGS))
)
@pytest.mark.matrix
def test_per_token_cast(kernel_device, fmt, group, scale, dtype):
    for x, column_major in itertools.product(inputs(dtype), (False, True)):
        flags = {"use_tma_aligned_col_major_sf": column_major, **SCALE_FLAGS[scale]}
        actual, expected = both(kernel_device, ops.per_token_cast, x, fmt, group or x.shape[1], **flags)
        assert_same_bytes(actual, expected)
        assert actual.sf.stride() == expected.sf.stride()


@pytest.mark.parametrize(("fmt", "block", "scale", "dtype"), thinned(cases(FORMATS, BLOCKS, SCALE_FLAGS)))
@pytest.mark.matrix
def test_per_block_cast(kernel_device, fmt, block, scale, dtype):
    for x, column_major in itertools.product(inputs(dtype, rows=161), (False, True)):
        assert_same_bytes(*both(kernel_device, ops.per_block_cast, x, fmt, block, column_major, **SCALE_FLAGS[scale]))


@pytest.mark.parametrize(("tokens", "scale", "dtype"), thinned(cases((32, 128), SCALE_FLAGS)))
@pytest.mark.matrix
def test_per_channel_cast(kernel_device, tokens, scale, dtype):
    for x in inputs(dtype, rows=161):
        assert_same_bytes(*both(kernel_device, ops.per_channel_cast, x, "e4m3", tokens, **SCALE_FLAGS[scale]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.matrix
def test_every_16_bit_value_and_tie_is_encoded_alike(kernel_device, fmt, dtype):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype if dtype.itemsize == 2 else torch.float16)
    x = patterns.to(dtype).view(-1, 512)
    assert_same_bytes(*both(kernel_device, ops.per_token_cast, x, fmt, 128))
    ones = torch.ones(len(x), 4)
    actual, expected = both(kernel_device, ops.per_token_cast_with_precomputed_sf, x, fmt, 128, ones)
    assert_same_bytes(actual, expected)


@pytest.mark.parametrize("fmt", FORMATS)
def test_power_of_two_scales_at_their_thresholds(kernel_device, fmt):
    exact = (448.0 if fmt == "e4m3" else 6.0) * 2.0 ** torch.arange(-130, 119, 8)
    x = torch.zeros(3 * len(exact) + 1, 32)
    x[:-1, 0] = (
        (exact.view(torch.int32)[:, None] + torch.tensor([-1, 0, 1], dtype=torch.int32)).view(torch.float32).flatten()
    )
    x[-1, 0] = torch.finfo(torch.float32).max
    assert_same_bytes(*both(kernel_device, ops.per_token_cast, x, fmt, 32, round_sf=True))


@pytest.mark.parametrize(
    ("fmt", "block", "scale"),
    [("e4m3", (1, 128), "fp32"), ("e2m1", (1, 32), "e8m0"), ("e4m3", (128, 128), "fp32"), ("e2m1", (32, 32), "pow2")],
)
@pytest.mark.matrix
def test_scales_alone_and_data_alone(kernel_device, fmt, block, scale):
    name, size = ("per_token_cast", block[1]) if block[0] == 1 else ("per_block_cast", block)
    for x, column_major in itertools.product(inputs(torch.float16, rows=133), (False, True)):
        flags = {"use_tma_aligned_col_major_sf": column_major, **SCALE_FLAGS[scale]}
        sf, expected = both(kernel_device, getattr(ops, f"{name}_with_sf_only"), x, fmt, size, **flags)
        assert_same_bytes(sf, expected)
        assert_same_bytes(*both(kernel_device, getattr(ops, f"{name}_with_precomputed_sf"), x, fmt, size, sf, **flags))


def quantized(x, fmt, block, scale, column_major=False):
    if block[1] == 1:
        return ops.per_channel_cast(x, fmt, block[0], **SCALE_FLAGS[scale])
    flags = {"use_tma_aligned_col_major_sf": column_major, **SCALE_FLAGS[scale]}
    if block[0] == 1:
        return ops.per_token_cast(x, fmt, block[1] or x.shape[1], **flags)
    return ops.per_block_cast(x, fmt, block, **flags)


SOURCES = [
    ("e4m3", (1, 128), "fp32"),
    ("e2m1", (1, 32), "e8m0"),
    ("e2m1", (1, None), "fp32"),
    ("e4m3", (128, 128), "e8m0"),
    ("e4m3", (32, 1), "e8m0"),
]


@pytest.mark.parametrize(("source", "fmt"), list(zip(SOURCES * 2, ["bf16"] * 5 + ["fp32"] * 5, strict=True)), ids=str)
@pytest.mark.matrix
def test_cast_back(kernel_device, source, fmt):
    for x, column_major in itertools.product(inputs(fmt == "fp32" and torch.float32, rows=133), (False, True)):
        pair = quantized(x, *source, column_major)
        assert_same_values(*both(kernel_device, ops.cast_back, pair, fmt, pair.format.block))


def test_cast_back_reads_ascend_s_packing(kernel_device):
    data, sf = ops.per_token_cast(activations(5, 256), "e4m3", 32, **SCALE_FLAGS["e8m0"])
    sf[0, 0] = 0x00FF7800  # 2^-127, 2^-7, NaN, 2^-127
    actual, expected = both(kernel_device, ops.cast_back, (data, sf.view(torch.int16)), "fp32", (1, 32))
    assert_same_values(actual, expected)
    assert_same_values(actual, ops.cast_back((data, sf), "fp32", (1, 32)))


@pytest.mark.parametrize("source", SOURCES, ids=str)
@pytest.mark.matrix
def test_casts_of_quantized_input(kernel_device, source):
    for x in inputs(source[1][1] == 32 and torch.float32, rows=133):
        pair = quantized(x, *source)
        assert_same_bytes(*both(kernel_device, ops.per_token_cast, pair, "e4m3" if source[0] == "e2m1" else "e2m1", 64))
        if source[1] == (1, 128):
            assert_same_bytes(*both(kernel_device, ops.per_channel_cast, pair, "e4m3", 128, num_per_channels=128))


@pytest.mark.parametrize(("fmt", "group", "round_sf"), [("e4m3", 128, False), ("e2m1", 32, True), ("e4m3", None, True)])
def test_cast_and_cast_back_in_place(kernel_device, fmt, group, round_sf):
    def whole_buffer(x):
        ops.per_token_cast_and_cast_back(x, fmt, group or x.shape[1], round_sf)
        return x.as_strided((len(x), x.stride(0)), x.stride(), 0)

    for x in inputs(torch.float16):
        assert_same_values(*both(kernel_device, whole_buffer, x))


@pytest.mark.parametrize("fmt", FORMATS)
def test_stochastic_rounding_with_one_seed(kernel_device, fmt, monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.tensor([2**32 - 5, 12345], device=device))
    for x in inputs(torch.float32):
        assert_same_bytes(*both(kernel_device, ops.per_token_cast, x, fmt, 32, stochastic_cast=True))


@pytest.mark.parametrize(
    ("block", "scale"), list(itertools.product(((32, 32), (1, 128), (128, 128)), ("fp32", "e8m0")))
)
@pytest.mark.matrix
def test_lossless_cast(kernel_device, block, scale):
    for width in (576, 202) if scale == "e8m0" else (576,):
        x = torch.randn(161, width) * 2.0 ** torch.randint(-3, 4, (161, 1))
        x[3, :64], x[130, 7] = 0, torch.nan
        pair = quantized(x, "e2m1", (1, 32), "pow2" if scale == "fp32" else scale)
        arguments = "e4m3", (1, 32), block, width == 202
        assert_same_bytes(*both(kernel_device, ops.per_block_cast_lossless, pair, *arguments, **SCALE_FLAGS[scale]))
    x[40, :32] *= 2.0**-20
    x[40, 32] = 1
    pair = tuple(part.to(kernel_device) for part in quantized(x, "e2m1", (1, 32), "pow2" if scale == "fp32" else scale))
    with fq.set_backend("hopper"), pytest.raises(fq.FuseQuantError, match="11 apart"):
        ops.per_block_cast_lossless(pair, *arguments, **SCALE_FLAGS[scale])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 2, 256), torch.float32), ((256,), torch.bfloat16), ((5, 7), torch.float16)]
)
def test_unpack(kernel_device, shape, dtype):
    codes = torch.arange(torch.Size(shape).numel()).to(torch.uint8).view(shape)
    assert_same_bytes(*both(kernel_device, ops.unpack_from_e2m1fn_x2, codes, dtype))


def test_out_buffers_are_filled_and_their_neighbours_are_not(kernel_device):
    def into_views(x, data, sf):
        ops.per_token_cast(x, "e4m3", 128, out=(data[1:-1, 16:-16], sf[1:-1, 1:-1]))
        return data, sf

    buffers = torch.ones(39, 608).to(torch.float8_e4m3fn), torch.ones(39, 7)
    assert_same_bytes(*both(kernel_device, into_views, activations(37, 576), *buffers))


def test_amax_floor_reaches_the_kernel(kernel_device):
    ops.set_amax_clamp_for_quant("e4m3", clamp_min_value=0.5)
    actual, expected = both(kernel_device, ops.per_token_cast, activations(37, 576), "e4m3", 128)
    assert_same_bytes(actual, expected)
    assert actual.sf.min() > AMAX_FLOORS["e4m3"]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(300_000, 7168), (17_000_000, 128)])
def test_more_than_2_to_the_31_elements(shape):
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_()
    tail = slice(len(x) // 128 * 128 - 128, None)
    for run in (
        lambda x: ops.per_token_cast(x, "e4m3", 128, use_tma_aligned_col_major_sf=True),
        lambda x: ops.per_token_cast(x, "e2m1", 32, **SCALE_FLAGS["e8m0"]),
        lambda x: ops.per_block_cast(x, "e4m3", (128, 128))[:1],
        lambda x: ops.per_channel_cast(x, "e4m3", 128)[:1],
        lambda x: [ops.per_token_cast_back(ops.per_token_cast(x, "e4m3", 128), "bf16", 128)],
        lambda x: ops.rms_norm_and_per_token_cast(x, x.new_ones(x.shape[1]), 1e-6, "e4m3", 128)[0],
    ):
        assert_same_bytes([part[tail].cpu() for part in run(x)], run(x[tail].cpu()))
    for run in (
        lambda x: ops.swiglu_forward_and_per_token_cast(x, "e4m3", 128),
        lambda x: ops.swiglu_backward(x, x[:, : x.shape[1] // 2], "bf16"),
    ):
        assert_same_bytes([part[tail] for part in run(x)], run(x[tail].clone()))
