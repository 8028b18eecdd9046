"""A torch_npu for the CPU.

Each operator first puts its call to the vendor's schema and meta function. Those check little, so it then applies the
limits in CANN's operator manuals for the Ascend 950, and only then computes. What the manuals leave undefined is NaN.
"""

import contextlib
import functools
import math
from types import SimpleNamespace

import ml_dtypes
import torch
from torch.utils._pytree import tree_leaves

from fusequant.kernels.formats import ceil_div
from tests.ascend import vendor

E8M0, FP4 = vendor.DTYPES["float8_e8m0fnu"], vendor.DTYPES["float4_e2m1fn_x2"]
FP8, FLOATS = torch.float8_e4m3fn, (torch.bfloat16, torch.float16, torch.float32)
ND, FRACTAL_NZ = 2, 29


class Refused(Exception):
    """No RuntimeError, so that a first-use check doesn't swallow it."""


def require(holds, what):
    if not holds:
        raise Refused(what)


def is_fractal(tensor):
    return getattr(tensor.untyped_storage(), "is_fractal", False)


def _tiles(codes, fractal):
    """[experts, rows, bytes] to and from tiles of 16 rows by 32 codes, which run down the rows."""
    experts, rows, size = codes.shape
    if fractal:
        return codes.view(experts, rows, size // 16, 16).transpose(1, 2).contiguous().view(codes.shape)
    return codes.view(experts, size // 16, rows, 16).transpose(1, 2).contiguous().view(codes.shape)


def npu_format_cast(x, to, *, customize_dtype, input_dtype):
    require(x.is_contiguous() and x.ndim == 3 and x.dtype == torch.uint8 and input_dtype == FP4, "contiguous FP4 codes")
    expected = (ND, FP4) if is_fractal(x) else (FRACTAL_NZ, FP8)
    require((to, customize_dtype) == expected, f"a cast to {expected}")
    result = _tiles(x, to == FRACTAL_NZ)
    result.untyped_storage().is_fractal = to == FRACTAL_NZ
    return result


def _codes(data, dtype=None):
    """Decoded by ml_dtypes, which shares nothing with the code under test."""
    if dtype != FP4:
        return data.double()
    if data.is_meta:
        return data.double().repeat_interleave(2, -1)
    nibbles = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    return torch.from_numpy(nibbles.numpy().view(ml_dtypes.float4_e2m1fn).astype(float))


def _mx_values(codes, exponents):
    """[..., rows, K] under [..., rows, ⌈K / 64⌉, 2]."""
    shape = (*codes.shape[:-1], ceil_div(codes.shape[-1], 64), 2)
    require(exponents.dtype == torch.uint8 and exponents.shape == shape, f"exponents of shape {shape}")
    require(exponents.is_contiguous(), "scales that are transposed if their codes are")
    scales = (exponents.double() - 127).exp2().where(exponents != 255, math.nan)
    return codes * scales.flatten(-2).repeat_interleave(32, -1)[..., : codes.shape[-1]]


def _block_values(codes, scales, height):
    *stack, rows, width = codes.shape
    shape = (*stack, ceil_div(rows, height), ceil_div(width, 128))
    require(scales.dtype == torch.float32 and scales.shape == shape, f"FP32 scales of shape {shape}")
    require(scales.is_contiguous(), "scales that are transposed if their codes are")
    return codes * scales.repeat_interleave(height, -2).repeat_interleave(128, -1)[..., :rows, :width]


def _operands(x, weight, x_scale, weight_scale, weight_dtype, is_mx):
    """The values of x, and of the weight as [..., N, K]."""
    require(x.ndim == 2 and x.is_contiguous() and weight.mT.is_contiguous(), "plain tokens and a transposed weight")
    if x_scale is None:
        require(x.dtype == weight.dtype and x.dtype in FLOATS and weight_scale is None, "one floating-point type")
        x, weight = x.double(), weight.mT.double()
    else:
        require((x.dtype, weight.dtype) == (FP8, torch.uint8 if weight_dtype == FP4 else FP8), "FP8 or FP4 codes")
        require(weight_dtype != FP4 or (is_mx and x.shape[1] % 64 == 0), "K in whole 64s, for FP4")
        x, weight = _codes(x), _codes(_tiles(weight.mT, False) if is_fractal(weight) else weight.mT, weight_dtype)
        if is_mx:
            x, weight = _mx_values(x, x_scale), _mx_values(weight, weight_scale.transpose(-3, -2))
        else:
            x, weight = _block_values(x, x_scale, 1), _block_values(weight, weight_scale.mT, 128)
    require(x.shape[1] == weight.shape[-1], "the same K on both sides")
    return x, weight


def npu_quant_matmul(
    x, weight, scale, *, pertoken_scale, output_dtype, group_sizes, bias=None, x2_dtype=None, scale_dtype=None,
    pertoken_scale_dtype=None,
):  # fmt: skip
    is_mx = scale_dtype == E8M0
    require(pertoken_scale_dtype == scale_dtype and weight.ndim == 2 and not is_fractal(weight), "one kind of scale")
    require(group_sizes == ([1, 1, 32] if is_mx else [1, 128, 128]), "the group sizes of its scales")
    if x2_dtype == FP4:
        require(output_dtype == torch.bfloat16 and max(x.shape[1], weight.shape[1]) <= 65535, "a small BF16 result")
    if bias is not None:
        expected = (torch.bfloat16, (1, weight.shape[1])) if x2_dtype == FP4 else (torch.float32, weight.shape[1:])
        require(is_mx and (bias.dtype, bias.shape) == expected, f"no bias, or with MX scales one of {expected}")
    x, weight = _operands(x, weight, pertoken_scale, scale, x2_dtype, is_mx)
    return (x @ weight.T + (0 if bias is None else bias.double())).to(output_dtype)


def npu_grouped_matmul(
    xs, weights, *, group_list, output_dtype, split_item, group_type, group_list_type, scale=(None,),
    antiquant_scale=(None,), per_token_scale=(None,), weight_dtype=None, scale_dtype=None, per_token_scale_dtype=None,
):  # fmt: skip
    (x,), (weight,), is_fp4, is_mx = xs, weights, weight_dtype == FP4, per_token_scale_dtype == E8M0
    require((split_item, group_type, group_list_type) == (2, 0, 0), "rows that are split at running totals")
    require(weight.ndim == 3 and len(weight) <= 1024, "a stack of at most 1024 weights")
    require(group_list.dtype == torch.int64 and group_list.shape == weight.shape[:1], "an int64 end for each weight")
    require(is_fractal(weight) == is_fp4, "FRACTAL_NZ for FP4 weights, and for those alone")
    require((scale if is_fp4 else antiquant_scale)[0] is None, "antiquant_scale for FP4, and else scale")
    require(scale_dtype == (None if is_fp4 else per_token_scale_dtype), "one kind of scale")
    require(not is_fp4 or (weight.shape[2] % 64 == 0 and output_dtype != torch.float32), "N in whole 64s, in 16 bits")
    require(per_token_scale[0] is not None or output_dtype == x.dtype, "a result of its operands' type")
    x, weight = _operands(x, weight, per_token_scale[0], (antiquant_scale if is_fp4 else scale)[0], weight_dtype, is_mx)
    out = x.new_full((len(x), weight.shape[1]), math.nan)
    ends = [] if x.is_meta else group_list.tolist()
    for start, end, matrix in zip([0, *ends], ends, weight, strict=False):
        require(start <= end <= len(x), "ends that rise, and stay within x")
        out[start:end] = x[start:end] @ matrix.T
    return [out.to(output_dtype)]


def npu_moe_init_routing_v2(x, experts, *, active_num, expert_num, active_expert_range, **modes):
    require(modes == {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True, "quant_mode": -1}, "plain counts")
    require(x.dtype in FLOATS and experts.dtype == torch.int32, "floating-point tokens and int32 experts")
    require((active_num, active_expert_range) == (experts.numel(), [0, expert_num]), "every route and expert")
    require(x.is_meta or 0 <= experts.min() <= experts.max() < expert_num, "experts that exist")
    order = experts.flatten().argsort(stable=True)
    counts = (experts.flatten()[:, None] == torch.arange(expert_num, device=x.device)).sum(0)
    return (
        x[order // experts.shape[1]],
        order.argsort().int(),
        counts,
        torch.full_like(order, math.nan, dtype=torch.float32),
    )


def npu_moe_token_unpermute(rows, indices, *, probs):
    require(rows.dtype in FLOATS and probs.dtype in FLOATS and indices.dtype == torch.int32, "int32 indices")
    require(len(rows) == len(indices) == probs.numel(), "a row and an index for each route")
    return (rows[indices].float().unflatten(0, probs.shape) * probs[..., None]).sum(1).to(rows.dtype)


OPERATORS = npu_format_cast, npu_quant_matmul, npu_grouped_matmul, npu_moe_init_routing_v2, npu_moe_token_unpermute


def torch_npu(name="Ascend950PR_9589", cube_cores=2):
    """`calls` gains each call's operator and keyword arguments."""
    chip = SimpleNamespace(name=name, cube_core_num=cube_cores, vector_core_num=2 * cube_cores, total_memory=112 << 30)
    driver = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),
        get_device_properties=lambda device: chip,
        is_current_stream_capturing=lambda: False,
    )
    package = SimpleNamespace(npu=driver, calls=[], **vendor.DTYPES)

    def call(operator, *arguments, **named):
        package.calls.append((operator.__name__, named))
        try:
            promised = vendor.predicted(operator.__name__, *arguments, **named)
        except RuntimeError as error:
            raise Refused(f"torch_npu refuses: {error}") from error
        result = operator(*arguments, **named)
        described = ([(part.shape, part.dtype) for part in tree_leaves(whole)] for whole in (result, promised))
        require(next(described) == next(described), "the result that the vendor's meta function gives")
        return result

    for operator in OPERATORS:
        setattr(package, operator.__name__, functools.partial(call, operator))
    return package
