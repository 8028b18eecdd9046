"""The kernels of sparse attention, FP8 rows and residual streams against the reference: emulated, and on a Hopper."""

import pytest
import torch

import fusequant as fq
from fusequant.kernels import dispatch
from fusequant.kernels.cuda import sparse_samples, sparse_steps
from fusequant.kernels.formats import MXFP4, Format
from fusequant.kernels.reference import sparse, streams
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.steps import (
    PAGE_SIZE,
    Angles,
    Compression,
    Groups,
    HyperConnection,
    Keys,
    Pages,
    Routing,
    RowFormat,
    Rows,
    Sinkhorn,
    Slots,
    Transform,
    Update,
)
from tests.kernels.test_emulated_gemms import emulated
from tests.kernels.test_layer_kernels import ONE_PRODUCT, assert_rows_close
from tests.kernels.test_step_kernels import packed
from tests.support import activations, moved, poisoned, relative_error

pytestmark = pytest.mark.matrix
BF16, FP16, slow = torch.bfloat16, torch.float16, pytest.mark.exhaustive
V4_ROW, LATENT_ROW = RowFormat(BF16, 512, 448, 64, True), RowFormat(BF16, 576, 512, 128)
INDEX_ROW, FP8_BLOCKS = RowFormat(BF16, 128, 128, 32, True), Format("e4m3", (1, 128), "e8m0")


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return emulated(request, "sm_90a") if request.param == "emulated" else request.getfixturevalue("gpu")


def on_both(device, twin, *arguments):
    """The kernel's result, the reference's, and the kernel's own copy of the arguments."""
    own = moved(arguments, device)
    with poisoned():
        actual = getattr(sparse_steps, twin.__name__)(*own)
    return moved(actual, "cpu"), twin(*arguments), moved(own, "cpu")


def angles_for(positions, rotated=64):
    """Every second table's, as V4 has them."""
    turns = torch.rand(int(positions.max()) + 1, rotated // 2) * 7
    return Angles(positions.int(), torch.cat([turns.cos(), turns.sin()] * 2, 1).chunk(2, 1)[1])


def unwritten(slots, fmt, heads=1):
    """NaN in every format."""
    shape = (slots, heads, sum(fmt.sizes))
    return torch.full(shape, 255, dtype=torch.uint8) if fmt.coded else torch.full(shape, 255).byte().view(fmt.dtype)


def plain(width, dtype=BF16):
    return RowFormat(dtype, width, 0, 8)


def or_none(fmt):
    return fmt if fmt.coded else None


def assert_nearly_all_equal(actual, expected):
    """A sum in another order moves a rare value to its neighbour."""
    assert (actual != expected).float().mean() < 0.005 and relative_error(actual, expected) < 0.01


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP16, marks=slow)], ids=str)
def test_fp8_rows_and_the_indexers_casts_are_the_reference_s_bit_for_bit(device, dtype):
    slots, latent, grouped = (
        torch.tensor([70, 3, 127, 64, 5]).int(),
        LATENT_ROW._replace(dtype=dtype),
        RowFormat(dtype, 80, 80, 40),
    )
    x = [activations(5, width).clamp(-6e3, 6e3).to(dtype) for width in (576, 240, 384)]
    x[0][1], x[0][2, :128], x[2][0, :128] = 0, 1e-7, 0
    jobs = [
        Rows(x[0], Transform(576), (), Slots(unwritten(128, latent), latent, slots)),
        Rows(x[1], Transform(80), (), Slots(unwritten(128, grouped, 3), grouped, slots, torch.tensor([0.003, 0.7]))),
        Rows(x[2], Transform(128, hadamard=True, cast=MXFP4 if dtype == BF16 else FP8_BLOCKS)),
    ]
    (actual,), (expected,), (own,) = on_both(device, sparse.make_rows, jobs)
    assert torch.equal(actual, expected)
    assert all(torch.equal(ours.slots.cache, theirs.slots.cache) for ours, theirs in zip(own[:2], jobs, strict=False))


@slow
def test_the_rows_of_v32_s_and_glm_s_indexers_and_v4_s_way_back(device):
    fmt, slots = INDEX_ROW._replace(block=128), torch.randperm(64)[:19].int()
    how = Transform(128, "layer", 1e-6, 0, 64, "halves", hadamard=True, cast=FP8_BLOCKS)
    jobs = [
        Rows(torch.randn(19, 128).to(BF16) + 1, how, tuple(torch.randn(2, 128)), Slots(unwritten(64, fmt), fmt, slots)),
        Rows(torch.randn(19, 3 * 72).to(BF16), Transform(72, rotated=64, pairing="pairs_to_halves")),
        Rows(torch.randn(19, 1024).to(BF16), Transform(512, rotated_from=448, rotated=64, inverse=True)),
    ]
    actual, expected, (own, _) = on_both(device, sparse.make_rows, jobs, angles_for(torch.randperm(19)))
    for rows, job in ((actual, own[0]), (expected, jobs[0])):
        rows.append(sparse.decode_rows(job.slots.cache[slots], fmt))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_nearly_all_equal(ours, theirs)


def ragged_groups(requests, rate, all_rows):
    """`requests` are (cached, new) tokens."""
    seq_lens = torch.cat([torch.arange(cached + 1, cached + new + 1) for cached, new in requests]).int()
    sequences = torch.arange(len(requests)).repeat_interleave(torch.tensor(requests)[:, 1]).int()
    columns = int(seq_lens.max()) // PAGE_SIZE + 1
    tables = [
        (torch.randperm(len(requests) * (columns + 1)) + 1).view(len(requests), -1).int()[:, 1:] for _ in range(2)
    ]
    slots = sparse.slots_of(tables[0][sequences], seq_lens[:, None] - 1)[:, 0].int()
    rows = (all_rows | (seq_lens % rate == 0) | (seq_lens == 1)).nonzero()[:, 0].int()
    return Groups(rows, sequences[rows], seq_lens, slots, *tables), len(requests) * (columns + 1) + 1


@pytest.mark.parametrize(
    ("rate", "halves", "fmt"),
    [(4, 2, V4_ROW), pytest.param(128, 1, plain(512), marks=slow), pytest.param(10, 1, V4_ROW, marks=slow)],
)
def test_a_layer_of_v4_makes_all_its_rows_in_one_launch(device, rate, halves, fmt):
    """A prefill, one in which no group ends, and a step with drafted tokens."""
    normed, index = Transform(512, "rms", 1e-6, 448, 64), Transform(128, None, 0.0, 64, 64, hadamard=True, cast=MXFP4)
    prefill, step = [(0, rate + 9), (2 * rate - 3, 5), (63, 18)], [(rate - 1, 1), (5, 1), (3 * rate - 2, 3), (0, 1)]
    for requests, all_rows in [(prefill, False), ([(0, 3)], False), (step, True)]:
        groups, pages = ragged_groups(requests, rate, all_rows)
        tokens, weight = len(groups.seq_lens), torch.randn(512).to(BF16)

        def compression(how, own, tokens=tokens, pages=pages, slots=groups.slot_mapping):
            values, gates = (torch.randn(2, tokens, halves * how.width) * 3).to(BF16)
            recent = torch.randn(pages * PAGE_SIZE, 1, 2 * halves * how.width).to(BF16)
            recent[slots], recent[:PAGE_SIZE] = torch.nan, torch.nan
            bias, entries = torch.randn(rate, halves * how.width), unwritten(pages * -(-PAGE_SIZE // rate), own)
            return Compression(values, gates, bias, how, torch.randn(how.width), recent, entries, or_none(own))

        window = Slots(unwritten(pages * PAGE_SIZE, fmt), or_none(fmt), groups.slot_mapping)
        x = [torch.randn(tokens, width).to(BF16) for width in (1024, 512, 384)]
        jobs = [Rows(x[0], normed), Rows(x[1], normed, (weight,), window), Rows(x[2], index)]
        compressions = [compression(normed, fmt), compression(index._replace(norm="rms", eps=1e-6), INDEX_ROW)]
        given = jobs, angles_for(groups.seq_lens - 1), compressions, groups
        actual, expected, own = on_both(device, sparse.make_rows, *given)
        for rows, (own_jobs, _, pooled, _) in ((actual, own), (expected, given)):
            rows.append(sparse.decode_rows(*own_jobs[1].slots[:2]))
            rows += [
                part for each in pooled for part in (each.recent, sparse.decode_rows(each.entries[1:], each.format))
            ]
        for ours, theirs in zip(actual, expected, strict=True):
            is_written = theirs.isfinite()
            assert torch.equal(ours.isfinite(), is_written)
            if is_written.any():
                assert_nearly_all_equal(ours[is_written], theirs[is_written])
        assert expected[4].isfinite().all(2).sum() == (groups.seq_lens % rate == 0).sum()


def scattered(lengths, fmt, heads=1, stride=1, window=None, top_k=None, each=1):
    """Each sequence has `each` queries, the last at its length. What none of them may see is NaN."""
    table = (torch.randperm(len(lengths) * (max(lengths) // PAGE_SIZE + 2)) + 1).view(len(lengths), -1).int()
    seq_lens = (torch.tensor(lengths)[:, None] - torch.arange(each).flip(0)).clamp(min=1).flatten().int()
    keys = Keys(
        unwritten((table.numel() + 1) * -(-PAGE_SIZE // stride), fmt, heads),
        or_none(fmt),
        Pages(table, seq_lens),
        stride,
    )
    numbers, visible = torch.arange(keys.most), seq_lens[:, None] // stride
    seen, chosen = (numbers < visible) & (numbers >= visible - (window or keys.most)), None
    if top_k:
        chosen = sparse.top_k(torch.rand(seen.shape).where(seen, -torch.inf), top_k)
        seen = (numbers[:, None] == chosen[:, None]).any(2)
    slots = sparse.slots_of(table, (numbers.expand(len(table), -1) + 1) * stride - 1, stride)
    slots = slots[seen.unflatten(0, (len(table), -1)).any(1)]
    rows = (torch.randn(len(slots), heads, fmt.width) * 2 ** torch.randn(len(slots), heads, 1).clamp(-1, 1)).to(
        fmt.dtype
    )
    keys.cache[slots] = sparse.encode_rows(rows, fmt) if fmt.coded and len(rows) else 0 if fmt.coded else rows
    return keys._replace(window=window, chosen=chosen)


@pytest.mark.parametrize(
    ("fmt", "heads", "stride"),
    [
        (INDEX_ROW, 12, 4),
        (INDEX_ROW, 8, 4),
        pytest.param(plain(128), 64, 1, marks=slow),
        pytest.param(plain(128, FP16), 32, 1, marks=slow),
        pytest.param(plain(40, FP16), 3, 10, marks=slow),
    ],
)
def test_index_scores(device, fmt, heads, stride):
    """WGMMA takes heads in eights, and has 384 keys and 64 queries in a thread block."""
    most, queries_each = (140, 35) if heads % 8 else (400, 70)
    for lengths, each in [([1, 70 * stride, 64], 1), ([most * stride, 35], queries_each)]:
        queries, weights = torch.randn(len(lengths) * each, heads, fmt.width), torch.randn(len(lengths) * each, heads)
        keys = scattered(lengths, fmt, stride=stride, each=each)
        actual, expected, _ = on_both(device, sparse.index_scores, queries.to(fmt.dtype), weights.to(fmt.dtype), keys)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_top_k_is_the_reference_s_among_ties_and_over_several_rounds(device, monkeypatch):
    monkeypatch.setattr(sparse_steps, "SEGMENT", 1024 if device.type == "cpu" else sparse_steps.SEGMENT)
    for width, count in [(1, 5), (700, 512), (512, 512), (sparse_steps.SEGMENT * 2 + 77, 400)]:
        scores = torch.randn(7, width) * 30
        scores[5], scores[6] = torch.finfo().min, torch.arange(width).ge(count) * -3e38  # a bin that wins whole
        scores[1], scores[2, width // 9 :] = scores[1].div(40).round(), -torch.inf
        scores[3] = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, -1e-45, 1e-45, -3.0])[
            torch.randint(8, (width,))
        ]
        scores[4] = -1 - torch.rand(width) * 1e-5
        actual, expected, _ = on_both(device, sparse.top_k, scores, count)
        assert torch.equal(actual, expected)


def assert_attends(device, heads, key_width, sources, width, sinks=None, weight=None, tolerance=2 * ONE_PRODUCT):
    queries = torch.randn(len(sources[0].pages.seq_lens), heads, key_width).to(
        sparse_steps.format_of(*sources[0][:2]).dtype
    )
    arguments = queries, sources, 1.5 * key_width**-0.5, width, sinks, weight
    actual, expected, _ = on_both(device, sparse.sparse_attention, *arguments)
    assert_rows_close(actual.unflatten(1, (heads, -1)), expected.unflatten(1, (heads, -1)).double(), tolerance)


@pytest.mark.parametrize("fmt", [V4_ROW, pytest.param(plain(512), marks=slow)], ids=["fp8", "bf16"])
def test_attention_over_a_window_and_chosen_entries_with_sinks(device, fmt):
    """The first entry is missing for the shortest. Three queries have too many thread blocks to split their keys."""
    for lengths, heads in [([3, 400, 70], 64), *[([500], 20)] * (not fmt.coded)]:
        sources = [scattered(lengths, fmt, window=40), scattered(lengths, fmt, stride=4, top_k=30)]
        assert_attends(device, heads, 512, sources, 512, torch.randn(heads) * 3)


@pytest.mark.parametrize(
    ("fmt", "key_heads", "heads"),
    [(RowFormat(BF16, 80, 80, 40), 2, 6), pytest.param(plain(256, FP16), 2, 80, marks=slow)],
)
def test_grouped_attention_in_splits_and_whole(device, fmt, key_heads, heads):
    for lengths, each, window in [([700], 1, None), ([1, 330], 1, None), ([300, 65], 2, 100)]:
        keys = scattered(lengths, fmt, key_heads, window=window, each=each)
        assert_attends(device, heads, fmt.width // 2, [keys], fmt.width // 2)


@pytest.mark.parametrize(
    "fmt",
    [
        LATENT_ROW,
        *(pytest.param(fmt, marks=slow) for fmt in (V4_ROW, plain(576, FP16), RowFormat(FP16, 576, 512, 32, True))),
    ],
    ids=lambda fmt: f"{fmt.width}-{fmt.coded}-{fmt.block}",
)
@pytest.mark.parametrize("multiprocessors", [1, pytest.param(18, marks=slow)], ids=["whole", "split"])
def test_attention_by_wgmma_reuses_its_stages_and_rescales(device, monkeypatch, fmt, multiprocessors):
    """Queries see no key, few, and five tiles of them. Three loud keys in the fourth make the totals rescale."""
    monkeypatch.setattr("fusequant.kernels.settings.usable_multiprocessors", lambda device: multiprocessors)
    keys, heads = scattered([1, 40, 900], fmt, stride=2, top_k=290), 64 if multiprocessors == 1 else 72
    slots = sparse.slots_of(keys.pages.block_table[2:], keys.chosen[2:, 200:203] * 2 + 1, 2)[0]
    loud = sparse.decode_rows(keys.cache[slots], or_none(fmt)) * 8
    keys.cache[slots] = sparse.encode_rows(loud, fmt) if fmt.coded else loud
    assert sparse_steps.attention_tiling(loud.expand(3, heads, -1), [keys], fmt.width, 512).by_wgmma
    assert_attends(device, heads, fmt.width, [keys], 512, torch.randn(heads) * 3)


@pytest.mark.parametrize(
    ("fmt", "heads", "stride"),
    [
        (LATENT_ROW, 1, 1),
        (V4_ROW, 1, 4),
        (V4_ROW, 2, 128),
        pytest.param(LATENT_ROW._replace(dtype=FP16), 1, 10, marks=slow),
    ],
)
@pytest.mark.parametrize("columns", [5, 9], ids=["by table", "whole cache"])
def test_decoded_pages_hold_the_reference_s_rows(device, fmt, heads, stride, columns):
    keys = scattered([130, 5, 300], fmt, heads, stride)
    table = torch.nn.functional.pad(keys.pages.block_table, (0, 3))[:, :columns]
    keys = keys._replace(pages=keys.pages._replace(block_table=table))
    with poisoned():
        actual = moved(sparse_steps.decode_pages(moved(keys, device)), "cpu")
    tokens = torch.arange(5 * PAGE_SIZE).expand(3, -1)
    ours, theirs = (own.cache[sparse.slots_of(own.pages.block_table, tokens, stride)] for own in (actual, keys))
    assert actual.format is None and ours.isfinite().any() and len(actual.cache) <= len(keys.cache)
    torch.testing.assert_close(ours, sparse.decode_rows(theirs, fmt), rtol=0, atol=0, equal_nan=True)


def test_rows_that_many_queries_read_are_decoded_once(device, monkeypatch):
    monkeypatch.setattr(sparse_steps, "_READS_A_ROW", 1)
    sources = [scattered([60], V4_ROW, window=40, each=4), scattered([60], V4_ROW, stride=4, top_k=9, each=4)]
    sources = [keys._replace(pages=keys.pages._replace(block_table=keys.pages.block_table[:, :1])) for keys in sources]
    assert sparse_steps.attention_tiling(torch.empty(4, 64, 512, device=device), sources, 512, 512).decodes_first
    assert_attends(device, 64, 512, sources, 512, torch.randn(64) * 3)


@pytest.mark.parametrize(
    ("sequences", "length", "each", "stride", "expected"),
    [
        (1, 131072, 512, 1, True),
        (2, 4096, 400, 1, True),
        (1, 32768, 2048, 128, True),
        (1, 131072, 100, 1, False),
        (128, 2048, 2, 1, False),
        (1, 1 << 18, 910, 1, False),
    ],
)
def test_rows_are_decoded_first_where_that_pays_and_so_is_the_sample(
    monkeypatch, sequences, length, each, stride, expected
):
    """V3.2's chosen keys, or V4's window and entries. The last case would take too much memory."""
    monkeypatch.setattr("fusequant.kernels.settings.usable_multiprocessors", lambda device: 132)
    fmt, tokens = LATENT_ROW if stride == 1 else V4_ROW, sequences * each
    pages = Pages(torch.empty(sequences, length // PAGE_SIZE), torch.empty(tokens))
    keys = Keys(unwritten(1, fmt).expand(sequences * length, -1, -1), fmt, pages, stride)
    sources = (
        [keys._replace(chosen=torch.empty(1, 2048))] if stride == 1 else [keys._replace(stride=1, window=128), keys]
    )
    call = torch.empty(1, 128 if stride == 1 else 64, fmt.width, dtype=BF16).expand(tokens, -1, -1), sources, 1.0, 512
    for queries, own, *_ in (call, sparse_samples.SAMPLERS["sparse_attention"](torch.Generator(), *call)):
        assert sparse_steps.attention_tiling(queries, own, fmt.width, 512).decodes_first == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("fmt", "heads", "stride"), [(LATENT_ROW, 128, 1), (V4_ROW, 64, 4), (V4_ROW, 64, 128)])
def test_a_prefill_of_real_widths_passes_its_check_and_is_the_reference_s(gpu, fmt, heads, stride):
    shape = {"lengths": [1500, 700], "fmt": fmt, "each": 300}
    sources = [scattered(**shape, window=128)] * (stride > 1)
    sources += [scattered(**shape, stride=stride, top_k=256 if stride < 128 else None)]
    given = moved((torch.randn(600, heads, fmt.width).to(BF16), sources, 0.06, 512, torch.randn(heads)), gpu)
    assert sparse_steps.attention_tiling(*given[:2], fmt.width, 512).decodes_first
    with fq.set_backend("hopper"), poisoned():  # which raises if the check fails
        actual = dispatch.BACKENDS["hopper"].sparse_attention(*given)
    expected = sparse.sparse_attention(*given).cpu().double()
    assert_rows_close(actual.view(-1, 512), expected.view(-1, 512), 2 * ONE_PRODUCT)


@slow
def test_a_query_that_sees_no_key_gets_zeros(device):
    fmt, queries = plain(32), torch.randn(1, 4, 32).to(BF16)
    for top_k in (5, 200):
        keys = scattered([3], fmt, stride=4, top_k=top_k)
        assert not on_both(device, sparse.sparse_attention, queries, [keys], 0.2, 32)[0].any()


@slow
@pytest.mark.parametrize("fmt", [LATENT_ROW, plain(576)], ids=["fp8", "bf16"])
def test_latent_attention_over_chosen_keys(device, fmt, monkeypatch):
    """Beyond a few tokens, PyTorch applies a BF16 copy of the weight, and the latents' sum is rounded before."""
    monkeypatch.setattr(sparse_steps, "MOST_EXPANDED", 2)
    for lengths, each, heads, roundings in [([900], 1, 3, 2), ([20, 150], 2, 64, 5)]:
        keys, weight = scattered(lengths, fmt, top_k=300 // each**2, each=each), packed("fp8", heads * 256, 512)
        weight.sf.mul_(0.25)
        assert_attends(device, heads, 192, [keys], 128, None, weight, roundings * ONE_PRODUCT)


def test_plain_products(device):
    for tokens, width in [(1, 4096), (2, 520)]:
        weights = [torch.randn(rows, width).to(BF16) for rows in (9, 4, 1, 16, 6)]
        actual, expected, _ = on_both(device, reference.project_plain, activations(tokens, width), weights)
        torch.testing.assert_close(actual, expected, rtol=2**-7, atol=0)


def test_hash_routing(device):
    routing = Routing("sqrtsoftplus", 6, normalized=True, factor=1.5, rounded=True)
    logits, table = torch.randn(35, 256) * torch.rand(35, 1) * 20, torch.randint(256, (99, 6))
    actual, expected, _ = on_both(
        device, reference.route_by_table, logits, table, torch.randint(99, (35,)), routing, BF16
    )
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("count", "width", "dtype"), [(4, 2184, torch.float32), pytest.param(3, 160, BF16, marks=slow)]
)
def test_hyper_connections(device, count, width, dtype):
    """The first connection, those after attention and after experts, and the last."""
    sinkhorn, router, norm = (
        Sinkhorn(count, 20, 1e-6),
        (torch.randn(11, width) / 30).to(BF16),
        torch.randn(width).to(dtype),
    )
    for tokens, terms, top_k, rows in [(1, 0, 0, count + 2), (9, 1, 0, count + 2), (2, 1, 6, count + 2), (1, 2, 0, 1)]:
        weight = (torch.randn(rows * count, count * width) / 30).to(dtype)
        connection = HyperConnection(
            weight, torch.randn(rows * count).to(dtype), (torch.rand(min(rows, 3)) + 0.5).to(dtype)
        )
        routes = (activations(tokens * top_k, width), torch.rand(tokens, top_k)) if top_k else ()
        update = Update(tuple(activations(tokens, width) for _ in range(terms)), *routes)
        given = activations(tokens, count * width).view(tokens, count, width), update
        mixing = torch.rand(tokens, count + 1, count) if terms else None
        (ours, products), (theirs, whole), _ = on_both(device, streams.spread_streams, *given, mixing, weight)
        assert_rows_close(ours, theirs.double(), 1e-3)
        for part in (slice(-1), slice(-1, None)):
            assert_rows_close(products.sum(1)[:, part], whole[:, 0, part].double(), 1e-3)
        arguments = ours, products, connection, sinkhorn, 1e-6, norm, 1e-6, router if top_k else None
        for actual, expected in zip(*on_both(device, streams.merge_streams, *arguments)[:2], strict=True):
            assert (actual is None) == (expected is None)
            if expected is not None:
                assert_rows_close(actual, expected.double(), 2e-3)
