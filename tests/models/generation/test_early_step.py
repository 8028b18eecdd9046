"""A step that is launched before its call is checked gives what the checked call would, or leaves no trace."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import fusequant as fq
from fusequant.models.generation import engine
from fusequant.models.generation.early_step import EarlyStep
from fusequant.models.generation.eligibility import Snapshot
from fusequant.runtime.decoder.graph_runner import GraphRunner
from fusequant.runtime.decoder.kv_cache import PagePool
from tests.models.generation.support import assert_same, on_modules, patched, tokens


@pytest.fixture
def events(monkeypatch):
    """In their order: each step that runs, each comparison of the layers, and each early step that is kept."""
    seen = []

    def note(owner, name, word):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: seen.append(word) or function(*arguments))

    note(GraphRunner, "_run", "run")
    note(Snapshot, "has_same_layers", "compare")
    note(EarlyStep, "keep", "keep")
    return seen


def warm(model, ids):
    """A cache of `ids`, whose last step has left its graph."""
    cache = model(ids[:, :-1]).past_key_values
    model(ids[:, -1:], past_key_values=cache)
    return cache


def by_hand(model, ids, first, mask=None, with_positions=False):
    cache, logits, start = None, [], 0
    for end in range(first, ids.shape[1] + 1):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:end] if with_positions else None
        out = model(ids[:, start:end], None if mask is None else mask[:, :end], positions, cache)
        cache, start, logits = out.past_key_values, end, [*logits, out.logits[:, -1:]]
    return torch.cat(logits, 1), cache


def loop_equals_the_checked_one(model, ids, events, monkeypatch, **options):
    engine.runner_for(model.model)  # on a GPU this runs steps, to list their kernels
    events.clear()
    logits, cache = by_hand(model, ids, 122, **options)
    assert events.count("keep") >= 8 and events.count("run") <= 12
    with monkeypatch.context() as patch:
        patch.setattr(engine, "replayable_runner", lambda base: None)
        expected, other = by_hand(model, ids, 122, **options)
    assert torch.equal(logits, expected) and np.array_equal(cache.paged.mask, other.paged.mask)
    for window, table in cache.paged.tables.tables.items():
        assert np.array_equal(table > 0, other.paged.tables.tables[window] > 0)
    return cache


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2"])
@pytest.mark.parametrize(("is_padded", "with_positions"), [(False, False), (True, False), (True, True)])
def test_a_loop_over_the_end_of_a_page(device, family, is_padded, with_positions, events, monkeypatch):
    model, ids = patched(device, family), tokens(device, 2, 133)
    mask = (torch.arange(133) >= torch.tensor([[0], [3]])).to(device) if is_padded else None
    loop_equals_the_checked_one(model, ids, events, monkeypatch, mask=mask, with_positions=with_positions)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v32", "deepseek_v4", "qwen3_moe"])
def test_a_loop_on_the_kernels(gpu, family, events, monkeypatch):
    model, ids = patched(gpu, family, "nvfp4", torch.bfloat16), tokens(gpu, 2, 133)
    mask = (torch.arange(133) >= torch.tensor([[0], [3]])).to(gpu)
    cache = loop_equals_the_checked_one(model, ids, events, monkeypatch, mask=mask)
    assert cache.to_dynamic().get_seq_length() == 133


def test_it_is_launched_before_the_layers_are_compared(device, events):
    model, ids = patched(device), tokens(device, 1, 9)
    cache = warm(model, ids[:, :8])
    events.clear()
    with torch.inference_mode(), torch.autocast(device.type):
        state = model.model(ids[:, 8:], past_key_values=cache).last_hidden_state
    assert events == ["run", "compare", "keep"]
    assert_same(state, on_modules(model.model, ids).last_hidden_state[:, 8:])


def _double(tensor):
    tensor.data = tensor.data * 2


@pytest.mark.parametrize(
    ("change", "runs"),
    [
        (lambda base: setattr(base.layers[1].mlp.gate, "top_k", 1), 2),
        (lambda base: setattr(base.layers[1], "mlp", base.layers[0].mlp), 2),
        # The old graph would read freed memory.
        (lambda base: _double(base.layers[1].input_layernorm.weight), 1),
        (lambda base: setattr(base.norm, "weight", nn.Parameter(-base.norm.weight)), 1),
    ],
)
def test_a_step_follows_a_change_to_the_model(device, change, runs, events):
    model, ids = patched(device), tokens(device, 1, 9)
    cache = warm(model, ids[:, :8])
    stock, before = cache.to_dynamic(), model(ids[:, 8:], past_key_values=copy.deepcopy(cache)).logits
    change(model.model)
    events.clear()
    logits = model(ids[:, 8:], past_key_values=cache).logits
    assert (events.count("run"), events.count("keep"), cache.get_seq_length()) == (runs, 0, 9)
    assert_same(logits, on_modules(model, ids[:, 8:], past_key_values=stock).logits)
    assert not torch.allclose(logits, before, atol=1e-3)


def test_no_graph_replays_over_a_weight_that_has_gone(device):
    for remove in (lambda norm: norm.weight.untyped_storage().resize_(0), lambda norm: delattr(norm, "weight")):
        model = patched(device)
        warm(model, tokens(device, 1, 4))
        assert engine.replayable_runner(model.model)
        remove(model.model.norm)
        assert engine.replayable_runner(model.model) is None


def test_ids_that_only_a_new_embedding_has_never_reach_the_old_one(device):
    """On a GPU, that would take the CUDA context down."""
    model, ids = patched(device), tokens(device, 1, 8)
    cache, old = warm(model, ids), model.get_input_embeddings()
    expected = model(ids[:, :1], past_key_values=copy.deepcopy(cache)).logits
    beyond = ids[:, :1] + old.num_embeddings
    with fq.set_decoder("auto"):
        kept = warm(model, ids)
        with old.register_forward_pre_hook(lambda _, given: given[0] % old.num_embeddings):
            assert_same(model(beyond, past_key_values=kept).logits, expected)
    warm(model, ids)
    model.set_input_embeddings(nn.Embedding.from_pretrained(old.weight.repeat(2, 1)))
    assert_same(model(beyond, past_key_values=cache).logits, expected)


def test_a_new_hook_sees_the_step_once(device, events, monkeypatch):
    monkeypatch.setattr(engine, "_is_faster", lambda *_: True)
    model, ids, calls = patched(device), tokens(device, 1, 9), []
    with fq.set_decoder("auto"):
        cache = warm(model, ids[:, :8])
        events.clear()
        with model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda *_: calls.append(None)):
            logits = model(ids[:, 8:], past_key_values=cache).logits
    assert (events.count("run"), len(calls), cache.get_seq_length()) == (1, 1, 9)
    assert_same(logits, on_modules(model, ids).logits[:, 8:])


@pytest.mark.parametrize("length", [8, 64])
def test_a_refused_call_leaves_its_cache_and_a_copy_as_they_were(device, length, events):
    model, ids = patched(device, "qwen2"), tokens(device, 2, length + 2)
    cache = warm(model, ids[:, :length])
    twin = copy.deepcopy(cache)
    model(ids[:, length, None], past_key_values=twin)
    events.clear()
    with pytest.raises(fq.FuseQuantError, match="attention maps"):
        model(ids[:, :1], past_key_values=cache, output_attentions=True)
    assert events == ["run", "compare"] and cache.get_seq_length() == length
    expected = on_modules(model, ids).logits
    assert_same(model(ids[:, -1:], past_key_values=twin).logits, expected[:, -1:])
    assert_same(model(ids[:, length:], past_key_values=cache).logits, expected[:, length:])


def test_other_steps_are_the_modules(device, events):
    """Only a mask that drops cached tokens is noticed after the launch."""
    model, ids, column = patched(device, "llama"), tokens(device, 2, 9), torch.arange(9, device=device)
    for options, runs in (
        ({"attention_mask": (column != 2).expand(2, 9)}, 2),
        ({"attention_mask": torch.stack([column >= 0, column < 8]).bfloat16()}, 2),  # the second is the padding's
        ({"output_hidden_states": True}, 1),
        ({"position_ids": torch.full((1, 1), 9000, device=device)}, 1),
    ):
        cache = warm(model, ids[:, :8])
        expected = on_modules(model, ids[:, 8:], past_key_values=cache.to_dynamic(), **options)
        events.clear()
        out = model(ids[:, 8:], past_key_values=cache, **options)
        assert (events.count("run"), events.count("keep"), out.keys()) == (runs, 0, expected.keys())
        assert_same(out.logits, expected.logits)


def test_beams_take_it(device, events):
    model, ids = patched(device, "llama"), tokens(device, 1, 60)
    options = {"num_beams": 3, "max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    assert torch.equal(model.generate(ids, **options), on_modules(model.generate, ids, **options))
    assert events.count("keep") == 6  # all but the prefill, and the step that captures


def test_loops_in_threads_get_what_they_would_alone(device):
    model, prompts = patched(device, "qwen3_moe"), [tokens(device, 1, 68) for _ in range(4)]

    def answer(ids):
        with torch.no_grad():
            return by_hand(model, ids, 60)[0].cpu()

    alone = list(map(answer, prompts))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(answer, prompts), alone))


@pytest.mark.parametrize(("owner", "name"), [(PagePool, "copy"), (GraphRunner, "_run")])
def test_running_out_of_memory_in_it_is_named_and_changes_nothing(device, owner, name, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model, ids = patched(device, "llama"), tokens(device, 1, 9)
    twin = copy.deepcopy(cache := warm(model, ids[:, :8]))
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        with pytest.raises(fq.FuseQuantError, match="out of memory while adding 1 tokens"):
            model(ids[:, 8:], past_key_values=cache)
    assert cache.paged.tables.pool.ref_counts[None][1:].sum() == 2
    for each in (cache, twin):
        assert_same(model(ids[:, 8:], past_key_values=each).logits, on_modules(model, ids).logits[:, 8:])


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_dropped_step_leaves_nothing_in_an_indexer_or_a_compressor(family, events, monkeypatch):
    """A CPU has no graphs for these, so their early steps run eagerly here."""
    monkeypatch.setattr(GraphRunner, "has", lambda *_: True)
    model, ids = patched("cpu", family), tokens("cpu", 2, 70)
    cache, logits = model(ids[:, :58]).past_key_values, []
    for column in ids[:, 58:].split(1, 1):
        with pytest.raises(fq.FuseQuantError, match="attention maps"):
            model(tokens("cpu", 2, 1), past_key_values=cache, output_attentions=True)
        logits.append(model(column, past_key_values=cache).logits)
    assert (events.count("run"), events.count("keep")) == (25, 12)
    assert_same(torch.cat(logits, 1), on_modules(model, ids).logits[:, 58:])
