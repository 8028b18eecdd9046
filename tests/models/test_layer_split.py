"""The decoder under a device map. A CPU is one device, so only offloading and the graphs' own logic run here."""

import contextlib
import functools

import pytest
import torch

import fusequant as fq
from fusequant.kernels.cpu import graph as cpu_graph
from fusequant.kernels.cpu.library import RECORDED
from fusequant.models.families import prediction
from fusequant.models.generation import engine
from fusequant.runtime.decoder.pieces import PiecewiseGraph, between_graphs
from fusequant.runtime.decoder.stages import Place, StagedDecoder
from tests.models.devices import families
from tests.models.generation.support import SIZES, in_pieces
from tests.models.predicting import publish
from tests.models.tiny import IDS, logits, tiny_model

GREEDY = {"max_new_tokens": 3, "do_sample": False}


def with_some_on_disk(folder, whole, *names, **options):
    places = [f"model.{name}" for name, _ in whole.model.named_children() if name not in ("layers", "mtp")]
    places += [f"model.layers.{index}" for index in range(len(whole.model.layers))]
    device_map = dict.fromkeys([*places, "lm_head"], "cpu") | dict.fromkeys(names, "disk")
    options |= {"device_map": device_map, "offload_folder": folder / "offload"}
    return fq.load(folder, fq.Recipe("fp8", head=True), **options)


def saved(folder, family, **sizes):
    tiny_model(family, **sizes).float().save_pretrained(folder)
    return fq.load(folder, fq.Recipe("fp8", head=True))


def resident_bytes(module):
    return sum(value.nbytes for value in module.state_dict().values() if not value.is_meta)


@pytest.mark.parametrize("family", families("deepseek_v3", "deepseek_v4", "granitemoe"))
@torch.no_grad()
def test_offloaded_layers_keep_the_decoder_and_its_bits(tmp_path, family):
    sizes = SIZES.get(family, {}) if family != "glm_moe_dsa" else {}  # its layers would share an indexer
    sizes = sizes | {"layer_types": (sizes["layer_types"] * 2)[:3]} if "layer_types" in sizes else sizes
    whole = saved(tmp_path, family, **{"num_hidden_layers": 3} | sizes)
    ids = torch.arange(40).view(2, 20)
    expected = in_pieces(whole, ids, [15, 1, 1, 1]), fq.generate(whole, IDS, **GREEDY)
    last = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    for names in (["model.layers.1"], last):
        model = with_some_on_disk(tmp_path, whole, *names)
        with fq.set_decoder("fused"):
            assert all(map(torch.equal, in_pieces(model, ids, [15, 1, 1, 1]), expected[0]))
            assert torch.equal(fq.generate(model, IDS, **GREEDY), expected[1])
        assert resident_bytes(model.model.layers[1]) < 0.02 * resident_bytes(whole.model.layers[1])
        stages = engine.runner_for(model.model).decoder.stages
        assert [stage.place.is_offloaded for stage in stages][:2] == [names is last, names is not last]


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("deepseek_v4", marks=pytest.mark.matrix)])
def test_an_offloaded_model_answers_without_its_prediction_layer(tmp_path, family):
    whole = fq.load(publish(tmp_path, family), fq.Recipe("fp8", head=True), mtp=True)
    model = with_some_on_disk(tmp_path, whole, "model.layers.1", *prediction.named_layers(whole), mtp=True)
    assert torch.equal(fq.generate(model, IDS, use_mtp=True, **GREEDY), fq.generate(whole, IDS, **GREEDY))
    assert fq.report(model).decoder == "fused" and not engine.runner_for(model.model).drafted


def test_what_sends_a_placed_model_to_the_modules(tmp_path):
    whole = saved(tmp_path, "glm_moe_dsa", **SIZES["glm_moe_dsa"])
    assert "whose indexer it shares" in fq.report(with_some_on_disk(tmp_path, whole, "model.layers.1")).decoder
    model = with_some_on_disk(tmp_path, whole, "model.norm")
    assert fq.report(model).decoder == "fused" and torch.equal(logits(model), logits(whole))
    model.model.norm.forward = functools.partial(model.model.norm.forward)
    model.model.norm._old_forward = lambda x: x
    assert fq.report(model).decoder == "model.norm has a hook"


@pytest.mark.parametrize("family", families("deepseek_v3", "deepseek_v4"))
@torch.no_grad()
def test_layers_on_several_devices_give_one_device_s_bits(tmp_path, monkeypatch, family):
    """To `Tensor.to`, a CPU with an index is another device, and gets a copy."""
    whole = saved(tmp_path, family, **SIZES.get(family, {}))
    ids, describe, moves, moved = torch.arange(40).view(2, 20), engine.describe, [], StagedDecoder._moved
    expected = in_pieces(whole, ids, [15, 1, 1, 1])

    def spread(base):
        decoder, depth = describe(base), len(base.layers)
        indices = [1] * (depth // 2) + [2] * (depth - depth // 2) + [None]
        return StagedDecoder.of(decoder, [Place(torch.device("cpu", index), False) for index in indices], None)

    monkeypatch.setattr(engine, "describe", spread)
    monkeypatch.setattr(StagedDecoder, "_moved", lambda *given: moves.append(given[-1].index) or moved(*given))
    engine.release(whole.model)
    assert all(map(torch.equal, in_pieces(whole, ids, [15, 1, 1, 1]), expected)) and moves[:3] == [1, 2, None]


def test_a_piecewise_graph_replays_its_pieces_and_sections_in_order():
    devices, sections, x = [], [], torch.ones(3)

    @contextlib.contextmanager
    def record(device):
        devices.append(device)
        token = RECORDED.set((graph := cpu_graph.CpuGraph())._calls)
        with cpu_graph._Recorder(graph._calls):
            yield graph
        RECORDED.reset(token)

    def step():
        doubled = 2 * x
        (read,) = between_graphs(lambda: sections.append(1) or [torch.tensor(doubled.tolist()) + 1])
        tripled = 3 * read
        return between_graphs(lambda: [tripled.clone()], torch.device("cpu", 1))[0] - 1

    result = (graph := PiecewiseGraph(record)).capture(torch.device("cpu"), step)
    x.copy_(torch.tensor([0.0, 2.0, 5.0]))
    graph.replay()
    assert result.tolist() == step().tolist() == [2, 14, 32]
    assert [device.index for device in devices] == [None, None, 1] and len(sections) == 3
