"""The decoder's steps against the reference."""

import pytest
import torch

import fusequant as fq
from fusequant.kernels.cuda import attention_steps
from fusequant.kernels.dispatch import BACKENDS
from fusequant.kernels.formats import NVFP4
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.steps import PAGE_SIZE, Head, Pages, Projection, Rotary, Routing, Sinkhorn, Span, Update, Varlen
from fusequant.runtime.packed_weight import PackedWeight
from fusequant.runtime.recipes import SCHEMES
from tests.kernels.test_layer_kernels import ONE_PRODUCT, assert_rows_close
from tests.support import activations, moved, poisoned, relative_error

BF16, FP16 = torch.bfloat16, torch.float16


def on_both(device, name, *arguments):
    with poisoned():
        actual = getattr(BACKENDS["hopper"], name)(*moved(arguments, device))
    assert BACKENDS["hopper"].failures() is None  # or the reference would have stood in
    return moved(actual, "cpu"), getattr(reference, name)(*arguments)


def packed(recipe, *shape):
    """Rows differ in size, so that reading the wrong scale shows."""
    values = (
        torch.randn(shape) * 2 ** torch.randn(*shape[:-1], 1) * 2 ** torch.randn(*shape[:-2], 1, 1) / shape[-1] ** 0.5
    )
    if recipe is None:
        return values.bfloat16()
    weight = PackedWeight(shape, SCHEMES[recipe])
    weight.assign(values, "weight")
    return weight.part()


@pytest.mark.parametrize(("width", "router_dtype"), [(160, BF16), (7168, torch.float32)])
def test_add_norm(kernel_device, width, router_dtype):
    weight, router = torch.randn(width).to(BF16), (torch.randn(6, width) / 30).to(router_dtype)
    for tokens, terms, top_k, multiplier in [(1, 0, 0, 1.0), (2, 1, 11, 1.0), (3, 2, 0, 0.22), (1, 0, 2, 0.5)]:
        residual, *addends = (activations(tokens, width) for _ in range(1 + terms))
        routes = (activations(tokens * top_k, width), torch.rand(tokens, top_k)) if top_k else ()
        if top_k:
            routes[0][1], routes[1][0, 1] = torch.nan, 0  # as for a route to another rank
        arguments = residual, Update(tuple(addends), *routes), multiplier, weight, 1e-6, router
        for actual, expected in zip(*on_both(kernel_device, "add_norm", *arguments), strict=True):
            assert_rows_close(actual, expected.double(), 1e-3)
    without_router = (results[:2] for results in on_both(kernel_device, "add_norm", *arguments[:-1]))
    for actual, expected in zip(*without_router, strict=True):
        assert_rows_close(actual, expected.double(), 1e-3)


def test_total(kernel_device):
    for tokens, terms, top_k in [(1, 1, 8), (3, 2, 11), (2, 0, 2)]:
        rows, weights = activations(tokens * top_k, 520), torch.rand(tokens, top_k)
        rows[1], weights[0, 1] = torch.nan, 0
        actual, expected = on_both(
            kernel_device, "total", rows, weights, [activations(tokens, 520) for _ in range(terms)]
        )
        assert_rows_close(actual, expected.double(), 1e-3)


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (256, Routing("sigmoid", 8, 8, 4, 2, True, 2.5)),
        (160, Routing("softmax", 6, 8, 3, factor=16.0)),
        (384, Routing("sqrtsoftplus", 6, normalized=True, factor=1.5, rounded=True)),
        (40, Routing("softmax", 8, normalized=True, rounded=True)),
    ],
    ids=str,
)
def test_route(kernel_device, experts, routing):
    logits, bias = torch.randn(9, experts) * 2, torch.randn(experts) / 5 if routing.scoring != "softmax" else None
    logits[1], logits[2], logits[3] = 0, torch.nan, logits[3] * (20 if routing.scoring == "sqrtsoftplus" else 1)
    (indices, weights), expected = on_both(kernel_device, "route", logits, bias, routing, BF16)
    assert torch.equal(indices, expected[0])
    torch.testing.assert_close(weights, expected[1], rtol=2**-7 if routing.rounded else 1e-5, atol=0, equal_nan=True)


def test_the_first_use_check_passes_over_other_ranks_rows(kernel_device):
    """Hopper checks INT4's GEMV, which leaves those rows unwritten. This rank has experts 4 and 5 of 8."""
    gate_up = [Projection(activations(1, 128), packed("int4", 2, 2, 16, 128), None, None, True)]
    arguments = gate_up, torch.arange(8.0)[None], None, Routing("softmax", 3), None, 4
    actual, expected = on_both(kernel_device, "route_and_project", *arguments)
    assert actual[0].tolist() == expected[0].tolist() == [[2, 2, 1]]


def test_weigh_streams(kernel_device):
    arguments = torch.randn(35, 24) * 3, torch.randn(24), torch.tensor([0.5, 2.0, 20.0]), Sinkhorn(4, 20, 1e-6)
    torch.testing.assert_close(*on_both(kernel_device, "weigh_streams", *arguments), rtol=1e-4, atol=1e-6)


def latent(own, rank, rotated, pairing, cast):
    return Rotary(Head(own + rotated, 0, own), Head(rank + rotated, rank, rank), rotated, pairing, True, cast)


@pytest.mark.parametrize(
    ("rotary", "given"),
    [
        (Rotary(Head(128, 128, 0), Head(128, 128, 0), 64, "halves"), None),
        (latent(128, 512, 64, "pairs", SCHEMES["fp8"].activations), None),
        (latent(16, 48, 8, "pairs_to_halves", NVFP4), 0.0),
        (latent(16, 48, 8, "pairs_to_halves", NVFP4), 3e-4),
    ],
    ids=["grouped", "fp8", "nvfp4", "nvfp4 with a scale"],
)
def test_rope_and_store(kernel_device, rotary, given):
    key_heads, width = (1, rotary.key.width) if rotary.latent else (2, 2 * rotary.key.width)
    sizes = [6 * rotary.query.width] + [key_heads * rotary.key.width] * (1 if rotary.latent else 2)
    projected = torch.randn(6, sum(sizes)).to(BF16).split(sizes, 1)
    norms = [torch.randn(head.normed).to(BF16) if head.normed else None for head in rotary[:2]]
    angles, slots = torch.rand(12, rotary.rotated // 2) * 7, torch.tensor([70, 71, 3, 127, 128, 64]).int()
    where = torch.tensor([4, 5, 0, 11, 2, 2]).int(), torch.cat([angles.cos(), angles.sin()], 1), slots
    arguments = projected, norms, 1e-6, None if given is None else torch.tensor(given), rotary, *where
    caches = [torch.full((192, key_heads, width), 7.0, dtype=BF16, device=device) for device in (kernel_device, "cpu")]
    with poisoned():
        actual = attention_steps.rope_and_store(*moved(arguments, kernel_device), caches[0])
    expected = reference.rope_and_store(*arguments, caches[1])
    assert relative_error(actual, expected) < 1e-3 and relative_error(caches[0][slots], caches[1][slots]) < 1e-3
    assert (caches[0] != 7).any((1, 2)).sum() == len(slots)


def assert_prefills(kernel_device, own, shared, value_width, dtype):
    """Requests are (queries, keys, offset): fresh prompts, second turns, and earlier and later segments of keys."""
    ragged = [(129, 129, 0), (1, 1, 0), (5, 700, 695), (300, 260, 900), (300, 100, -200), (390, 390, 0)]
    for requests, window in [([(1, 1, 0)], None), (ragged, None), (ragged, 150)]:
        counts, key_counts, offsets = torch.tensor(requests).T
        table = torch.stack(
            [counts.cumsum(0) - counts, counts, key_counts.cumsum(0) - key_counts, key_counts, offsets], 1
        )
        varlen = Varlen(tuple(Span(*row) for row in table.tolist()), table.int())
        queries = (torch.randn(counts.sum(), 6, own + shared) * 3).to(dtype)
        rows = torch.randn(key_counts.sum() + 3, 2, own + shared + value_width).to(dtype)
        rows[-3:] = torch.nan
        keys, common, values = rows[:-3].tensor_split([own, own + shared], -1)
        arguments = queries, keys, common[:, :1] if shared else None, values, varlen, 0.1, window
        (actual, log_sums), (expected, expected_log_sums) = on_both(kernel_device, "prefill_attention", *arguments)
        sees = expected_log_sums[:, 0] > -1e9
        assert actual.isfinite().all() and log_sums.isfinite().all() and (log_sums[~sees] < -6e4).all()
        assert_rows_close(actual[sees], expected[sees].double(), 2 * ONE_PRODUCT)
        torch.testing.assert_close(log_sums[sees], expected_log_sums[sees], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("own", "shared", "value_width"), [*attention_steps.PREFILL_WIDTHS, (16, 8, 24)])
def test_prefill_attention(kernel_device, own, shared, value_width):
    assert_prefills(kernel_device, own, shared, value_width, FP16 if own == 64 else BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
def test_prefill_attention_of_wide_heads_on_pytorch_s_kernel(dtype):
    assert_prefills("cuda", 148, 64, 132, dtype)
    assert_prefills("cuda", 256, 0, 256, dtype)


def scattered_pages(lengths, heads, width, dtype=BF16, window=None):
    """Pages in any order. What no query may see is NaN, and the pages behind a window are gone."""
    columns = max(lengths) // PAGE_SIZE + 2
    table = (torch.randperm(len(lengths) * columns) + 1).view(len(lengths), -1).int()
    cache = torch.full(((table.numel() + 1) * PAGE_SIZE, heads, width), torch.nan, dtype=dtype)
    for pages, length in zip(table, lengths, strict=True):
        seen = torch.arange(length)[-(window or length) :]
        cache[pages[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE] = torch.randn(len(seen), heads, width).to(dtype)
        pages[: seen[0] // PAGE_SIZE] = 0
    return cache, Pages(table, torch.tensor(lengths).int())


@pytest.mark.parametrize(("heads", "key_heads", "width", "dtype"), [(40, 2, 128, BF16), (3, 3, 40, FP16)])
def test_grouped_attention(kernel_device, heads, key_heads, width, dtype):
    for lengths, window in [([1], None), ([65, 1, 64, 62], None), ([4500], None), ([4500, 3, 256, 300], 200)]:
        queries = torch.randn(len(lengths), heads, width).to(dtype)
        arguments = queries, *scattered_pages(lengths, key_heads, 2 * width, dtype, window), 0.2, width, window
        actual, expected = on_both(kernel_device, "decode_attention", *arguments)
        assert_rows_close(actual, expected.double(), 2 * ONE_PRODUCT)


@pytest.mark.parametrize(
    ("recipe", "heads", "own", "rank", "rotated"),
    [("fp8", 2, 128, 512, 64), ("nvfp4", 2, 128, 512, 64), ("mxfp4", 18, 24, 64, 8), (None, 3, 16, 48, 8)],
)
def test_latent_attention(kernel_device, recipe, heads, own, rank, rotated):
    weight = packed(recipe, heads * (own + own + 8), rank)
    for lengths in ([201], list(range(62, 72))):
        queries = torch.randn(len(lengths), heads, own + rotated).to(BF16)
        actual, absorbed = on_both(kernel_device, "absorb_queries", queries, weight, own)
        assert_rows_close(actual, absorbed.double(), 1e-3)
        arguments = absorbed, *scattered_pages(lengths, 1, rank + rotated), 0.05, own + 8, None, weight
        actual, expected = on_both(kernel_device, "decode_attention", *arguments)
        assert_rows_close(actual, expected.double(), 2 * ONE_PRODUCT)


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", "mxfp4", "mxfp8"])
class TestThinProducts:
    def test_three_that_share_an_input(self, kernel_device, recipe):
        x, fmt = activations(2, 4448)[:, 32:], SCHEMES[recipe].activations
        projections = [Projection(x, packed(recipe, rows, 4416), fmt) for rows in (331, 8)]
        projections.append(Projection(x, packed(recipe, 130, 4416), fmt, torch.randn(130).to(BF16) / 99))
        for actual, expected in zip(*on_both(kernel_device, "project", projections, BF16), strict=True):
            assert_rows_close(actual, expected.double(), ONE_PRODUCT)

    def test_one_alone_with_most_warps_idle(self, kernel_device, recipe):
        projection = Projection(activations(1, 160), packed(recipe, 2000, 160), SCHEMES[recipe].activations)
        (actual,), (expected,) = on_both(kernel_device, "project", [projection], BF16)
        assert_rows_close(actual, expected.double(), ONE_PRODUCT)

    def test_shared_and_routed_experts(self, kernel_device, recipe):
        fmt, indices = fq.Recipe(recipe).linears.activations, torch.tensor([[4, 0, 2], [1, 4, 3]])
        inputs = [(torch.randn(2, 1184) * 2).to(BF16)] * 2
        for gated, shapes in ((True, [(2, 352, 1184), (2, 160, 1184)]), (False, [(1184, 352), (1184, 160)])):
            shared, routed = packed(recipe, *shapes[0]), packed(recipe, 5, *shapes[1])
            projections = Projection(inputs[0], shared, fmt), Projection(inputs[1], routed, fmt, None, True)
            actual, inputs = on_both(kernel_device, "project", projections, BF16, indices, gated, 3.0)
            for ours, theirs in zip(actual, inputs, strict=True):
                assert_rows_close(ours, theirs.double(), ONE_PRODUCT)
