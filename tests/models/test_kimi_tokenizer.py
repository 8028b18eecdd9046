"""Kimi's tokenizer, built from a small vocabulary in its release's layout."""

import base64
import json

import pytest

import fusequant as fq
from fusequant.models.checkpoints.files import Origin
from fusequant.models.tokenizer import load_tokenizer, turn_ends
from tests.models.published import edit_config
from tests.models.tiny import tiny_model
from tests.support import run

# How the pattern must split one text. Each piece is in the vocabulary, and so is each pair of neighbours.
PIECES = ["中文", "Hello", "World's", " HTTPServer", "汉", "，", "字", "123", "45", " ?!\n", "/a", "  ", " é", "\n\n"]
TOKENS = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b"bcd"]
TOKENS += [text.encode() for text in (*PIECES, *map(str.__add__, PIECES, PIECES[1:]))]
FIRST = len(TOKENS)
ADDED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 6: "<think>", 255: "[PAD]"}
TEMPLATE = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
SETTINGS = {
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "tokenizer_class": "TikTokenTokenizer",
    "added_tokens_decoder": {FIRST + i: {"content": text, "special": text != "<think>"} for i, text in ADDED.items()},
    **{"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"},
}
LINES = [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(TOKENS)]


def write(folder, lines=LINES, **changes):
    (folder / "tiktoken.model").write_text("\n".join(lines) + "\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | changes))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('ran')")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return Origin(str(folder))


def test_it_splits_merges_and_numbers_as_kimi_s_does(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path), None)
    ids = tokenizer.encode("".join(PIECES))
    assert [TOKENS[i].decode() for i in ids] == PIECES and tokenizer.decode(ids) == "".join(PIECES)
    assert [TOKENS[i] for i in tokenizer.encode("abcd")] == [b"a", b"bcd"]  # the lowest rank merges first
    marked = tokenizer.encode("[BOS]<think>a<|im_end|>[PAD]")
    assert marked == [FIRST, FIRST + 6, ord("a"), FIRST + 2, FIRST + 255] and len(tokenizer) == FIRST + 256
    assert tokenizer.decode(marked, skip_special_tokens=True) == "<think>a"
    assert turn_ends(tokenizer) == [FIRST + 1, FIRST + 2]


def test_the_command_line_uses_it_before_and_after_quantizing(tmp_path, capsys):
    tiny_model("deepseek_v3", vocab_size=FIRST + 256).save_pretrained(source := tmp_path / "source")
    edit_config(source, model_type="kimi_k2")
    write(source)
    assert run(capsys, "quantize", str(source), str(tmp_path / "packed"))[0] == 0
    first, second = (
        run(capsys, "generate", str(folder), "--prompt", "中文", "--max-new-tokens", "9")[:2]
        for folder in (source, tmp_path / "packed")
    )
    assert first == second and first[0] == 0 and first[1].strip()


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("line 2 of .* base64", {"lines": [LINES[0], "version https://git-lfs"]}),
        ("lacks some tokens", {"lines": LINES[:5] + LINES[6:]}),
        ("must name the tokens that follow", {"lines": [*LINES, f"enp6 {FIRST}"]}),
        ("malformed", {"added_tokens_decoder": {FIRST: "[BOS]"}}),
        ("in tiktoken.model too", {"added_tokens_decoder": {FIRST: {"content": "ab"}}}),
        ("eos_token .* is not in", {"eos_token": "</s>"}),
    ],
)
def test_its_faults_are_named(message, options, tmp_path):
    with pytest.raises(fq.FuseQuantError, match=message):
        load_tokenizer(write(tmp_path, **options), None)
