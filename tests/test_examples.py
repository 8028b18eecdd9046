"""The programs in `examples`, on a tiny model. The client runs with the server's tests."""

import re
import runpy
from pathlib import Path

import pytest

from tests.models.serving.support import saved

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(capsys, monkeypatch, name, *arguments):
    if not EXAMPLES.is_dir():
        pytest.skip("the tests were copied without the examples")
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


def test_patch_and_generate(capsys, monkeypatch, tmp_path):
    output = run_example(capsys, monkeypatch, "patch_and_generate", saved(tmp_path, num_hidden_layers=1))
    assert re.search(r"fp8 on the \w+ back end", output)


def test_quantize_and_evaluate(capsys, monkeypatch, tmp_path):
    (text := tmp_path / "a.txt").write_text("some words " * 30)
    arguments = saved(tmp_path / "model", num_hidden_layers=1), text, tmp_path / "out"
    assert 0 < float(run_example(capsys, monkeypatch, "quantize_and_evaluate", *arguments).split()[-1]) < 0.1
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_moe_block(capsys, monkeypatch):
    assert 0 < float(run_example(capsys, monkeypatch, "moe_block").split()[-1].rstrip("%")) < 20
