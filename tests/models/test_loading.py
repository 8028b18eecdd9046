import codecs
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fusequant as fq
from fusequant.kernels.reference import casts
from fusequant.models.checkpoints.contents import Contents
from tests.models.tiny import FAMILIES, logits, tiny_model
from tests.support import assert_same_bytes

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
LINEAR = "model.layers.1.self_attn.o_proj.weight"
NORM = "model.norm.weight"


@pytest.mark.parametrize(
    "recipe", ["fp8", fq.Recipe("nvfp4", experts="mxfp4", skip="layers.0.self_attn", head=True)], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_load_gives_what_patch_does(device, family, recipe, tmp_path):
    folder = tmp_path / "a model, é [1]"
    tiny_model(family).save_pretrained(folder, max_shard_size="300KB")
    patched = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    report = fq.patch(patched, recipe)
    loaded = fq.load(folder, recipe, device_map=device)
    assert list(loaded.state_dict()) == list(patched.state_dict())
    assert_same_bytes(list(loaded.state_dict().values()), list(patched.state_dict().values()))
    assert fq.report(loaded) == report
    assert torch.equal(logits(loaded), logits(patched))
    assert loaded.config.to_dict() == patched.config.to_dict()
    fq.dequantize(loaded.float())
    loaded.save_pretrained(tmp_path / "decoded")
    assert torch.equal(logits(fq.load(tmp_path / "decoded", device_map=device)), logits(loaded))


@pytest.mark.gpu
@pytest.mark.parametrize(("old", "new"), [("fp8", "nvfp4"), ("nvfp4", "int4"), ("int4", "fp8"), ("mxfp4", "int8")])
def test_a_gpu_decodes_what_it_quantizes_again_and_gives_a_cpu_s_bytes(old, new, tmp_path, monkeypatch):
    fq.patch(model := tiny_model("deepseek_v3"), old)
    fq.save(model, tmp_path)
    recipe, places, decode = fq.Recipe(new, shared_scales=new == "nvfp4"), set(), casts.dequantize
    expected = fq.load(tmp_path, recipe).state_dict()
    monkeypatch.setattr(casts, "dequantize", lambda x: places.add(x.data.device.type) or decode(x))
    actual = fq.load(tmp_path, recipe, device_map="cuda").state_dict()
    assert_same_bytes([value.cpu() for value in actual.values()], list(expected.values()))
    assert "cuda" in places


@pytest.fixture
def folder(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    return tmp_path


def test_options_reach_from_pretrained(folder):
    model, info = fq.load(
        str(folder), "fp8", dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert (logits(model).dtype, model.config._attn_implementation) == (torch.float32, "eager")
    assert not info["missing_keys"]


def test_one_unquantized_weight_is_alive_at_a_time(folder, monkeypatch):
    from torch.multiprocessing.reductions import StorageWeakRef

    read, seen, most_alive = Contents.matrix, [], []

    def watching(self, matrix):
        most_alive.append(sum(not storage.expired() for storage in seen))
        seen.append(StorageWeakRef((values := read(self, matrix)).untyped_storage()))
        return values

    monkeypatch.setattr(Contents, "matrix", watching)
    fq.load(folder, "fp8")
    assert len(seen) > 15
    assert max(most_alive) == 0


def edit_weights(change):
    def edit(folder):
        tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return edit


def edit_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def edit_config(**changes):
    return edit_bytes("config.json", lambda raw: json.dumps(json.loads(raw) | changes).encode())


def pickle_weights(folder, index=False):
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    if index:
        content = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "pytorch_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(content))


def index_of(shard):
    def edit(folder):
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        content = {"metadata": {}, "weight_map": {NORM: "a.safetensors", LINEAR: shard}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(content))

    return edit


FAULTS = [
    (f"{EXPERT} holds NaN", edit_weights(lambda t: t[EXPERT].fill_(torch.nan))),
    (f"lacks {LINEAR}", edit_weights(lambda t: t.pop(LINEAR))),
    (f"lacks {NORM}", edit_weights(lambda t: t.pop(NORM))),
    (f"lacks {EXPERT}", edit_weights(lambda t: t.pop(EXPERT))),
    (f"{LINEAR} has shape", edit_weights(lambda t: t.update({LINEAR: t[LINEAR].T.contiguous()}))),
    (f"{NORM} has shape", edit_weights(lambda t: t.update({NORM: t[NORM][:1]}))),
    (f"{LINEAR}_scale_inv is the scale", edit_weights(lambda t: t.update({f"{LINEAR}_scale_inv": torch.ones(2, 1)}))),
    ("num_hidden_layers 1000000000", edit_config(num_hidden_layers=10**9)),
    ("lacks layers", edit_config(num_hidden_layers=99)),
    ("embed_tokens.weight has shape", edit_config(vocab_size=10**12)),
    (r"lacks .*experts\.4\.", edit_config(n_routed_experts=10**9)),
    ("gone.safetensors is missing", index_of("gone.safetensors")),
    ("outside the model's folder", index_of("../model.safetensors")),
    ("outside the model's folder", index_of("/model.safetensors")),
    ("outside the model's folder", edit_config(transformers_weights="../model.safetensors")),
    ("unknown model type 'gpt9'", edit_config(model_type="gpt9")),
    ("hidden_act 'SILU'", edit_config(hidden_act="SILU")),
    ("hidden_size", edit_config(hidden_size="wide")),
    (r"model\.safetensors", edit_bytes("model.safetensors", lambda raw: raw[:-9])),
    ("byte order mark", edit_bytes("generation_config.json", lambda raw: codecs.BOM_UTF8 + raw)),
    ("UTF-16", edit_bytes("config.json", lambda raw: raw.decode().encode("utf-16"))),
    ("not valid JSON", edit_bytes("config.json", lambda raw: raw[:-9])),
    ("not a model folder", lambda folder: (folder / "config.json").unlink()),
    (r"model\.safetensors", pickle_weights),
    ("never unpickles", lambda folder: pickle_weights(folder, index=True)),
]


@pytest.mark.parametrize(("message", "spoil"), FAULTS, ids=[message for message, _ in FAULTS])
def test_a_faulty_checkpoint_is_refused_by_name(folder, message, spoil):
    spoil(folder)
    with pytest.raises(fq.FuseQuantError, match=message):
        fq.load(folder, "fp8")


def test_a_checkpoint_s_own_code_never_runs(folder):
    (folder / "evil.py").write_text("raise SystemExit('ran')")
    edit_config(auto_map={"AutoConfig": "evil.Config", "AutoModelForCausalLM": "evil.Model"})(folder)
    assert type(fq.load(folder, "fp8")).__name__ == "DeepseekV3ForCausalLM"


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("runs no code", {"trust_remote_code": True}),
        ("never unpickles", {"use_safetensors": False}),
        ("pass an offload_folder", {"device_map": {"model": "disk", "lm_head": "cpu"}}),
        ("no_such_option", {"no_such_option": 1}),
    ],
)
def test_options_that_cannot_work_are_refused(folder, message, options):
    with pytest.raises(fq.FuseQuantError, match=message):
        fq.load(folder, "fp8", **options)
