"""Whatever the batch, the chunks and the cache's size, each request gets the tokens that `generate` gives it alone."""

import collections
import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import fusequant as fq
from fusequant.models.serving import sampler
from fusequant.models.serving.paged_runner import PagedRunner
from fusequant.models.serving.request import Request, SamplingParams
from fusequant.models.serving.runner import Limits
from fusequant.models.serving.scheduler import Scheduler
from fusequant.runtime.decoder.model_runner import ModelRunner
from tests.models.devices import families
from tests.models.generation.support import patched
from tests.models.serving.support import alone
from tests.models.tiny import CONFIGS, tiny_model

DECODERS = ("fused", "modules")


def prompt_of(length, seed=0):
    return np.random.default_rng([length, seed]).integers(1, 259, length).tolist()


def model_of(family, device="cpu", **sizes):
    latent = {} if "kv_lora_rank" in CONFIGS[family] else {"kv_lora_rank": None}
    return patched(device, family, **{"max_position_embeddings": 512} | latent | sizes)


@pytest.fixture
def model():
    return model_of("llama", num_hidden_layers=1)


@pytest.fixture(params=DECODERS)
def decoder(request):
    with fq.set_decoder(request.param):
        yield request.param


def scheduler_for(model, stop_tokens=(), **limits):
    """On the decoder it overlaps its steps, as on a GPU. Its `steps` are the sizes of each one's chunks."""
    scheduler = Scheduler(model, stop_tokens, Limits(**limits))
    scheduler.runner.overlaps, scheduler.steps, run = (
        isinstance(scheduler.runner, PagedRunner),
        [],
        scheduler.runner.run,
    )

    def counted(chunks, previous):
        scheduler.steps.append([len(chunk.tokens) for chunk in chunks])
        return run(chunks, previous)

    scheduler.runner.run = counted
    return scheduler


def finish(scheduler, requests=(), every=0):
    """The requests come so many steps apart."""
    found = collections.defaultdict(list)

    def step():
        for token in scheduler.step():
            found[token.id].append(token)
        assert scheduler.runner.used_pages() <= scheduler.runner.pages

    for request in requests:
        scheduler.check(request)
        scheduler.add(request)
        for _ in range(every):
            step()
    while not scheduler.is_idle:
        step()
    assert scheduler.runner.used_pages() == 0
    if isinstance(runner := scheduler.runner, PagedRunner):
        with runner.pool.locked():
            for window, counts in runner.pool.ref_counts.items():
                assert counts[1:].sum() == len(runner.kept[window].pages)
    return found


def ids(tokens):
    return [token.token for token in tokens]


def asking(prompts, count, **settings):
    return [Request(id, prompt, SamplingParams(max_tokens=count, **settings)) for id, prompt in enumerate(prompts)]


@pytest.mark.parametrize("family", families("deepseek_v3", "deepseek_v4", "qwen2"))
def test_requests_come_and_go_and_share_a_prefix(device, decoder, family):
    model, shared = model_of(family, device), prompt_of(130)
    prompts = [shared + prompt_of(9), prompt_of(1), prompt_of(61), shared + prompt_of(3)]
    requests = [Request(id, prompt, SamplingParams(max_tokens=6 - id)) for id, prompt in enumerate(prompts)]
    found = finish(scheduler_for(model, max_running=3, prefill_tokens=100), requests, every=1)
    assert [ids(found[id]) for id in range(4)] == [alone(model, prompts[id], 6 - id) for id in range(4)]
    assert [found[id][-1].cached_tokens for id in range(4)] == [0, 0, 0, 128]


@pytest.mark.parametrize("decoder", ["fused"], indirect=True)
def test_a_prompt_parts_from_another_in_the_middle_of_its_windows(device, decoder):
    model, first = model_of("deepseek_v4", device), prompt_of(400)
    scheduler, second = scheduler_for(model, max_running=1, prefill_tokens=400), first[:200] + prompt_of(3, 1)
    found = finish(scheduler, asking([first, second], 2))[1]
    assert (found[0].cached_tokens, ids(found)) == (192, alone(model, second, 2))


def test_a_long_prompt_goes_in_chunks_beside_decoding(model, decoder):
    scheduler = scheduler_for(model, prefill_tokens=64)
    finish(scheduler, asking([prompt_of(3), prompt_of(200)], 6), every=1)
    assert scheduler.steps[:5] == [[3], [1, 64], [1, 64], [1, 64], [1, 8]]


def test_a_prefix_that_arrives_several_times_at_once_is_computed_once(model, decoder):
    scheduler, prompts = scheduler_for(model), [prompt_of(128) + prompt_of(5, seed) for seed in range(4)]
    found = finish(scheduler, asking(prompts, 1))
    assert sum(map(sum, scheduler.steps)) == 128 + 4 * 5
    assert [ids(found[id]) for id in range(4)] == [alone(model, prompt, 1) for prompt in prompts]


def test_a_second_turn_reads_the_first_s_answer_from_the_cache(model, decoder):
    scheduler, first = scheduler_for(model, max_running=1), prompt_of(60)
    second = first + ids(finish(scheduler, asking([first], 8))[0]) + prompt_of(4)
    found = finish(scheduler, asking([second], 2))[0]
    assert (found[0].cached_tokens, ids(found)) == (64, alone(model, second, 2))


def test_a_full_cache_makes_requests_wait_or_give_way(model, decoder):
    """Three fit while they have a page each, but not with a third."""
    scheduler, prompts = scheduler_for(model, cache_tokens=5 * 64), [prompt_of(60, seed) for seed in range(5)]
    settings = {"temperature": 1.0, "repetition_penalty": 1.3}
    version = getattr(scheduler.runner, "pool", scheduler).__dict__.get("version")
    found = finish(scheduler, asking(prompts, 8, seed=7, **settings))
    assert scheduler.preemptions and max(map(len, scheduler.steps)) == 3
    assert getattr(scheduler.runner, "pool", scheduler).__dict__.get("version") == version  # it never grew
    for id, prompt in enumerate(prompts):
        torch.manual_seed(7)
        assert ids(found[id]) == alone(model, prompt, 8, do_sample=True, top_k=0, **settings)


def test_a_window_s_pages_are_given_back():
    with fq.set_decoder("fused"):
        model = model_of("qwen2", max_position_embeddings=1024)
        scheduler, prompt = scheduler_for(model, max_running=1, prefill_tokens=64), prompt_of(720)
        finish(scheduler, asking([prompt], 1))
        assert np.count_nonzero(scheduler.runner.pool.ref_counts[20]) <= 9
        for length, cached in ((710, 704), (70, 0)):  # the window is gone at the earlier place
            (token,) = finish(scheduler, asking([prompt[:length]], 1))[0]
            assert (token.cached_tokens, [token.token]) == (cached, alone(model, prompt[:length], 1))


def test_stop_tokens_the_window_and_aborts_end_a_request(model, decoder):
    prompts = [prompt_of(5), prompt_of(126), prompt_of(6), prompt_of(7)]
    stop = alone(model, prompts[0], 1)
    scheduler = scheduler_for(model, stop, max_running=3, cache_tokens=128)
    for request in asking(prompts, None):
        scheduler.add(request)
    scheduler.abort(3)
    found = collections.defaultdict(list)
    while not found[2]:
        for token in scheduler.step():
            found[token.id].append(token.finish_reason)
    scheduler.abort(2)
    assert found == {0: ["stop"], 1: [None, "length"], 2: [None]} and not finish(scheduler)


def test_prompts_ride_in_the_decode_graph_unless_they_are_many(model, monkeypatch):
    """The choice that a GPU makes."""
    with fq.set_decoder("fused"):
        runner = scheduler_for(model).runner
    runner.captures = True
    monkeypatch.setattr(runner.runner, "in_place", True)
    assert runner.prefill_budget(4096, 63, 500, 1000) == 256 - 63
    assert {runner.prefill_budget(4096, *step) for step in ((0, 500, 500), (63, 5000, 900), (63, 500, 30_000))} == {
        4096
    }


@pytest.mark.parametrize(("captures", "prefilled"), [(False, [240, 17]), (True, [290])])
def test_only_a_graph_is_worth_another_form_than_a_prompt_takes_alone(model, monkeypatch, captures, prefilled):
    sizes, prefill, prompts = [], ModelRunner._prefill, [prompt_of(20), prompt_of(30), prompt_of(257)]
    with fq.set_decoder("fused"):
        expected, scheduler = [alone(model, prompt, 3) for prompt in prompts], scheduler_for(model, prefill_tokens=290)
    monkeypatch.setattr(ModelRunner, "_prefill", lambda *call: sizes.append(len(call[2])) or prefill(*call))
    scheduler.runner.captures = captures
    found = finish(scheduler, asking(prompts, 3))
    assert sizes == prefilled and [ids(found[id]) for id in range(3)] == expected


def test_running_out_of_memory_shrinks_the_steps_and_fails_only_what_never_fits(model, monkeypatch):
    extend = ModelRunner._extend

    def cramped(runner, tables, inputs, counts, *rest):
        if len(inputs) > 100 or (tables.lengths + counts).max() > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return extend(runner, tables, inputs, counts, *rest)

    prompts = [prompt_of(150), prompt_of(250), prompt_of(90)]
    with fq.set_decoder("fused"):
        expected = [alone(model, prompt, 3) for prompt in prompts]
        monkeypatch.setattr(ModelRunner, "_extend", cramped)
        found = finish(scheduler_for(model), asking(prompts, 3))
    assert [ids(found[id]) for id in range(3)] == [expected[0], [None], expected[2]]
    assert "out of memory" in found[1][0].error


def test_a_rope_that_depends_on_the_length_runs_each_request_alone():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, prompts = (
        model_of("llama", max_position_embeddings=96, rope_parameters=rope),
        [prompt_of(20), prompt_of(200)],
    )
    with fq.set_decoder("fused"):
        found = finish(scheduler_for(model, prefill_tokens=64), asking(prompts, 4))
        assert [ids(found[id]) for id in range(2)] == [alone(model, prompt, 4) for prompt in prompts]


def test_an_unknown_family_is_batched():
    model = tiny_model("mistral", max_position_embeddings=512, sliding_window=16).float()
    prompts = [prompt_of(length) for length in (40, 50, 3)]
    found = finish(scheduler_for(model), asking(prompts, 4))
    assert [ids(found[id]) for id in range(3)] == [alone(model, prompt, 4) for prompt in prompts]


def test_each_row_has_its_own_settings(model, decoder):
    prompt, cases = prompt_of(9), [{"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.7}, {"top_k": 40, "top_p": 0.5}]
    requests = [SamplingParams(0.5, max_tokens=5, seed=seed, **case) for seed, case in enumerate(cases)]
    requests += [SamplingParams(max_tokens=5, logprobs=3), SamplingParams(1.0, max_tokens=5)]
    found = finish(scheduler_for(model), [Request(id, prompt, params) for id, params in enumerate(requests)])
    for seed, case in enumerate(cases):
        torch.manual_seed(seed)
        assert ids(found[seed]) == alone(model, prompt, 5, do_sample=True, temperature=0.5, **{"top_k": 0} | case)
    assert ids(found[4]) == alone(model, prompt, 5) != ids(found[5]) and found[5][0].logprobs is None
    with torch.no_grad():
        best = model(torch.tensor([prompt + ids(found[4])])).logits[0, 8:-1].log_softmax(-1).topk(3)
    assert [[token for token, _ in each.logprobs.top] for each in found[4]] == best.indices.tolist()
    torch.testing.assert_close(torch.tensor([each.logprobs.logprob for each in found[4]]), best.values[:, 0])


def test_truncation_is_transformers():
    settings = [(k, p, least) for k in (0, 1, 7, 999) for p in (0.0, 0.4, 1.0) for least in (0.0, 0.2)]
    scores = torch.randn(len(settings), 300) * 2
    kept = sampler._truncate(scores, [SamplingParams(1.0, *each) for each in settings]) > -math.inf
    for row, own, (top_k, top_p, min_p) in zip(scores[:, None], kept, settings, strict=True):
        for warper in (TopKLogitsWarper(top_k or 300), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
            row = warper(None, row)
        assert torch.equal(row[0] > -math.inf, own)


def test_openai_s_penalties_count_the_answer_s_tokens():
    cases = {"frequency_penalty": 0.4}, {"presence_penalty": 1.5}, {"logit_bias": ((2, 5.0),)}, {}
    choose, rows = sampler.Sampler(4, 3, torch.device("cpu")), []
    choose.start(3, SamplingParams(logit_bias=((1, 9.0),)), [0], [0])  # a request that has left
    for slot, case in enumerate(cases):
        rows.append(sampler.Row(slot, SamplingParams(**case), None))
        choose.start(slot, rows[-1].params, [0, 0, 0], [])
    chosen = torch.stack([choose(torch.tensor([[2.0, 1.0, 0.0]] * 4), rows) for _ in range(4)], 1)
    assert chosen.tolist() == [[0, 0, 0, 1], [0, 1, 0, 0], [2, 2, 2, 2], [0, 0, 0, 0]]
