"""The SwiGLU and RMSNorm kernels against the reference."""

import pytest
import torch

from fusequant import ops
from tests.support import SCALE_FLAGS, activations, assert_same_bytes, assert_same_values, both, with_non_finite

ROWS = 45
# The kernels' exponential is the hardware's approximation; a BF16 result may then round the other way.
TOLERANCES = {"fp32": 2e-5, "bf16": 2**-7}


def options(name):
    ops.set_token_alignment(8)
    moe = {
        "psum_num_tokens_per_expert": torch.tensor([0, 3, 8, 16, 16, 33], dtype=torch.int32),
        "topk_weights": torch.rand(ROWS),
        "routed_scaling_factor": 2.5,
    }
    return {"plain": {}, "clamp": {"clamp_value": 2.0}, "moe": moe, "all": {**moe, "clamp_value": 2.0}}[name]


def gate_and_up(width, dtype):
    x = (torch.randn(ROWS, 2 * width + 16) * 3).to(dtype)[:, : 2 * width]
    x[2, :4] = torch.tensor([-100.0, 100, -20, 0])
    x[4] = torch.nan  # padding, where there are experts
    return x


def assert_within_one_code(actual, expected):
    """Scales agree to the exponential's accuracy, and codes are equal or neighbours."""
    if expected.sf.is_floating_point():
        torch.testing.assert_close(actual.sf, expected.sf, rtol=TOLERANCES["fp32"], atol=0, equal_nan=True)
    else:
        assert_same_bytes(actual.sf, expected.sf)

    def ranks(data):
        codes, sign = data.view(torch.uint8).int(), 128
        if data.dtype == torch.int8:
            codes, sign = torch.stack([codes & 15, codes >> 4]), 8
        return torch.where(codes >= sign, sign - codes, codes)

    steps = (ranks(actual.data) - ranks(expected.data)).abs()
    assert steps.max() <= 1
    assert steps.float().mean() < 1e-3


@pytest.mark.parametrize(
    ("fmt", "group", "scale", "width", "dtype", "name"),
    [
        ("e4m3", 128, "fp32", 576, torch.bfloat16, "plain"),
        ("e4m3", 128, "pow2", 1408, torch.bfloat16, "clamp"),
        ("e4m3", 32, "e8m0", 576, torch.float16, "all"),
        ("e4m3", 64, "fp32", 101, torch.float32, "moe"),
        ("e2m1", 32, "e8m0", 576, torch.bfloat16, "moe"),
        ("e2m1", 16, "fp32", 102, torch.float16, "plain"),
    ],
)
def test_swiglu_and_cast(kernel_device, fmt, group, scale, width, dtype, name):
    x, flags = gate_and_up(width, dtype), {**options(name), **SCALE_FLAGS[scale]}
    for column_major in (False, True):
        flags["use_tma_aligned_col_major_sf"] = column_major
        assert_within_one_code(*both(kernel_device, ops.swiglu_forward_and_per_token_cast, x, fmt, group, **flags))


PLAIN_CASES = [
    ("bf16", 576, torch.bfloat16, "plain"),
    ("fp32", 2304, torch.bfloat16, "all"),
    ("fp32", 576, torch.float16, "clamp"),
    ("bf16", 101, torch.float32, "moe"),
    ("fp32", 101, torch.float16, "all"),
]


@pytest.mark.parametrize(("fmt", "width", "dtype", "name"), PLAIN_CASES)
def test_swiglu_forward(kernel_device, fmt, width, dtype, name):
    actual, expected = both(kernel_device, ops.swiglu_forward, gate_and_up(width, dtype), fmt, **options(name))
    torch.testing.assert_close(actual, expected, rtol=TOLERANCES[fmt], atol=1e-30, equal_nan=True)


@pytest.mark.parametrize(("fmt", "width", "dtype", "name"), PLAIN_CASES)
def test_swiglu_backward(kernel_device, fmt, width, dtype, name):
    x, grad = gate_and_up(width, dtype), torch.randn(ROWS, width).to(dtype)
    actual, expected = both(
        kernel_device, ops.swiglu_backward, x, grad, fmt, do_recompute=name != "plain", **options(name)
    )
    for a, b in zip(actual, expected, strict=True):
        # The gate's gradient and the weight's are sums whose terms cancel.
        atol = TOLERANCES["fp32"] * (width if b.ndim == 1 else 1)
        torch.testing.assert_close(a, b, rtol=TOLERANCES[fmt], atol=atol, equal_nan=True)


@pytest.mark.parametrize(("width", "name"), [(576, "all"), (101, "clamp")])
def test_clamp_counts(kernel_device, width, name):
    def count(x, counts, **flags):
        ops.swiglu_forward(x, "bf16", clamped_count=counts, **flags)
        ops.swiglu_forward_and_per_token_cast(x, "e4m3", 128, clamped_count=counts, **flags)
        return counts

    assert_same_bytes(
        *both(kernel_device, count, gate_and_up(width, torch.bfloat16), torch.arange(4) << 33, **options(name))
    )


@pytest.mark.parametrize(
    ("fmt", "group", "scale", "width", "dtype", "with_residual"),
    [
        ("e4m3", 128, "fp32", 7168, torch.bfloat16, True),
        ("e4m3", 32, "e8m0", 576, torch.bfloat16, False),
        ("e2m1", 32, "e8m0", 2048, torch.float16, True),
        ("e4m3", 64, "pow2", 101, torch.float32, True),
        ("e2m1", 16, "fp32", 18432, torch.float32, False),
    ],
)
def test_rms_norm_and_cast(kernel_device, fmt, group, scale, width, dtype, with_residual):
    x = with_non_finite(activations(11, width + 16, dtype))[:, :width]
    weight, residual = (1 + torch.randn(width) / 4).to(dtype), activations(11, width, dtype) if with_residual else None
    actual, expected = both(
        kernel_device, ops.rms_norm_and_per_token_cast, x, weight, 1e-6, fmt, group, residual, **SCALE_FLAGS[scale]
    )
    assert_same_bytes(actual[0], expected[0])
    assert_same_values(actual[1], expected[1])
