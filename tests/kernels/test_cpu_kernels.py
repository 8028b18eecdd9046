"""Each of the CPU's kernels against the reference, in every instruction set that this machine has."""

import itertools
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusequant as fq
from fusequant.kernels.cpu import Cpu, build
from fusequant.kernels.cpu.library import Library
from fusequant.kernels.formats import AMAX_FLOORS, FP8_CHANNEL, INT8, MXFP8, NVFP4, Format, Quantized, Weight
from fusequant.kernels.plans import spec_of
from fusequant.kernels.reference import casts, elements, layers, scales, sparse
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.samples import random_weight
from fusequant.kernels.steps import Head, Keys, Rotary, Routing, Span, Update, Varlen
from fusequant.runtime.recipes import SCHEMES
from tests.kernels.test_step_kernels import latent, scattered_pages
from tests.support import DTYPES, activations, assert_same_bytes, assert_same_values, poisoned, with_non_finite

BF16, FP16, FP32 = DTYPES
KINDS = [*itertools.product(("e4m3", "e2m1"), ("fp32", "pow2", "e8m0")), ("e2m1", "e4m3")]
ROW_FORMATS = [Format(element, (1, block), scale) for element, scale in KINDS for block in (16, 32, 64, 128)]
FORMATS = ROW_FORMATS + [Format(e, block, s) for e, s in KINDS for block in ((32, 32), (128, 32), (128, 128))]
INT4_FORMATS = [
    Format(e, (1, g), s) for e in ("int4", "uint4") for g in (32, 64, 128) for s in ("bf16", "fp16", "fp32")
]
CHANNEL_FORMATS = [FP8_CHANNEL, INT8]
WEIGHT_FORMATS, ACTIVATION_FORMATS = FORMATS + INT4_FORMATS + CHANNEL_FORMATS, ROW_FORMATS + CHANNEL_FORMATS
AMX_MODEL = "AMX-model"
SUMS = 2e-6  # FP32 sums in another order


@pytest.fixture(scope="module", params=[*build.instruction_sets(), pytest.param(AMX_MODEL, marks=pytest.mark.matrix)])
def cpu(request):
    backend, model = Cpu(), Path(__file__).with_name("amx_model.h")
    plain = next(name for name in build.instruction_sets() if name != "AMX")
    flags = (*build.INSTRUCTION_SETS[plain], "-DFQ_TILES", f"-DMODEL={zlib.crc32(model.read_bytes())}")
    with mock.patch.dict(build.INSTRUCTION_SETS, {AMX_MODEL: (*flags, "-include", str(model))}):
        backend.library = Library(build.built(request.param))
    return backend


def weight_of(fmt, *shape, input_scales=False):
    if fmt is None:
        return (torch.randn(shape) / shape[-1] ** 0.5).to(BF16)
    return random_weight(fmt, shape, input_scales, torch.Generator().manual_seed(sum(shape)))


def assert_close(actual, expected, tolerance=SUMS):
    """Row by row. In a narrower dtype, the order of sums moves a few results to their neighbours."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype != FP32:
        assert (actual != expected).sum() <= 2 + 0.02 * expected.numel()
        tolerance = max(tolerance, torch.finfo(expected.dtype).eps)
    difference = (actual.double() - expected.double()).flatten(1).norm(dim=1)
    assert (difference <= tolerance * expected.double().flatten(1).norm(dim=1)).all(), difference.max()


def identity(width):
    return torch.eye(width).to(BF16)


def on_ties(fmt):
    """Blocks whose scale is 1, with every BF16 up to the largest code."""
    largest = 448.0 if fmt.element == "e4m3" else 6.0
    every = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(BF16).float()
    x = every.where(every.abs() <= largest, 0.0).view(-1, 8)
    return torch.cat([x, torch.full_like(x, largest)], 1).view(-1, 128)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_weights_are_cast_to_the_same_bytes(cpu, fmt):
    inputs = [with_non_finite(activations(131, 299, dtype)) for dtype in DTYPES] + [on_ties(fmt), torch.zeros(1, 1)]
    for x in inputs:
        tensor_scale = scales.tensor_scale_for(x.nan_to_num(0, 0, 0).abs().max()) if fmt.scale == "e4m3" else None
        expected = casts.quantize(x, fmt, tensor_scale)
        with poisoned():
            if fmt.scale == "e4m3":
                actual = cpu.quantize_nvfp4(x, fmt, tensor_scale)
            else:
                actual, floor = [part.new_empty(part.shape) for part in expected], AMAX_FLOORS[fmt.element]
                plan = cpu.plan_cast(spec_of(x), fmt, floor, *map(spec_of, actual), None)
                assert plan is not casts.cast
                plan(x, fmt, floor, *actual, None)
        assert_same_bytes(actual, expected)


@pytest.mark.parametrize("fmt", ACTIVATION_FORMATS, ids=str)
def test_activations_are_cast_to_the_same_values(cpu, fmt):
    for x in (*(activations(23, 203, dtype) for dtype in DTYPES), on_ties(fmt)):
        actual = cpu.product(x, identity(x.shape[1]), None, fmt, FP32)
        assert_same_values(actual, layers.as_activations(x, fmt, x.dtype))


@pytest.mark.parametrize("fmt", CHANNEL_FORMATS, ids=str)
def test_a_static_scale_rounds_ties_to_even_and_saturates(cpu, fmt):
    x = torch.arange(-1000, 1000).view(-1, 125) / 4
    weight = Weight.of(elements.encode(torch.eye(125), fmt.element), torch.ones(125, 1), None, torch.tensor(0.5), fmt)
    assert_same_values(cpu.linear(x, weight, None, fmt), layers.as_activations(x, fmt, FP32, torch.tensor(0.5)))


@pytest.mark.parametrize("fmt", INT4_FORMATS + CHANNEL_FORMATS, ids=str)
def test_rows_of_several_segments(cpu, fmt):
    weight = weight_of(fmt, 6, 4096 + 1024 + 97)
    for tokens in (1, 5):
        arguments = torch.randn(tokens, 4096 + 1024 + 97), weight, None, None
        assert_close(cpu.linear(*arguments), layers.linear(*arguments))


@pytest.mark.parametrize("recipe", [*SCHEMES, None])
@pytest.mark.parametrize(("tokens", "rows", "width"), [(12, 17, 128), (49, 97, 2048 + 161), (150, 33, 640)])
def test_bf16_tokens_lose_nothing_before_their_sums(cpu, recipe, tokens, rows, width):
    fmt, cast = vars(SCHEMES[recipe]).values() if recipe else (None, None)
    x, weight = activations(tokens, width), weight_of(fmt, rows, width)
    decoded = casts.dequantize(weight)[:, :width] if fmt else weight
    with poisoned():
        actual = cpu.product(x, weight, None, cast, FP32)
    assert_close(actual, (layers.as_activations(x, cast, BF16).double() @ decoded.double().T).float())


@pytest.mark.parametrize("recipe", SCHEMES)
def test_a_token_that_is_not_finite_spoils_its_own_row_alone(cpu, recipe):
    x, scheme = with_non_finite(activations(40, 200)), SCHEMES[recipe]
    arguments = x, weight_of(scheme.weights, 9, 200), None, scheme.activations
    assert torch.equal(cpu.linear(*arguments).isfinite(), layers.linear(*arguments).isfinite())


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_narrow_floats_convert_as_in_pytorch(cpu, dtype):
    every = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype)[:, None]
    assert_same_values(cpu.product(every, identity(1), None, None, FP32), every.float())
    ordered = every.float().nan_to_num().sort(0).values
    middles = ordered[1:] / 2 + ordered[:-1] / 2
    x = torch.cat([middles, middles.nextafter(ordered[1:]), middles.nextafter(ordered[:-1]), every.float()])
    assert_same_values(cpu.product(x, identity(1), None, None, dtype), x.to(dtype))


@pytest.mark.parametrize("fmt", WEIGHT_FORMATS, ids=str)
def test_every_code_decodes_exactly(cpu, fmt):
    codes = torch.arange(256, dtype=torch.uint8).repeat(130)[torch.randperm(130 * 256)].view(130, 256)
    codes = codes.where(codes & 0x7F != 0x7F, 0) if fmt.element == "e4m3" else codes
    width = 256 * 8 // fmt.bits
    like = weight_of(fmt, 130, width)
    weight = Quantized(codes.view(like.data.dtype), like.sf, fmt, like.tensor_scale)
    x, expected = torch.eye(width), casts.dequantize(weight).T
    assert_same_values(cpu.linear(x, weight, None, None), expected)
    assert_same_values(cpu.product(x.to(BF16), weight, None, None, FP32), expected)
    for row in range(0, width, 3):
        assert_same_values(cpu.linear(x[row : row + 1], weight, None, None)[0], expected[row])


@pytest.mark.parametrize("fmt", [MXFP8, NVFP4], ids=str)
def test_every_scale_decodes_exactly(cpu, fmt):
    sf = torch.arange(256, dtype=torch.uint8)[:, None]
    sf = sf.view(torch.float8_e4m3fn) if fmt == NVFP4 else sf
    x = torch.eye(1, fmt.block[1])
    weight = Quantized(elements.encode(x.expand(256, -1), fmt.element), sf, fmt)
    for rows in (x, x.repeat(2, 1)):
        assert_same_values(cpu.linear(rows, weight, None, None)[0], casts.dequantize(weight)[:, 0])


@given(
    st.sampled_from(WEIGHT_FORMATS),
    st.sampled_from([None, *ACTIVATION_FORMATS]),
    st.sampled_from(DTYPES),
    st.sampled_from([0, 1, 2, 5, 7, 67, 140]),
    st.sampled_from([16, 35, 64, 131]),
    st.sampled_from([15, 16, 129, 256, 1025, 2176]),
    st.booleans(),
)
def test_linear(cpu, fmt, activation_format, dtype, tokens, rows, width, with_bias):
    x, bias = torch.randn(tokens, width + 3).to(dtype)[:, 3:], torch.randn(rows).to(dtype) if with_bias else None
    arguments = x, weight_of(fmt, rows, width, input_scales=activation_format == NVFP4 == fmt), bias, activation_format
    with poisoned():
        actual = cpu.linear(*arguments)
    assert_close(actual, layers.linear(*arguments) if tokens else x.new_empty(0, rows))


@pytest.mark.parametrize("recipe", SCHEMES)
@pytest.mark.parametrize(("tokens", "clamp"), [(1, None), (9, 0.7), (150, None)])
def test_mlp(cpu, recipe, tokens, clamp):
    """Each product on its own input, since a last bit that differs can move a code of the next cast."""
    (fmt, cast), x = vars(SCHEMES[recipe]).values(), torch.randn(tokens, 288) * 3
    gate_up, down, biases = weight_of(fmt, 2, 150, 288), weight_of(fmt, 288, 150), torch.randn(300)
    for x in x, x.to(BF16):  # noqa: B020
        with poisoned():
            hidden = cpu.product(x, gate_up, biases, cast, x.dtype, None, True, clamp)
            actual = cpu.mlp(x, gate_up, biases, down, biases[:288], cast, clamp)
        expected = reference.fused.activate(layers.linear(x, gate_up, biases, cast), clamp)
        assert_close(hidden.to(x.dtype), expected.to(x.dtype))
        assert_close(actual, layers.affine(layers.as_activations(hidden, cast, x.dtype), down, biases[:288], x.dtype))


@pytest.mark.parametrize(
    ("recipe", "input_scales"),
    [*((name, False) for name in SCHEMES), *((name, True) for name in ("nvfp4-a4", "fp8-channel", "int8"))],
)
@pytest.mark.parametrize("tokens", [1, 3, 200])
def test_experts(cpu, monkeypatch, recipe, input_scales, tokens):
    fmt, cast = vars(SCHEMES[recipe]).values()
    gate_up, down = (weight_of(fmt, 5, *shape, input_scales=input_scales) for shape in ((2, 72, 160), (160, 72)))
    if input_scales:  # one expert takes each row's own
        gate_up = Weight.of(*gate_up, gate_up.tensor_scale, gate_up.input_scale * torch.arange(5)[:, None], fmt)
    x, (weights, indices) = torch.randn(tokens, 160).to(BF16), torch.rand(tokens, 8).topk(3)
    indices = indices - 1  # -1, 5 and 6 name no expert
    weights[(indices < 0) | (indices > 4)] = torch.nan
    arguments = x, indices.int(), weights, gate_up, down, cast, 2.0
    with poisoned():
        actual = cpu.experts(*arguments)
        monkeypatch.setattr("fusequant.kernels.cpu.layers._MOST_VALUES", 1 << 15)
        in_parts = cpu.experts(*arguments)
    for result in actual, in_parts:
        assert_close(result, layers.experts(*arguments))


def test_the_thread_count_changes_no_result(cpu):
    arguments = activations(70, 1024), weight_of(NVFP4, 300, 1024), None, MXFP8
    before, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(cpu.linear(*arguments))
    finally:
        torch.set_num_threads(before)
    assert_same_bytes(results[1:], results[:1] * 2)


def test_scales_of_another_shape_are_refused(cpu):
    weight = weight_of(MXFP8, 8, 64)
    with pytest.raises(fq.FuseQuantError, match="no e4m3:1x32:e8m0 weight"):
        cpu.linear(torch.ones(1, 64), Quantized(weight.data, weight.sf[:4], MXFP8), None, None)
    with pytest.raises(fq.FuseQuantError, match="on meta"):
        cpu.linear(torch.ones(1, 64), weight, torch.ones(8, device="meta"), None)


def on_both(cpu, name, *arguments):
    with poisoned():
        return getattr(cpu, name)(*arguments), getattr(reference, name)(*arguments)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_add_norm(cpu, dtype):
    for tokens, width, terms, multiplier in [(1, 7168, 0, 1.0), (0, 8, 1, 1.0), (2, 161, 1, 1.0), (70, 160, 2, 0.22)]:
        residual, *addends = (activations(tokens, width, dtype) for _ in range(1 + terms))
        weight, router = torch.randn(width).to(dtype), (torch.randn(38, width) / 30).to(BF16)
        actual, expected = on_both(cpu, "add_norm", residual, Update(tuple(addends)), multiplier, weight, 1e-6, router)
        assert_same_bytes(actual[:2], expected[:2])
        assert_close(actual[2], expected[2])


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (256, Routing("sigmoid", 8, 8, 4, 2, True, 2.5)),
        (160, Routing("softmax", 6, 8, 3, factor=16.0)),
        (384, Routing("sqrtsoftplus", 6, normalized=True, factor=1.5, rounded=True)),
        (41, Routing("softmax", 41, normalized=True, rounded=True)),
    ],
    ids=str,
)
def test_route(cpu, experts, routing):
    logits, bias = torch.randn(40, experts) * 2, torch.randn(experts) / 5 if routing.scoring != "softmax" else None
    logits[1], logits[2], logits[3] = 0, torch.nan, logits[3] * (20 if routing.scoring == "sqrtsoftplus" else 1)
    (indices, weights), expected = on_both(cpu, "route", logits, bias, routing, BF16)
    assert torch.equal(indices, expected[0])
    torch.testing.assert_close(weights, expected[1], rtol=2**-7 if routing.rounded else 1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rotary", "given"),
    [
        (Rotary(Head(128, 128, 0), Head(128, 128, 0), 64, "halves"), None),
        (Rotary(Head(10, 0, 0), Head(10, 0, 0), 10, "pairs"), None),
        (latent(128, 512, 64, "pairs", SCHEMES["fp8"].activations), None),
        (latent(16, 200, 8, "pairs", INT8), None),
        (latent(16, 200, 8, "pairs", FP8_CHANNEL), 3e-3),
        (latent(7, 21, 6, "halves", None), None),
        (latent(16, 48, 8, "pairs_to_halves", NVFP4), 0.0),
        (latent(16, 48, 8, "pairs_to_halves", NVFP4), 3e-4),
    ],
)
def test_rope_and_store(cpu, rotary, given, dtype):
    key_heads, width = (1, rotary.key.width) if rotary.latent else (2, 2 * rotary.key.width)
    sizes = [6 * rotary.query.width] + [key_heads * rotary.key.width] * (1 if rotary.latent else 2)
    projected = torch.randn(6, sum(sizes)).to(dtype).split(sizes, 1)
    norms = [torch.randn(head.normed).to(dtype) if head.normed else None for head in rotary[:2]]
    where = torch.tensor([4, 5, 0, 11, 2, 2]), torch.randn(12, rotary.rotated), torch.tensor([70, 71, 3, 127, 128, 64])
    arguments = projected, norms, 1e-6, None if given is None else torch.tensor(given), rotary, *where
    caches = torch.full((2, 192, key_heads, width), 7.0, dtype=dtype)
    with poisoned():
        assert_same_bytes(cpu.rope_and_store(*arguments, caches[0]), reference.rope_and_store(*arguments, caches[1]))
    assert_same_bytes(*caches)


@pytest.mark.parametrize(
    ("own", "shared", "width", "dtype"), [(64, 0, 64, BF16), (128, 64, 128, FP16), (9, 4, 21, FP32)]
)
@pytest.mark.parametrize("window", [None, 50])
def test_prefill_attention(cpu, own, shared, width, dtype, window):
    """Requests are (queries, keys, offset): fresh prompts, second turns, and earlier and later segments of keys."""
    requests = [(129, 129, 0), (1, 1, 0), (5, 300, 295), (40, 60, 70), (30, 10, 900), (50, 30, -20)]
    counts, key_counts, offsets = torch.tensor(requests).T
    table = torch.stack([counts.cumsum(0) - counts, counts, key_counts.cumsum(0) - key_counts, key_counts, offsets], 1)
    queries = (torch.randn(counts.sum(), 6, own + shared) * 3).to(dtype)
    keys, common, values = (
        torch.randn(key_counts.sum(), 2, own + shared + width).to(dtype).split([own, shared, width], 2)
    )
    varlen = Varlen(tuple(Span(*row) for row in table.tolist()), table.int())
    arguments = queries, keys, common[:, :1] if shared else None, values, varlen, 0.1, window
    (actual, log_sums), (expected, expected_log_sums) = on_both(cpu, "prefill_attention", *arguments)
    sees = expected_log_sums[:, 0] > -1e9
    assert actual.isfinite().all() and log_sums.isfinite().all() and (log_sums[~sees] < -6e4).all() and not sees.all()
    assert_close(actual[sees], expected[sees])
    torch.testing.assert_close(log_sums[sees], expected_log_sums[sees], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "dtype"), [(140, 2, 64, BF16), (3, 3, 41, FP16), (4, 1, 6, FP32)]
)
def test_grouped_attention(cpu, heads, key_heads, width, dtype):
    for lengths, window in [([1], None), ([65, 1, 64, 62], None), ([1500], None), ([1500, 3, 256, 300], 200)]:
        queries = torch.randn(len(lengths), heads, width).to(dtype)
        arguments = queries, *scattered_pages(lengths, key_heads, 2 * width, dtype, window), 0.2, width, window
        assert_close(*on_both(cpu, "decode_attention", *arguments))


@pytest.mark.parametrize(
    ("recipe", "heads", "own", "rank", "rotated"),
    [
        ("fp8", 2, 128, 512, 64),
        ("nvfp4", 2, 128, 1100, 64),
        ("mxfp4", 18, 22, 64, 8),
        ("int4", 2, 22, 160, 8),
        ("int8", 2, 22, 47, 8),
        (None, 3, 15, 47, 6),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_latent_attention(cpu, recipe, heads, own, rank, rotated, dtype):
    weight = weight_of(recipe and SCHEMES[recipe].weights, heads * (own + own + 8), rank)
    for lengths in ([201], list(range(55, 74))):
        queries = torch.randn(len(lengths), heads, own + rotated).to(dtype)
        actual, absorbed = on_both(cpu, "absorb_queries", queries, weight, own)
        assert_close(actual, absorbed)
        arguments = absorbed, *scattered_pages(lengths, 1, rank + rotated, dtype), 0.05, own + 8, None, weight
        assert_close(*on_both(cpu, "decode_attention", *arguments))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_attention_over_chosen_latents(cpu, dtype, monkeypatch):
    monkeypatch.setattr("fusequant.kernels.cpu.steps._MOST_GATHERED", 2 * 128 * 72)
    weight, lengths = weight_of(MXFP8, 3 * (16 + 24), 64), [1, 69, 70, 71, 200]
    cache, pages = scattered_pages(lengths, 1, 72, dtype)
    scores = torch.rand(len(lengths), 200).where(torch.arange(200) < pages.seq_lens[:, None], -torch.inf)
    keys = Keys(cache, None, pages, chosen=sparse.top_k(scores, 70))
    arguments = torch.randn(len(lengths), 3, 24).to(dtype), [keys], 0.05, 24, None, weight
    assert_close(cpu.sparse_attention(*arguments), sparse.sparse_attention(*arguments))
