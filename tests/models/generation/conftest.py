import pytest
import torch

import fusequant as fq
from fusequant.models.generation.kv_cache import KVCache


@pytest.fixture(autouse=True)
def _fused():
    """Forced, so that no test can pass on the modules alone."""
    with fq.set_decoder("fused"), torch.no_grad():
        yield


@pytest.fixture
def small_limits(monkeypatch):
    """With these, a hundred tokens take every road that long prompts do."""
    monkeypatch.setattr("fusequant.runtime.decoder.model_runner.GRAPH_TOKENS", 12)
    monkeypatch.setattr("fusequant.runtime.decoder.model_runner.CHUNK_TOKENS", 100)
    monkeypatch.setattr("fusequant.runtime.decoder.model_runner._LEAST_PAGES", {True: 1, False: 1})
    monkeypatch.setattr("fusequant.runtime.decoder.model_runner._LEAST_POSITIONS", 16)
    monkeypatch.setattr("fusequant.runtime.decoder.forward_batch.MOST_KEYS", 50)
    monkeypatch.setattr("fusequant.runtime.decoder.forward_batch.MOST_SCORES", 20000)
    monkeypatch.setattr("fusequant.runtime.decoder.kv_cache._LEAST_PAGES", 2)


@pytest.fixture
def stays_paged(monkeypatch):
    monkeypatch.setattr(KVCache, "to_dynamic", lambda _: pytest.fail("the cache left its pages"))
