"""Every call of a prefill and of a decode step at real sizes, on meta tensors: the stand-ins then only check it."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fusequant as fq
from fusequant.bench.model import V2_LITE
from fusequant.kernels import npu
from fusequant.kernels.ascend import Ascend, first_use, gemms, graph
from fusequant.kernels.ops import layers
from fusequant.models.families import family_of
from fusequant.models.generation import engine
from fusequant.models.placement import expert_parallel, tensor_parallel
from fusequant.models.quantization.packer import LiveWeights, Packer
from fusequant.models.quantization.plan import make_plan
from fusequant.models.quantization.targets import skeleton
from fusequant.runtime.decoder.kv_cache import BlockTables
from fusequant.runtime.decoder.model_runner import CHUNK_TOKENS, Wanted
from fusequant.runtime.decoder.projector import Projector
from fusequant.runtime.decoder.rounding import Rounding
from fusequant.runtime.distributed.ranks import LoneRank

META = torch.device("meta")
_TWO_LAYERS = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
_V4_LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe"],
}
# transformers' defaults are V3's, V3.2's and V4-Flash's sizes. The last says which attention a step must call.
MODELS = {
    "V2-Lite": ("deepseek_v2", V2_LITE | _TWO_LAYERS, "npu_fused_infer_attention_score_v2"),
    "V3": ("deepseek_v3", _TWO_LAYERS, "npu_fused_infer_attention_score_v2"),
    "V3.2": ("deepseek_v32", _TWO_LAYERS, "npu_sparse_flash_attention"),
    "V4-Flash": ("deepseek_v4", _V4_LAYERS, "npu_lightning_indexer"),
}


def shard_of(name, recipe, count):
    family, sizes, _ = MODELS[name]
    with META:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), dtype=torch.bfloat16).eval()
    plan, ranks = make_plan(model, fq.Recipe(recipe)), LoneRank(count - 1, count, META)
    if count > 1:
        share = tensor_parallel.share_of(model, plan, lambda _: None, ranks.rank, count)
        for stock in expert_parallel.routed_experts(model).values():
            expert_parallel.shrink(stock, ranks, True)
        tensor_parallel.narrow(model, share, ranks)
    packer = Packer(plan, LiveWeights(model))
    for target in plan.targets.values():
        target.skeleton = skeleton(model.get_submodule(target.name))
        model.set_submodule(target.name, packer.empty(target, META, torch.bfloat16).eval())
    return model


def _marks(chip, recipe, name, count):
    if (chip, recipe, count) == ("910B", "int8", 1) or (recipe, name, count) == ("fp8", "V3", 16):
        return ()
    is_usual = (recipe, count) in (("int8", 8), ("int8", 16), ("fp8", 1), ("fp8", 8), ("int4", 16), ("mxfp4", 1))
    return pytest.mark.matrix if is_usual else pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("chip", "recipe", "name", "count"),
    [
        pytest.param(*machine, name, count, marks=_marks(*machine, name, count))
        for machine in [("910B", "int8"), ("910B", "int4"), ("950", "fp8"), ("950", "mxfp4"), ("950", "mxfp8")]
        for name in MODELS
        for count in (1, 8, 16)
    ],
)
def test_torch_npu_accepts_every_call(chip, recipe, name, count, torch_npu, monkeypatch):
    run_steps(recipe, name, count, torch_npu, monkeypatch)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["V3", "V3.2", "V4-Flash"])
def test_torch_npu_accepts_the_calls_over_an_fp8_cache(name, torch_npu, monkeypatch):
    run_steps("fp8", name, 1, torch_npu, monkeypatch, Rounding(fp8_cache=True, released_indexer=True))


@torch.no_grad()
def run_steps(recipe, name, count, torch_npu, monkeypatch, rounding=None):
    """With no first-use checks, a step that torch_npu can't serve raises."""
    monkeypatch.setattr(npu, "DEVICE_TYPE", "meta")
    monkeypatch.setattr(first_use, "passes", lambda *_: True)
    monkeypatch.setattr(graph, "unsupported_reason", lambda _: "there is no data")
    for launcher in ("elementwise", "caches"):
        monkeypatch.setattr(f"fusequant.kernels.ascend.{launcher}.launch", lambda *_: None)
    monkeypatch.setattr("fusequant.kernels.first_use.passes", lambda *_: True)
    monkeypatch.setattr(LoneRank, "check_tokens_later", lambda *_: None)
    monkeypatch.setattr(torch, "equal", lambda *_: True)
    monkeypatch.setattr(gemms, "detour", lambda problem: None if gemms.packed(problem) else pytest.fail(str(problem)))
    for layer in ("linear", "mlp", "experts"):  # their custom ops would answer for meta tensors themselves
        monkeypatch.setattr(layers, layer, inspect.getclosurevars(getattr(layers, layer)).nonlocals["function"])
    model = shard_of(name, recipe, count)
    decoder = family_of(model.config.model_type).decoder(model.model)
    assert (decoder.ranks is not None) == (count > 1)
    if rounding:
        rounded = tuple(layer._replace(attention=layer.attention.rounded(rounding)) for layer in decoder.layers)
        decoder = dataclasses.replace(decoder, layers=rounded)
    runner = engine.new_runner(decoder, Projector(Ascend(), False))
    tables = BlockTables(runner.pool, 3)
    for counts in map(np.array, ([CHUNK_TOKENS - 700, 697, 3], [1, 1, 1])):
        torch_npu.calls.clear()
        ids = torch.empty(int(counts.sum()), dtype=torch.int64, device=META)
        (states,) = runner.extend(tables, ids, counts, np.zeros(len(ids), int), Wanted())
        assert states.shape == (len(ids), model.config.hidden_size)
        assert {MODELS[name][2], "npu_grouped_matmul"} <= {name for name, _ in torch_npu.calls}
