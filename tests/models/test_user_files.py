"""What lies around the weights: a save loses no file of the user's, and keeps none of an earlier model's."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusequant as fq
from fusequant.models import save
from fusequant.models.checkpoints import staging
from tests.models.test_saving import RELEASED, files, patched
from tests.models.tiny import byte_tokenizer, logits, snapshot, tiny_model
from tests.support import run

COMPANIONS = {
    "LICENSE": "The model's licence\r\n",
    "additional_chat_templates/tool_use.jinja": "{{ tools }}",
    "tokenization_own.py": "import os, helper\nfrom .tools.types import Tool\nraise SystemExit('ran')",
    "helper.py": "from . import tokenization_own, last",
    "last.py": "",
    "tools/types.py": "from .more import *",
    "tools/more.py": "",
}


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    tiny_model("llama").save_pretrained(folder := tmp_path_factory.mktemp("rich"))
    byte_tokenizer("{{ messages[0].content }}").save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": ["tokenization_own.Own", None]}
    return write(folder, COMPANIONS | {"tokenizer_config.json": json.dumps(config), "train.py": "mine"})


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    tiny_model("qwen2").save_pretrained(folder := tmp_path_factory.mktemp("bare"))
    (folder / "generation_config.json").unlink()
    return folder


def convert(source, out):
    save.convert(str(source), out, fq.Recipe(), torch.device("cpu"), "5GB")


@pytest.fixture(params=["quantize", "save"])
def saving(request):
    return convert if request.param == "quantize" else lambda source, out: fq.save(fq.load(source, "fp8"), out)


def test_companion_files_travel_whole(saving, rich, tmp_path):
    saving(rich, tmp_path)
    source, saved = files(rich), files(tmp_path)
    assert saved.keys() == source.keys() - {"train.py"}
    assert all(saved[name] == source[name] for name in (*COMPANIONS, "tokenizer.json", "chat_template.jinja"))


def test_a_project_s_root_is_refused_with_the_names(saving, rich, tmp_path):
    before = files(write(tmp_path, dict.fromkeys(("config.json", "LICENSE", "tokenizer.json", "notes"), "{}")))
    with pytest.raises(fq.FuseQuantError, match=r"overwrite LICENSE, config\.json, tokenizer\.json, which"):
        saving(rich, tmp_path)
    assert files(tmp_path) == before


def test_nothing_is_written_through_a_link(rich, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "tools").symlink_to(write(tmp_path / "elsewhere", {"a": ""}))
    (out / "LICENSE").symlink_to(tmp_path / "absent")
    with pytest.raises(fq.FuseQuantError, match=r"overwrite LICENSE, tools/more\.py"):
        convert(rich, out)


@pytest.mark.parametrize("arguments", [("quantize", "MODEL", ""), ("bench", "cpu", "--out", "")])
def test_an_empty_path_is_not_the_working_directory(capsys, rich, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    code, _, notes = run(capsys, *(str(rich) if each == "MODEL" else each for each in arguments))
    assert code and "path is empty" in notes and not files(tmp_path)


def test_none_of_an_earlier_model_stays_and_all_else_does(saving, rich, bare, tmp_path):
    mine = {"README.md": "a", "tools/mine.py": "b", "pytorch_model.bin": "c", "helper.py": "edited"}
    saving(rich, out := tmp_path / "out")
    saving(bare, write(out, mine))
    saving(bare, tmp_path / "fresh")
    assert files(out) == files(tmp_path / "fresh") | {name: text.encode() for name, text in mine.items()}
    assert not (out / "additional_chat_templates").exists()
    with pytest.raises(fq.FuseQuantError, match=r"overwrite helper\.py,"):
        saving(rich, out)


def test_nor_of_one_that_an_earlier_release_saved(bare, tmp_path):
    shutil.copytree(RELEASED / "version-1", out := tmp_path / "out")
    convert(bare, write(out, {"chat_template.jinja": "old"}))
    assert sorted(files(out)) == ["config.json", "expected.json", "model.safetensors"]


def test_a_config_s_list_can_t_reach_outside_its_folder(bare, tmp_path):
    convert(bare, out := tmp_path / "out")
    config = json.loads((out / "config.json").read_text())
    empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    config["quantization_config"]["fusequant"]["files"] = {"../mine": empty, str(tmp_path / "mine"): empty}
    write(tmp_path, {"mine": "", "new/.fusequant-unfinished/config.json": json.dumps(config)})
    convert(bare, tmp_path / "new")
    assert (tmp_path / "mine").exists()


def test_a_tokenizer_that_the_user_saved_there_stays(saving, rich, tmp_path):
    byte_tokenizer("mine").save_pretrained(tmp_path)
    for _ in range(2):
        saving(rich, tmp_path)
        assert AutoTokenizer.from_pretrained(tmp_path).chat_template == "mine"


def test_a_model_and_its_tokenizer_can_be_saved_again_and_again(rich, tmp_path):
    model = fq.load(rich, "fp8")
    for template in ("first", "second"):
        model.save_pretrained(tmp_path)
        byte_tokenizer(template).save_pretrained(tmp_path)
    fq.save(model, tmp_path, tokenizer=byte_tokenizer())
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template is None


def killed(save, replace):
    """Runs `save` in another process, which `replace` ends as it stands in for `Path.replace`."""
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            Path.replace = replace
            save()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_retry_after_a_kill_has_the_chat_template(saving, rich, tmp_path):
    def all_but_the_template(path, place, move=Path.replace):
        if path.name == "config.json":
            os._exit(9)
        return place if path.name == "chat_template.jinja" else move(path, place)

    killed(lambda: saving(rich, tmp_path), all_but_the_template)
    saving(rich, tmp_path)
    assert files(tmp_path).get("chat_template.jinja") == files(rich)["chat_template.jinja"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("moves", [0, 5, 12])
def test_a_retry_after_a_kill_gives_what_a_first_try_does(rich, bare, tmp_path, moves):
    """The process dies as it moves the files in. The retry is of the same model, or of another."""
    for source in (rich, bare):
        out, mine = tmp_path / source.name, {"notes": "mine"}
        write(out, mine)
        move, calls = Path.replace, iter(range(99))
        killed(
            functools.partial(convert, rich, out),
            lambda *paths, move=move, calls=calls: os._exit(9) if next(calls) == moves else move(*paths),
        )
        convert(source, out)
        convert(source, fresh := write(tmp_path / f"fresh {source.name}", mine))
        assert files(out) == files(fresh)


def test_a_file_that_appears_during_the_save_is_not_lost(rich, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_sync", lambda _: write(tmp_path, {"LICENSE": "mine"}))
    with pytest.raises(fq.FuseQuantError, match="overwrite LICENSE"):
        convert(rich, tmp_path)
    assert files(tmp_path) == {"LICENSE": b"mine"}


def test_a_cut_off_tokenizer_is_refused_however_large(saving, bare, tmp_path):
    write(shutil.copytree(bare, tmp_path / "a"), {"tokenizer.json": '{"vocab": "' + "a" * 2**21})
    with pytest.raises(fq.FuseQuantError, match=r"tokenizer\.json is not valid JSON"):
        saving(tmp_path / "a", tmp_path / "b")


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
AS_RELEASED = {
    "qwen3_moe": {"num_experts": 4, "rope_theta": 1e6, "rope_scaling": YARN, "torch_dtype": "bfloat16"},
    "deepseek_v4": {"compress_ratios": [128, 4, 0], "num_hash_layers": 1, "rope_scaling": YARN, "own_key": [1]},
}
TRANSFORMERS_OWN = ("num_local_experts", "rope_parameters", "dtype", "layer_types", "mlp_layer_types")


def released(family, folder):
    tiny_model(family).save_pretrained(folder)
    written = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in written.items() if key not in TRANSFORMERS_OWN} | AS_RELEASED[family]
    (folder / "config.json").write_text(json.dumps(config))
    return config


@pytest.mark.parametrize("family", AS_RELEASED)
def test_the_saved_config_is_the_source_s_on_every_path(capsys, tmp_path, family):
    config = released(family, source := tmp_path / "source")
    byte_tokenizer().save_pretrained(source)
    convert(source, tmp_path / "converted")
    fq.load(source, "fp8").save_pretrained(tmp_path / "loaded")
    fq.patch(model := AutoModelForCausalLM.from_pretrained(source))
    fq.save(model, tmp_path / "patched")
    text = "--calibrate", str(source / "a.txt"), "--seq-len", "8"
    write(source, {"a.txt": "some words"})
    assert run(capsys, "quantize", str(source), str(tmp_path / "calibrated"), *text)[0] == 0
    changed = {"dtype": "bfloat16", "num_nextn_predict_layers": 0} if family == "deepseek_v4" else {}
    for name in ("converted", "loaded", "patched", "calibrated"):
        saved = json.loads((tmp_path / name / "config.json").read_text())
        assert saved.pop("quantization_config") and saved == config | changed, name


def test_what_is_no_longer_true_changes_in_the_source_s_spelling(tmp_path):
    released("qwen3_moe", tmp_path / "a")
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    model = fq.load(tmp_path / "a", "fp8", dtype=torch.float16, rope_parameters=rope, num_experts_per_tok=3)
    fq.save(model, tmp_path / "b")
    saved = json.loads((tmp_path / "b" / "config.json").read_text())
    assert (saved["rope_theta"], saved["rope_scaling"]) == (5e5, {"rope_type": "linear", "factor": 2.0})
    assert (saved["torch_dtype"], saved["num_experts_per_tok"]) == ("float16", 3)
    assert torch.equal(logits(fq.load(tmp_path / "b")), logits(model))


def test_a_model_that_would_not_open_is_not_saved(tmp_path):
    model = patched("llama")
    model.config.num_hidden_layers = 3
    with pytest.raises(fq.FuseQuantError, match=r"layers\.2\..* would not open"):
        fq.save(model, tmp_path)
    del model.model.layers[1]
    with pytest.raises(fq.FuseQuantError, match=r"layers\.1\..* was removed"):
        fq.save(model, tmp_path)
    assert not files(tmp_path)


def test_nor_is_one_with_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), model := tiny_model("llama"))
    fq.patch(model)
    with pytest.raises(fq.FuseQuantError, match=r"PEFT adapter.*merge_and_unload"):
        fq.save(model, tmp_path)
    assert not files(tmp_path)


@pytest.mark.parametrize("step", ["set_submodule", "_report"])
def test_an_interruption_among_the_swaps_leaves_the_model_as_it_was(monkeypatch, step):
    model = tiny_model("deepseek_v2", norm_topk_prob=True)
    before, expected, swap, calls = snapshot(model), logits(model), type(model).set_submodule, iter(range(4))

    def interrupted(*arguments):
        if step == "_report" or next(calls) == 3:
            raise KeyboardInterrupt
        swap(*arguments)

    with monkeypatch.context() as patching, pytest.raises(KeyboardInterrupt):
        patching.setattr(
            "fusequant.models.patch._report" if step == "_report" else f"torch.nn.Module.{step}", interrupted
        )
        fq.patch(model)
    assert snapshot(model) == before and torch.equal(logits(model), expected)
