"""One GPU stands in for several: with the CPU and the disk beside it, and shared by two ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import fusequant as fq
from fusequant.runtime.distributed import expert_shard
from tests.models.devices import expert_bytes, on_ranks
from tests.models.tiny import IDS, WHOLE_RUNS, logits, tiny_model
from tests.support import poisoned, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("modules_alone")]

RECIPES = ("fp8", "nvfp4", "mxfp4")
EXPERTS = "model.layers.1.mlp.experts"
ON_GPU = ("model.embed_tokens", "model.rotary_emb", "model.layers.1", "model.norm")
SPLIT = dict.fromkeys(ON_GPU, 0) | {"model.layers.0": "disk", "model.layers.2": "cpu", "model.layers.3": "disk"}
SPLIT |= {"lm_head": "cpu"}
GREEDY = {"max_new_tokens": 4, "do_sample": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    tiny_model("deepseek_v3", num_hidden_layers=4, **WHOLE_RUNS).save_pretrained(folder)
    return folder


def devices_of(module):
    return {value.device.type for value in module.state_dict().values()}


@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_a_model_on_the_gpu_the_cpu_and_the_disk_agrees_with_the_reference(folder, tmp_path, recipe):
    model = fq.load(folder, recipe, device_map=SPLIT, offload_folder=tmp_path)
    report, reference, calls = fq.report(model), fq.load(folder, recipe), []
    assert report.backend == "hopper"
    for name in report.swapped:
        reference.get_submodule(name).register_forward_hook(lambda _, *call, name=name: calls.append((name, *call)))
    reference(IDS)
    assert {name for name, *_ in calls} == set(report.swapped)
    for name, inputs, expected in calls:
        actual = model.get_submodule(name)(*inputs)
        assert actual.is_cuda and relative_error(actual, expected) < 0.01, name
    whole = fq.load(folder, recipe, device_map="cuda")
    for _ in range(2):  # the second replays its launches, on new copies of the weights
        assert torch.equal(logits(model), logits(whole))
    assert torch.equal(fq.generate(model, IDS, **GREEDY), whole.generate(IDS.cuda(), **GREEDY))
    assert [devices_of(layer.mlp.experts) for layer in model.model.layers[1:]] == [{"cuda"}, {"meta"}, {"meta"}]


def test_auto_keeps_within_its_limits(folder, tmp_path):
    whole = fq.load(folder, "fp8", device_map="cuda")
    size = fq.report(whole).bytes_after
    limits = {0: int(0.6 * size), "cpu": int(0.6 * size)}
    model = fq.load(folder, "fp8", device_map="auto", max_memory=dict(limits), offload_folder=tmp_path)
    assert set(model.hf_device_map.values()) == {0, "cpu", "disk"}
    assert torch.equal(logits(model), logits(whole))
    assert 0 < sum(value.nbytes for value in model.state_dict().values() if value.is_cuda) <= limits[0]
    roomy = fq.load(folder, "fp8", device_map="auto")
    assert devices_of(roomy) == {"cuda"}
    assert torch.equal(fq.generate(roomy, IDS, **GREEDY), fq.generate(whole, IDS, **GREEDY))


def test_a_model_that_does_not_fit_is_refused(folder, monkeypatch):
    with pytest.raises(fq.FuseQuantError, match=r"on cuda:0, and max_memory allows .* the recipe nvfp4"):
        fq.load(folder, "fp8", device_map="cuda:0", max_memory={0: "1.4MB"})
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    with pytest.raises(fq.FuseQuantError, match="on cuda:0, and it has free"):
        fq.load(folder, "fp8", device_map="cuda:0")


def test_patch_and_dequantize_keep_a_split_model_split(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=SPLIT, offload_folder=tmp_path)
    whole = fq.load(folder, "fp8", device_map="cuda")
    assert fq.patch(model, "fp8").backend == "hopper"
    for change in (lambda model: None, fq.dequantize):
        change(model), change(whole)
        assert torch.equal(logits(model), logits(whole))
        assert [devices_of(layer.mlp.experts) for layer in model.model.layers[1:]] == [{"cuda"}, {"meta"}, {"meta"}]


def _routed_inputs():
    """The last sends every route to the first rank's experts, and so none to the second's."""
    torch.manual_seed(1)
    for tokens, among in ((1, 4), (24, 4), (300, 4), (24, 2)):
        indices = torch.rand(tokens, among).topk(2).indices
        yield torch.randn(tokens, 160).bfloat16(), indices, torch.rand(tokens, 2) + 0.1


@torch.no_grad()
def _share_the_gpu(rank, folder):
    results = {}
    for recipe in (*RECIPES, None):
        model = fq.load(folder, recipe, expert_parallel=True)
        assert devices_of(model) == {"cuda"}
        experts, inputs = model.get_submodule(EXPERTS), [[x.cuda() for x in call] for call in _routed_inputs()]
        with poisoned():
            outputs = [experts(*call).cpu() for call in inputs]
        if recipe:
            assert fq.report(model).backend == "hopper"
            torch.cuda.set_sync_debug_mode("error")
            parts = [experts.forward(*expert_shard._own_routes(experts, *call)) for call in inputs]
            torch.cuda.set_sync_debug_mode("default")
            assert bool(parts[-1].any()) == (rank == 0)
        torch.manual_seed(rank)
        sampled = fq.generate(model, IDS, max_new_tokens=6, do_sample=True).cpu()
        results[str(recipe)] = expert_bytes(model), outputs, logits(model).cpu(), sampled
    return results


@torch.no_grad()
def test_two_ranks_on_one_gpu_skip_each_other_s_routes(tmp_path):
    """In the whole model every token takes every expert, so that no rounding can flip a route."""
    folder = tmp_path
    tiny_model("deepseek_v3", num_hidden_layers=4, num_experts_per_tok=4, **WHOLE_RUNS).save_pretrained(folder)
    wholes = {recipe: fq.load(folder, recipe, device_map="cuda") for recipe in (*RECIPES, None)}
    expected = {recipe: logits(whole) for recipe, whole in wholes.items()}  # which also compiles for the ranks
    ranks = on_ranks(2, _share_the_gpu, folder, timeout=240)
    for recipe, whole in wholes.items():
        reference = fq.load(folder, recipe).get_submodule(EXPERTS)
        for held, outputs, actual, sampled in (results[str(recipe)] for results in ranks):
            assert 2 * held == expert_bytes(whole)
            for output, call in zip(outputs, _routed_inputs(), strict=True):
                assert relative_error(output, reference(*call)) < 0.01, recipe
            assert relative_error(actual, expected[recipe]) < 0.08, recipe
            assert torch.equal(sampled, ranks[0][str(recipe)][3])


def _alone_on_nccl(rank, folder):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    model = fq.load(folder, "fp8", expert_parallel=dist.new_group(backend="nccl"))
    torch.manual_seed(0)
    return fq.generate(model, IDS, max_new_tokens=4, do_sample=True).cpu()


def test_nccl_takes_every_collective(folder):
    whole = fq.load(folder, "fp8", device_map="cuda")
    torch.manual_seed(0)
    expected = whole.generate(IDS.cuda(), max_new_tokens=4, do_sample=True).cpu()
    assert torch.equal(on_ranks(1, _alone_on_nccl, folder, timeout=240)[0], expected)
