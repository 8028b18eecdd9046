"""How a long prefill of V3.2 or GLM-5 is cut up for the indexer and for attention."""

import pytest
import torch

import fusequant as fq
from fusequant.kernels import dispatch
from tests.models.generation.support import assert_same, on_modules, patched, tokens


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_attention_takes_more_queries_at_once_than_the_indexer_scores(family, monkeypatch):
    monkeypatch.setattr("fusequant.runtime.decoder.forward_batch.MOST_SCORES", 20000)
    steps, sizes = dispatch.BACKENDS["reference"], {"choose_keys": [], "sparse_attention": []}
    for name, own in sizes.items():
        step = getattr(steps, name)
        monkeypatch.setattr(steps, name, lambda *given, own=own, step=step: own.append(len(given[0])) or step(*given))
    with fq.set_backend("reference"), fq.set_decoder("fused"), torch.no_grad():
        model = patched("cpu", family, num_attention_heads=1, num_key_value_heads=1)
        ids = tokens("cpu", 2, 300)
        assert_same(model(ids).logits, on_modules(model, ids).logits)
    assert max(sizes["choose_keys"]) == 20000 // 300 < (plain := max(sizes["sparse_attention"])) < 300
    with fq.set_backend("reference"), fq.set_decoder("fused"), torch.no_grad():
        patched("cpu", family, fq.Recipe("nvfp4", kv_cache="fp8"), num_attention_heads=1, num_key_value_heads=1)(ids)
    assert max(sizes["sparse_attention"]) > plain  # each block decodes the FP8 rows anew
