import json
import math
import random
import shutil
import statistics
import sys
import weakref
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F

import fusequant as fq
from fusequant.models import calibration, evaluation
from fusequant.models.evaluation import chart, products, scorer
from tests.models.devices import on_ranks
from tests.models.published import edit_config
from tests.models.test_calibration import gain, small_model
from tests.models.tiny import byte_tokenizer, logits
from tests.support import relative_error, run

WORDS = ["the", "cat", "sat", "on", "a", "mat", "café", "naïve", "1984", "\n"]
WINDOWS = {"seq_len": 32, "max_tokens": 128}


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.save_pretrained(folder)
    return str(folder)


def prose(path, seed):
    path.write_text(" ".join(random.Random(seed).choices(WORDS, k=200)), encoding="utf-8")
    return str(path)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """It scales its logits, and ties its head."""
    torch.manual_seed(0)
    return saved(small_model("granitemoe", logits_scaling=0.25), tmp_path_factory.mktemp("granite"))


@pytest.fixture
def text(tmp_path):
    return prose(tmp_path / "scored.txt", 0)


@pytest.fixture
def sample(tmp_path):
    return prose(tmp_path / "sample.txt", 1)


@torch.no_grad()
@pytest.mark.parametrize("recipe", ["mxfp4", fq.Recipe("nvfp4", head=True)], ids=["mxfp4", "head"])
def test_the_figures_are_those_of_holding_both_models_and_all_logits(granite, text, recipe, monkeypatch):
    monkeypatch.setattr(scorer, "_TOKENS_A_PASS", 96)
    monkeypatch.setattr(scorer, "_LOGITS_AT_ONCE", 259 * 10)
    (result,) = fq.evaluate(granite, recipe, text, **WINDOWS, by_layer=True, dtype=torch.float32)
    with open(text, encoding="utf-8") as file:
        ids = torch.tensor(byte_tokenizer()(file.read())["input_ids"][:128]).view(4, 32)
    models = [fq.load(granite, each, dtype=torch.float32) for each in (None, recipe)]
    choices = []
    for model in models:
        model.model.layers[1].block_sparse_moe.router.register_forward_pre_hook(
            lambda router, inputs: choices.append(F.linear(inputs[0], router.weight).topk(2).indices.tolist())
        )
    before, after = (model(ids, output_hidden_states=True) for model in models)
    p, q = (output.logits[:, :-1].log_softmax(-1) for output in (before, after))
    by_window = F.kl_div(q, p, log_target=True, reduction="none").sum(2).mean(1).tolist()
    assert result.tokens == 124
    assert result.kl == pytest.approx(statistics.mean(by_window), 1e-2)
    assert result.kl_se == pytest.approx(statistics.stdev(by_window) / 2, 1e-2)
    assert result.top1_agreement == pytest.approx((p.argmax(2) == q.argmax(2)).float().mean().item())
    for found, scores in ((result.baseline_perplexity, p), (result.perplexity, q)):
        assert found == pytest.approx(F.nll_loss(scores.mT, ids[:, 1:]).exp().item(), 1e-5)
    signal, noisy = before.hidden_states[1], after.hidden_states[1]
    noise = ((signal - noisy).square().sum(2) / signal.square().sum(2)).mean()
    assert result.layers[0]["snr_db"] == pytest.approx(-10 * math.log10(noise), 1e-4)
    assert result.layers[1]["rerouted"] == sum(set(a) != set(b) for a, b in zip(*choices, strict=True)) / 128 > 0


@pytest.mark.parametrize("family", ["deepseek_v4", "llama"])
def test_a_model_is_no_distance_from_itself(family, text, tmp_path):
    folder = saved(small_model(family), tmp_path / "model")
    (result,) = fq.evaluate(folder, None, text, seq_len=32, max_tokens=32, baseline=folder, by_layer=True)
    assert (result.kl, result.kl_se, result.top1_agreement) == (0, None, 1)
    assert result.layers == [{"snr_db": math.inf, "rerouted": None if family == "llama" else 0}] * 2
    assert json.loads(json.dumps(evaluation.results.as_json([result]), allow_nan=False))["kl"] == 0


def test_a_model_is_gone_before_the_next_loads(granite, text, sample, monkeypatch):
    earlier = []

    def load(name, recipe, **options):
        assert options == {"attn_implementation": "eager"}
        assert all(layer() is None for layer in earlier)
        model = fq.load(name, recipe, **options)
        model.cycle = [model] if len(earlier) == 1 else None
        earlier.append(weakref.ref(model.model.layers[0]))
        return model

    monkeypatch.setattr(evaluation, "load", load)
    monkeypatch.setattr(calibration, "load", load)
    fq.evaluate(granite, ["fp8", "nvfp4"], text, **WINDOWS, calibrate=sample, attn_implementation="eager")
    assert len(earlier) == 3


@pytest.mark.parametrize("family", ["deepseek_v3", "llama"])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_wide_products_change_only_the_order_of_sums(family, backend, monkeypatch):
    model, grouped, calls = small_model(family), products._grouped, []
    monkeypatch.setattr(products, "_SLAB", 1000)
    monkeypatch.setattr(products, "_grouped", lambda *arguments: calls.append(1) or grouped(*arguments))
    with fq.set_backend(backend), products.wide_products(model.device):
        wide = logits(model)
    assert wide.dtype == torch.bfloat16 and relative_error(wide, logits(model)) < 2**-7
    assert len(calls) == (2 if family == "deepseek_v3" else 0)


def test_the_commands_agree_on_a_calibrated_checkpoint(granite, text, sample, tmp_path, capsys):
    out, calibrating = str(tmp_path / "out"), ("--recipe", "nvfp4-a4", "--calibrate", sample, "--seq-len", "32")

    def scored(*arguments):
        code, printed, notes = run(capsys, "eval", *arguments, "--text", text, "--seq-len", "32", "--device", "cpu")
        assert code == 0, notes
        return printed, notes

    assert run(capsys, "quantize", granite, out, *calibrating, "--device", "cpu")[:2] == (0, f"{out}\n")
    direct = json.loads(scored(granite, *calibrating, "--json")[0])
    stored = json.loads(scored(out, "--baseline", granite, "--json")[0])
    plain = json.loads(scored(granite, "--recipe", "nvfp4-a4", "--recipe", "fp8", "--json")[0])
    assert direct["calibrated"] and stored["calibrated"] and not plain["calibrated"]
    assert direct["kl"] == stored["kl"] < plain["kl"]
    assert [result["recipe"] for result in plain["results"]] == ["nvfp4-a4", "fp8"]

    printed, notes = scored(out, "--json")
    alone = json.loads(printed)
    assert (alone["perplexity"], alone["kl"], alone["baseline_perplexity"]) == (stored["perplexity"], None, None)
    assert "--baseline" in notes
    assert fq.evaluate(out, "nvfp4-a4", text, **WINDOWS)[0].kl is None
    table, notes = scored(out, "--recipe", "mxfp4", "--calibrate", sample)
    assert "leave out what it lost already" in notes
    assert "nvfp4-a4 (baseline)" in table and "mxfp4, calibrated" in table


def compared(folder, text, **options):
    recipe = fq.Recipe("nvfp4", head=True)
    (result,) = fq.evaluate(folder, recipe, text, **WINDOWS, by_layer=True, dtype=torch.float32, **options)
    return [result.kl, result.perplexity, result.baseline_perplexity, *result.layers[1].values()]


def compared_as_a_rank(rank, folder, text):
    with pytest.raises(fq.FuseQuantError, match="in one process"):
        fq.calibrate(fq.load(folder, expert_parallel=True, device_map="cpu"), "nvfp4", [[1, 2]])
    return compared(folder, text, expert_parallel=True, device_map="cpu")


def test_offloading_and_expert_parallelism_give_the_same_figures(granite, text, tmp_path):
    expected = pytest.approx(compared(granite, text), 1e-2)
    assert compared(granite, text, device_map={"": "disk"}, offload_folder=tmp_path / "offload") == expected
    assert on_ranks(2, compared_as_a_rank, granite, text) == [expected] * 2


def test_experts_in_main_memory_give_the_same_figures(granite, text):
    expected, found = (fq.evaluate(granite, "nvfp4", text, **WINDOWS, cpu_experts=each)[0] for each in (False, True))
    assert (found.kl, found.bits) == pytest.approx((expected.kl, expected.bits), 0.1)


@pytest.mark.gpu
def test_calibration_and_evaluation_on_the_gpu(granite, text, sample, gpu):
    whole_runs = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    on_gpu = small_model("qwen3_moe", **whole_runs, head_dim=32).to(gpu)
    assert gain(on_gpu, "nvfp4-a4") < 0.9
    assert all(tensor.is_cuda for tensor in on_gpu.state_dict().values())
    on_cpu = small_model("deepseek_v4")
    assert gain(on_cpu, "mxfp4", device=gpu) < 0.9
    assert all(tensor.is_cpu for tensor in on_cpu.state_dict().values())

    options = {"seq_len": 32, "by_layer": True}
    (expected,) = fq.evaluate(granite, "nvfp4", text, **options, device_map="cpu")
    (plain,) = fq.evaluate(granite, "nvfp4", text, **options, device_map=gpu)
    (calibrated,) = fq.evaluate(granite, "nvfp4", text, **options, calibrate=sample, device_map=gpu)
    assert plain.baseline_perplexity == pytest.approx(expected.baseline_perplexity, 1e-2)
    assert plain.kl == pytest.approx(expected.kl, 0.15)
    assert plain.layers[0]["snr_db"] == pytest.approx(expected.layers[0]["snr_db"], abs=1)
    assert calibrated.kl < 0.75 * plain.kl


def test_the_chart_and_the_table_by_layer(granite, text, tmp_path, capsys, monkeypatch):
    matplotlib, picture = pytest.importorskip("matplotlib"), tmp_path / "layers.svg"
    monkeypatch.chdir(tmp_path)
    (tmp_path / (name := r"a$\bad{$ <b>&")).symlink_to(granite)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        code, table, _ = run(capsys, "eval", name, "--text", text, "--chart", str(picture))
    assert code == 0 and "fp8: SNR, dB" in table and table.splitlines()[-1].startswith("1 ")
    assert {name, "fp8", "Bits a weight", *chart._PANELS.values()} <= set(
        ElementTree.parse(picture).getroot().itertext()
    )


def test_mistakes_show_before_any_weights_load(granite, text, sample, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(evaluation, "load", pytest.fail)
    monkeypatch.setattr(calibration, "load", pytest.fail)
    for missing in ("matplotlib.figure", "lm_eval.tasks"):
        monkeypatch.setitem(sys.modules, missing, None)
    (empty := tmp_path / "empty.txt").touch()
    other = saved(small_model("llama"), tmp_path / "other")
    scoring, quantizing = ("eval", granite, "--text", text), ("quantize", granite, str(tmp_path / "out"))
    for arguments, message in (
        (("eval", granite, "--text", str(empty)), "is empty"),
        (("eval", granite), "a --text to score, or a --task"),
        ((*scoring, "--calibrate", str(empty)), "is empty"),
        ((*scoring, "--seq-len", "97"), "is 96 tokens"),
        ((*scoring, "--max-tokens", "95"), "less than one window"),
        ((*scoring, "--recipe", "fp8", "--recipe", "fp5"), "unknown recipe"),
        ((*scoring, "--skip", "nothing"), "matches no module"),
        ((*scoring, "--calibrate", text), "use two files"),
        ((*scoring, "--calibrate", sample, "--recipe", "none"), "needs a recipe"),
        ((*scoring, "--calibrate", sample, "--cpu-experts"), "needs packed experts"),
        ((*scoring, "--bits", "5"), "needs --calibrate"),
        ((*scoring, "--by-layer", "--recipe", "none"), "compare two models"),
        ((*scoring, "--baseline", other), "is not the original"),
        ((*scoring, "--chart", "chart.bmp"), "must end in"),
        ((*scoring, "--chart", str(tmp_path / "absent" / "chart.png")), "folder that exists"),
        ((*scoring, "--chart", "chart.png"), "fusequant[charts]"),
        ((*scoring, "--task", "piqa"), "fusequant[tasks]"),
        ((*quantizing, "--calibrate", str(empty)), "is empty"),
        ((*quantizing, "--calibrate", sample, "--max-shard-size", "huge"), "max_shard_size"),
        (("quantize", granite, other, "--calibrate", sample), "didn't save"),
    ):
        code, printed, notes = run(capsys, *arguments)
        assert (code, printed) == (1, "") and message in notes, arguments
    assert not (tmp_path / "out").exists()


def test_non_finite_logits_are_an_error(text, tmp_path):
    model = small_model("llama")
    model.model.norm.weight.data.fill_(torch.finfo(model.dtype).max)  # a weight that isn't finite doesn't load
    with pytest.raises(fq.FuseQuantError, match="bfloat16 gives NaN or infinite logits in window 1"):
        fq.evaluate(saved(model, tmp_path / "model"), "fp8", text)


def test_a_local_task_scores_as_the_models_likelihoods_say(granite, text, tmp_path, capsys, monkeypatch):
    pytest.importorskip("lm_eval", reason="install fusequant[tasks]")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    model, tokenizer, choices = fq.load(granite), byte_tokenizer(), ["a", "q", "7"]

    def likeliest(question):
        scores = model(**tokenizer(f"{question} ", return_tensors="pt")).logits[0, -1]
        return scores[tokenizer.convert_tokens_to_ids(choices)].argmax().item()

    # The first three answers are the baseline's own, and the last is not.
    rows = [{"q": q, "choices": choices, "answer": (likeliest(q) + i // 3) % 3} for i, q in enumerate(WORDS[:4])]
    (data := tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (task := tmp_path / "quiz.yaml").write_text(json.dumps(settings))
    state = random.getstate()
    code, printed, notes = run(capsys, "eval", granite, "--text", text, "--task", str(task), "--json")
    assert code == 0, notes
    found = json.loads(printed)
    assert found["baseline_tasks"] == found["tasks"] == {"quiz": {"acc": 0.75, "acc_se": 0.25}}
    assert random.getstate() == state
    (device_map := tmp_path / "map.json").write_text('{"": "disk"}')
    on_disk = "--device-map", str(device_map), "--offload-folder", str(tmp_path / "offload")
    table = run(capsys, "eval", granite, "--text", text, "--task", str(task), "--task-limit", "2", *on_disk)[1]
    assert table.splitlines()[-1].split() == ["quiz:", "acc", *["1.000", "±", "0.000"] * 2]
    alone = json.loads(run(capsys, "eval", granite, "--task", str(task), "--json")[1])
    assert (alone["tasks"], alone["perplexity"]) == (found["tasks"], None)
    assert run(capsys, "eval", granite, "--task", str(task))[1].split()[0] == "task"
    byte_tokenizer().save_pretrained(without_ends := shutil.copytree(granite, tmp_path / "without ends"))
    with pytest.raises(fq.FuseQuantError, match="BOS or an EOS"):
        fq.evaluate(without_ends, "fp8", tasks=task)
    edit_config(without_ends, eos_token_id=[3])
    assert fq.evaluate(without_ends, "fp8", tasks=task)[0].tasks == found["tasks"]
    data.unlink()
    with pytest.raises(fq.FuseQuantError, match=r"lm-eval can't load .*quiz\.jsonl"):
        fq.evaluate(granite, "fp8", text, tasks=task)
