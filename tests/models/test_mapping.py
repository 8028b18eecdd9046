"""A saved checkpoint's codes stay in its files."""

import copy
import io

import psutil
import pytest
import torch

import fusequant as fq
from fusequant.runtime.packed_weight import PackedWeight
from tests.models.tiny import logits, tiny_model

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's list of mappings")


def mapped_share(model, folder):
    maps = (found.addr.split("-") for found in psutil.Process().memory_maps(False) if str(folder) in found.path)
    spans = [range(int(start, 16), int(end, 16)) for start, end in maps]
    codes = [module.codes for module in model.modules() if isinstance(module, PackedWeight)]
    return sum(any(part.data_ptr() in span for span in spans) for part in codes) / len(codes)


def saved(folder, recipe, **options):
    fq.patch(model := tiny_model("deepseek_v3", n_routed_experts=12), recipe)
    fq.save(model, folder, **options)
    return logits(model)


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", "mxfp4"])
def test_every_stack_is_mapped_on_a_cache_line(tmp_path, recipe):
    expected, model = saved(tmp_path, recipe), fq.load(tmp_path)
    assert mapped_share(model, tmp_path) == 1 and torch.equal(logits(model), expected)
    experts = model.model.layers[1].mlp.experts
    assert experts.gate_up.codes.data_ptr() % 64 == experts.down.codes.data_ptr() % 64 == 0
    torch.save(experts.down.codes, pickled := io.BytesIO())
    assert len(pickled.getvalue()) < experts.down.codes.nbytes + 4096


def test_what_spans_shards_or_changes_format_is_copied(tmp_path):
    expected, model = saved(tmp_path, "fp8", max_shard_size="100KB"), fq.load(tmp_path)
    assert 0 < mapped_share(model, tmp_path) < 1 and torch.equal(logits(model), expected)
    assert mapped_share(fq.load(tmp_path, "mxfp8"), tmp_path) == 0


def test_neither_the_model_nor_the_files_change_the_other(tmp_path):
    expected, model = saved(tmp_path, "fp8"), fq.load(tmp_path)
    changed, before = fq.load(tmp_path), (tmp_path / "model.safetensors").read_bytes()
    changed.model.layers[1].mlp.experts.down.codes.view(torch.uint8).zero_()
    assert (tmp_path / "model.safetensors").read_bytes() == before
    saved(tmp_path, "mxfp4")
    assert not torch.equal(logits(fq.load(tmp_path)), expected)
    assert torch.equal(logits(model), expected) and torch.equal(logits(copy.deepcopy(model)), expected)
