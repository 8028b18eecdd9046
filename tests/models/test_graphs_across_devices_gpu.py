"""The decoder's graphs with collectives in them, and in pieces. Two NCCL ranks share one GPU."""

import datetime
import os
import signal

import pytest
import torch
import torch.distributed as dist

import fusequant as fq
from fusequant.bench import shard, trained
from fusequant.bench.model import prompt_of
from fusequant.models.generation import engine
from fusequant.runtime.decoder.pieces import PiecewiseGraph
from fusequant.runtime.distributed.expert_shard import any_shard
from tests.models.devices import on_ranks
from tests.support import poisoned

pytestmark = pytest.mark.gpu

GREEDY = {"max_new_tokens": 24, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
CASES = [(way, recipe, batch) for way in ("tensor", "expert") for recipe in ("fp8", "nvfp4") for batch in (1, 8)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Random weights' likeliest tokens are too close to tell a rounding from a fault."""
    torch.manual_seed(0)
    folder, windows = tmp_path_factory.mktemp("trained"), trained._windows()
    trained._trained(windows[8:]).save_pretrained(folder)
    torch.save(windows[:8, :40].cpu(), folder / "prompts.pt")
    return folder


def _nccl(rank, is_symmetric, seconds=600):
    """NCCL refuses two ranks on one GPU of one host, so each names a host of its own, and they talk over loopback."""
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = str(int(is_symmetric))
    return dist.new_group(backend="cpu:gloo,cuda:nccl", timeout=datetime.timedelta(seconds=seconds))


def _graphs(model):
    return [graph.captured for graph in engine.runner_for(model.model).graphs.graphs.values()]


def _answers(rank, folder, is_symmetric):
    group, prompts, answers = _nccl(rank, is_symmetric), torch.load(folder / "prompts.pt"), []
    for way, recipe, batch in CASES:
        model = fq.load(folder, recipe, device_map="cuda:0", **{f"{way}_parallel": group})
        with fq.set_decoder("fused"), poisoned():
            answers.append(fq.generate(model, prompts[:batch], **GREEDY).cpu())
            assert (graphs := _graphs(model)) and all(graphs)
        assert bool(any_shard(model).ranks._symmetric) == is_symmetric
    return answers


@pytest.mark.parametrize("is_symmetric", [False, True])
@torch.no_grad()
def test_two_nccl_ranks_replay_graphs_and_give_one_process_s_tokens(folder, is_symmetric):
    wholes = {recipe: fq.load(folder, recipe, device_map="cuda") for recipe in ("fp8", "nvfp4")}
    first, second = on_ranks(2, _answers, folder, is_symmetric)
    for case, ids, other in zip(CASES, first, second, strict=True):
        assert torch.equal(ids, other), case
        # Each token is the likeliest for one process too, or ties with it within what a rounding moves.
        logits = wholes[case[1]](ids.cuda()).logits[:, 39:-1].float().cpu()
        behind = logits.amax(-1) - logits.gather(-1, ids[:, 40:, None])[..., 0]
        assert behind.max() < 0.5 and (behind == 0).float().mean() > 0.85, case


def _lose_a_rank(rank, folder, is_symmetric):
    model = fq.load(folder, "fp8", device_map="cuda:0", tensor_parallel=_nccl(rank, is_symmetric, 20))
    prompt, replay = torch.load(folder / "prompts.pt")[:1], PiecewiseGraph.replay
    fq.generate(model, prompt, **GREEDY)
    if rank:
        PiecewiseGraph.replay = lambda graph: replay(graph) or os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(fq.FuseQuantError) as caught:
        fq.generate(model, prompt, **GREEDY)
    return str(caught.value)


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_a_rank_killed_inside_a_graph_ends_the_other(folder, is_symmetric, capfd):
    """By our watchdog, by NCCL's, or by an error, whichever notices first. `on_ranks` fails on a hang."""
    fq.generate(fq.load(folder, "fp8", device_map="cuda"), torch.load(folder / "prompts.pt")[:1], **GREEDY)  # compiles
    survivor, lost = on_ranks(2, _lose_a_rank, folder, is_symmetric)
    told = survivor or capfd.readouterr().err
    assert lost is None and ("died or hangs" in told or "NCCL" in told)


@pytest.mark.parametrize("places", [(0, "cpu", 0, "disk"), (0, 0, 1, 1)])
def test_a_device_map_s_step_is_a_graph_for_each_run_of_layers(folder, tmp_path, places):
    if 1 in places and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    device_map = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), 0)
    device_map |= {f"model.layers.{index}": place for index, place in enumerate(places)}
    model = fq.load(folder, "fp8", device_map=device_map, offload_folder=tmp_path)
    whole, prompts = fq.load(folder, "fp8", device_map="cuda:0"), torch.load(folder / "prompts.pt")
    with fq.set_decoder("fused"):
        for batch in (1, 8, 1):
            assert torch.equal(*(fq.generate(each, prompts[:batch], **GREEDY) for each in (model, whole)))
        assert all(len(graph._calls) == 3 + 2 for graph, _ in _graphs(model))  # and the sections between


def test_plan_agrees_with_the_memory_of_one_rank_of_v3():
    sizer, recipe = shard.sizer_for(shard.V3, 8192), fq.Recipe("nvfp4")
    planned, before = sum(sizer.layout(recipe, "tensors", 8, 0).loads[0]), torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 1.2 * planned:
        pytest.skip(f"needs {1.2 * planned / 1e9:.0f} GB of free memory")
    model = shard.random_shard(sizer, recipe, 8, torch.device("cuda", 0))
    torch.cuda.reset_peak_memory_stats()
    fq.generate(model, prompt_of(1, 8190), max_new_tokens=2)
    assert torch.cuda.max_memory_allocated() - before == pytest.approx(planned, rel=0.05)
