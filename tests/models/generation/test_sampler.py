"""The decoder's sampler chooses what transformers' processors would, eagerly and from a graph."""

import contextlib
import itertools
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import (
    DynamicCache,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import fusequant as fq
from fusequant.kernels import forcing
from fusequant.kernels.cpu.graph import CpuGraph
from fusequant.models.generation import choosers, engine
from fusequant.runtime.decoder import sampler
from fusequant.runtime.decoder.model_runner import ModelRunner
from fusequant.runtime.decoder.sampler import Form, Sampler, Settings
from tests.models.generation.support import on_modules, patched, tokens
from tests.models.generation.test_generate import GREEDY, MASK, Streamer
from tests.models.tiny import IDS

USUAL = {"do_sample": True, "repetition_penalty": 1.4, "temperature": 0.6, "top_k": 30, "top_p": 0.8, "min_p": 0.3}
KINDS = RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper


def cpu_graph(step, device):
    (graph := CpuGraph()).capture(step)
    return graph


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    monkeypatch.setitem(sampler.GRAPHS, "cpu", cpu_graph)


@pytest.fixture
def stock_choices(monkeypatch):
    calls, choose = [], choosers.choose
    monkeypatch.setattr(choosers, "choose", lambda *given: calls.append(None) or choose(*given))
    return calls


def stock_probabilities(settings, ids, logits):
    processors = (kind(value) for kind, value in zip(KINDS, settings, strict=True) if value is not None)
    return LogitsProcessorList(processors)(ids, logits.double()).softmax(1)


def seeded(model, **options):
    torch.manual_seed(1)
    streamer = Streamer()
    ids = fq.generate(model, IDS, **GREEDY | {"attention_mask": MASK} | options, streamer=streamer)
    return ids.tolist(), streamer, torch.rand(1, device=ids.device).item()


@pytest.mark.parametrize("top_k", [None, 1, 7, 50])
def test_the_distribution_is_transformers_own_with_ties_and_banned_tokens(device, top_k, monkeypatch):
    """In FP64, so that no order of sums moves a token across top-p's edge."""
    sort = torch.sort
    monkeypatch.setattr(torch, "sort", lambda *given, **named: sort(*given, **named, stable=True))
    logits = (torch.randn(24, 1000) * torch.linspace(0.5, 6, 24)[:, None]).to(device, torch.float64)
    logits[::2] = (logits[::2] * 2).round() / 2
    logits[1::3, 3:], logits[4] = -math.inf, 0
    for top_p, min_p in itertools.product((None, 0.0, 0.3137, 0.8713), (None, 0.0, 0.07, 1.0)):
        numbers = (None if value is None else logits.new_tensor(value) for value in (top_p, min_p))
        weights = sampler.weights_of(logits, top_k, *numbers)
        expected = stock_probabilities(Settings(None, None, top_k, top_p, min_p), None, logits)
        assert torch.equal(weights > 0, expected > 0)
        torch.testing.assert_close(weights / weights.sum(1, keepdim=True), expected)


def test_samples_from_a_graph_follow_it(device):
    count, settings, prompt = 20000, Settings(1.6, 0.8, 9, 0.9, 0.05), torch.tensor([[0, 11]], device=device)
    logits = torch.linspace(-1, 2, 12, device=device).bfloat16().expand(count, -1)
    (own := Sampler(Form.of(logits, settings, True, False))).capture(sampler.GRAPHS[device.type])
    own.start(settings, torch.isin(torch.arange(12, device=device), prompt).expand(count, -1), [], None)
    observed = own(logits)[0].bincount(minlength=12)

    def deviations(settings):
        expected = count * stock_probabilities(settings, prompt, logits[:1])[0]
        return ((observed - expected).abs() / (expected + 1).sqrt()).max()

    assert deviations(settings) < 5
    assert all(deviations(settings._replace(**{name: None})) > 8 for name in ("penalty", "temperature", "top_p"))


@pytest.mark.parametrize("top_k", [None, 5])
def test_it_reads_nothing_on_the_host_and_has_fixed_shapes(top_k):
    """A capture's rules. Tensors without values refuse both."""
    with FakeTensorMode():
        logits = torch.empty(3, 100)
        Sampler(Form.of(logits, Settings(1.1, 0.5, top_k, 0.5, 0.1), True, True))._choose(logits)
        with pytest.raises(RuntimeError):
            logits[logits > 0]


def halving(ids, scores):
    return scores[:, :200].div_(2).double()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 0.6},
        USUAL,
        USUAL | {"top_k": 0, "repetition_penalty": 0.7},
        USUAL | {"top_k": 5000, "min_new_tokens": 5, "no_repeat_ngram_size": 1},
        USUAL | {"typical_p": 0.5},
        {"do_sample": True, "logits_processor": [halving]},
        {"do_sample": True, "top_k": 0, "logits_processor": [TopPLogitsWarper(0.01, min_tokens_to_keep=9)]},
        {"do_sample": True, "top_k": 0, "logits_processor": [TopKLogitsWarper(2, filter_value=-1.0)]},
        {"logits_processor": [RepetitionPenaltyLogitsProcessor(0.2, prompt_ignore_length=15)]},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_seed_gives_transformers_tokens(device, options, stock_choices):
    """Each row ends at its own length. The calls share a graph, and leave the generator where transformers does."""
    model = patched(device, "llama")
    whole = seeded(model, **options)[0]
    for ends in ([whole[0][14], whole[1][17], 9999], [whole[1][13]]):
        ours = seeded(model, **options, eos_token_id=ends)
        assert ours == on_modules(seeded, model, **options, eos_token_id=ends) and ours[0] != whole
    assert not stock_choices and all(each.graph for each in engine.runner_for(model.model).samplers._idle)


def test_other_values_and_modes_replay_the_same_graph(device, monkeypatch):
    model, captures, record = patched(device, "llama"), [], sampler.GRAPHS[device.type]
    monkeypatch.setitem(sampler.GRAPHS, device.type, lambda *given: captures.append(None) or record(*given))
    with torch.inference_mode():
        first = seeded(model, **USUAL)
    other = USUAL | {"repetition_penalty": 0.8, "temperature": 0.1, "top_p": 0.5, "min_p": 0.9}
    assert seeded(model, **other) == on_modules(seeded, model, **other) != first == seeded(model, **USUAL)
    assert len(captures) == 1
    monkeypatch.setattr(sampler, "_MOST_GRAPHED", 100)
    assert seeded(model, **USUAL | {"top_k": 4}) == on_modules(seeded, model, **USUAL | {"top_k": 4})
    assert len(captures) == 1


def test_a_call_within_a_call_has_its_own_state(device):
    class Nesting(Streamer):
        def put(self, tokens):
            fq.generate(model, IDS.flip(1), **options)

    model, options = patched(device, "llama"), GREEDY | {"repetition_penalty": 0.6}
    assert torch.equal(fq.generate(model, IDS, **options), fq.generate(model, IDS, **options, streamer=Nesting()))


def refused(step, device):
    if device.type == "cuda":
        sampler._cuda_graph(lambda: torch.ones(1, device=device).item(), device)
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("record", [refused, lambda step, device: CpuGraph()], ids=["refused", "wrong"])
def test_a_failed_graph_leaves_the_choice_to_transformers(device, record, monkeypatch, stock_choices, caplog):
    model, attempts = patched(device, "llama"), []
    monkeypatch.setitem(sampler.GRAPHS, device.type, lambda *given: attempts.append(None) or record(*given))
    forcing.say_once.cache_clear()
    for options in (USUAL | {"min_new_tokens": 8}, {"eos_token_id": None}):
        assert seeded(model, **options) == on_modules(seeded, model, **options)
    assert (len(attempts), len(stock_choices), caplog.text.count("its own graph for that failed")) == (1, 16, 1)


def test_a_broken_capture_is_cleared_away(monkeypatch):
    """Against a mock that keeps the state which PyTorch's `capture_end` leaves when CUDA has refused an operation."""
    pools, state = set(), {"generator": "free"}

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.pool, state["generator"] = pool, "capturing"
            pools.add(pool)

        def capture_end(self):
            if state.pop("invalid", False):
                raise RuntimeError("operation failed due to a previous error during capture")
            pools.remove(self.pool)
            state["generator"] = "free"

    mocks = {"CUDAGraph": Graph, "Stream": str, "stream": contextlib.nullcontext, "graph_pool_handle": object}
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda _, pool: pools.remove(pool), raising=False)
    monkeypatch.setattr(sampler, "_FAILED", [])
    with pytest.raises(RuntimeError, match="previous error"):
        sampler._cuda_graph(lambda: state.update(invalid=True), torch.device("cpu"))
    assert (pools, state, len(sampler._FAILED)) == (set(), {"generator": "free"}, 1)


@pytest.mark.parametrize(("value", "columns"), [(math.nan, 5), (math.inf, 5), (-math.inf, slice(None))])
def test_scores_that_are_no_distribution_are_refused(device, value, columns):
    def spoiling(ids, scores):
        if ids.shape[1] == 14:
            scores[1, columns] = value
        return scores

    model = patched(device, "llama")
    for options in (USUAL, USUAL | {"top_k": 0}, {"do_sample": True, "top_k": 0}):
        with pytest.raises(fq.FuseQuantError, match="can't sample row 1") as caught:
            seeded(model, **options, logits_processor=[spoiling], past_key_values=(cache := DynamicCache()))
        assert isinstance(caught.value, RuntimeError) and cache.get_seq_length() == 14


def test_scores_are_kept_and_a_processor_does_not_write_to_the_logits(device):
    model, options = patched(device, "llama"), {"return_dict_in_generate": True, "output_logits": True}
    options |= GREEDY | {"output_scores": True, "logits_processor": [lambda ids, scores: scores.mul_(2)]}
    out = fq.generate(model, IDS, **options)
    assert torch.equal(torch.stack(out.scores), 2 * torch.stack(out.logits))


def test_short_prompts_replay_a_graph(device, monkeypatch):
    model, sizes, prefill = patched(device, "llama", "fp8", torch.bfloat16), [], ModelRunner._prefill
    engine.runner_for(model.model)
    monkeypatch.setattr(ModelRunner, "_prefill", lambda *call: sizes.append(len(call[2])) or prefill(*call))
    for length in (3, 128, 256, 257):
        model.generate(tokens(device, 1, length), max_new_tokens=1)
    assert sizes == [257]


@pytest.mark.gpu
def test_faulty_kernels_leave_the_choice_to_pytorch_s_operators(monkeypatch, caplog):
    forcing.say_once.cache_clear()
    for is_faulty in (False, True):
        if is_faulty:
            monkeypatch.setattr(sampler.sampling, "choose", lambda *given: None)
        model = patched("cuda", "llama", "fp8", torch.bfloat16)
        assert seeded(model, **USUAL) == seeded(model, **USUAL)
        (used,) = engine.runner_for(model.model).samplers._idle
        assert used.has_kernels != is_faulty == ("its own kernels failed" in caplog.text)
