"""DeepSeek-V4's windows, of which a prefill leaves only the ends in pages."""

import copy
import json

import numpy as np
import pytest
import torch
from transformers import DynamicCache

import fusequant as fq
from fusequant.bench.shard import V4_FLASH
from fusequant.kernels import dispatch
from fusequant.models.generation import engine
from fusequant.models.placement.forecast import forecast
from fusequant.runtime.decoder import model_runner
from fusequant.runtime.decoder.hyper_decoder import HyperDecoder
from fusequant.runtime.decoder.kv_cache import BlockTables
from fusequant.runtime.decoder.projector import Projector
from fusequant.runtime.decoder.stages import Place, StagedDecoder
from tests.models.generation.support import assert_same, in_pieces, on_modules, patched, tokens
from tests.models.predicting import publish

FP8 = fq.Recipe("nvfp4", kv_cache="fp8")


@pytest.fixture
def long_chunks(small_limits, monkeypatch):
    """A window passes several pages in each."""
    monkeypatch.setattr(model_runner, "CHUNK_TOKENS", 300)
    monkeypatch.setattr(model_runner, "GRAPH_TOKENS", 256)


def planned(folder, recipe, length, batch=1):
    (load,) = forecast(str(folder), recipe, 1, 1 << 40, tokens=length, batch=batch).layout.loads
    return load.cache


@pytest.mark.parametrize(("length", "batch"), [(130, 1), (850, 1), (390, 3)])
def test_plan_counts_the_pages_that_a_call_leaves_allocated(device, length, batch, long_chunks, monkeypatch, tmp_path):
    """The pool doesn't shrink, so this is its peak. The second case ends in a chunk that a graph could take."""
    model = patched(device, "deepseek_v4", FP8, torch.bfloat16, sliding_window=70)
    model.config.save_pretrained(tmp_path)
    monkeypatch.setattr("fusequant.runtime.decoder.kv_cache._LEAST_PAGES", 8)  # more than the first case fills
    model.generate(tokens(device, batch, length - 10), max_new_tokens=10, min_new_tokens=10)
    pool = engine.runner_for(model.base_model).pool
    assert sum(pages.nbytes for layer in pool.layers for pages in layer) == planned(tmp_path, FP8, length, batch)
    assert len(pool.ref_counts[8]) == 1 + 2 * (batch + 1)


def test_v4_flash_s_fp8_cache_is_planned_at_three_fifths_of_bf16_s(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V4_FLASH))
    fp8, bf16 = (planned(tmp_path, fq.Recipe(None, kv_cache=kind), 1 << 17) for kind in ("fp8", "unquantized"))
    assert fp8 <= 0.6 * bf16 and fp8 < 0.6e9


@pytest.mark.parametrize("recipe", ["nvfp4", FP8], ids=["plain", "fp8"])
def test_scratch_pages_give_the_results_of_whole_ones(device, recipe, long_chunks):
    """Ragged turns. In the later ones, windows begin in pages that a fork shares, and some sequences rest."""
    model = patched(device, "deepseek_v4", recipe, torch.bfloat16, sliding_window=70)
    runner, wanted = engine.runner_for(model.base_model), model_runner.Wanted(as_prefill=True)
    tails, whole, forks = BlockTables(runner.pool, 3), BlockTables(runner.pool, 3), []
    whole.skips_pages = False
    for counts in np.array([[200, 5, 64], [0, 330, 3], [150, 1, 128], [1, 1, 1]]):
        ids, positions = tokens(device, counts.sum()), model_runner.flatten(counts, tails.lengths)[1]
        ours, theirs = (runner.extend(own, ids, counts, positions, wanted)[0] for own in (tails, whole))
        assert torch.equal(ours, theirs)
        forks.append(tails.fork())
    assert np.count_nonzero(forks[0].tables[8][0]) == 1


def test_a_cache_is_cropped_to_any_length(device, long_chunks, stays_paged, monkeypatch):
    """Taking back a token or the whole call runs nothing. Other lengths run the kept tokens again."""
    model, ids = patched(device, "deepseek_v4"), tokens(device, 2, 330)
    mask = (torch.arange(330, device=device) >= torch.tensor([[0], [37]], device=device)).long()
    cache, calls, call = DynamicCache(config=model.config), [], HyperDecoder.__call__
    expected = torch.stack([on_modules(model, ids[:1]).logits[0, 37:], on_modules(model, ids[1:, 37:]).logits[0]])
    for first, end in (0, 170), (170, 320):
        model(ids[:, first:end], mask[:, :end], past_key_values=cache)
    monkeypatch.setattr(HyperDecoder, "__call__", lambda *given: calls.append(1) or call(*given))
    for length, runs in (319, False), (170, False), (180, True), (250, True), (40, True):
        calls.clear()
        (own := copy.deepcopy(cache)).crop(length)
        assert own.get_seq_length() == length and (runs or not calls)
        actual = model(ids[:, length : length + 10], mask[:, : length + 10], past_key_values=own).logits
        assert_same(actual, expected[:, length - 37 : length - 27])


def test_a_prefill_or_a_crop_that_fails_leaves_the_cache_as_it_was(long_chunks, stays_paged, monkeypatch):
    model, ids, call = patched("cpu", "deepseek_v4"), tokens("cpu", 1, 560), HyperDecoder.__call__
    cache = model(ids[:, :280]).past_key_values

    def fail(*given):
        call(*given)
        raise torch.OutOfMemoryError("no room")

    with monkeypatch.context() as broken:
        broken.setattr(HyperDecoder, "__call__", fail)
        for action in (lambda: model(ids[:, :280], past_key_values=cache), lambda: cache.crop(100)):
            with pytest.raises(fq.FuseQuantError, match="out of memory"):
                action()
    assert_same(model(ids[:, 280:], past_key_values=cache).logits, on_modules(model, ids).logits[:, 280:])


@pytest.mark.parametrize("options", [{"use_mtp": True}, {"prompt_lookup_num_tokens": 3}, {"num_beams": 2}], ids=str)
def test_drafts_and_beams_go_on_from_the_tails(device, options, long_chunks, tmp_path):
    model = fq.load(publish(tmp_path, "deepseek_v4"), "nvfp4", mtp=True, dtype=torch.float32, device_map=device)
    ids, settings = tokens(device, 2, 5).repeat(1, 38), {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    expected = on_modules(model.generate, ids, **settings) if "num_beams" not in options else None
    actual = fq.generate(model, ids, **settings, **options)
    if expected is None:  # the modules' cache can't be reordered in every release of transformers
        (cache := DynamicCache(config=model.config)).activate_past_recording()
        expected = fq.generate(model, ids, **settings, **options, past_key_values=cache)
    assert torch.equal(actual, expected)


def test_drafts_are_refused_where_the_modules_could_not_take_them_back(monkeypatch):
    model, ids = patched("cpu", "deepseek_v4"), tokens("cpu", 1, 4).repeat(1, 3)
    monkeypatch.setattr(type(model), "_is_stateful", True, raising=False)  # as in transformers 5.17
    with pytest.raises(ValueError, match="only in the fused decoder's loop"):
        model.generate(ids, max_new_tokens=2, prompt_lookup_num_tokens=2, output_hidden_states=True)


def test_scratch_pages_follow_the_layers_to_their_devices(long_chunks, monkeypatch):
    """To `Tensor.to`, a CPU with an index is another device."""
    model, ids, describe = patched("cpu", "deepseek_v4"), tokens("cpu", 1, 290), engine.describe
    expected, places = in_pieces(model, ids, [280]), [Place(torch.device("cpu", i), False) for i in (1, 2, 2, None)]
    monkeypatch.setattr(engine, "describe", lambda base: StagedDecoder.of(describe(base), places, None))
    engine.release(model.model)
    assert all(map(torch.equal, in_pieces(model, ids, [280]), expected))


def test_the_rope_table_has_a_row_for_every_entry(small_limits):
    """Entries turn by their place in the sequence, whatever the positions. The reference checks what a kernel can't."""
    model, ids = patched("cpu", "deepseek_v4"), tokens("cpu", 1, 40)
    runner, zeros = engine.runner_for(model.model), torch.zeros_like(ids)
    model_runner.rehearse(runner.decoder, Projector(dispatch.BACKENDS["reference"], False))
    cache = DynamicCache(config=model.config)
    steps = [model(token, position_ids=zeros[:, :1], past_key_values=cache).logits for token in ids.split(1, 1)]
    engine.release(model.model)
    assert_same(model(ids, position_ids=zeros).logits, torch.cat(steps, 1))
