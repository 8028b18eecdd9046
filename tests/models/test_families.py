"""What is special to a family, and families that users register."""

import json

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForImageTextToText

import fusequant as fq
from fusequant.models import families
from tests.models.generation.support import layer_errors, patched
from tests.models.tiny import IDS, logits, tiny_model
from tests.support import RECIPES, relative_error


@pytest.mark.parametrize(("gate", "up", "clamped"), [(20, 20, (10, 10)), (20, -20, (10, -10)), (-20, 1, (-20, 1))])
def test_both_kinds_of_v4_expert_clamp(device, gate, up, clamped):
    block = (model := tiny_model("deepseek_v4").to(device)).model.layers[1].mlp
    for parameter in (*block.experts.parameters(), *block.shared_experts.parameters()):
        parameter.data.zero_()
    shared, (gates, ups) = block.shared_experts, block.experts.gate_up_proj.data[1].chunk(2)
    for weights, value in (
        ((gates, shared.gate_proj.weight.data), gate),
        ((ups, shared.up_proj.weight.data), up),
        ((block.experts.down_proj.data[1], shared.down_proj.weight.data), 1),
    ):
        for weight in weights:
            weight[0, 0] = value
    fq.patch(model, fq.Recipe("mxfp8", weight_only=True))
    x, route = torch.eye(1, 160, dtype=torch.bfloat16, device=device), torch.ones(1, 1, device=device)
    expected = F.silu(torch.tensor(float(clamped[0]))).item() * clamped[1]
    for out in (block.experts(x, route.long(), route), block.shared_experts(x)):
        assert out[0, 0].item() == pytest.approx(expected, rel=2**-8, abs=0)


@pytest.mark.parametrize("rank", [128, 40])
@pytest.mark.parametrize("recipe", RECIPES)
def test_v4_s_block_diagonal_projection(kernel_device, recipe, rank):
    model = tiny_model("deepseek_v4", o_lora_rank=rank)
    fq.patch(model, fq.Recipe(recipe, experts=None))
    layer = model.model.layers[0].self_attn.o_a_proj
    whole = fq.nn.QuantLinear(layer.in_features, 2 * rank, False, recipe)
    whole.load_state_dict(layer.state_dict())
    for tokens in (0, 3, 50):
        x = torch.randn(2, tokens, 2, layer.in_features).bfloat16()
        expected = torch.stack([whole(x[:, :, g]).chunk(2, -1)[g] for g in range(2)], 2)
        with fq.set_backend("hopper"):
            actual = layer.to(kernel_device)(x.to(kernel_device))
        assert actual.shape == expected.shape and (not tokens or relative_error(actual, expected) < 3e-3)


def test_v4_loads_and_runs_unquantized(tmp_path):
    (model := tiny_model("deepseek_v4", num_experts_per_tok=4)).save_pretrained(tmp_path)
    assert relative_error(logits(fq.load(tmp_path)), logits(model)) < 0.02


def test_a_patched_kimi_k25_saves_and_loads_as_its_text_model(tmp_path):
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = AutoConfig.for_model("kimi_k25", text_config=tiny_model("deepseek_v3").config, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    fq.patch(model, fq.Recipe("fp8", experts="mxfp4"))
    fq.save(model, tmp_path)
    assert torch.equal(logits(fq.load(tmp_path)), logits(model))


@pytest.mark.parametrize("family", ["glm_moe_dsa", "minimax_m2", "mixtral", "qwen2_moe"])
@torch.no_grad()
def test_the_decoder_rounds_as_the_modules_do_in_bf16(family):
    with fq.set_decoder("fused"):
        errors = layer_errors(patched("cpu", family, dtype=torch.bfloat16, index_topk=64), IDS, [9, 1, 1])
    assert errors.flatten(1).quantile(0.9, 1).max() < 0.02


def test_minimax_m2_rotates_the_rotary_dim_of_its_release(tmp_path):
    (model := tiny_model("minimax_m2")).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings.pop("partial_rotary_factor", None)
    theta = settings.pop("rope_parameters")["rope_theta"]
    (tmp_path / "config.json").write_text(json.dumps(settings | {"rotary_dim": 8, "rope_theta": theta}))
    assert torch.equal(fq.load(tmp_path).model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    model.config.rotary_dim = 4
    with pytest.raises(fq.FuseQuantError, match="rotary_dim 4"):
        fq.patch(model)


def test_jitter_is_left_to_the_modules():
    fq.patch(model := tiny_model("mixtral", router_jitter_noise=0.1).train())
    assert "jitter" in fq.report(model).decoder


@pytest.fixture
def registry():
    before = dict(families.FAMILIES)
    yield
    families.FAMILIES.clear()
    families.FAMILIES.update(before)


def test_a_user_s_family_patches_loads_and_saves(registry, tmp_path):
    fq.register_family("mixtral", linears={"MixtralAttention": ["q_proj", "o_proj"]}, experts="MixtralExperts")
    (model := tiny_model("mixtral", num_local_experts=4)).save_pretrained(tmp_path / "source")
    assert len(fq.patch(model).swapped) == 6
    fq.save(fq.load(tmp_path / "source", "fp8"), tmp_path / "saved")
    assert torch.equal(logits(fq.load(tmp_path / "saved")), logits(model))


def test_a_gate_that_was_not_declared_is_never_lost(registry):
    del families.FAMILIES["deepseek_v4"]
    fq.register_family("deepseek_v4", mlp="DeepseekV4MLP", experts="DeepseekV4Experts")
    report = fq.patch(tiny_model("deepseek_v4"))
    assert {swap.module for swap in report.swapped.values()} == {"QuantLinear"}
    assert "not SiLU's SwiGLU" in report.skipped["model.layers.0.mlp.experts"]


@pytest.mark.parametrize(
    ("message", "model_type", "options"),
    [
        ("registered already", "llama", {"mlp": "Other"}),
        ("at least one", "new", {}),
        ("by name", "new", {"mlp": torch.nn.Linear}),
        ("linears maps", "new", {"linears": {"Attention": "q_proj"}}),
    ],
)
def test_a_wrong_registration_is_refused(message, model_type, options):
    with pytest.raises(fq.FuseQuantError, match=message):
        fq.register_family(model_type, **options)


def test_a_save_carries_its_family(registry, tmp_path):
    fq.register_family("olmoe", linears={"OlmoeAttention": ["q_proj"]}, experts="OlmoeExperts")
    fq.patch(model := tiny_model("olmoe", num_experts=8))
    fq.save(model, tmp_path)
    family = families.FAMILIES.pop("olmoe")
    assert torch.equal(logits(fq.load(tmp_path)), logits(model)) and families.FAMILIES["olmoe"] == family


def test_a_save_of_a_family_that_is_listed_by_now_opens(registry, tmp_path):
    listed = families.FAMILIES["mixtral"]
    fq.register_family("mixtral", linears={"MixtralAttention": ["q_proj"]}, experts="MixtralExperts")
    fq.patch(model := tiny_model("mixtral"))
    fq.save(model, tmp_path)
    families.FAMILIES["mixtral"] = listed
    with fq.set_decoder("modules"):
        assert torch.equal(logits(fq.load(tmp_path)), logits(model))


def test_a_misspelt_class_or_attribute_is_named(registry):
    with pytest.raises(fq.FuseQuantError, match=r"no class 'MixtralExpert'.* MixtralExperts"):
        fq.register_family("mixtral", experts="MixtralExpert")
    fq.register_family("mixtral", linears={"MixtralAttention": ["q_proj", "out_proj"]})
    with pytest.raises(fq.FuseQuantError, match=r"MixtralAttention\.out_proj"):
        fq.patch(tiny_model("mixtral", num_local_experts=4))
