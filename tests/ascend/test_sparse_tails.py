"""DeepSeek-V4's scratch pages, under the vendor's operators."""

import numpy as np
import pytest
import torch

import fusequant as fq
from fusequant.models.generation import engine
from fusequant.runtime.decoder.kv_cache import BlockTables
from fusequant.runtime.decoder.model_runner import Wanted
from tests.ascend import models


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("chip", "recipe"), [("910B", "int8"), ("950", fq.Recipe("fp8", kv_cache="fp8"))], ids=["", "fp8"]
)
def test_they_give_the_results_of_whole_pages(chip, recipe, torch_npu):
    fq.patch(model := models.stock_model("deepseek_v4"), recipe)
    with fq.set_backend("ascend"):
        runner = engine.runner_for(model.model)
        tails, whole = BlockTables(runner.pool, 1), BlockTables(runner.pool, 1)
        whole.skips_pages = False
        for count in (200, 1):
            given = torch.randint(1, 99, (count,)), np.array([count]), tails.lengths + np.arange(count)
            ours, theirs = (runner.extend(own, *given, Wanted(as_prefill=count > 1))[0] for own in (tails, whole))
            assert torch.equal(ours, theirs)
    assert torch_npu.calls
