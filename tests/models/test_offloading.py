import copy
import gc
import json

import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM

import fusequant as fq
from fusequant.runtime.packed_weight import PackedWeight
from tests.models import published
from tests.models.devices import families
from tests.models.tiny import IDS, WHOLE_RUNS, byte_tokenizer, logits, tiny_model
from tests.support import run

ON_DISK = {"": "disk"}
GREEDY = {"max_new_tokens": 2, "do_sample": False}


@torch.no_grad()
def logits_on_cpu(model):
    return model(IDS).logits


def resident_bytes(model):
    return sum(value.nbytes for value in model.state_dict().values() if not value.is_meta)


def last_layer_on_disk(model):
    names = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    return dict.fromkeys([*names, "model.layers.0", "lm_head"], "cpu") | {"model.layers.1": "disk"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    tiny_model("deepseek_v3", num_hidden_layers=4).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", families("deepseek_v4", "granitemoe", "llama"))
def test_a_model_on_disk_gives_the_same_logits(family, tmp_path):
    stock, recipe = tiny_model(family), fq.Recipe("nvfp4", experts="fp8", head=True)
    for parameter in stock.float().parameters():  # so that one which should stay in FP32 shows if it doesn't
        parameter.data *= 1.001
    stock.save_pretrained(tmp_path / "model")
    options = {"dtype": torch.bfloat16, "offload_folder": tmp_path / "offload"}
    whole = fq.load(tmp_path / "model", recipe, **options)
    model = fq.load(tmp_path / "model", recipe, device_map=ON_DISK, **options)
    assert list(model.state_dict()) == list(whole.state_dict())
    assert torch.equal(logits_on_cpu(model), logits(whole))
    assert torch.equal(fq.generate(model, IDS, **GREEDY), fq.generate(whole, IDS, **GREEDY))
    assert resident_bytes(model) < 0.02 * resident_bytes(whole)
    report = fq.report(model)
    assert (report.swapped, report.bytes_after) == (fq.report(whole).swapped, fq.report(whole).bytes_after)
    assert f"{len(report.swapped)} of {len(report.swapped)} swapped layers are offloaded" in str(report)


def test_a_quantized_checkpoint_goes_to_disk_packed(tmp_path):
    source = published.publish(tmp_path / "model", published.modelopt_nvfp4, published.modelopt("NVFP4"), **WHOLE_RUNS)
    whole, offload = fq.load(source), tmp_path / "offload"
    model = fq.load(source, device_map=last_layer_on_disk(whole), offload_folder=offload)
    assert torch.equal(logits(model), logits(whole))
    on_disk = sum(path.stat().st_size for path in offload.rglob("*.safetensors"))
    assert on_disk == pytest.approx(resident_bytes(whole.model.layers[1]), rel=0.03)
    with pytest.raises(fq.FuseQuantError, match="offloaded"):
        fq.save(model, tmp_path / "saved")
    with fq.set_decoder("auto"):
        assert fq.report(model).decoder == "fused"
    del model
    gc.collect()
    assert not any(offload.iterdir()) and not (tmp_path / "saved").exists()


def test_layers_wait_in_cpu_memory_for_another_device(folder):
    whole = fq.load(folder, "fp8")
    # accelerate takes any place but the strings "cpu" and "disk" for an accelerator.
    resident = (f"model.{name}" for name in ("embed_tokens", "norm", "layers.0", "layers.1", "layers.3"))
    device_map = dict.fromkeys(resident, torch.device("cpu")) | {"model.layers.2": "cpu", "lm_head": "cpu"}
    model = fq.load(folder, "fp8", device_map=device_map)
    assert torch.equal(logits(model), logits(whole))
    assert [resident_bytes(layer.mlp.experts) > 0 for layer in model.model.layers[1:]] == [True, False, True]


def test_auto_plans_on_packed_sizes(folder, tmp_path):
    whole = fq.load(folder, "nvfp4")
    size = fq.report(whole).bytes_after
    fitting = fq.load(folder, "nvfp4", device_map="auto", max_memory={"cpu": int(1.3 * size)})
    assert resident_bytes(fitting) == resident_bytes(whole) and not hasattr(fitting, "_hf_hook")
    assert all(part._buffers and not part._parameters for part in fitting.modules() if isinstance(part, PackedWeight))
    tight = {"device_map": "auto", "max_memory": {"cpu": int(0.7 * size)}}
    model = fq.load(folder, "nvfp4", offload_folder=tmp_path, **tight)
    assert 0.2 * size < resident_bytes(model) < 0.7 * size
    assert torch.equal(logits(model), logits(whole))
    with pytest.raises(fq.FuseQuantError, match=r"leaves [\d.]+ MB for the disk; pass an offload_folder"):
        fq.load(folder, "nvfp4", **tight)


def test_two_models_share_a_folder_and_transformers_can_load_one(folder, tmp_path):
    first = fq.load(folder, "mxfp8", device_map=ON_DISK, offload_folder=tmp_path)
    before, config = logits_on_cpu(first), fq.FuseQuantConfig("fp8")
    second = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=ON_DISK, offload_folder=tmp_path
    )
    assert torch.equal(logits_on_cpu(second), logits(fq.load(folder, "fp8")))
    assert torch.equal(logits_on_cpu(first), before)


def on_disk_through_transformers(folder, offload):
    return AutoModelForCausalLM.from_pretrained(folder, device_map=ON_DISK, offload_folder=offload)


def offloaded_by_accelerate(folder, offload):
    return accelerate.cpu_offload(AutoModelForCausalLM.from_pretrained(folder), "cpu")


@pytest.mark.parametrize("dispatched", [on_disk_through_transformers, offloaded_by_accelerate])
@pytest.mark.parametrize("family", families("granitemoe"))
def test_patch_and_dequantize_keep_the_hooks_working(family, dispatched, tmp_path):
    # In BF16, transformers 5.17 itself rounds what DeepSeek-V4 keeps in FP32 when it is on disk.
    tiny_model(family).float().save_pretrained(tmp_path / "model")
    recipe = fq.Recipe("nvfp4", shared_scales=True, head=True)
    whole, model = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), dispatched(tmp_path / "model", tmp_path)
    assert fq.patch(model, recipe).swapped == fq.patch(whole, recipe).swapped
    assert fq.report(model).decoder == fq.report(whole).decoder
    for change in (lambda model: None, fq.dequantize):
        change(whole), change(model)
        assert torch.equal(logits_on_cpu(model), logits(whole))
        assert resident_bytes(model) < 0.02 * resident_bytes(whole)
    with fq.set_decoder("fused"):  # which a model that kept our forward would now refuse
        assert torch.equal(logits_on_cpu(model), logits(whole))


def test_patch_frees_the_offloaded_originals_or_changes_nothing():
    model = tiny_model("deepseek_v3")
    spoiled = copy.deepcopy(model)
    spoiled.model.layers[1].mlp.experts.down_proj.data[3] = torch.nan
    accelerate.cpu_offload(spoiled, "cpu")
    with pytest.raises(fq.FuseQuantError, match="holds NaN"):
        fq.patch(spoiled)
    assert logits_on_cpu(spoiled).shape == (2, 12, 259) and spoiled.model.layers[1].mlp.experts.down_proj.is_meta
    stack = torch.multiprocessing.reductions.StorageWeakRef(
        model.model.layers[1].mlp.experts.down_proj.untyped_storage()
    )
    fq.patch(accelerate.cpu_offload(model, "cpu"))
    assert stack.expired()


def test_a_back_end_s_layout_is_made_again_for_each_call(folder, tmp_path, monkeypatch):
    model, shapes = fq.load(folder, "fp8", device_map=ON_DISK, offload_folder=tmp_path), []
    layer = model.model.layers[0].self_attn.o_proj

    def lay_out(weight):
        shapes.append(weight.scales.shape)
        weight.scales, weight._may_need_layout = weight.scales[..., None], False

    monkeypatch.setattr(PackedWeight, "_lay_out", lay_out)
    monkeypatch.setattr("fusequant.kernels.ops.layers.linear", lambda x, *_: x)
    with pytest.raises(fq.FuseQuantError, match="takes input of shape"):
        layer(torch.ones(1, 3))
    layer(torch.ones(1, 64)), layer(torch.ones(1, 64))
    assert shapes == [(2, 1)] * 3 and layer.weight.scales.is_meta and layer.weight.scales.shape == (2, 1)


def test_a_map_made_for_the_stock_model(folder, tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(folder)
    owners = {key.rpartition(".")[0] for key in stock.state_dict()} | {"model.rotary_emb"}
    device_map = {name: "disk" if ".mlp." in name else "cpu" for name in owners}
    given = dict(device_map)
    model = fq.load(folder, "fp8", device_map=device_map, offload_folder=tmp_path)
    assert torch.equal(logits(model), logits(fq.load(folder, "fp8"))) and device_map == given
    with pytest.raises(fq.FuseQuantError, match=r"splits model\.layers\.0\.mlp, which runs as one layer"):
        fq.load(folder, "fp8", device_map=device_map | {"model.layers.0.mlp.up_proj": "cpu"}, offload_folder=tmp_path)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("no place for model.embed_tokens.weight", {"device_map": {"model.layers": "disk", "lm_head": "cpu"}}),
        ("max_memory maps devices to sizes", {"device_map": "auto", "max_memory": {"cpu": "lots"}}),
        ("offload_folder must be a path", {"offload_folder": 3}),
        (r"need 1\.\d+ MB on cpu, .* What would work: the recipe nvfp4", {"max_memory": {"cpu": "1.2MB"}}),
    ],
)
def test_a_placement_that_cannot_work_is_refused_before_reading(folder, monkeypatch, message, options):
    monkeypatch.delattr("fusequant.models.checkpoints.shards.Entry.read")
    with pytest.raises(fq.FuseQuantError, match=message):
        fq.load(folder, "fp8", **options)


def test_the_command_line(capsys, folder, tmp_path):
    asking = "generate", str(folder), "--prompt", "a", "--max-new-tokens", "2", "--device", "cpu"
    (tmp_path / "map.json").write_text(json.dumps(ON_DISK))
    expected = run(capsys, *asking)[:2]
    for flags in (("--max-memory", "1.2mb"), ("--device-map", str(tmp_path / "map.json"))):
        code, output, notes = run(capsys, *asking, *flags, "--offload-folder", str(tmp_path))
        assert (code, output) == expected and "swapped layers are offloaded" in notes
    for message, flags in (
        ("such as 80GiB; not '80'", ("--max-memory", "80")),
        ("names '9'", ("--max-memory", "9=1GB")),
        ("or a JSON file; not 'best'", ("--device-map", "best")),
    ):
        code, _, notes = run(capsys, *asking, *flags)
        assert code == 1 and message in notes
