"""`fusequant build`, and the packs that it writes."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import fusequant as fq
from fusequant.kernels import dispatch, forcing
from fusequant.kernels.cuda import support
from fusequant.kernels.cuda.chips import CHIPS
from fusequant.kernels.cuda.jit import compiler, packs
from fusequant.kernels.cuda.moe import routes
from fusequant.models.kernel_pack import build_pack, needed_kernels
from tests.models.published import FORMATS, publish
from tests.models.tiny import WHOLE_RUNS, byte_tokenizer, tiny_model
from tests.support import run

pytestmark = [
    pytest.mark.matrix,
    pytest.mark.skipif(bool(compiler.missing_toolchain()), reason=str(compiler.missing_toolchain())),
    pytest.mark.xdist_group("one pack"),
]
SORT = "cuda.moe.routing:sort_routes", torch.int64, True
EXPERTS_ALONE = fq.Recipe(None, experts="nvfp4")  # few kernels, of both languages; nor a fused decoder


@pytest.fixture(scope="module")
def config_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config alone")
    tiny_model("deepseek_v3", qk_rope_head_dim=4, **WHOLE_RUNS).config.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def built(tmp_path_factory, config_folder):
    folder = tmp_path_factory.mktemp("packs") / "é 'pack' $HOME" / "sm_90a"
    return build_pack(config_folder, EXPERTS_ALONE, "sm_90a", folder, "auto", pytest.fail).folder


@pytest.fixture
def pack(built, tmp_path, monkeypatch):
    """A moved copy of the pack, on a Hopper machine that has no compiler."""
    folder = shutil.copytree(built, tmp_path / "moved")
    monkeypatch.setenv(packs.ENVIRONMENT_VARIABLE, str(folder))
    monkeypatch.setattr(compiler, "_kernels", {})
    monkeypatch.setattr(compiler, "missing_toolchain", lambda *_: "nvcc was not found")
    monkeypatch.setattr(compiler, "trace", lambda program: pytest.fail(f"compiled {program}"))
    monkeypatch.setattr(
        "fusequant.kernels.cuda.jit.cute_compiler.library", lambda *what: pytest.fail(f"compiled {what}")
    )
    monkeypatch.setattr(compiler, "_gpu_architecture", lambda device: "sm_90a")
    return folder


@pytest.mark.parametrize(
    ("family", "dtype", "recipe", "arch"),
    [
        *((family, "bfloat16", fq.Recipe("fp8"), "sm_90a") for family in ("deepseek_v3", "deepseek_v4", "granitemoe")),
        ("llama", "float16", fq.Recipe("fp8", head=True, skip=["up_proj"]), "sm_90a"),
        ("deepseek_v2", "bfloat16", fq.Recipe("fp8", experts="mxfp4"), "sm_90a"),
        ("deepseek_v3", "bfloat16", fq.Recipe("nvfp4-a4"), "sm_100a"),
        ("deepseek_v3", "bfloat16", fq.Recipe("mxfp8"), "sm_120a"),
        ("deepseek_v3", "bfloat16", fq.Recipe("fp8", experts="nvfp4"), "sm_86"),
        ("deepseek_v3", "bfloat16", "modelopt nvfp4", "sm_90a"),
        ("deepseek_v3", "bfloat16", "deepseek ue8m0", "sm_90a"),
    ],
)
def test_the_list_holds_all_that_loading_and_generating_ask_for(family, dtype, recipe, arch, tmp_path, monkeypatch):
    if recipe in FORMATS:
        publish(tmp_path, *FORMATS[recipe][:2], **WHOLE_RUNS)
        recipe = None
    else:
        tiny_model(family, **WHOLE_RUNS).save_pretrained(tmp_path)
    listed = needed_kernels(str(tmp_path), recipe, arch, dtype, print)
    family = dispatch.Choice(CHIPS[arch].backend)
    monkeypatch.setattr(
        dispatch, "_choose", lambda _, __, obstacle: dispatch.Choice("reference") if obstacle else family
    )
    monkeypatch.setattr("fusequant.kernels.settings._multiprocessors", lambda index: 132)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with compiler.listing(arch) as asked:
        model = fq.load(tmp_path, recipe, dtype=dtype)
        for batch, tokens in ((1, 1), (40, 90)):
            fq.generate(model, torch.ones(batch, tokens, dtype=torch.long), max_new_tokens=2)
            with fq.set_decoder("fused"):
                fq.generate(model, torch.ones(batch, tokens, dtype=torch.long), max_new_tokens=2)
    assert recipe is None or {name for name, *_ in asked} == {name for name, *_ in listed}
    assert asked and set(asked) <= set(listed)


def test_a_pack_loads_with_no_compiler(pack, config_folder):
    assert support.device_unsupported_reason(torch.device("cuda", 0)) is None
    programs = needed_kernels(config_folder, EXPERTS_ALONE, "sm_90a", "auto", pytest.fail)
    compiler.prepare(programs, "sm_90a")
    assert {program for program, _ in compiler._kernels} == set(programs)
    assert any(program[0].endswith("quantizer") for program in programs)
    # The library's own argument check answers, which is as far as a call goes without a GPU.
    with pytest.raises(Exception, match=r"sort_routes.*device_type"):
        routes.sort(torch.zeros(2, 2, dtype=torch.long), 4, 16, True)


def test_a_missing_or_damaged_kernel_is_named(pack):
    with pytest.raises(fq.FuseQuantError, match=r"lacks a sort_routes kernel.*nvcc was not found"):
        compiler.prepare([(SORT[0], torch.int32, True)], "sm_90a")
    (library,) = pack.glob("sort_routes-*.so")
    library.write_bytes(library.read_bytes()[:5000])
    with pytest.raises(fq.FuseQuantError, match=f"{library.name} is missing or damaged"):
        compiler.prepare([SORT], "sm_90a")


@pytest.mark.parametrize("field", ["architecture", "fusequant", "kernel sources", "tilelang", "platform"])
def test_a_pack_for_anything_else_is_refused_by_name(pack, field):
    manifest = json.loads((pack / packs.MANIFEST).read_text())
    needed, manifest["built for"][field] = manifest["built for"][field], "another"
    (pack / packs.MANIFEST).write_text(json.dumps(manifest), encoding="utf-8-sig")
    with pytest.raises(fq.FuseQuantError, match=f"is for {field} another, not {needed}"):
        support.device_unsupported_reason(torch.device("cuda", 0))


def test_another_gpu_refuses_the_pack(pack, monkeypatch):
    monkeypatch.setattr(compiler, "_gpu_architecture", lambda device: "sm_120a")
    with pytest.raises(fq.FuseQuantError, match="is for architecture sm_90a, not sm_120a"):
        support.device_unsupported_reason(torch.device("cuda", 0))


@pytest.mark.parametrize("text", ["", "[]", '{"built for": 1}'])
def test_a_damaged_manifest(pack, text):
    (pack / packs.MANIFEST).write_text(text)
    with pytest.raises(fq.FuseQuantError, match="is damaged"):
        compiler.prepare([SORT], "sm_90a")


def test_building_into_a_pack_keeps_what_it_holds(capsys, built, config_folder, tmp_path, monkeypatch):
    more = [SORT, ("cuda.quant.cute.probe:probe", "round", "zero")]
    monkeypatch.setattr("fusequant.models.kernel_pack.kernels_of", lambda *_: more)
    folder = shutil.copytree(built, tmp_path / "pack")
    before = packs.read(folder, "sm_90a").digests
    code, output, _ = run(capsys, "build", config_folder, "--recipe", "fp8", "--arch", "sm_90a", "--out", str(folder))
    assert (code, output) == (0, f"{folder}\n")
    assert set(before) < set(packs.read(folder, "sm_90a").digests) == {path.name for path in folder.glob("*.so")}


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("architecture 'sm_75'", {"--arch": "sm_75"}),
        ("nothing to build: there is no kernel", {"--recipe": "nvfp4", "--dtype": "float32"}),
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
@pytest.mark.parametrize("recipe", ["fp8", "nvfp4-a4"])
def test_a_model_generates_from_a_pack(recipe, tmp_path):
    tiny_model("deepseek_v3", **WHOLE_RUNS).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    folder = build_pack(str(tmp_path), fq.Recipe(recipe), "sm_90a", tmp_path / "pack", "auto", pytest.fail).folder
    script = (
        "from fusequant.kernels.cuda.jit import compiler; compiler.build = None; from fusequant.cli import main; main()"
    )
    options = "--recipe", recipe, "--prompt", "a", "--max-new-tokens", "3"
    environment = os.environ | {packs.ENVIRONMENT_VARIABLE: str(folder), forcing.ENVIRONMENT_VARIABLE: "hopper"}
    command = sys.executable, "-c", script, "generate", tmp_path, *options
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "3 new tokens" in result.stderr, result.stderr
