"""What lies around a decode step's kernels: the copy to the host, the head, and the graph's carve-out."""

import pytest
import torch
from torch import nn

import fusequant as fq
from fusequant.kernels.cuda import carve_out, chips
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.dispatch import BACKENDS
from fusequant.models.generation.eligibility import describe
from fusequant.runtime.decoder import graph_runner
from fusequant.runtime.decoder.model_runner import ModelRunner
from fusequant.runtime.decoder.projector import Projector
from tests.models.generation.support import patched, tokens

GREEDY = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None, "max_new_tokens": 12}
WHOLE = {"return_dict_in_generate": True, "output_logits": True}


def assert_same_steps(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.gpu
def test_the_host_gets_each_token_when_the_gpu_lags_behind(monkeypatch):
    model, ids, seen = patched("cuda", "llama", "fp8", torch.bfloat16), tokens("cuda", 2, 60), []

    class Streamer:
        put, end = staticmethod(seen.append), staticmethod(lambda: None)

    def slow(*arguments, run=graph_runner.GraphRunner._run):
        torch.cuda._sleep(20_000_000)
        return run(*arguments)

    expected = fq.generate(model, ids, **GREEDY, **WHOLE)
    monkeypatch.setattr(graph_runner.GraphRunner, "_run", slow)
    assert_same_steps(fq.generate(model, ids, streamer=Streamer(), **GREEDY, **WHOLE), expected)
    assert torch.equal(torch.stack(seen[1:], 1), expected.sequences[:, 60:].cpu())


@pytest.mark.gpu
def test_one_carve_out_reaches_the_driver_and_changes_no_result(monkeypatch):
    if compiler.architecture(torch.device("cuda", 0)) != chips.HOPPER:
        pytest.skip("only a Hopper's graphs get one")
    results, counts = [], []
    for unify in (lambda *given, real=carve_out.unify: counts.append(real(*given)), lambda *_: 0):
        monkeypatch.setattr(carve_out, "unify", unify)
        torch.manual_seed(0)
        model = patched("cuda", "llama", "fp8", torch.bfloat16)
        results.append(fq.generate(model, tokens("cuda", 1, 20), **GREEDY, **WHOLE))
    assert counts and min(counts) >= 4 * model.config.num_hidden_layers
    assert_same_steps(*results)


@pytest.mark.parametrize(
    ("family", "count", "pages", "unifies"),
    [("llama", 1, 16, True), ("llama", 2, 16, False), ("llama", 1, 128, False), ("deepseek_v3", 1, 16, False)],
)
def test_only_a_small_step_with_grouped_attention_gets_one_carve_out(family, count, pages, unifies):
    decoder = describe(patched(family=family).base_model)
    runner = ModelRunner(decoder, Projector(BACKENDS["hopper"], True), True).graphs
    graph = runner._graph(graph_runner.Shape(count, pages, False, True), torch.zeros(1, decoder.rope.width))
    assert runner._unifies(graph.batch) == unifies


@pytest.mark.parametrize(
    ("blocks", "threads", "kilobytes", "fits"),
    [(5000, 256, 5, True), (32, 256, 87, True), (128, 256, 87, False), (132, 608, 115, False)],
)
def test_one_carve_out_costs_no_launch_its_occupancy(blocks, threads, kilobytes, fits):
    assert carve_out.fits(blocks, threads, kilobytes << 10, 132) == fits


@pytest.mark.parametrize(
    ("count", "rows", "bias", "takes_gemv"),
    [(1, 102400, False, True), (2, 102400, False, True), (3, 102400, False, False), (1, 102400, True, False),
     (1, 512, False, False)],
)  # fmt: skip
def test_a_few_tokens_take_a_gemv_through_a_large_head(count, rows, bias, takes_gemv):
    with torch.device("meta"), compiler.listing(chips.HOPPER) as kernel_ids:
        head, x = nn.Linear(2048, rows, bias, dtype=torch.bfloat16), torch.empty(count, 2048, dtype=torch.bfloat16)
        (logits,) = Projector(BACKENDS["hopper"], True).linears(x, head)
    assert logits.shape == (count, rows)
    assert [name for name, *_ in kernel_ids] == ["cuda.gemm.plain:project_plain"] * takes_gemv
