import json
import random

import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

import fusequant as fq
from fusequant.models import texts
from tests.models.tiny import byte_tokenizer

WORDS = ["the", "cat", "sat", "on", "mat", "café", "naïve", "猫", "🙂", "1984", "\n", "\n\n", "   "]
TEXT = " ".join(random.Random(0).choices(WORDS, k=600))


def reader_with(tokenizer, folder):
    AutoConfig.for_model("llama", vocab_size=300, max_position_embeddings=64).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return texts.TextReader(folder, 16)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content.strip() }}{% endfor %}"
    return reader_with(byte_tokenizer(template), tmp_path_factory.mktemp("model"))


def windows(reader, path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return reader.first(path, 1 << 20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(reader, tmp_path, encoding, newline):
    for name, content in (("a b é.txt", TEXT), ("a.jsonl", json.dumps({"text": TEXT}, ensure_ascii=False) + "\n\n")):
        marked = ("\ufeff" + content.replace("\n", newline)).encode(encoding)
        assert torch.equal(windows(reader, tmp_path / name, marked), windows(reader, tmp_path / name, content))


@pytest.mark.parametrize("name", ["records.jsonl", "records"])
def test_records_are_joined_by_blank_lines(reader, tmp_path, name):
    records = [{"id": 1, "text": "one\ntwo"}, {"messages": [{"role": "user", "content": "hi"}]}, {"text": TEXT}]
    found = windows(reader, tmp_path / name, "\n\n".join(map(json.dumps, records)))
    assert torch.equal(found, windows(reader, tmp_path / "joined.txt", f"one\ntwo\n\n<user>hi\n\n{TEXT}\n\n"))


def test_pieces_give_the_ids_of_the_whole_and_every_window_opens_with_bos(tmp_path, monkeypatch):
    """This tokenizer marks the start of its input, and merges across words and lines."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=120, special_tokens=["<s>"]))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    reader = reader_with(PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>"), tmp_path)
    monkeypatch.setattr(texts, "_PIECE", 600)
    found, whole = windows(reader, tmp_path / "a.txt", TEXT), reader.tokenizer(TEXT)["input_ids"][1:]
    assert not found[:, 0].any()
    assert found[:, 1:].flatten().tolist() == whole[: len(whole) // 15 * 15]


def test_only_what_is_needed_is_read(reader, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(TEXT.encode() * 30 + b"\xff")
    assert reader.first(path, 40).shape == (2, 16)


def test_calibration_windows_are_spread_over_the_file(reader, tmp_path):
    every = windows(reader, path := tmp_path / "a.txt", "abcdefg" * 92)
    assert len(every) == 40 and torch.equal(reader.spread(path, 64), every[::10])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", "\ufeff \r\n\n", "is empty"),
        ("a.txt", "too short", "it has 9 tokens, and one window takes 16"),
        ("a.txt", bytes(range(256)), "binary"),
        ("a.txt", "plain words".encode("utf-16-le"), "without a byte order mark"),
        ("a.txt", "café".encode("cp1252") * 9, "save it as UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2 of .* is not valid JSON"),
        ("a.jsonl", '{"body": "a"}', r"not the fields \['body'\]"),
        ("a.jsonl", '{"text": null}', 'not null in "text"'),
        ("a.json", '[{"text": "a"}]', "not a list"),
        ("a.jsonl", r'{"text": "\ud83d"}', "surrogate"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "chat template"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(reader, tmp_path, name, content, message):
    with pytest.raises(fq.FuseQuantError, match=message) as raised:
        windows(reader, tmp_path / name, content)
    assert name in str(raised.value)


def test_what_is_no_file_is_named(reader, tmp_path):
    for file, message in ((tmp_path / "absent", "No such file"), (tmp_path, "directory"), (None, "path of a file")):
        with pytest.raises(fq.FuseQuantError, match=message):
            reader.first(file, 64)
