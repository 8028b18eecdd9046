"""`generate` with many prompts, `chat`, and `bench serve`."""

import contextlib
import io
import json
import shutil
import sys

import pytest

from fusequant.bench import serve
from fusequant.cli import chat, main
from tests.models.devices import on_ranks
from tests.models.serving.support import EXACT, reciting, saved
from tests.support import run
from tests.test_package import ROOT, imported_names

ESCAPE = "\x1b]0;title\x07"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), num_hidden_layers=1, first_k_dense_replace=0)


@pytest.fixture
def ask(capsys, monkeypatch, folder):
    def ask(*flags, command="generate", stdin=b"", model=folder):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        return run(capsys, command, str(model), *EXACT, "--max-new-tokens=3", *map(str, flags))

    return ask


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_prompts_from_flags_a_file_and_standard_input_get_the_answers_they_get_alone(ask, tmp_path):
    prompts = "é one", "two, and more"
    alone = [ask("--prompt", prompt)[1] for prompt in prompts]
    assert alone[0] != alone[1] and ask(stdin="é one\r\n".encode())[1] == alone[0]
    assert ask("--prompt", prompts[0], "--prompt", prompts[1])[:2] == (0, "\n".join(alone))
    (path := tmp_path / "a.txt").write_text(f"{prompts[0]}\r\n \r\n{prompts[1]}", "utf-16")
    records = "\ufeff" + "".join(f"{json.dumps({'prompt': prompt})}\r\n\r\n" for prompt in prompts)
    for code, output, _ in (ask("--prompts", path, "--json"), ask("--prompts=-", "--json", stdin=records.encode())):
        found = [(line["index"], line["line"], line["text"] + "\n") for line in lines(output)]
        assert (code, found) == (0, [(0, 1, alone[0]), (1, 3, alone[1])])


def test_a_bad_line_is_reported_by_its_number_and_the_rest_run_in_order(ask, tmp_path):
    bad = {
        b'{"prompt": "a"': "not valid JSON",
        b'["a"]': "not a list",
        b'{"text": "a"}': "it has the fields ['text']",
        b'{"prompt": 5}': "must be a string",
        b'{"prompt": " "}': "is empty",
        b'{"prompt": "caf\xe9"}': "use UTF-8",
        b'{"prompt": "%s"}' % (b"a" * 600): "window is 512",
        b'{"prompt": "%s"}' % (b"a" * 200): "limit with its answer is 128",
        b'{"prompt": "a", "top_p": 7}': "top_p must be",
        b'{"messages": [{"role": "user"}]}': "has no content",
    }
    first = b'{"prompt": "a", "id": "x", "max_tokens": 9.0}'
    last = b'{"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}'
    (path := tmp_path / "a.jsonl").write_bytes(b"\n".join([first, *bad, last]))
    code, output, notes = ask("--prompts", path, "--json", "--quiet", "--cache-tokens=128")
    long, *failed, short = lines(output)
    assert code == 1 and (long["id"], long["completion_tokens"], short["completion_tokens"]) == ("x", 9, 1)
    assert long["prompt_tokens"] == short["prompt_tokens"] == len("<user>a<assistant>")
    for number, (line, words, note) in enumerate(zip(failed, bad.values(), notes.splitlines(), strict=True), 2):
        assert line["line"] == number and words in line["error"] and note.startswith(f"error: line {number} of")


@pytest.mark.parametrize(
    ("flags", "stdin", "words"),
    [
        (["--prompts=nowhere.txt"], b"", "can't read nowhere.txt"),
        (["--prompts=-"], b"\xef\xbb\xbf\r\n", "standard input is empty"),
        (["--prompts=-"], b"PK\3\4\0\0", "is binary"),
        (["--prompts=-"], b'{"a": 1}', "no prompt that can be run"),
        (["--prompts=-"], b'[\n {"prompt": "a"}\n]', "one JSON array"),
        (["--prompts=-", "--prompt=a"], b"", "not both"),
        ([], b"\n", "there is no prompt"),
        (["--prompt=a", "--top-k=-1"], b"", "--top-k must be"),
        (["--prompt=a", "--stop="], b"", "--stop must be"),
        (["--prompt=a", "--tokenizer=./nowhere"], b"", "no folder ./nowhere"),
    ],
)
def test_a_mistake_shows_before_any_weight_is_read(ask, monkeypatch, flags, stdin, words):
    monkeypatch.delattr("fusequant.models.checkpoints.shards.Entry.read")
    code, output, notes = ask(*flags, stdin=stdin)
    assert (code, output) == (1, "") and words in notes


def test_the_settings_in_force_are_said_and_mean_the_same_in_a_batch(ask, folder, tmp_path):
    assert "sampling: greedy\n" in ask("--prompt=a")[2]
    assert "sampling: temperature 0.5, top-k 50\n" in ask("--prompt=a", "--temperature=0.5")[2]
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "top_p": 0.9, "top_k": 20}')
    flags = "--prompt=a", "--temperature=1", "--seed=1", "--top-k=9", "--min-p=0.1", "--repetition-penalty=2"
    _, output, notes = ask(*flags, model=model)
    assert "temperature 1.0, top-k 9, top-p 0.9, min-p 0.1, seed 1, repetition-penalty 2.0\n" in notes
    assert lines(ask(*flags, "--json", model=model)[1])[0]["text"] + "\n" == output
    (model / "generation_config.json").write_text('{"no_repeat_ngram_size": 2}')
    assert "also sets no_repeat_ngram_size" in ask("--prompt=a", "--json", model=model)[2]


def test_another_tokenizer_offloading_quiet_and_help(ask, folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("tok*", "chat*"))
    tokenizer = shutil.copytree(folder, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("config.json", "model*"))
    (path := tmp_path / "map.json").write_text('{"model": "disk", "lm_head": "cpu"}')
    asking, offloading = ("--prompt=a", "--prompt=bc"), ("--device-map", path, "--offload-folder", tmp_path / "off")
    assert ask(*asking, *offloading, "--tokenizer", tokenizer, "-q", model=model) == (0, ask(*asking)[1], "")
    assert "--repetition-penalty" in ask("-h")[1]


def test_a_model_s_escapes_reach_no_terminal(ask, monkeypatch, tmp_path):
    for part in reciting([ESCAPE], "{{ messages[-1].content }}"):
        part.save_pretrained(tmp_path)
    assert ask("--prompt=!", model=tmp_path)[1] == ESCAPE + "\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    outputs = [ask("--prompt=!", *more, model=tmp_path)[1] for more in ((), ["--prompt=!"], ["--json"])]
    for output in (*outputs, ask(command="chat", stdin=b"!", model=tmp_path)[1]):
        assert "]0;title" in output and not {"\x1b", "\x07"} & set(output)


def test_chat_keeps_its_cache_and_outlasts_a_mistake(ask):
    question = "a" * 70 + "\nb"
    typed = f"{'a' * 70}\\\nb\n\n{'c' * 500}\nAnd?\n/clear\nAnd?\n/exit\nunread\n"
    code, output, notes = ask("--system=S", command="chat", stdin=typed.encode())

    def answer(*turns):
        messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
        return ask("--prompts=-", "--system=S", stdin=json.dumps({"messages": messages}).encode())[1]

    first = answer(question)
    assert (code, output) == (0, first + answer(question, first[:-1], "And?") + answer("And?"))
    assert [line.split("; ")[1].split()[0] for line in notes.splitlines() if "were cached" in line] == ["0", "64", "0"]
    assert "window is 512; shorten it. /clear starts" in notes


def test_ctrl_c_stops_the_answer_and_not_the_chat(ask, monkeypatch):
    interruptions = [KeyboardInterrupt]

    def show(text):
        if interruptions:
            raise interruptions.pop()

    monkeypatch.setattr(chat, "show", show)
    code, _, notes = ask(command="chat", stdin=b"a\nb\n")
    first, second = (line for line in notes.splitlines() if "new tokens" in line)
    assert code == 0 and first.startswith("1 new") and "interrupted" in first and second.startswith("3 new")


def _on_a_rank(rank, commands):
    results = []
    for arguments, typed in commands:
        sys.stdin = io.TextIOWrapper(io.BytesIO(b"" if rank else typed), "utf-8")
        with contextlib.redirect_stdout(output := io.StringIO()), pytest.raises(SystemExit) as stop:
            main(arguments)
        results.append((stop.value.code or 0, output.getvalue()))
    return results


def test_two_ranks_answer_as_one_process_does(ask, folder):
    flags = "--temperature=1", "--seed=3", "--stop=e", "--stop=\ufffd\ufffd"
    typed, cases = b"one\ntwo, and more\n", (("generate", "--prompts=-", "--json"), ("generate",), ("chat",))
    commands = [((name, folder, *EXACT, "--max-new-tokens=3", *flags, *more), typed) for name, *more in cases]
    first, second = on_ranks(2, _on_a_rank, commands)
    assert first == [ask(*flags, *more, command=name, stdin=typed)[:2] for name, *more in cases]
    assert second == [(0, "")] * 3


def test_only_the_http_package_needs_the_serve_extra():
    extra = "starlette", "uvicorn", "pydantic", "prometheus_client", "fusequant.models.serving.http"
    paths = [path for path in ROOT.rglob("*.py") if any(name.startswith(extra) for name in imported_names(path))]
    assert [path for path in paths if path.parent.name != "http"] == [ROOT / "cli" / "serve.py"]


def test_bench_serve(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(serve, "ON_A_CPU", serve.Workload(3, 2, (4, 16), (2, 4)))
    code, output, notes = run(capsys, "bench", "serve", "--json")
    rows = json.loads(output)["serve"]
    assert code == 0 and [row["way"] for row in rows[2:5]] == ["scheduler", "fq.generate, padded", "stock BF16, padded"]
    assert len(rows) == 6 or "can't run this model" in notes
    assert all(0 < row["first token, median ms"] < row["request, median ms"] <= row["request, p99 ms"] for row in rows)
