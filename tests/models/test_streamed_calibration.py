import copy
import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusequant as fq
from fusequant.kernels.formats import NVFP4
from fusequant.models.calibration import budget, convert, journal, passes, solver
from fusequant.models.calibration.sample import Mixture, mixed
from fusequant.models.calibration.sizes import bits_per_weight
from fusequant.models.provenance import is_smoothed, recorded
from fusequant.models.quantization.plan import plan_of
from fusequant.models.texts import TextReader
from fusequant.runtime.modules.base import QuantModule
from tests.models.published import read_tensors
from tests.models.test_calibration import samples, small_model
from tests.models.test_evaluation import prose, saved
from tests.models.tiny import FAMILIES, IDS, logits, snapshot
from tests.support import assert_same_bytes, relative_error, run

WINDOWS = torch.arange(128).view(4, 32) * 37 % 251


def streamed(source, out, recipe="nvfp4-a4", windows=WINDOWS, **options):
    recipe = fq.Recipe(recipe) if isinstance(recipe, str) else recipe
    return convert.convert(str(source), out, recipe, torch.device("cpu"), "5GB", Mixture(windows, []), **options)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def record_of(folder):
    return recorded(json.loads((folder / "config.json").read_text()))


def cases(*usual):
    return [pytest.param(name, marks=() if name in usual else pytest.mark.exhaustive) for name in FAMILIES]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    return saved(small_model("granitemoe", num_hidden_layers=3), tmp_path_factory.mktemp("source"))


@pytest.fixture
def parts(monkeypatch):
    """The parts that were calibrated or measured. Putting one in `stop_at` interrupts the run there, once."""

    class Parts(list):
        stop_at = None

    def finish(stepper, name, solve):
        if (len(seen), name) == seen.stop_at:
            seen.stop_at = None
            raise KeyboardInterrupt
        seen.append(name)
        earlier(stepper, name, solve)

    seen, earlier = Parts(), passes.Stepper.finish
    monkeypatch.setattr(passes.Stepper, "finish", finish)
    return seen


@pytest.mark.parametrize("family", cases("deepseek_v4", "glm_moe_dsa"))
def test_a_resumed_stream_gives_what_a_live_model_does(family, tmp_path, parts):
    loaded = fq.load(saved(small_model(family), tmp_path / "made"))  # which has some routers in FP32
    folder, parts.stop_at = saved(loaded, tmp_path / "source"), (1, "model.layers.1")
    with pytest.raises(KeyboardInterrupt):
        streamed(folder, tmp_path / "streamed", smooth=True)
    streamed(folder, tmp_path / "streamed", smooth=True)
    assert parts == ["model.layers.0", "model.layers.1"]
    fq.calibrate(model := fq.load(folder), "nvfp4-a4", WINDOWS, smooth=True)
    fq.save(model, tmp_path / "live")
    actual, expected = (read_tensors(tmp_path / name) for name in ("streamed", "live"))
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_same_bytes(actual[key].flatten(), expected[key].flatten())
    assert record_of(tmp_path / "streamed") == record_of(tmp_path / "live")


def test_both_passes_of_a_budget_resume_and_write_the_same_bytes(source, tmp_path, parts):
    streamed(source, tmp_path / "whole", bits=6.5)
    expected = parts[:]
    parts.clear()
    for parts.stop_at in ((2, "model.layers.2"), (4, "model.layers.1")):
        with pytest.raises(KeyboardInterrupt):
            streamed(source, tmp_path / "out", bits=6.5)
        assert [path.name for path in (tmp_path / "out").iterdir()] == [convert.WORK]
    streamed(source, tmp_path / "out", bits=6.5)
    assert parts == expected and files_of(tmp_path / "out") == files_of(tmp_path / "whole")


@pytest.mark.parametrize("change", ["sample", "recipe", "source", "damage"])
def test_other_work_or_damaged_files_are_not_resumed(change, source, tmp_path, parts):
    parts.stop_at, options = (1, "model.layers.1"), {"sample": {"windows": WINDOWS + 1}, "recipe": {"recipe": "nvfp4"}}
    with pytest.raises(KeyboardInterrupt):
        streamed(source, tmp_path)
    if change == "source":
        os.utime(Path(source, "model.safetensors"), (1, 1))
    if change == "damage":
        os.truncate(next(tmp_path.rglob("part-0.safetensors")), 100)
    parts.stop_at = (2, "model.layers.1")
    with pytest.raises(KeyboardInterrupt):
        streamed(source, tmp_path, **options.get(change, {}))
    assert parts == ["model.layers.0"] * 2


KILLED = """
import os, signal, sys
from fusequant.cli import main
from fusequant.models.calibration import journal
def write(path, *arguments, earlier=journal._write):
    earlier(path, *arguments)
    if path.name == "part-1.safetensors":  # the streams are still those of the part before
        os.kill(os.getpid(), signal.SIGKILL)
journal._write = write
import torch; torch.set_num_threads(int(sys.argv[1]))
main(sys.argv[2:])
"""


@pytest.mark.matrix
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_command_resumes_and_writes_the_same_bytes(source, tmp_path, capsys, parts):
    options = "--recipe", "mxfp4", "--calibrate", prose(tmp_path / "a.txt", 0), "--seq-len", "32", "--device", "cpu"
    command = sys.executable, "-c", KILLED, str(torch.get_num_threads()), "quantize", source, tmp_path / "out", *options
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    for name in ("out", "whole"):
        assert run(capsys, "quantize", source, str(tmp_path / name), *options)[0] == 0
    assert [name[-1] for name in parts] == list("12012") and files_of(tmp_path / "out") == files_of(tmp_path / "whole")


def test_no_layer_leaves_a_tensor_in_memory(source, tmp_path, monkeypatch, no_collector, request):
    def add(self, *arguments):
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        held.append(sum(tensor.nbytes for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided))
        earlier(self, *arguments)

    held, earlier = [], journal.Journal.add
    monkeypatch.setattr(journal.Journal, "add", add)
    gc.freeze()  # hides what earlier tests have left
    request.addfinalizer(gc.unfreeze)
    streamed(source, tmp_path)
    assert len(held) == 3 and 0 < held[2] <= held[1] <= held[0]


def test_a_quantized_source_keeps_the_codes_that_fit_and_guides_the_others(tmp_path):
    fq.save(fq.load(saved(small_model("deepseek_v3"), tmp_path / "bf16"), "fp8"), source := tmp_path / "fp8")
    recipe, ids = fq.Recipe("fp8", experts="mxfp4"), samples()[0]
    streamed(source, tmp_path / "out", recipe, samples()[0])
    before, after = read_tensors(source), read_tensors(tmp_path / "out")
    for key in (key for key in before if ".experts." not in key):
        assert_same_bytes(after[key], before[key])
    with torch.no_grad():
        models = fq.load(source), fq.load(tmp_path / "out"), fq.load(source, recipe)
        expected, *others = (model.float()(ids).logits for model in models)
    assert relative_error(others[0], expected) < relative_error(others[1], expected)
    assert record_of(tmp_path / "out")["source_provenance"]["recipe"] == "fp8"


@pytest.mark.parametrize("family", cases("deepseek_v32", "deepseek_v4", "granitemoe", "llama", "qwen2_moe"))
def test_smoothing_leaves_the_function_as_it_was(family, monkeypatch):
    """With factors far from one, and a format fine enough that a forgotten reader would show."""
    model, fine = small_model(family).float(), fq.Scheme(fq.Format("int8", (1, -1)))
    for parameter in model.model.layers.parameters():
        parameter.data *= 3 if parameter.ndim > 1 else 1
    expected, norms = logits(model), {key: x.clone() for key, x in model.state_dict().items() if "layernorm" in key}
    outputs = {}
    for name, module in model.named_modules():
        if name.startswith("model.layers.0.") and name.endswith(("gate", "router", "weights_proj", "wk", "k_proj")):
            module.register_forward_hook(lambda *call, name=name: outputs.setdefault(name, []).append(call[2]))
    logits(model)
    monkeypatch.setattr(solver, "gains_from_smoothing", lambda scheme: True)
    monkeypatch.setattr(solver, "smoothing_scales", lambda x: 1.5 + torch.arange(x.shape[1]) % 2)
    fq.calibrate(model, fine, samples(4), smooth=True)
    errors = (logits(model) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.03
    for first, *second in (each for each in outputs.values() if len(each) > 1):
        pair = (x if isinstance(x, torch.Tensor) else x[0] for x in (second[0], first))
        assert relative_error(*pair) < 0.1
    changed = {key.split(".")[3] for key, x in norms.items() if not torch.equal(x, model.state_dict()[key])}
    assert changed == {"input_layernorm", "post_attention_layernorm"}


def test_smoothing_wins_on_loud_channels_and_an_error_undoes_it(monkeypatch):
    def loud():
        torch.manual_seed(0)
        model = small_model("llama", num_hidden_layers=1)
        layer = model.model.layers[0]
        layer.post_attention_layernorm.weight.data[::16] = 32
        for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
            linear.weight.data *= 8 / layer.post_attention_layernorm.weight.data
        return model

    expected, errors = logits(loud()), {}
    for smooth in (True, False):
        fq.calibrate(model := loud(), "nvfp4-a4", samples(), smooth=smooth)
        errors[smooth], norm = relative_error(logits(model), expected), model.model.layers[0].input_layernorm
        assert is_smoothed(plan_of(model)) == smooth == bool((norm.weight != 1).any())
    assert errors[True] < 0.7 * errors[False]
    before = snapshot(model := loud())
    monkeypatch.setattr("fusequant.models.patch.mark", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fq.calibrate(model, "nvfp4-a4", [IDS], smooth=True)
    assert snapshot(model) == before


def test_a_smoothed_checkpoint_and_those_made_from_it_refuse_adapters(source, tmp_path):
    streamed(source, tmp_path / "out", windows=WINDOWS[:1], smooth=True)
    fq.save(fq.load(tmp_path / "out", "fp8"), tmp_path / "again")
    for name in ("out", "again"):
        with pytest.raises(fq.FuseQuantError, match="an adapter doesn't fit"):
            fq.load(tmp_path / name).load_adapter(tmp_path / "adapter")


def wide_modules(model):
    modules = ((name, each) for name, each in model.named_modules() if isinstance(each, QuantModule))
    return {name for name, each in modules if each.scheme.weights != NVFP4}


def test_a_budget_goes_to_the_module_that_hurts_and_the_result_runs(tmp_path):
    model = small_model("qwen3_moe", num_hidden_layers=3, hidden_size=64, moe_intermediate_size=64)
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight.data *= 0.05
        layer.mlp.experts.down_proj.data *= 8 if index == 1 else 0.05
    plan = streamed(saved(model, tmp_path / "source"), tmp_path / "out", "nvfp4", bits=5.5)
    loaded, by_recipe = fq.load(tmp_path / "out"), fq.load(tmp_path / "source", plan.recipe)
    assert wide_modules(loaded) == wide_modules(by_recipe) == {name for name, _ in plan.recipe.formats}
    assert {name for name in wide_modules(loaded) if "experts" in name} == {"model.layers.1.mlp.experts"}
    tensors = {key: x for key, x in read_tensors(tmp_path / "out").items() if ".layers." in key and x.ndim > 1}
    count = sum(parameter.numel() for parameter in model.model.layers.parameters() if parameter.ndim > 1)
    bits = bits_per_weight(loaded, plan_of(loaded).targets)
    assert bits == pytest.approx(8 * sum(x.nbytes for x in tensors.values()) / count) and 5.3 < bits <= 5.5
    with fq.set_decoder("modules"):
        expected = logits(loaded)
    with fq.set_decoder("fused"):
        assert relative_error(logits(loaded), expected) < 0.05


def test_a_sensitivity_is_the_error_that_rounding_that_unit_alone_makes(monkeypatch):
    model, found = small_model("deepseek_v3").float(), {}
    monkeypatch.setattr(budget, "widened", lambda plan, recipe, errors, spare: found.update(errors) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fq.calibrate(model, "nvfp4-a4", IDS, bits=6)
    attention, outputs = "model.layers.1.self_attn", []
    for unit in ((), ("model.layers.1.mlp.experts",), (f"{attention}.kv_a_proj_with_mqa", f"{attention}.q_a_proj")):
        twin = copy.deepcopy(model)
        if unit:
            fq.patch(twin, fq.Recipe(None, formats=dict.fromkeys(unit, "nvfp4-a4")))
        twin.model.layers[1].register_forward_hook(lambda *call: outputs.append(call[2]))
        logits(twin)
        error = ((outputs[-1] - outputs[0]).square().sum(2) / outputs[0].square().sum(2)).mean().item()
        assert found.get(unit, 0) == pytest.approx(error, 0.05)


def test_files_are_mixed_evenly_and_recorded(source, tmp_path, capsys):
    paths = [tmp_path / f"{letter}.txt" for letter in "abé"]
    for path, letter, windows in zip(paths, "abc", (40, 1, 40), strict=True):
        path.write_text(letter * 32 * windows)
    windows = mixed(reader := TextReader(source, 32), paths, 7 * 32).windows
    assert [reader.tokenizer.decode(row[:1]) for row in windows] == list("aaabccc")
    options = [word for path in paths for word in ("--calibrate", str(path))] + ["--seq-len", "32", "--bits", "6"]
    assert run(capsys, "quantize", source, str(tmp_path / "out"), *options, "--calibration-tokens", "224")[0] == 0
    made = record_of(tmp_path / "out")["calibration"]
    assert (made["tokens"], made["seq_len"], made["bits"], made["smoothed"]) == (224, 32, 6, False)
    assert [tuple(file.values()) for file in made["files"]] == [("a.txt", 96), ("b.txt", 32), ("é.txt", 96)]
    assert str(tmp_path) not in (tmp_path / "out" / "config.json").read_text()
    scoring = "--text", prose(tmp_path / "scored.txt", 0), "--max-tokens", "96", "--baseline", source
    code, table, _ = run(capsys, "eval", str(tmp_path / "out"), *scoring)
    header, baseline, result = (line.split() for line in table.splitlines()[:3])
    assert code == 0 and header[1:3] == ["bits", "KL"] and "16.00" in baseline and "calibrated" in result
    assert 5 < float(result[result.index("calibrated") + 2]) <= 6


def test_a_file_that_is_named_again_gives_more_windows_and_none_twice(source, tmp_path):
    often, once = prose(tmp_path / "often.txt", 0), prose(tmp_path / "once.txt", 1)
    windows, files = mixed(TextReader(source, 32), [often, once, often, often], 8 * 32)
    assert files == [{"name": "often.txt", "tokens": 6 * 32}, {"name": "once.txt", "tokens": 2 * 32}]
    assert len(windows.unique(dim=0)) == 8


def test_mistakes_show_before_any_layer_is_read(source, tmp_path, capsys, parts, monkeypatch):
    sample = "--calibrate", prose(tmp_path / "a.txt", 0)
    for options, message in (
        (("--bits", "5"), "needs --calibrate"),
        (("--smooth",), "needs --calibrate"),
        ((*sample, "--bits", "4"), "bits a weight here, so bits can't be 4.0"),
        ((*sample, "--bits", "nan"), "positive number"),
        ((*sample, "--bits", "5", "--recipe", "fp8"), "fp8 has none"),
        ((*sample, *sample, "--calibration-tokens", "96"), "2 files need a window each"),
        ((*sample, "--skip", "nothing"), "matches no module"),
        (sample, "GB are free"),
    ):
        if options == sample:
            monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 10}))
        code, _, notes = run(capsys, "quantize", source, str(tmp_path / "out"), *options)
        assert code == 1 and message in notes, options
    assert not parts and not (tmp_path / "out").exists()
