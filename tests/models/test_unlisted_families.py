"""Families that a probe recognises from their modules, and checkpoints with a vision tower."""

import json
import re
import shutil

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import fusequant as fq
from fusequant.models import hf_compat
from fusequant.models.generation.kv_cache import KVCache
from fusequant.models.quantization.targets import are_stacked_experts
from tests.models.mixtures import model_types, tiny_config, tiny_mixture
from tests.models.published import read_tensors, write_tensors
from tests.models.test_other_readers import registered  # noqa: F401
from tests.models.tiny import FAMILIES, IDS, byte_tokenizer, logits, snapshot, tiny_model
from tests.support import assert_same_bytes, relative_error, run

IS_OLDEST = hf_compat.CACHE != "cache"
# Those whose routed experts stay, and the report's reason. docs/models.md has the same table.
LEFT = {
    **dict.fromkeys(("gemma4_text", "inkling2_text", "inkling2_loop_text", "minimax_m3_vl_text"), "not SiLU's SwiGLU"),
    **dict.fromkeys(("ergo", "jetmoe", "nemotron_h", *("aria_text", "longcat_flash") * IS_OLDEST), "not gate_up_proj"),
    "dbrx": "DbrxExperts reads its",
    "doge": "embedding",
}


def command(capsys, *arguments):
    status, _, errors = run(capsys, *map(str, arguments))
    assert status == 0, errors


def test_most_mixtures_get_packed_experts():
    assert len(set(model_types()) - set(LEFT)) >= 30


@pytest.mark.parametrize("model_type", [name for name in model_types() if name not in FAMILIES])
def test_every_other_mixture_of_experts(model_type, tmp_path):
    """The listed ones have their own tests."""
    if model_type == "doge" and IS_OLDEST:
        pytest.skip("this release's own code can't run Doge's experts")
    tiny_mixture(model_type).save_pretrained(tmp_path / "source")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    stock, stacks = logits(model), [name for name, module in model.named_modules() if are_stacked_experts(module)]
    report = fq.patch(model, fq.Recipe("fp8", weight_only=True))
    packed = [name for name in report.swapped if isinstance(model.get_submodule(name), fq.nn.QuantExperts)]
    if model_type in LEFT:
        left = [why for name, why in report.skipped.items() if re.search(r"experts|mlp\.", name)]
        assert not packed and any(LEFT[model_type] in why for why in left)
    else:
        assert packed and packed == stacks
    assert 1e-3 < relative_error(patched := logits(model), stock) < 0.1

    loaded = fq.load(tmp_path / "source", fq.Recipe("fp8", weight_only=True))
    assert fq.report(loaded) == report and torch.equal(logits(loaded), patched)
    fq.save(loaded, tmp_path / "saved")
    assert torch.equal(logits(fq.load(tmp_path / "saved")), patched)

    exact = logits(model.float())
    fq.dequantize(model)
    assert relative_error(exact, logits(model)) < 1e-4


@pytest.mark.parametrize("model_type", ["gpt_neox", "hrm_text", "mamba", "phi3"])
def test_dense_families_with_other_layers(model_type, tmp_path):
    tiny_mixture(model_type).save_pretrained(tmp_path)
    stock, model = logits(fq.load(tmp_path)), fq.load(tmp_path, "fp8")
    assert 1e-3 < relative_error(logits(model), stock) < 0.1
    assert fq.generate(model, IDS[:1], max_new_tokens=2).shape == (1, 14)
    with fq.set_decoder("fused"), pytest.raises(fq.FuseQuantError, match="no fused decoder"):
        logits(model)


def test_what_has_nothing_for_us_is_refused_by_name(tmp_path):
    with pytest.raises(fq.FuseQuantError, match=r"nothing to patch.*Conv1D is not a plain nn\.Linear"):
        fq.patch(tiny_mixture("gpt2", n_embd=32, n_layer=1, n_head=2))
    config = AutoConfig.for_model("t5", vocab_size=9, d_model=32, d_ff=32, num_layers=1)
    with pytest.raises(fq.FuseQuantError, match="t5 is an encoder and a decoder"):
        fq.patch(model := AutoModelForSeq2SeqLM.from_config(config))
    model.save_pretrained(tmp_path)
    with pytest.raises(fq.FuseQuantError, match="'t5' is no causal language model"):
        fq.load(tmp_path, "fp8")


def test_the_report_says_what_stayed_and_warns_when_most_did(caplog):
    report = fq.patch(tiny_mixture("qwen3_next"))
    assert report.warning is None and not caplog.text
    assert report.skipped["model.layers.0.mlp.shared_expert_gate"] == "router"
    assert report.swapped["model.layers.0.mlp.shared_expert"].module == "QuantMLP"
    assert fq.patch(tiny_mixture("jamba")).skipped["model.layers.0.mamba.dt_proj"] == "JambaMambaMixer reads its weight"
    model = tiny_mixture("jetmoe", tie_word_embeddings=False)
    total = model.num_parameters()
    report = fq.patch(model)
    left = sum(weight.numel() for name in report.skipped for weight in model.get_submodule(name).parameters(False))
    assert report.warning.startswith(f"{left / total:.0%} of this model's bytes stayed unquantized")
    assert "put_linear (its parameters are not gate_up_proj" in report.warning
    assert report.warning in str(report) and report.warning in caplog.text


CHANGES = {
    "scaled": lambda forward, self, x, *routes: forward(self, x, *routes) * 1.01,
    "residual": lambda forward, self, x, *routes: forward(self, x, *routes) + x,
    "input clamped": lambda forward, self, x, *routes: forward(self, x.clamp(-500, 500), *routes),
    "a pair": lambda forward, self, x, *routes: (forward(self, x, *routes), None),
}


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_a_module_that_computes_something_else_is_not_swapped(change):
    apply = CHANGES.get(change, lambda forward, *arguments: forward(*arguments))
    model = tiny_mixture("dots1", experts_implementation="eager")
    block = model.model.layers[1].mlp

    class Experts(type(block.experts)):
        def forward(self, x, indices, weights):
            return apply(Experts.__base__.forward, self, x, indices, weights)

    class MLP(type(block.shared_experts)):
        def forward(self, x):
            return apply(MLP.__base__.forward, self, x)

    block.experts.__class__, block.shared_experts.__class__ = Experts, MLP
    fq.patch(model)
    assert isinstance(block.experts, fq.nn.QuantExperts) == (change is None)
    assert isinstance(block.shared_experts, fq.nn.QuantMLP) == (change is None)
    assert change is None or isinstance(block.shared_experts.up_proj, fq.nn.QuantLinear)


def test_the_probe_finds_a_clamp_and_leaves_no_trace():
    model, calls = tiny_mixture("hy_v4", swiglu_limit=0.05).float(), []
    model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda *call: calls.append(call))
    state = torch.get_rng_state()
    fq.patch(model, fq.Recipe("fp8", weight_only=True))
    assert model.model.layers[1].mlp.experts.clamp == 0.05
    assert not calls and torch.equal(torch.get_rng_state(), state)


def test_shared_weights_stay_and_listed_experts_get_the_experts_scheme():
    model = tiny_mixture("mistral")
    first, second = model.model.layers
    second.self_attn.o_proj.weight = first.self_attn.o_proj.weight
    second.experts = nn.ModuleList([type(first.mlp)(model.config)])
    report = fq.patch(model, fq.Recipe("fp8", experts="nvfp4"))
    assert report.skipped["model.layers.1.self_attn.o_proj"] == "it shares its weight with another module"
    assert [report.swapped[f"model.layers.1.{name}"].scheme for name in ("mlp", "experts.0")] == ["fp8", "nvfp4"]


def test_llama_4_s_sparse_routes_and_unquantized_experts(tmp_path):
    (model := tiny_mixture("llama4_text", num_experts_per_tok=1).float()).save_pretrained(tmp_path / "a")
    before = snapshot(model)
    with pytest.raises(fq.FuseQuantError, match="calibration can't take Llama4TextExperts"):
        fq.calibrate(model, "fp8", [IDS])
    assert snapshot(model) == before
    fq.save(partly := fq.load(tmp_path / "a", fq.Recipe("fp8", experts=None)), tmp_path / "b")
    assert torch.equal(logits(fq.load(tmp_path / "b")), logits(partly))
    fq.patch(model, "nvfp4")
    patched = logits(model)
    fq.dequantize(model)
    assert relative_error(patched, logits(model)) < 1e-5


def test_a_converted_tensor_s_faults_are_named(tmp_path):
    tiny_mixture("kimi_linear").save_pretrained(tmp_path)
    tensors, name = read_tensors(tmp_path), "model.layers.0.self_attn.k_conv1d.weight"
    for message, value in (
        ("conv1d.weight, made from .* has shape", None),
        ("conv1d.weight holds NaN", tensors[name] * torch.nan),
        (f"{name} is stored as F8_E4M3", tensors[name].to(torch.float8_e4m3fn)),
        ("can't load .*k_conv1d", tensors[name][..., :2]),
    ):
        write_tensors(
            tmp_path, {key: tensor for key, tensor in (tensors | {name: value}).items() if tensor is not None}
        )
        with pytest.raises(fq.FuseQuantError, match=message):
            fq.load(tmp_path, "fp8")


@pytest.mark.parametrize("model_type", ["longcat_flash", "qwen3_next"])
def test_the_commands_take_an_unlisted_family(model_type, tmp_path, capsys):
    tiny_mixture(model_type).save_pretrained(source := tmp_path / "source")
    byte_tokenizer().save_pretrained(source)
    (text := tmp_path / "text.txt").write_text("The sky is blue because of the air. " * 9)
    command(capsys, "plan", source, "--memory", "1GB")
    command(capsys, "eval", source, "--text", text, "--recipe", "fp8", "--seq-len", "32", "--by-layer")
    command(capsys, "quantize", source, tmp_path / "plain")
    assert torch.equal(logits(fq.load(tmp_path / "plain")), logits(fq.load(source, "fp8")))
    calibration = "--calibrate", text, "--seq-len", "32", "--calibration-tokens", "64"
    command(capsys, "quantize", source, tmp_path / "calibrated", *calibration)
    assert relative_error(logits(fq.load(tmp_path / "calibrated")), logits(fq.load(source))) < 0.1


_VISION = {"hidden_size": 32, "intermediate_size": 32}
_QWEN_VISION = _VISION | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
_VISION |= {"num_hidden_layers": 3, "num_attention_heads": 2}
_LLAMA_VISION = _VISION | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 32)
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
WRAPPERS = {
    "kimi_k25": (lambda: tiny_model("deepseek_v3").config, _VISION),
    "llama4": (lambda: tiny_config("llama4_text"), _LLAMA_VISION | {"image_size": 28}),
    "qwen3_5_moe": (lambda: tiny_config("qwen3_5_moe_text"), _QWEN_VISION),
    "qwen3_vl_moe": (lambda: tiny_config("qwen3_vl_moe_text", **_MROPE), _QWEN_VISION),
}
MIXED = fq.Recipe("fp8", experts="mxfp4")


def whole_model(folder, **options):
    return AutoModelForImageTextToText.from_pretrained(folder, **options)


def wrapped(model_type, folder):
    text, vision = WRAPPERS[model_type]
    config = AutoConfig.for_model(model_type, text_config=text().to_dict(), vision_config=vision)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def tower_of(model):
    return [value for key, value in model.state_dict().items() if re.search("vision|visual|projector", key)]


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_vision_tower_stays_as_it_is_and_is_saved_with_the_rest(model_type, tmp_path, capsys):
    """The tower has more layers than the text model, and transformers renames and splits some of its tensors."""
    model = whole_model(source := wrapped(model_type, tmp_path / "source"))
    tower = [value.clone() for value in tower_of(model)]
    assert not any(re.search("vision|visual|projector", name) for name in fq.patch(model, MIXED).swapped)
    expected = logits(model)
    fq.save(model, tmp_path / "patched")
    fq.save(loaded := fq.load(source, MIXED), tmp_path / "loaded")
    assert torch.equal(logits(loaded), expected)
    command(capsys, "quantize", source, tmp_path / "converted", "--experts", "mxfp4")
    for folder in (tmp_path / name for name in ("patched", "loaded", "converted")):
        assert torch.equal(logits(fq.load(folder)), expected)
        assert (folder / "preprocessor_config.json").exists()
        whole = whole_model(folder)
        assert torch.equal(logits(whole), expected)
        assert_same_bytes(tower_of(whole), tower)


def test_the_decoder_runs_behind_a_vision_tower():
    vision = _VISION | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("llava", text_config=tiny_model("qwen3_moe").config, vision_config=vision)
    config.image_token_index = 7
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    fq.patch(model, "nvfp4")
    ids, pictures = torch.tensor([[3, 7, 7, 7, 7, 9]] * 2), torch.randn(2, 3, 8, 8)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    scores = {}
    for decoder in ("fused", "modules"):
        with fq.set_decoder(decoder):
            out = model.generate(ids, pixel_values=pictures, **options)
        assert isinstance(out.past_key_values, KVCache) == (decoder == "fused")
        scores[decoder] = torch.stack(out.logits)
    assert relative_error(scores["fused"], scores["modules"]) < 1e-4 < relative_error(*scores["fused"].unbind(1))


def test_a_save_says_when_the_tower_is_gone(tmp_path, caplog):
    model = fq.load(wrapped("qwen3_5_moe", tmp_path / "source"), "fp8")
    shutil.rmtree(tmp_path / "source")
    fq.save(model, tmp_path / "saved")
    assert "without its vision tower" in caplog.text
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["model_type"] == "qwen3_5_moe_text"
    assert torch.equal(logits(fq.load(tmp_path / "saved")), logits(model))


def test_plan_and_eval_take_a_model_that_loads_only_with_its_tower(tmp_path, capsys):
    byte_tokenizer().save_pretrained(source := wrapped("qwen3_vl_moe", tmp_path / "source"))
    (tmp_path / "text.txt").write_text("Some words to score. " * 9)
    _, printed, notes = run(capsys, "plan", str(source), "--memory", "100KB")
    assert "It doesn't fit" in printed, notes
    (result,) = fq.evaluate(source, "fp8", tmp_path / "text.txt", seq_len=32, baseline=source)
    assert 0 < result.kl < 0.1
