"""What reaches the model from a prompt or a text, where its answer ends, and what reaches the terminal."""

import json
import logging
import os
from xml.etree import ElementTree

import pytest
import torch
from tokenizers import processors

import fusequant as fq
from fusequant.models import progress, texts
from fusequant.models.generation.prompts import Prompter
from tests.models.published import edit_config, read_tensors, write_tensors
from tests.models.tiny import byte_tokenizer, tiny_model
from tests.support import run

CHAT = "{{ bos_token }}{% for m in messages %}{{ m.content }}<end>{% endfor %}"
ESCAPE = "\x1b]0;title\x07\x9b2J"


def with_bos(template=None, *more):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": list(more)})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return tokenizer


def saved(folder, tokenizer, family="llama", **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def sent(folder, prompt, system=None, raw=False):
    prompter = Prompter(folder)
    return prompter.tokenizer.decode(prompter.ask(prompt, system, raw)), "" if raw else prompter.remark or ""


def test_bos_comes_once(tmp_path):
    folder = saved(tmp_path, with_bos(CHAT, "<end>"))
    (path := tmp_path / "a.jsonl").write_text(
        f"{json.dumps({'messages': [{'role': 'user', 'content': 'abcd'}]})}\n" * 9
    )
    reader = texts.TextReader(folder, 8)
    for windows in (reader.first(path, 64), reader.spread(path, 32)):
        assert set(reader.tokenizer.batch_decode(windows)) == {"<s>abcd<end>\n\n"}
    assert sent(folder, "<s>a", raw=True)[0] == "<s>a"


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_byte_level_tokenizer_that_is_declared_as_llama_s_keeps_its_spaces(tmp_path, family):
    folder, text = saved(tmp_path, byte_tokenizer(), family), "the cat\n sat é"
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert sent(folder, text)[0] == text
    assert texts.TextReader(folder, 8).tokenizer.encode(text) == byte_tokenizer().encode(text)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_deepseek_s_chat_format_is_supplied_and_any_other_lack_is_said(tmp_path, family):
    tokenizer = with_bos(None, "<｜User｜>", "<｜Assistant｜>", "</think>")
    text, note = sent(folder := saved(tmp_path, tokenizer, family, vocab_size=300), "{{ hi }}", "Be brief.")
    assert text == "<s>Be brief.<｜User｜>{{ hi }}<｜Assistant｜></think>" and "DeepSeek's chat format" in note
    assert sent(folder, "hi", raw=True) == ("<s>hi", "")
    with_bos().save_pretrained(folder)
    assert sent(folder, "hi") == ("<s>hi", f"{folder} has no chat template, so the prompt is sent as it is")


@pytest.mark.parametrize("file", ["config", "tokenizer", "template", "stop_strings"])
def test_an_answer_ends_where_any_of_the_model_s_files_says(capsys, tmp_path, file):
    """This model writes "ab<end>" again and again."""
    model, tokenizer = tiny_model("llama", eos_token_id=5), with_bos(CHAT if file == "template" else None, "<end>")
    for parameter in model.parameters():
        parameter.data.zero_()
    model.model.norm.weight.data.fill_(1)
    cycle = tokenizer.encode("ab<end>", add_special_tokens=False)
    for place, token in enumerate(cycle):
        model.model.embed_tokens.weight.data[cycle[place - 1], place] = model.lm_head.weight.data[token, place] = 1
    model.generation_config.stop_strings = ["<end>"] if file == "stop_strings" else None
    model.save_pretrained(tmp_path)
    tokenizer.eos_token = "<end>" if file == "tokenizer" else None
    tokenizer.save_pretrained(tmp_path)
    edit_config(tmp_path, eos_token_id=[cycle[-1]] if file == "config" else 5)
    code, output, _ = run(capsys, "generate", str(tmp_path), "--prompt", "<end>", "--raw", "--max-new-tokens", "9")
    assert (code, output) == (0, "ab\n")


def test_yarn_s_window_takes_a_longer_prompt_and_text(capsys, tmp_path):
    folder = saved(tmp_path, byte_tokenizer(), max_position_embeddings=64)
    edit_config(tmp_path, rope_scaling={"type": "yarn", "factor": 4.0})
    code, _, notes = run(capsys, "generate", folder, "--prompt", "a" * 192, "--max-new-tokens", "1")
    assert code == 0 and "1 new tokens" in notes
    assert texts.TextReader(folder, 256).seq_len == 256
    assert "window is 256" in run(capsys, "generate", folder, "--prompt", "a" * 256)[2]


def test_a_line_has_a_limit_and_an_endless_file_is_refused(tmp_path, monkeypatch):
    reader = texts.TextReader(saved(tmp_path, byte_tokenizer()), 8)
    monkeypatch.setattr(texts, "_LONGEST_LINE", 40_000)
    (path := tmp_path / "a.txt").write_bytes(b"a" * 40_000 + b"\r\n")
    assert len(reader.first(path, 1 << 20)) == 5000
    path.write_bytes(b"a" * 90_000 + b"\xff")
    with pytest.raises(fq.FuseQuantError, match="limit of 40,000 characters"):
        reader.first(path, 8)
    if os.path.exists("/dev/zero"):
        with pytest.raises(fq.FuseQuantError, match="binary"):
            reader.first("/dev/zero", 8)


def test_a_checkpoint_s_names_stay_text(capsys, caplog, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    folder = saved(tmp_path / ESCAPE, byte_tokenizer())
    write_tensors(tmp_path / ESCAPE, read_tensors(tmp_path / ESCAPE) | {ESCAPE: torch.ones(1)})
    (text := tmp_path / "a.txt").write_text("some words")
    chart = "--chart", str(tmp_path / "a.svg")
    results = [
        run(capsys, "eval", folder, "--text", str(text), "--seq-len", "8", *chart),
        run(capsys, "quantize", folder, str(tmp_path / "out")),
        run(capsys, "generate", folder, "--prompt", "a" * 99),
        run(capsys, "quantize", folder, folder),
    ]
    assert [code for code, _, _ in results] == [0, 0, 1, 1]
    shown = "".join(notes for _, _, notes in results) + "".join(caplog.messages) + (tmp_path / "a.svg").read_text()
    assert r"\x1b]0;title" in shown and not {"\x07", "\x9b"} & set(shown)
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")


def test_a_tilde_is_the_home_folder(capsys, tmp_path, monkeypatch):
    folder = saved(home := tmp_path / "home", byte_tokenizer())
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    (home / "a.txt").write_text("some words")
    (home / "map.json").write_text(json.dumps({"model": "disk", "lm_head": "cpu"}))
    flags = "--text=~/a.txt", "--chart=~/a.svg", "--device-map=~/map.json", "--offload-folder=~/offload"
    assert run(capsys, "eval", folder, "--seq-len", "8", *flags)[0] == 0
    assert run(capsys, "quantize", "~", "~/out", "--max-shard-size", "500000")[:2] == (0, f"{home / 'out'}\n")
    assert (home / "a.svg").exists() and (home / "offload").exists() and os.listdir(tmp_path) == ["home"]
    assert len(list(home.glob("out/*.safetensors"))) == 2


def test_progress_reaches_a_file_in_whole_lines(capsys, monkeypatch):
    clock = iter(range(0, 99, 4))
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    assert list(progress.progress(range(6), "Writing")) == list(range(6))
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("Writing") and " 1/6 " in first and " 4/6 " in second


def test_torchao_s_complaints_are_left_out(capsys, caplog):
    run(capsys, "--version")
    logging.getLogger("torchao").warning("Failed to load a library")
    logging.getLogger("torchao").warning("anything else")
    assert caplog.messages == ["anything else"]
