import copy
import gc
import math
import weakref

import pytest
import torch

import fusequant as fq
from fusequant.models.calibration import solver
from fusequant.models.calibration.batches import regrouped
from tests.models.tiny import FAMILIES, IDS, logits, snapshot, tiny_model
from tests.support import assert_same_bytes, relative_error

LIKE_ANOTHER = ("deepseek_v3", "qwen2", "qwen3")
SMALL = {"hidden_size": 48, "intermediate_size": 40}


def small_model(family, **changes):
    """Its embeddings lie near a subspace, as real hidden states do. Rounding can gain nothing on white noise."""
    width = {"moe_intermediate_size": 40} if "deepseek" in family or family.endswith("_moe") else {}
    model = tiny_model(family, **SMALL | width | changes)
    table = model.get_input_embeddings().weight.data
    table.copy_(torch.randn(len(table), 6) @ torch.randn(6, table.shape[1]) * 0.01 + table * 0.1)
    return model


def samples(rows=8, length=32):
    return [torch.randint(256, (rows, length))]


def patched(model, recipe):
    model = copy.deepcopy(model)
    return model, fq.patch(model, recipe)


def gain(model, recipe, **options):
    """Calibrates `model`, and gives its typical error on other ids over plain rounding's."""
    plain, expected_report = patched(model, recipe)
    original = copy.deepcopy(model).float()
    report = fq.calibrate(model, recipe, samples(), **options)
    assert (report.swapped, report.skipped) == (expected_report.swapped, expected_report.skipped)
    ids = samples()[0].to(model.device)
    with torch.no_grad():
        expected, *others = (each(ids).logits.float() for each in (original, model, plain))
    calibrated, rounded = ((other - expected).norm(dim=-1).median().item() for other in others)
    return calibrated / rounded


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.exhaustive if name in LIKE_ANOTHER else ()) for name in FAMILIES]
)
def test_every_family_comes_closer_than_by_plain_rounding(family, monkeypatch):
    model, seen, solve = small_model(family), set(), solver.TargetSolver.__call__
    monkeypatch.setattr(solver.TargetSolver, "__call__", lambda self, *call: seen.add(call[0]) or solve(self, *call))
    assert gain(model, fq.Recipe("nvfp4", experts=None) if family == "gpt_oss" else "nvfp4") < 0.75
    assert seen == set(fq.report(model).swapped)


@pytest.mark.parametrize(
    "recipe",
    [
        "fp8",
        pytest.param("mxfp8", marks=pytest.mark.exhaustive),
        pytest.param("mxfp4", marks=pytest.mark.exhaustive),
        "nvfp4-a4",
        fq.Recipe("nvfp4", head=True, skip=["layers.0.mlp.up_proj"]),
        fq.Recipe("mxfp4", experts=None),
    ],
    ids=str,
)
def test_every_recipe_comes_closer(recipe):
    assert gain(small_model("deepseek_v3", attention_bias=True), recipe) < 0.9


def test_the_streams_are_the_original_and_the_result(monkeypatch):
    """What calibration believes the last layer gets is what the two models really give it."""
    model, seen, ids = small_model("deepseek_v4").float(), {}, samples(2)[0]
    original, solve = copy.deepcopy(model), solver.TargetSolver.__call__
    monkeypatch.setattr(solver.TargetSolver, "__call__", lambda self, *call: seen.update([call]) or solve(self, *call))
    fq.calibrate(model, fq.Recipe("nvfp4", head=True), [ids])
    for each, believed in zip((original, model), seen["lm_head"][0][0].chunk(2), strict=True):
        assert relative_error(believed, each.model(ids).last_hidden_state) < 1e-4


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen2"])
def test_the_probes_find_the_stock_attentions_gradients(family, monkeypatch):
    model, ids, found, outputs = small_model(family, num_hidden_layers=1).float(), samples(2)[0], {}, {}
    stock, probe = copy.deepcopy(model), solver.probe
    monkeypatch.setattr(solver, "probe", lambda *arguments: found.update(result := probe(*arguments)) or result)
    fq.calibrate(model, "nvfp4", [ids])
    for name in found:
        stock.get_submodule(name).register_forward_hook(lambda _, x, y, name=name: outputs.update({name: y}))
    stock(ids, use_cache=False)
    last = "model.layers.0.self_attn.o_proj"
    expected = torch.autograd.grad(outputs[last], [outputs[name] for name in found], found[last][0].flatten(0, 1))
    assert len(found) == (4 if family == "qwen2" else 5)
    for (actual, _), gradient in zip(found.values(), expected, strict=True):
        assert relative_error(actual, gradient.reshape(actual.shape)) < 1e-4


def test_inference_mode_changes_nothing():
    model, batches = small_model("deepseek_v3", num_hidden_layers=1).float(), samples(2)
    with torch.inference_mode():
        fq.calibrate(twin := copy.deepcopy(model), "nvfp4", batches)
    fq.calibrate(model, "nvfp4", batches)
    assert snapshot(model)[1] == snapshot(twin)[1]


def test_the_result_is_an_ordinary_checkpoint(tmp_path):
    model, recipe = small_model("deepseek_v4"), fq.Recipe("nvfp4-a4", shared_scales=True)
    plain, _ = patched(model, recipe)
    fq.calibrate(model, recipe, samples(), smooth=True)
    state = model.state_dict()
    scales = {key: state.pop(key) for key in list(state) if key.endswith("input_scale")}
    assert len(scales) == sum(key.endswith(".codes") for key in state)
    assert all((scale > 0).all() for scale in scales.values())
    layout = [{key: (x.shape, x.dtype) for key, x in each.items()} for each in (state, plain.state_dict())]
    assert layout[0] == layout[1]
    layer = model.model.layers[0]
    assert layer.self_attn.q_a_proj.weight.tensor_scale == layer.self_attn.kv_proj.weight.tensor_scale
    assert_same_bytes(*layer.mlp.experts.gate_up.tensor_scale.T.contiguous())
    fq.save(model, tmp_path)
    assert relative_error(logits(fq.load(tmp_path).float()), logits(model.float())) < 1e-5


def test_padding_and_grouping_change_nothing():
    model, (long, short) = small_model("llama", num_hidden_layers=1), IDS
    twin = copy.deepcopy(model).train()
    fq.calibrate(model, "mxfp4", iter([short[:7].tolist(), long[None].int()]))
    mask = torch.tensor([[1] * 12, [0] * 5 + [1] * 7])
    fq.calibrate(twin, "mxfp4", [{"input_ids": torch.stack([long, short.roll(5)]), "attention_mask": mask}])
    assert snapshot(model)[1] == snapshot(twin)[1]
    assert all(module.training for module in twin.modules())


def test_some_of_the_tokens_also_open_rows_of_their_own():
    ids = torch.arange(192).view(2, 96)
    rows, openings = regrouped([ids], small_model("llama"))
    assert torch.equal(rows, ids) and torch.equal(openings, torch.arange(0, 192, 16)[:, None])


@torch.no_grad()
def test_an_unvisited_expert_comes_closer_on_the_others_tokens():
    model = small_model("deepseek_v4", mlp_layer_types=["hash_moe"] * 2)
    model.model.layers[0].mlp.gate.tid2eid[:] = torch.tensor([0, 1])
    original, (plain, _), seen = copy.deepcopy(model), patched(model, "nvfp4-a4"), []
    fq.calibrate(model, "nvfp4-a4", [*samples(), IDS[0, :1]])
    stacks = [each.model.layers[0].mlp.experts for each in (original, model, plain)]
    stacks[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    original(samples()[0])
    x, down = seen[0], stacks[1].down
    expected, calibrated, rounded = (stack(x, torch.full((len(x), 1), 3), x.new_ones(len(x), 1)) for stack in stacks)
    assert relative_error(calibrated, expected) < 0.95 * relative_error(rounded, expected)
    assert down.input_scale[3] == down.input_scale[:2].max() > 0


@pytest.mark.parametrize("recipe", ["fp8", "mxfp4", "nvfp4-a4"])
def test_zero_weights_stay_zero_and_zero_inputs_teach_nothing(recipe):
    model = small_model("qwen3_moe", num_hidden_layers=1)
    model.get_input_embeddings().weight.data[0] = 0
    model.model.layers[0].self_attn.q_proj.weight.data.zero_()
    model.model.layers[0].mlp.experts.down_proj.data[1] = 0
    original, (plain, _), informed = copy.deepcopy(model), patched(model, recipe), copy.deepcopy(model)
    fq.calibrate(model, recipe, [torch.zeros(2, 16, dtype=torch.long)])
    fq.calibrate(informed, recipe, samples())
    for each in (model, informed):
        assert relative_error(logits(each), logits(original)) < 1.2 * relative_error(logits(plain), logits(original))
        layer = each.model.layers[0]
        assert not layer.self_attn.q_proj.weight.dequantize().any()
        assert not layer.mlp.experts.down.dequantize()[1].any()
    assert not any(x.any() for key, x in model.state_dict().items() if key.endswith("input_scale"))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no tokens"),
        ([torch.zeros(2, 0, dtype=torch.long)], "no tokens"),
        ("some text", "Tokenize text first"),
        (None, "NoneType"),
        (["some text"], "batch 0 must be token ids"),
        ([IDS, IDS.float()], "batch 1 must be token ids"),
        ([IDS[None]], r"shape \(1, 2, 12\)"),
        ([{"text": IDS}], "batch 0 must be token ids"),
        ([{"input_ids": IDS, "attention_mask": IDS[0]}], "a mask of"),
        ([IDS + 200], "the id 364"),
        ([-IDS], "the id -164"),
        ([IDS.repeat(1, 9)], "108 tokens, but the model's window is 96"),
    ],
)
def test_bad_batches_are_named(batches, message):
    with pytest.raises(fq.FuseQuantError, match=message):
        fq.calibrate(small_model("llama"), "nvfp4", batches)


def test_bad_models_are_named():
    model = small_model("llama")
    for bad, options, message in (
        (model.lm_head, {}, "transformers model"),
        (patched(model, "fp8")[0], {}, "already patched"),
        (copy.deepcopy(model).to("meta"), {}, "meta device"),
        (model, {"device": "nowhere"}, "nowhere"),
    ):
        with pytest.raises(fq.FuseQuantError, match=message):
            fq.calibrate(bad, "nvfp4", [IDS], **options)
    model.model.layers[0].input_layernorm.weight.data.fill_(1e30)
    with pytest.raises(fq.FuseQuantError, match=r"inputs of model\.layers\.0\.self_attn\.o_proj"):
        fq.calibrate(model, "nvfp4", [IDS])
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = math.nan
    with pytest.raises(fq.FuseQuantError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        fq.calibrate(model, "nvfp4", [IDS])


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (torch.OutOfMemoryError, fq.FuseQuantError)]
)
def test_a_failure_in_the_last_layer_leaves_the_model_as_it_was(failure, raised, monkeypatch):
    def fail(*arguments):
        raise failure

    model = small_model("deepseek_v3").train()
    before, settings = snapshot(model), copy.deepcopy(vars(model.config))
    monkeypatch.setattr(solver, "_routing", fail)
    with pytest.raises(raised):
        fq.calibrate(model, "nvfp4", [IDS])
    assert snapshot(model) == before and vars(model.config) == settings
    assert all(m.training and not m._forward_hooks and "forward" not in vars(m) for m in model.modules())


def test_the_original_weights_are_freed_at_once():
    model = small_model("qwen3_moe")
    weight = weakref.ref(model.model.layers[1].mlp.experts.down_proj)
    gc.disable()
    try:
        fq.calibrate(model, "mxfp4", [IDS])
        assert weight() is None
    finally:
        gc.enable()
