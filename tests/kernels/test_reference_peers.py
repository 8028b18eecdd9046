"""The NVFP4 and MX references against torchao and comfy-kitchen, with each difference that docs/recipes.md lists."""

import pytest
import torch
from comfy_kitchen.backends.eager import quantization as comfy
from comfy_kitchen.float_utils import from_blocked
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

from fusequant.kernels.formats import Quantized
from fusequant.kernels.reference import casts, elements, scales
from fusequant.runtime.recipes import SCHEMES
from tests.support import assert_same_bytes

NVFP4, MXFP4, MXFP8 = (SCHEMES[name].weights for name in ("nvfp4", "mxfp4", "mxfp8"))
ROWS, WIDTH = 256, 512


def weights():
    return (torch.randn(ROWS, WIDTH) * 0.02 * 2 ** torch.empty(ROWS, 1).uniform_(-4, 4)).bfloat16()


def ties():
    """Each block has the scale 1, and its other values lie halfway between two E2M1 codes."""
    halves = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    return torch.cat([halves, -halves, torch.tensor([6.0, -6.0])]).repeat(ROWS, WIDTH // 16).bfloat16()


def nvfp4(x, tensor_scale=None):
    return casts.quantize(x, NVFP4, scales.tensor_scale_for(x.abs().max()) if tensor_scale is None else tensor_scale)


def as_bytes(*tensors):
    return [tensor.view(torch.uint8).reshape(ROWS, -1) for tensor in tensors]


def torchao_nvfp4(x, tensor_scale):
    return as_bytes(*reversed(nvfp4_quantize(x, 16, tensor_scale)))


def comfy_nvfp4(x, tensor_scale, hi_first=False):
    data, swizzled = comfy.quantize_nvfp4(x, tensor_scale, hi_first=hi_first)
    return as_bytes(data, from_blocked(swizzled, ROWS, WIDTH // 16))


def torchao_mx(x, fmt, mode=ScaleCalculationMode.RCEIL):
    dtype = torch.float4_e2m1fn_x2 if fmt.element == "e2m1" else torch.float8_e4m3fn
    return as_bytes(*reversed(to_mx(x, dtype, 32, mode)))


def comfy_mx(x, fmt):
    data, swizzled = comfy.quantize_mxfp8(x)
    return as_bytes(data, from_blocked(swizzled.view(torch.uint8), ROWS, WIDTH // 32))


def test_nvfp4_gives_torchao_s_bytes():
    x = weights()
    ours = nvfp4(x)
    assert ours.tensor_scale == per_tensor_amax_to_scale(x.abs().max())
    assert_same_bytes(as_bytes(*ours), torchao_nvfp4(x, ours.tensor_scale))


@pytest.mark.parametrize("peer", [torchao_nvfp4, comfy_nvfp4])
def test_nvfp4_ties_go_to_the_same_codes(peer):
    assert_same_bytes(as_bytes(*nvfp4(ties(), torch.tensor(1.0))), peer(ties(), torch.tensor(1.0)))


def test_torchao_floors_nvfp4_block_scales():
    x = weights()
    x[::2] *= 2.0**-12
    ours = nvfp4(x)
    data, sf = torchao_nvfp4(x, ours.tensor_scale)
    small = ours.sf.float() < 2.0**-6
    assert small.any() and torch.equal(sf.view(ours.sf.dtype).float(), ours.sf.float().clamp(min=2.0**-6))
    assert (data == ours.data.view(torch.uint8))[~small.repeat_interleave(8, 1)].all()


def test_comfy_kitchen_s_nvfp4_differs_only_at_ties_that_its_division_rounds_otherwise():
    x = weights()
    ours = nvfp4(x)
    data, sf = comfy_nvfp4(x, ours.tensor_scale)
    assert_same_bytes([sf], as_bytes(ours.sf))
    mine, theirs = (elements.decode(codes, "e2m1") for codes in (ours.data, data))
    exact = x.double() / (ours.sf.double() * ours.tensor_scale).repeat_interleave(16, 1)
    differs = mine != theirs
    assert differs.float().mean() < 0.01
    torch.testing.assert_close(exact[differs], (mine + theirs).double()[differs] / 2, rtol=1e-6, atol=0)


def test_comfy_kitchen_puts_the_first_value_high_by_default():
    ours = nvfp4(weights())
    swapped = ours.data.view(torch.uint8) << 4 | ours.data.view(torch.uint8) >> 4
    swizzled = comfy.to_blocked(ours.sf, flatten=False)
    theirs = comfy.dequantize_nvfp4(swapped, ours.tensor_scale, swizzled, torch.float32)
    torch.testing.assert_close(casts.dequantize(ours), theirs, rtol=2e-7, atol=0)


@pytest.mark.parametrize("make", [weights, ties])
@pytest.mark.parametrize(("fmt", "peer"), [(MXFP4, torchao_mx), (MXFP8, torchao_mx), (MXFP8, comfy_mx)])
def test_mx_gives_the_peers_bytes(fmt, peer, make):
    x = make()
    assert_same_bytes(as_bytes(*casts.quantize(x, fmt)), peer(x, fmt))


@pytest.mark.parametrize("peer", [torchao_mx, comfy_mx])
def test_only_our_mxfp8_floors_a_block_s_maximum(peer):
    x = weights() * 2.0**-20
    ours, (_, sf) = casts.quantize(x, MXFP8), peer(x, MXFP8)
    assert ours.sf.unique().tolist() == [127 - 22] and (sf < ours.sf).all()


def test_torchao_s_default_mx_scale_rounds_down_and_clips():
    x = torch.full((ROWS, WIDTH), 7.5, dtype=torch.bfloat16)
    theirs = Quantized(*torchao_mx(x, MXFP4, ScaleCalculationMode.FLOOR), MXFP4)
    assert [casts.dequantize(cast).unique().item() for cast in (casts.quantize(x, MXFP4), theirs)] == [8, 6]
