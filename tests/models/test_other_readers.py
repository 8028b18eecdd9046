"""transformers' own loader, and the serving engines, meet our checkpoints."""

import copy
import json
import re

import psutil
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

import fusequant as fq
from tests.models import published
from tests.models.test_saving import assert_same_model, patched
from tests.models.tiny import IDS, WHOLE_RUNS, byte_tokenizer, logits, tiny_model
from tests.support import relative_error, run

ALIGNED = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
LATENT = ALIGNED | {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 32}


@pytest.fixture
def registered():
    stock = vars(PreTrainedModel)["from_pretrained"]
    fq.register_with_transformers()
    fq.register_with_transformers()
    yield
    PreTrainedModel.from_pretrained = stock
    fq.register_with_transformers.cache_clear()


@pytest.mark.parametrize(("family", "recipe"), [("granitemoe", fq.Recipe(experts=None)), ("qwen3_moe", "nvfp4")])
def test_unregistered_transformers_fails_with_the_remedy(tmp_path, family, recipe):
    pytest.importorskip("compressed_tensors")
    fq.save(patched(family, recipe), tmp_path)
    with pytest.raises(ValueError, match="register_with_transformers"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4"])
def test_and_still_reads_a_model_without_experts(tmp_path, recipe):
    pytest.importorskip("compressed_tensors")
    fq.save(model := patched("llama", recipe, hidden_size=128, intermediate_size=128), tmp_path)
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 0.06


@pytest.mark.parametrize("name", [*published.FORMATS, "v4", "modelopt's own file"])
def test_registered_transformers_opens_every_published_format(registered, tmp_path, name):
    if name == "v4":
        published.publish(tmp_path, published.v4_fp8, published.UE8M0, "deepseek_v4", published.v4_fp4)
    elif name in published.FORMATS:
        published.publish(tmp_path, *published.FORMATS[name][:2], **WHOLE_RUNS)
    else:
        published.publish(tmp_path, published.modelopt_nvfp4, None, **WHOLE_RUNS)
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path), fq.load(tmp_path))


def test_and_ours_in_a_pipeline_or_without_a_head(registered, tmp_path):
    fq.save(model := patched("granitemoe", "nvfp4"), tmp_path, tokenizer=(tokenizer := byte_tokenizer()))
    pipeline = transformers.pipeline("text-generation", str(tmp_path), device="cpu", trust_remote_code=True)
    assert_same_model(pipeline.model, model)
    (answer,) = pipeline("abc", max_new_tokens=3, do_sample=False, return_tensors=True)
    ids = torch.tensor([tokenizer.encode("abc")])
    assert answer["generated_token_ids"] == fq.generate(model, ids, max_new_tokens=3)[0].tolist()
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(IDS)[0], model.model(IDS)[0])


def test_and_leaves_other_models_alone(registered, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "model.other.safetensors")
    assert not hasattr(AutoModelForCausalLM.from_pretrained(tmp_path, variant="other"), "is_quantized")
    with pytest.raises(OSError, match="safetensors"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_the_config_serves_other_heads(tmp_path, kind, family):
    tiny_model(family, pad_token_id=0, tie_word_embeddings=family == "llama").save_pretrained(tmp_path / "a")
    model = kind.from_pretrained(tmp_path / "a", quantization_config=fq.FuseQuantConfig("fp8"))
    assert torch.equal(model.base_model(IDS)[0], fq.load(tmp_path / "a", "fp8").model(IDS)[0])
    assert model(IDS)[0].isfinite().all() and model(IDS)[0].any()
    fq.dequantize(model)
    model.save_pretrained(tmp_path / "b")
    again = kind.from_pretrained(tmp_path / "b", quantization_config=fq.FuseQuantConfig(None))
    assert torch.equal(again(IDS)[0], model(IDS)[0])


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_and_says_what_would_fit_where_one_does_not(tmp_path, monkeypatch, kind):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    for memory in ("virtual_memory", "swap_memory"):
        small = getattr(psutil, memory)()._replace(total=300_000)
        monkeypatch.setattr(psutil, memory, lambda small=small: small)
    with pytest.raises(fq.FuseQuantError, match=r"this host has .* What would work: the recipe nvfp4"):
        kind.from_pretrained(tmp_path, quantization_config=fq.FuseQuantConfig("fp8"))


@pytest.mark.parametrize(("family", "head"), [("granitemoe", False), ("granitemoe", True), ("deepseek_v4", True)])
def test_parameters_are_counted_as_before(tmp_path, family, head):
    (stock := tiny_model(family)).save_pretrained(tmp_path)
    loaded = fq.load(tmp_path, recipe := fq.Recipe("nvfp4", head=head))
    counts = stock.num_parameters(), stock.num_parameters(exclude_embeddings=True)
    fq.patch(stock, recipe)
    torch.save(loaded, tmp_path / "a.pt")
    for model in (stock, loaded, copy.deepcopy(loaded), torch.load(tmp_path / "a.pt", weights_only=False)):
        assert (model.num_parameters(), model.num_parameters(exclude_embeddings=True)) == counts
        assert model.is_quantized and model.half() is model and model.dtype == torch.float16
    fq.dequantize(loaded)
    assert not hasattr(loaded, "is_quantized") and "num_parameters" not in vars(loaded)


def test_a_model_that_nothing_holds_can_be_cast():
    def changed():
        model = patched("llama")
        model.note = "set after patching"
        return model

    model = changed().float()
    assert (model.dtype, model.note, model.float() is model) == (torch.float32, "set after patching", True)


@pytest.mark.parametrize("family", ["granitemoe", "llama"])
def test_a_quantized_head_is_resized(tmp_path, family):
    model = patched(family, fq.Recipe("fp8", head=True))
    before = logits(model)
    assert model.resize_token_embeddings().num_embeddings == 259
    with pytest.raises(ValueError, match="multiple"):
        model.resize_token_embeddings(300, pad_to_multiple_of=0.5)
    assert torch.equal(logits(model), before)
    assert model.resize_token_embeddings(300, 64, mean_resizing=False).num_embeddings == 320
    assert type(model.lm_head).__name__ == "QuantLinear" and logits(model).shape[-1] == 320
    assert torch.equal(logits(model)[..., :256], before[..., :256])  # the last block's scale may change
    fq.save(model, tmp_path)
    assert_same_model(fq.load(tmp_path), model)


def warnings_of(capsys, caplog, source, *flags):
    caplog.clear()
    assert run(capsys, "quantize", str(source), str(source.with_name("out")), *flags)[0] == 0
    return [message for message in caplog.messages if "will refuse" in message]


@pytest.mark.parametrize(
    ("sizes", "flags", "remedy"),
    [
        ({"intermediate_size": 192}, (), "--skip mlp.down_proj --skip mlp.gate_proj --skip mlp.up_proj"),
        ({"moe_intermediate_size": 64, "n_shared_experts": 2}, (), "--experts nvfp4"),
        ({}, ("--recipe", "nvfp4"), "--skip kv_b_proj"),
        ({}, ("--recipe", "mxfp8"), "--experts fp8"),
        ({}, ("--skip", "q_a_proj"), "--skip self_attn.q_a_proj --skip self_attn.kv_a_proj_with_mqa"),
    ],
)
def test_quantize_names_the_options_that_the_engines_need(capsys, caplog, tmp_path, sizes, flags, remedy):
    tiny_model("deepseek_v2", **LATENT | sizes).save_pretrained(source := tmp_path / "source")
    (warning,) = warnings_of(capsys, caplog, source, *flags)
    assert f"Quantize with {remedy}" in warning
    assert not warnings_of(capsys, caplog, source, *flags, *remedy.split())


def test_fused_projections_match_a_group_and_mxfp4_declares_fp8_activations(tmp_path):
    fq.save(patched("glm4_moe", fq.Recipe("fp8", experts="mxfp4", skip="layers.0.self_attn"), **ALIGNED), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]

    def matches(name, targets):
        return any(re.match(target[3:], name) if target.startswith("re:") else target == name for target in targets)

    def declared(name):
        (group,) = (group for group in config["config_groups"].values() if matches(name, group["targets"]))
        return [(group[side]["num_bits"], group[side]["dynamic"]) for side in ("weights", "input_activations")]

    for name in ("0.mlp.gate_up_proj", "1.mlp.shared_experts.gate_up_proj", "1.self_attn.qkv_proj"):
        assert declared(f"model.layers.{name}") == [(8, False), (8, True)]
    assert declared("model.layers.1.mlp.experts.0.gate_proj") == [(4, False), (8, True)]
    assert matches("model.layers.0.self_attn.qkv_proj", config["ignore"])
