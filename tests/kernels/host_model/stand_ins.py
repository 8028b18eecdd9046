"""PyTorch stand-ins for the kernels that the host model can't run, and for torch's Blackwell GEMMs.

Each takes its kernel's arguments, and reads them by the layouts in the docs, which are written out again here.
"""

import functools
import math

import torch
import torch.nn.functional as F

from fusequant.kernels.cuda.specs import Product
from fusequant.kernels.formats import MXFP4, Format, Quantized, Weight
from fusequant.kernels.options import Prologue
from fusequant.kernels.reference import activations, casts, elements, fused, scales, steps
from fusequant.kernels.steps import Projection, Update
from tests.kernels.host_model import accumulator

STREAMED_CODES = Format("e4m3", (1, 128), "pow2")


def interleaved_order():
    """For each place among 128, the value that lies there."""
    p = torch.arange(128)
    return 32 * (p % 8 // 2) + 8 * (p // 32) + p % 32 // 8 + 4 * (p % 2)


def interleaved_code_order():
    p = torch.arange(128)
    return 32 * (p % 16 // 4) + 4 * (p // 16) + p % 4


def _reordered(data, order):
    bits = data.view(torch.int16 if data.itemsize == 2 else torch.uint8)
    return F.pad(bits, (0, -bits.shape[1] % 128)).unflatten(1, (-1, 128))[..., order].flatten(1).view(data.dtype)


def swizzled_offsets(rows, count):
    r, c = torch.as_tensor(rows)[:, None], torch.arange(count)
    return (r // 128 * ((count + 3) // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def _decoded_weights(data, sf, fmt, operand):
    """INT4 is rounded to the operand."""
    if fmt.is_int4 or fmt.is_per_row or fmt.block[0] > 1:
        values = casts.dequantize(Quantized(data, sf, fmt))
        return (values.to(operand) if fmt.is_int4 else values).double()
    return _decoded(data, sf, fmt.block[1])


def _decoded(data, sf, block):
    codes = elements.decode(data, "e2m1" if data.dtype == torch.int8 else "e4m3")
    scale = scales.read(sf, (1, block), sf.shape[-2:])
    return codes.double() * scale.double().repeat_interleave(block, -1)[..., : codes.shape[-1]]


def _from_swizzled(data, sf, scale_rows):
    block = 16 if sf.dtype == torch.float8_e4m3fn else 32
    count = -(-data.shape[1] * (2 if data.dtype == torch.int8 else 1) // block)
    return _decoded(data, sf.view(torch.uint8).flatten()[swizzled_offsets(scale_rows, count)].view(sf.dtype), block)


def _groups(tiles, rows, tile_rows):
    """Each tile's number, expert and rows."""
    if tiles is None:
        return [(0, 0, slice(0, rows))]
    listed = tiles[1 : 1 + tiles[0, 0]].tolist()
    assert all(0 < count <= tile_rows for _, _, count in listed)
    return [(i, expert, slice(first, first + count)) for i, (expert, first, count) in enumerate(listed)]


def quantizer(spec, x, x_sf, weight, row_tokens, tiles, input_scales, row_experts, data, sf, row_scales, *numbers):
    width, limit, eps, scale, blocks, segments, threads = numbers
    assert threads % 32 == 0 and threads <= spec.most_threads and segments * threads * spec.depth * 16 >= width
    assert blocks == len(sf if spec.target == "swizzled" else data)
    x, fmt = x if row_tokens is None else x[row_tokens], spec.format
    if x_sf is not None:
        if spec.source == "swizzled":
            repeats = max(fmt.block[1] // 32, 1)
            x_sf = activations.unswizzled(Quantized(x, x_sf, fmt, None, True)).sf[:, ::repeats]
        cast = Quantized(x, x_sf, fmt)
    else:
        values = activations.values_of(x, Prologue(spec.source, limit, None if weight is None else weight[0], eps))
        cast = fmt and casts.quantize(values, fmt, torch.tensor(scale) if spec.given_scale else None)
        if spec.input_scales:
            given = input_scales.amax(1, keepdim=True)[row_experts if spec.input_scales == "expert" else 0]
            cast = casts.quantize(values, fmt, torch.where(given > 0, given, cast.tensor_scale))
    if row_scales is not None:
        row_scales[:] = cast.tensor_scale
    if not spec.writes_codes:
        values = (casts.dequantize(Quantized(*cast, fmt)) if fmt else values).to(spec.operand)
        data[:] = _reordered(values, interleaved_order()) if spec.target == "interleaved" else values
        return
    data[:] = _reordered(cast.data, interleaved_code_order()) if spec.target == "interleaved_codes" else cast.data
    stored = scales.stored(scales.read(cast.sf, fmt.block, cast.sf.shape), fmt.block, sf.dtype)
    if spec.target != "swizzled":
        sf[:] = stored
        return
    stored = stored.view(torch.uint8).repeat_interleave(max(fmt.block[1] // 32, 1), 1)
    stored, flat = stored[:, : -(-width // min(fmt.block[1], 32))], sf.view(torch.uint8).view(-1).zero_()
    for tile, _, rows in _groups(tiles, len(data), 128):
        flat[swizzled_offsets(128 * tile + torch.arange(len(stored[rows])), stored.shape[1])] = stored[rows]


def fp8_gemm(tiling, dtype, grouped, with_bias, *arguments):
    *choices, x, x_sf, w, w_sf, bias, tiles, out, parts, _ = arguments
    split, fmt = (*choices, None, None)[:2]
    if fmt is not None:
        product, values = Product(fmt, x.dtype, dtype, grouped, with_bias), _decoded_weights(x, x_sf, fmt, None)
        _multiply(tiling, product, lambda _, rows: values[rows], None, w, w_sf, None, bias, tiles, out, parts)
        return
    partials = out.split(len(x))
    assert len(partials) <= (x_sf.shape[1] if split else 1)
    for _, expert, rows in _groups(tiles, len(x), tiling.tokens):
        chosen = slice(expert * parts, (expert + 1) * parts)
        for i, partial in enumerate(partials):
            own = x_sf[rows] * (torch.arange(x_sf.shape[1]) % len(partials) == i)
            product = accumulator.product(x[rows], own, w[chosen], w_sf[chosen])
            partial[rows] = product if bias is None else product + bias.float()


def casting_gemm(tiling, fmt, dtype, swiglu, with_bias, x, w, w_sf, bias, out, limit):
    tokens = casts.dequantize(
        casts.quantize(activations.values_of(x, Prologue("swiglu" if swiglu else None, limit)), fmt)
    )
    product = tokens @ casts.dequantize(Quantized(w, w_sf, fmt._replace(block=(128, 128)))).flatten(0, 1).T
    out[:] = product if bias is None else product + bias.float()


def _multiply(tiling, product, tokens, row_scales, w, w_sf, tensor_scales, bias, tiles, out, parts):
    """`tokens(tile, rows)` gives their values."""
    assert (product.grouped, product.with_bias) == (tiles is not None, bias is not None)
    assert (product.with_row_scales, product.dtype) == (row_scales is not None, out.dtype)
    for tile, expert, rows in _groups(tiles, len(out), tiling.tokens):
        chosen = slice(expert * parts, (expert + 1) * parts)
        weights = _decoded_weights(w[chosen], w_sf[chosen], product.weights, product.operand)
        weights = (weights if tensor_scales is None else weights * tensor_scales[chosen, None, None]).flatten(0, 1)
        result = tokens(tile, rows)[:, : weights.shape[1]] @ weights.T
        result = result if row_scales is None else result * row_scales[rows, None]
        out[rows] = (result if bias is None else result + bias).float()


def skinny_gemm(tiling, product, x, *arguments):
    _multiply(tiling, product, lambda _, rows: x[rows].double(), *arguments[:-1])


def _gate_and_up(out, dtype):
    return out.new_zeros((len(out), 2 * out.shape[1]), dtype=dtype)


def prefill_fp8_gemm(tiling, product, x, x_sf, w, w_sf, tiles, out, out_sf, limit, blocks):
    assert blocks % tiling.cluster == 0 and out.stride(0) * out.itemsize % 16 == 0
    result, parts = (_gate_and_up(out, product.dtype), 2) if product.cast else (out, 1)
    if product.rows is None:
        fp8_gemm(tiling, product.dtype, product.grouped, False, x, x_sf, w, w_sf, None, tiles, result, parts, blocks)
    else:
        fmt = product.rows if x_sf.shape[1] == 1 else product.rows._replace(block=(1, 128))
        values = casts.dequantize(Quantized(x, x_sf, fmt)).double()
        plain = Product(product.rows, x.dtype, product.dtype, product.grouped)
        _multiply(tiling, plain, lambda _, rows: values[rows], None, w, w_sf, None, None, tiles, result, parts)
    if product.cast:
        out[:], out_sf[:] = casts.quantize(fused.activate(result, limit), product.cast)


def streamed_code_order():
    p = torch.arange(128)
    return 32 * (p // 32) + 2 * (p % 16) + p // 16 % 2


def cast_for_streaming(dtype, gated, x, row_tokens, codes, sf, limit):
    data, sf[:] = casts.quantize(fused.activate(x, limit) if gated else x[row_tokens], STREAMED_CODES)
    codes[:] = _reordered(data, streamed_code_order())


def streamed_gemm(tiling, product, gathers, gated, x, x_sf, row_scales, w, w_sf, tensor_scales, tiles, *arguments):
    row_tokens, out, limit, parts, *_ = arguments
    row_bytes = (each.stride(-2) * each.itemsize for each in (x, x_sf, w, w_sf) if each is not None)
    assert all(stride % 16 == 0 < stride for stride in row_bytes)
    if x_sf is not None:
        x = casts.dequantize(Quantized(_reordered(x, streamed_code_order().argsort()), x_sf, STREAMED_CODES))
    values, result = (x[row_tokens] if gathers else x).double(), _gate_and_up(out, out.dtype) if gated else out
    _multiply(
        tiling, product, lambda _, rows: values[rows], row_scales, w, w_sf, tensor_scales, None, tiles, result, parts
    )
    if gated:
        out[:] = fused.activate(result, limit)


def decoding_gemm(tiling, product, split, gated, gathers, x, *arguments):
    *others, row_tokens, out, limit, parts, splits, _ = arguments
    values = _reordered(x[row_tokens] if gathers else x, interleaved_order().argsort()).double()
    if gated:
        _multiply(tiling, product, lambda _, rows: values[rows], *others, result := _gate_and_up(out, out.dtype), 2)
        out[:] = _reordered(fused.activate(result, limit).to(out.dtype), interleaved_order())
        return
    assert len(out) == splits * len(values) and splits <= x.shape[1] // 128
    for i, partial in enumerate(out.chunk(splits)):
        own = values * (torch.arange(x.shape[1]) // 128 % splits == i)
        _multiply(tiling, product, lambda _, rows, own=own: own[rows], *others, partial, parts)


def tensor_memory_fp8_gemm(tiling, dtype, grouped, with_bias, *arguments):
    fp8_gemm(tiling, dtype, grouped, with_bias, False, *arguments)


def multistage_fp8_gemm(tiling, native, *arguments):
    tensor_memory_fp8_gemm(tiling, *arguments)


def multistage_decoding_gemm(tiling, product, *arguments):
    *others, out, parts, blocks = arguments
    decoding_gemm(tiling, product, False, False, False, *others, None, out, math.inf, parts, 1, blocks)


def mxfp4_fp8_gemm(tiling, dtype, grouped, with_bias, x, x_sf, w, w_sf, bias, tiles, out, parts, blocks):
    assert x.shape[1] % 128 == 0
    product = Product(MXFP4, x.dtype, dtype, grouped, with_bias)
    values = _decoded(_reordered(x, interleaved_code_order().argsort()), x_sf, 128)
    _multiply(tiling, product, lambda _, rows: values[rows], None, w, w_sf, None, bias, tiles, out, parts)


def gemv(config, *arguments):
    indices, logits, router_bias, route_weights, first_expert = arguments[18:23]
    rows, row_weights, *terms, norm, summed, normed = arguments[23:30]
    top_k, count, multiplier, eps, *_, limit = arguments[30:]
    if config.scoring:
        experts = len(arguments[6 * len(config.parts) - 5]) // 2
        routes = steps.route(logits, router_bias, config.scoring.routing, config.dtype)
        indices[:], route_weights[:] = steps.routes_among(*routes, first_expert, experts)
    if config.with_norm:
        update = Update(tuple(terms[:count]), *((rows, row_weights) if top_k else ()))
        summed[:], normed[:], _ = steps.add_norm(arguments[0], update, multiplier, norm, eps)
    for i, part in enumerate(config.parts):
        x, w, w_sf, outer, bias, out = arguments[6 * i : 6 * i + 6]
        shape = (-1,) * part.routed + (2,) * config.gated
        w, w_sf = (tensor.view(*shape, *tensor.shape[1:]) for tensor in (w, w_sf))
        outer = None if outer is None else outer.view(shape)
        weight = Weight.of(w, w_sf, *((None, outer) if part.with_input_scales else (outer, None)), part.weights)
        projection = Projection(normed if config.with_norm else x, weight, part.activations, bias, part.routed)
        live = ((indices >= 0) & (indices < len(w))).flatten() if part.routed else slice(None)
        known = indices.clamp(0, len(w) - 1) if part.routed else None
        out[live] = steps.project([projection], config.dtype, known, config.gated, limit)[0][live]


def split_kv_attention(dtype, width, key_width, values_from, value_width, queries, cache, *arguments):
    table, seq_lens, partials, log_sums, out, key_heads, group, window, scale = arguments
    splits, log_sums[:] = log_sums.shape[1], -torch.inf
    for unit in range(len(seq_lens) * key_heads):
        end, heads = int(seq_lens[unit // key_heads]), slice(unit * group, (unit + 1) * group)
        pages = torch.arange(max(end - window, 0) // 64, -(-end // 64))
        for split, own in enumerate(pages.split(-(-len(pages) // splits))):
            seen = torch.arange(max(own[0] * 64, end - window), min((own[-1] + 1) * 64, end))
            rows = cache[(table[unit // key_heads, seen // 64] * 64 + seen % 64) * key_heads + unit % key_heads].float()
            scores = queries[heads].float() @ rows[:, :key_width].T * scale
            log_sums[heads, split] = scores.logsumexp(1) / math.log(2)
            values = rows[:, values_from : values_from + value_width]
            results = out[:, None] if splits == 1 else partials.view(-1, splits, value_width)
            results[heads, split] = scores.softmax(1) @ values


def prefill_attention(dtype, own, shared, value_width, queries, keys, common, values, spans, *arguments):
    out, log_sums, most_queries, window, scale, _ = arguments
    assert all(stride % 8 == 0 for rows in (keys, common, values) for stride in rows.stride()[:2])  # for TMA
    assert queries.is_contiguous() and most_queries == spans[:, 1].max()
    assert (queries.shape[2], keys.shape[2], values.shape[2]) == (own + shared, own, value_width)
    varlen = steps.Varlen(spans.tolist(), spans)
    out[:], log_sums[:] = steps.prefill_attention(
        queries, keys, common if shared else None, values, varlen, scale, window
    )


def _attention(q, k, v, bias, last_key, scale):
    """Query i sees the keys up to i + `last_key`."""
    k, v = (rows.float().repeat_interleave(q.shape[1] // rows.shape[1], 1) for rows in (k, v))
    is_seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(last_key)
    scores = (q.float() @ k.mT * scale + bias).where(is_seen, -torch.inf)
    return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1)


def flash_attention(q, k, v, *, is_causal, scale):
    """Its causal mask is the one that `torch.nn.attention.bias.causal_lower_right` asks it for."""
    assert q.shape[3] == k.shape[3] == v.shape[3] <= 256 and q.shape[3] % 8 == 0 and q.itemsize == 2
    assert not is_causal or q.shape[2] <= k.shape[2]
    return _attention(q, k, v, 0, k.shape[2] - q.shape[2] * is_causal, scale)


def efficient_attention(q, k, v, bias, with_log_sums, *, is_causal, scale):
    return _attention(q, k, v, 0 if bias is None else bias, 0 if is_causal else k.shape[2], scale)


def warp_gemm(tiling, product, x, x_sf, *arguments):
    def tokens(tile, rows):
        return _from_swizzled(x[rows], x_sf, 128 * tile + torch.arange(len(x[rows])))

    _multiply(tiling, product, tokens, *arguments[:-1])


def tensor_memory_gemm(tiling, product, x, x_sf, w, w_sf, *arguments):
    warp_gemm(tiling, product, x, x_sf, None, w, w_sf, None, *arguments)


def _plain(tensor):
    return tensor.view(
        {torch.float4_e2m1fn_x2: torch.int8, torch.float8_e8m0fnu: torch.uint8}.get(tensor.dtype, tensor.dtype)
    )


def _scaled_product(x, x_sf, w_transposed, w_sf, first_scale_row=0):
    x, x_sf, w, w_sf = map(_plain, (x, x_sf, w_transposed.T, w_sf))
    assert (x.dtype, x_sf.dtype) == (w.dtype, w_sf.dtype)
    return _from_swizzled(x, x_sf, first_scale_row + torch.arange(len(x))) @ _from_swizzled(w, w_sf, range(len(w))).T


def _accepted_by_torch(function, *tensors, **options):
    """torch checks shapes, strides and dtypes on meta tensors as it does on a GPU."""
    return function(
        *(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors), **options
    )


def scaled_mm(x, w, x_sf, w_sf, *, out_dtype, real=torch._scaled_mm):
    shaped = _accepted_by_torch(real, x, w, x_sf, w_sf, out_dtype=out_dtype)
    return _scaled_product(x, x_sf, w, w_sf).to(out_dtype).view(shaped.shape)


def _grouped_product(x, w, x_sf, w_sf, ends):
    out, start, scale_row = torch.full((len(x), w.shape[2]), torch.nan, dtype=torch.bfloat16), 0, 0
    for expert, end in enumerate(ends.tolist()):
        out[start:end] = _scaled_product(x[start:end], x_sf, w[expert], w_sf[expert], scale_row)
        start, scale_row = end, scale_row + -(-(end - start) // 128) * 128
    return out


def scaled_grouped_mm(x, w, x_sf, w_sf, ends, *, out_dtype, real=torch._scaled_grouped_mm):
    _accepted_by_torch(real, x, w, x_sf, w_sf, ends, out_dtype=out_dtype)
    return _grouped_product(x, w, x_sf, w_sf, ends)


def two_level_grouped_mm(x, w, x_scales, x_recipe, w_scales, w_recipe, *swizzles, offs):
    """torch has no check of this call off a GPU, so these are the conditions in its source."""
    (x_sf, x_outer), (w_sf, w_outer), (experts, code_bytes, columns) = x_scales, w_scales, w.shape
    assert x_recipe == w_recipe == [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    assert x.dtype == w.dtype == torch.float4_e2m1fn_x2 and w.stride(1) == x.stride(1) == 1
    assert code_bytes % 16 == columns % 16 == 0 and offs.dtype == torch.int32
    assert x_sf.ndim == 2 and len(x_sf) >= len(x)
    assert w_sf.shape == (experts, -(-code_bytes // 32) * 4 * -(-columns // 128) * 128)
    assert x_outer.tolist() == w_outer.tolist() == [1] * experts
    return _grouped_product(x, w, x_sf, w_sf, offs)


def for_kernel(kernel_id):
    """The stand-in with its compile-time choices bound, or None if the host model runs the real source."""
    name = kernel_id[0].split(":")[1]
    has_one = name.endswith(("_gemm", "gemv", "quantizer", "_attention", "_streaming"))
    return functools.partial(globals()[name], *kernel_id[1:]) if has_one else None
