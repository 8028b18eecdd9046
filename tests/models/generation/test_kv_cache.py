"""Caches that callers keep."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Cache, DynamicCache

import fusequant as fq
from fusequant.models.generation.kv_cache import KVCache
from fusequant.runtime.decoder.kv_cache import BlockTables, CacheSpec, PagePool, flatten
from tests.models.generation.support import assert_same, on_modules, patched, tokens

KINDS = ["deepseek_v3", "deepseek_v32", "deepseek_v4", "qwen2"]


@pytest.mark.parametrize("family", KINDS)
def test_a_cache_is_copied_reordered_and_cropped_in_its_pages(device, family, small_limits, stays_paged):
    model, ids = patched(device, family), tokens(device, 2, 80)
    cache = DynamicCache(config=model.config)
    assert model(ids[:, :70], past_key_values=cache).past_key_values is cache and isinstance(cache, Cache)
    kept = copy.deepcopy(cache)
    cache.activate_past_recording()
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([3, 0, 1, 1]))
    cache.batch_select_indices(torch.tensor([True, True, True, False]))
    others = torch.cat([ids[[1, 0, 0], :70], tokens(device, 3, 12)], 1)
    model(torch.cat([others[:, 70:73], tokens(device, 3, 70)], 1), past_key_values=cache)
    cache.crop(-70)
    assert (cache.get_seq_length(), len(cache)) == (73, model.config.num_hidden_layers)
    assert_same(model(others[:, 73:], past_key_values=cache).logits, on_modules(model, others).logits[:, 73:])
    assert_same(model(ids[:, 70:], past_key_values=kept).logits, on_modules(model, ids).logits[:, 70:])


@pytest.mark.parametrize("family", KINDS)
def test_the_modules_go_on_from_its_cache(device, family):
    model, ids = patched(device, family), tokens(device, 2, 100)
    cache, expected = model(ids[:, :95]).past_key_values, on_modules(model, ids).logits[:, 95:]
    for each in (pickle.loads(pickle.dumps(cache)), cache):
        assert_same(on_modules(model, ids[:, 95:], past_key_values=each).logits, expected)
        assert type(each) is DynamicCache and each.get_seq_length() == 100


@pytest.mark.parametrize(("family", "recipe"), [("deepseek_v2", "fp8"), ("qwen2", "nvfp4")])
def test_it_goes_on_from_the_modules_cache_and_back(family, recipe):
    model, ids = patched("cpu", family, recipe), tokens("cpu", 2, 84)
    mask = (torch.arange(84) >= torch.tensor([[0], [7]])).long()
    cache = on_modules(model, ids[:, :80], mask[:, :80]).past_key_values
    stock = copy.deepcopy(cache)
    for column, decoder in zip(range(80, 84), ["fused", "modules"] * 2, strict=True):
        step = ids[:, column, None], mask[:, : column + 1]
        with fq.set_decoder(decoder):
            logits = model(*step, past_key_values=cache).logits
        assert isinstance(cache, KVCache) == (decoder == "fused")
        assert_same(logits, on_modules(model, *step, past_key_values=stock).logits)


def test_its_tensors_can_be_read_and_written_and_a_mask_can_drop_cached_tokens():
    model, ids = patched(family="llama"), tokens("cpu", 1, 10)
    ours, theirs = model(ids).past_key_values, on_modules(model, ids).past_key_values
    assert_same(ours.layers[1].keys, theirs.layers[1].keys)
    for cache in (ours, theirs):
        cache.layers[0].values = cache.layers[0].values * 2
    for mask in (None, (torch.arange(30) % 4 > 0)[None]):
        expected = on_modules(model, ids, mask, past_key_values=theirs).logits
        live = slice(None) if mask is None else mask[0, 20:]
        assert_same(model(ids, mask, past_key_values=ours).logits[:, live], expected[:, live])


def test_what_cannot_be_paged_or_cropped_is_named():
    model, ids = patched(family="deepseek_v32"), tokens("cpu", 1, 9)
    with pytest.raises(fq.FuseQuantError, match="the modules filled"):
        model(ids, past_key_values=on_modules(model, ids).past_key_values)
    model = patched(family="qwen2")
    cache = model(tokens("cpu", 1, 200)).past_key_values
    model(ids, past_key_values=cache)
    assert np.count_nonzero(cache.paged.tables.tables[20]) == 2
    with pytest.raises(fq.FuseQuantError, match="windows have moved on"):
        cache.crop(-100)
    assert cache.get_seq_length() == 209


ACTIONS = st.lists(
    st.tuples(st.sampled_from(["add", "fork", "cut", "drop"]), st.lists(st.integers(0, 150), min_size=3, max_size=3)),
    max_size=14,
)


@settings(max_examples=40)
@given(ACTIONS)
def test_pages_hold_what_each_sequence_wrote_and_all_come_back(actions):
    pool = PagePool([[CacheSpec(1, 1), CacheSpec(1, 1, 70)]], torch.float32, torch.device("cpu"))
    batches, serial = [(BlockTables(pool, 3), [[], [], []])], 0
    for action, numbers in actions:
        (tables, written), numbers = batches[numbers[0] % len(batches)], np.array(numbers)
        if action == "add":
            with pool.locked():
                tables.evict()
                tables.make_room(numbers)
            rows, places = flatten(numbers, tables.lengths)
            values = np.arange(serial, serial := serial + len(rows))
            for window, cache in zip((None, 70), pool.layers[0], strict=True):
                cache[tables.slots(window, rows, places), 0, 0] = torch.from_numpy(values).float()
            written[:] = [old + values[rows == row].tolist() for row, old in enumerate(written)]
            tables.lengths = tables.lengths + numbers
        elif action == "fork":
            batches.append((tables.fork(numbers % 3), [written[row] for row in numbers % 3]))
        elif action == "cut":
            tables.truncate(np.maximum(tables.lengths - numbers, tables.least_lengths))
            written[:] = [old[:length] for old, length in zip(written, tables.lengths, strict=True)]
        else:
            batches = batches[1:] or batches
        for tables, written in batches:
            for row, values in enumerate(written):
                for window, cache in zip((None, 70), pool.layers[0], strict=True):
                    places = np.arange(len(values))[-(window or len(values)) :]
                    assert cache[tables.slots(window, row, places), 0, 0].tolist() == [values[i] for i in places]
    batches = tables = None
    with pool.locked():
        assert [counts[1:].any() for counts in pool.ref_counts.values()] == [False, False]
