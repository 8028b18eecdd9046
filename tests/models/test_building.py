"""`fusequant build`, and the packs that it writes."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import fusequant as fq
from fusequant.kernels import backends
from fusequant.kernels.cuda import compiler, packs
from fusequant.kernels.hopper import layers, support
from fusequant.models.building import build_pack, needed_programs
from tests.models.tiny import FAMILIES, byte_tokenizer, tiny_model
from tests.support import run

pytestmark = pytest.mark.skipif(bool(compiler.missing_toolchain()), reason=str(compiler.missing_toolchain()))
SORT = "cuda.programs.routing:sort_routes", torch.int64


@pytest.fixture(scope="module")
def config_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config alone")
    tiny_model("deepseek_v3").config.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def built(tmp_path_factory, config_folder):
    folder = tmp_path_factory.mktemp("packs") / "é 'pack' $HOME" / "sm_90a"
    return build_pack(config_folder, fq.Recipe("fp8"), "sm_90a", folder, "auto", pytest.fail).folder


@pytest.fixture
def pack(built, tmp_path, monkeypatch):
    """A moved copy of the pack, on a Hopper machine that has no compiler."""
    folder = shutil.copytree(built, tmp_path / "moved")
    monkeypatch.setenv(packs.ENVIRONMENT_VARIABLE, str(folder))
    monkeypatch.setattr(compiler, "_kernels", {})
    monkeypatch.setattr(compiler, "missing_toolchain", lambda: "nvcc was not found")
    monkeypatch.setattr(compiler, "trace", lambda program: pytest.fail(f"compiled {program}"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return folder


@pytest.mark.parametrize(
    ("family", "dtype", "recipe"),
    [
        *((family, "bfloat16", fq.Recipe("fp8")) for family in FAMILIES),
        ("llama", "float16", fq.Recipe("fp8", head=True, skip=["up_proj"])),
        ("deepseek_v2", "bfloat16", fq.Recipe("fp8", experts="mxfp4")),
    ],
)
def test_the_list_holds_all_that_loading_and_generating_ask_for(family, dtype, recipe, tmp_path, monkeypatch):
    tiny_model(family).save_pretrained(tmp_path)
    listed = needed_programs(str(tmp_path), recipe, dtype, print)
    monkeypatch.setattr(
        backends, "choose", lambda _, obstacle=None: backends.Choice("reference" if obstacle else "hopper")
    )
    monkeypatch.setattr("fusequant.kernels.settings._multiprocessors", lambda index: 132)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with compiler.listing() as asked:
        model = fq.load(tmp_path, recipe, dtype=dtype)
        for batch, tokens in ((1, 1), (40, 90)):
            fq.generate(model, torch.ones(batch, tokens, dtype=torch.long), max_new_tokens=2)
    assert {name for name, *_ in asked} == {name for name, *_ in listed}
    assert set(asked) <= set(listed)


def test_a_pack_loads_with_no_compiler(pack, config_folder):
    assert support.device_obstacle(torch.device("cuda", 0)) is None
    programs = needed_programs(config_folder, fq.Recipe("fp8"), "auto", pytest.fail)
    compiler.prepare(programs)
    assert set(compiler._kernels) == set(programs)
    # The library's own argument check answers, which is as far as a call goes without a GPU.
    with pytest.raises(Exception, match=r"sort_routes.*device_type"):
        layers.sort_routes(torch.zeros(2, 2, dtype=torch.long), 4, 16)


def test_a_missing_or_damaged_kernel_is_named(pack):
    with pytest.raises(fq.FuseQuantError, match=r"lacks a sort_routes kernel.*nvcc was not found"):
        compiler.prepare([(SORT[0], torch.int32)])
    (library,) = pack.glob("sort_routes-*.so")
    library.write_bytes(library.read_bytes()[:5000])
    with pytest.raises(fq.FuseQuantError, match=f"{library.name} is missing or damaged"):
        compiler.prepare([SORT])


@pytest.mark.parametrize("field", ["architecture", "fusequant", "kernel sources", "tilelang", "platform"])
def test_a_pack_for_anything_else_is_refused_by_name(pack, field):
    manifest = json.loads((pack / packs.MANIFEST).read_text())
    needed, manifest["built for"][field] = manifest["built for"][field], "another"
    (pack / packs.MANIFEST).write_text(json.dumps(manifest), encoding="utf-8-sig")
    with pytest.raises(fq.FuseQuantError, match=f"is for {field} another, not {needed}"):
        support.device_obstacle(torch.device("cuda", 0))


def test_another_gpu_refuses_the_pack(pack, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    with pytest.raises(fq.FuseQuantError, match="is for architecture sm_90a, not sm_120a"):
        support.device_obstacle(torch.device("cuda", 0))


@pytest.mark.parametrize("text", ["", "[]", '{"built for": 1}'])
def test_a_damaged_manifest(pack, text):
    (pack / packs.MANIFEST).write_text(text)
    with pytest.raises(fq.FuseQuantError, match="is damaged"):
        compiler.prepare([SORT])


def test_building_into_a_pack_keeps_what_it_holds(capsys, built, tmp_path):
    folder = shutil.copytree(built, tmp_path / "pack")
    before = packs.read(folder, "sm_90a").digests
    tiny_model("llama").config.save_pretrained(tmp_path)
    code, output, _ = run(capsys, "build", str(tmp_path), "--recipe", "fp8", "--arch", "sm_90a", "--out", str(folder))
    assert (code, output) == (0, f"{folder}\n")
    assert set(before) < set(packs.read(folder, "sm_90a").digests) == {path.name for path in folder.glob("*.so")}


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("architecture 'sm_80'", {"--arch": "sm_80"}),
        ("nothing to build: Hopper has no kernel", {"--recipe": "nvfp4"}),
        ("not 'int8'", {"--dtype": "int8"}),
        ("holds other files", {"--out": "."}),
        ("can't write", {"--out": "notes.txt"}),
    ],
)
def test_a_mistake_changes_nothing(capsys, config_folder, tmp_path, monkeypatch, message, changes):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    options = {"--arch": "sm_90a", "--out": "pack"} | changes
    code, output, notes = run(capsys, "build", config_folder, *(word for pair in options.items() for word in pair))
    assert (code, output) == (1, "") and message in notes
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "mine"}


@pytest.mark.gpu
def test_a_model_generates_from_a_pack(built, tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    script = (
        "from fusequant.kernels.cuda import compiler; compiler.trace = None; from fusequant.cli import main; main()"
    )
    command = sys.executable, "-c", script, "generate", tmp_path, "--prompt", "a", "--max-new-tokens", "3"
    environment = os.environ | {packs.ENVIRONMENT_VARIABLE: str(built), backends.ENVIRONMENT_VARIABLE: "hopper"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "3 new tokens" in result.stderr, result.stderr
