"""Calibration on a GPU, where each block of columns is rounded by a graph."""

import contextlib
import copy

import pytest
import torch

import fusequant as fq
from fusequant.models.calibration import convert, passes
from fusequant.models.calibration.sample import Mixture
from tests.models.test_calibration import gain, samples, small_model
from tests.models.test_evaluation import saved
from tests.models.test_streamed_calibration import WINDOWS, files_of
from tests.models.tiny import snapshot

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("recipe", ["nvfp4-a4", "mxfp4", "fp8", "int8", "int4"])
def test_graphs_change_no_byte(recipe, gpu, monkeypatch):
    model, batches, replays, replay = small_model("deepseek_v3"), samples(), [], torch.cuda.CUDAGraph.replay
    twin = copy.deepcopy(model)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    fq.calibrate(model, recipe, batches, device=gpu, smooth=True)
    count = len(replays)
    monkeypatch.setattr(passes, "keeping_graphs", contextlib.nullcontext)
    fq.calibrate(twin, recipe, batches, device=gpu, smooth=True)
    assert len(replays) == count > 0 and snapshot(model)[1] == snapshot(twin)[1]


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4", "granitemoe"])
def test_a_model_in_main_memory_comes_closer_than_by_plain_rounding(family, gpu):
    assert gain(small_model(family), "nvfp4", device=gpu) < 0.75


def test_a_resumed_run_writes_the_same_bytes(gpu, tmp_path, monkeypatch):
    def run(name):
        convert.convert(str(source), tmp_path / name, fq.Recipe("nvfp4"), gpu, "5GB", Mixture(WINDOWS, []), bits=6.5)
        return files_of(tmp_path / name)

    def stop(solver):
        if any(".layers.1." in name for name in solver.modules):
            raise KeyboardInterrupt

    source = saved(small_model("granitemoe"), tmp_path / "source")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(passes.TargetSolver, "round_unreached", stop)
        run("resumed")
    assert run("resumed") == run("whole")
