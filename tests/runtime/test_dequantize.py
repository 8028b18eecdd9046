"""`Quantized.dequantize` of all that the operators and modules return."""

import copy
import io

import pytest
import torch

import fusequant as fq
from fusequant import ops
from fusequant.kernels.formats import NVFP4
from fusequant.kernels.reference.casts import dequantize, quantize
from tests.support import DTYPES, SCALE_FLAGS, activations, assert_same_bytes, relative_error

FORMATS = (NVFP4, fq.Format("e2m1", (1, 32), "e8m0"), fq.Format("e4m3", (1, 128), "pow2"))
ENDS = torch.tensor([0, 1, 130, 130, 200], dtype=torch.int32)


def pickled(value):
    """Plain `pickle` can't read FP8 tensors back."""
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("flags", SCALE_FLAGS.values(), ids=SCALE_FLAGS)
@pytest.mark.parametrize("column_major", [False, True])
def test_an_operator_s_result_gives_what_cast_back_does(device, flags, column_major):
    layout = flags | {"use_tma_aligned_col_major_sf": column_major}
    for rows in (131, 0):
        x = activations(rows, 202).to(device)
        for result in (
            ops.per_token_cast(x, "e2m1", 32, **layout),
            ops.per_token_cast(x, "e4m3", 202, **layout),
            ops.per_block_cast(x, "e4m3", (32, 128), **layout),
            ops.per_channel_cast(x, "e4m3", 32, **flags),
        ):
            assert_same_bytes(result.dequantize(), ops.cast_back(result, "fp32", result.format.block))
            assert not rows or relative_error(result.dequantize(), x) < 0.15


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 130, 202), (202,), (260, 33), (0, 3, 64)], ids=str)
def test_a_prologue_s_result_is_the_same_in_every_layout(device, fmt, shape):
    x = activations(torch.Size(shape[:-1]).numel(), shape[-1])
    expected = dequantize(quantize(x, fmt))
    expected, x = expected.view(*shape[:-1], expected.shape[1]), x.view(shape).to(device)
    ends = ENDS.clamp(max=x.shape[:-1].numel()).to(device)
    swizzling = fq.nn.FP4Prologue(fmt, swizzled=True)
    for result in (fq.nn.FP4Prologue(fmt)(x), swizzling(x), swizzling(x, ends)):
        for dtype in DTYPES:
            assert_same_bytes(result.dequantize(dtype).cpu(), expected.to(dtype))


def test_the_ends_survive_a_copy_a_pickle_and_compilation():
    torch.compiler.reset()
    x, prologue = activations(260, 80), fq.nn.FP4Prologue(swizzled=True)
    result, expected = prologue(x, ENDS), dequantize(quantize(x, NVFP4))
    compiled = torch.compile(
        lambda x: (cast := prologue(x, ENDS), cast.dequantize()), fullgraph=True, backend="aot_eager"
    )
    traced, values = compiled(x)
    assert_same_bytes(values, expected)
    for same in (copy.deepcopy(result), pickled(result), traced):
        assert_same_bytes(same.dequantize(), expected)


def test_one_from_an_earlier_release_s_pickle_or_from_parts():
    x = activations(5, 64)
    data, sf, scale = cast = ops.nvfp4_cast(x)
    assert_same_bytes(fq.Quantized(data, sf, NVFP4, scale).dequantize(), cast.dequantize())
    del (old := fq.nn.FP4Prologue(swizzled=True)(x)).expert_ends
    assert_same_bytes(pickled(old).dequantize(), dequantize(quantize(x, NVFP4)))


DATA, SF = quantize(torch.ones(4, 64), NVFP4)


@pytest.mark.parametrize(
    ("message", "x", "dtype"),
    [
        ("dtype must be", fq.Quantized(DATA, SF, NVFP4, torch.ones(())), "bf16"),
        ("tensor_scale is missing", fq.Quantized(DATA, SF, NVFP4), torch.float32),
        ("tensor_scale must have shape", fq.Quantized(DATA, SF, NVFP4, torch.ones(4)), torch.float32),
        ("x.sf must have shape", fq.Quantized(DATA, SF[1:], NVFP4, torch.ones(())), torch.float32),
        ("x.sf must have shape", fq.Quantized(DATA, SF, NVFP4, torch.ones(()), True), torch.float32),
        ("x.data must have dtype", fq.Quantized(SF, SF, NVFP4), torch.float32),
    ],
)
def test_a_mistake_is_named(message, x, dtype):
    with pytest.raises(fq.FuseQuantError, match=message):
        x.dequantize(dtype)
