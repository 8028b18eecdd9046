"""The sampler's kernels choose the tokens that its PyTorch operators do."""

import math

import pytest
import torch

from fusequant.kernels.cuda import sampling
from fusequant.runtime.decoder.sampler import Form, Sampler, Settings

SETTINGS = [
    (Settings(), False),
    (Settings(1.4), False),
    (Settings(), True),
    (Settings(1.3, 0.7, 50, 0.9), True),
    (Settings(0.7, None, 3), True),
    (Settings(None, 1.5, None, 0.6137), True),
    (Settings(None, None, 1100, 0.0), True),
    (Settings(None, 0.9, 1100, None, 0.1), True),
]


@pytest.fixture(autouse=True)
def _few_warps_on_the_host(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(sampling, "WARPS", 2)


def reports(logits, settings, samples, device, has_kernels, steps):
    generator = torch.Generator().manual_seed(0)
    own = Sampler(Form.of(logits := logits.to(device), settings, samples, True), has_kernels)
    seen = (torch.rand(logits.shape, generator=generator) < 0.3).to(device) if settings.penalty else None
    own.start(settings, seen, [torch.arange(0, logits.shape[1], 5)], torch.tensor(7))
    for _ in range(steps):
        if samples:
            own.noise.copy_(torch.empty(logits.shape).exponential_(generator=generator))
        own._choose(logits)
        yield own.report.tolist()
        own.report[1, 1:] = 1


@pytest.mark.parametrize(("settings", "samples"), SETTINGS, ids=str)
@pytest.mark.parametrize(
    ("place", "count", "steps"), [("host_model", 1301, 1), pytest.param("gpu", 151936, 12, marks=pytest.mark.gpu)]
)
def test_they_choose_as_the_operators_do(request, place, count, steps, settings, samples):
    """Rows with many ties, with nothing else, and with fewer tokens than top-k takes."""
    logits = (torch.randn(4, count + 1) * 2).bfloat16()[:, 1:]
    logits[1], logits[2], logits[3, 2:] = logits[1].round(), 0, -math.inf
    ours = reports(logits, settings, samples, request.getfixturevalue(place), True, steps)
    assert list(ours) == list(reports(logits, settings, samples, "cpu", False, steps))


def test_scores_that_are_no_distribution_are_reported(kernel_device):
    logits = torch.randn(4, 300)
    logits[0, 299], logits[1, 130], logits[2] = math.nan, math.inf, -math.inf
    ((tokens, _, is_broken),) = reports(logits, Settings(None, 0.5, None, 0.9), True, kernel_device, True, 1)
    assert is_broken == [1, 1, 1, 0] and all(0 <= token < 300 for token in tokens)
    ((tokens, _, is_broken),) = reports(logits, Settings(), False, kernel_device, True, 1)
    assert tokens == logits.argmax(1).tolist() and not any(is_broken)
