"""Experts in main memory. Without a GPU the rest of the model is there too, but every call takes the same way."""

from types import SimpleNamespace

import pytest
import torch

import fusequant as fq
from fusequant.models.placement.cpu_experts import left_on_host
from fusequant.runtime.modules import host_experts
from fusequant.runtime.modules.host_experts import HostExperts
from tests.models.generation.support import in_pieces, layer_errors, on_modules, patched, tokens
from tests.models.serving.support import EXACT, saved
from tests.models.tiny import tiny_model
from tests.support import assert_same_bytes, relative_error, run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), num_hidden_layers=3)


def stacks(model):
    return [module for module in model.modules() if isinstance(module, HostExperts)]


@pytest.fixture
def fused():
    """In FP32 a GPU runs the reference, and so by default the modules."""
    with fq.set_decoder("fused"):
        yield


@torch.no_grad()
@pytest.mark.usefixtures("fused")
def test_it_computes_what_one_device_does(folder, device, tmp_path):
    options = {"device_map": device, "dtype": torch.float32}
    whole, model = fq.load(folder, "nvfp4", **options), fq.load(folder, "nvfp4", cpu_experts=True, **options)
    assert len(stacks(model.to(device))) == 2 and all(stack.down.codes.is_cpu for stack in stacks(model))
    report, ids = fq.report(model), tokens(device, 1, 200)
    assert report.decoder == "fused" and "2 layers" in report.placement
    assert report.bytes_after == fq.report(whole).bytes_after and report.bytes_before == fq.report(whole).bytes_before
    expected = whole(ids).logits
    assert relative_error(on_modules(model, ids).logits, expected) < 1e-4
    # The later steps replay the first one's graph, with other routes.
    assert relative_error(*(in_pieces(each, ids, [196, 1, 1, 1])[-1][:, 196:] for each in (model, whole))) < 1e-4
    fq.save(model, tmp_path / "saved")
    again = fq.load(tmp_path / "saved", cpu_experts=True, **options)
    for key, value in whole.state_dict().items():
        assert_same_bytes(again.state_dict()[key].cpu(), value.cpu())
    fq.dequantize(model)
    assert relative_error(model(ids).logits, expected) < 1e-4


@torch.no_grad()
def test_steps_on_the_device_s_own_kernels_follow_the_modules(device, tmp_path):
    fq.save(patched(dtype=torch.bfloat16), tmp_path)
    model = fq.load(tmp_path, device_map=device, cpu_experts=True)
    assert fq.report(model).decoder == "fused"
    errors = layer_errors(model, tokens(device, 2, 30), [20, *[1] * 9])
    assert errors[:, :, 20:].flatten(1).quantile(0.7, 1).max() < 0.02  # a rounding may flip a token's route


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4-a4", "int4"])
@pytest.mark.parametrize("most_bytes", [1, 300_000, 1 << 40])
def test_streamed_parts_add_up(device, recipe, most_bytes, monkeypatch):
    monkeypatch.setattr(host_experts, "_STREAMED_BYTES", most_bytes)
    plain = fq.nn.QuantExperts.from_weights(torch.randn(6, 256, 256) / 16, torch.randn(6, 256, 128) / 11, recipe)
    (weights, indices), x = torch.rand(40, 8).topk(3), torch.randn(40, 256).bfloat16()
    arguments = x, indices - 1, weights  # -1 and 6 name no expert
    expected, layer = plain(*arguments), HostExperts.of(plain)
    assert relative_error(layer._streamed(*(part.to(device) for part in arguments)).cpu(), expected) < 0.01
    assert torch.equal(layer(*arguments), expected)


@torch.no_grad()
def test_experts_with_biases(device, tmp_path, monkeypatch):
    monkeypatch.setattr(host_experts, "_STREAMED_BYTES", 1)
    torch.manual_seed(0)
    stock, options = tiny_model("gpt_oss"), {"device_map": device, "dtype": torch.float32}
    for name, bias in stock.named_parameters():
        if name.endswith("proj_bias"):
            bias.normal_(0, 0.1)
    stock.save_pretrained(tmp_path)
    recipe, ids = fq.Recipe("mxfp4", weight_only=True), tokens(device, 1, 20)
    expected, model = (
        fq.load(tmp_path, recipe, **options)(ids).logits,
        fq.load(tmp_path, recipe, cpu_experts=True, **options),
    )
    for streams in (False, True):
        monkeypatch.setattr(HostExperts, "_streams", lambda *_, streams=streams: streams)
        assert stacks(model) and relative_error(model(ids).logits, expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "dtype", "count"),
    [("AVX512", torch.bfloat16, 480), ("AMX", torch.float16, 480), ("AMX", torch.bfloat16, 1152)],
)
def test_v2_lite_streams_beyond_the_documented_lengths(monkeypatch, name, dtype, count):
    monkeypatch.setattr(host_experts, "CPU", SimpleNamespace(unsupported_reason=None, instruction_set=name))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    assert HostExperts.of(fq.nn.QuantExperts(64, 32, 32, "nvfp4"))._most_routes(dtype) == 6 * count


def test_an_adapter_is_refused(folder):
    with pytest.raises(fq.FuseQuantError, match="merge it there"):
        fq.load(folder, "fp8", device_map="cpu", cpu_experts=True).load_adapter("unread")


def test_moving_a_model_leaves_them(folder):
    model = fq.load(folder, "fp8", device_map="cpu", cpu_experts=True).to("meta")
    assert model.lm_head.weight.is_meta and all(stack.down.codes.is_cpu for stack in stacks(model))


@pytest.mark.parametrize(("room", "left"), [(0, "abc"), (79, "abc"), (80, "bc"), (99, "c"), (100, "")])
def test_whole_layers_fill_the_room_that_the_rest_leaves(room, left):
    assert "".join(left_on_host(dict.fromkeys("abc", 10), 100, room)) == left


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (None, {}, "needs routed experts that are packed"),
        (fq.Recipe("fp8", experts=None), {}, "needs routed experts that are packed"),
        ("fp8", {"device_map": {"": "cpu"}}, "one device in one process"),
        ("fp8", {"offload_folder": "unused"}, "no offload_folder"),
        ("fp8", {"max_memory": {"cpu": 1000}}, "experts need .* of main memory, and max_memory allows"),
    ],
)
def test_refusals(folder, recipe, options, message):
    with pytest.raises(fq.FuseQuantError, match=message):
        fq.load(folder, recipe, cpu_experts=True, **options)


def test_the_command_line(folder, capsys):
    command = "generate", folder, *EXACT, "--prompt", "Hello", "--max-new-tokens=6"
    code, text, notes = run(capsys, *command, "--cpu-experts")
    assert (code, text) == run(capsys, *command)[:2] and not code and "stay on the CPU" in notes
