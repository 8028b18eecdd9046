"""What `fusequant bench` writes. The suites themselves need a GPU or minutes, so one has its figures given."""

import json

import pytest

import fusequant as fq
from fusequant.bench import chart, cpu
from tests.support import run

ROWS = [
    {"recipe": "fp8", "tokens": 1, "ratio": 1.5},
    {"recipe": "nvfp4", "tokens": 4096, "ratio": 0.8},
    {"recipe": "mxfp4", "tokens": 16, "ratio": None},
]


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.setattr(cpu, "measure", lambda: ROWS)
    monkeypatch.setattr(cpu, "CHARTED", {"ratio": "a title"}, raising=False)


def test_results_are_printed_written_and_drawn(suite, tmp_path, capsys, monkeypatch):
    folder = tmp_path / "é new" / "results"
    code, printed, _ = run(capsys, "bench", "cpu", "--json", "--out", str(folder))
    results = json.loads((folder / "bench.json").read_text(encoding="utf-8"))
    assert not code and results == json.loads(printed) and results["cpu"] == ROWS
    assert "threads" in results["processor"]
    assert (folder / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert list(chart.panels(results)) == [("a title", {"fp8, 1 token": 1.5, "nvfp4, 4,096 tokens": 0.8})]
    monkeypatch.setattr(cpu, "CHARTED", {})
    run(capsys, "bench", "cpu", "--out", str(folder))
    assert not (folder / "bench.png").exists()


def test_a_row_is_shown_before_the_next_is_measured(capsys, monkeypatch):
    def measure():
        yield ROWS[2]
        raise fq.FuseQuantError("out of memory")

    monkeypatch.setattr(cpu, "measure", measure)
    code, printed, errors = run(capsys, "bench", "cpu", "--json")
    assert (code, printed) == (1, "") and "  recipe: mxfp4; tokens: 16\n" in errors


def test_a_bad_folder_is_refused_before_any_work(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cpu, "measure", lambda: pytest.fail("measured"))
    (tmp_path / "file").touch()
    code, _, errors = run(capsys, "bench", "cpu", "--out", str(tmp_path / "file" / "results"))
    assert code == 1 and "can't write the results" in errors
