"""The order in which Hopper's prefill attention deals its tiles. test_step_kernels.py has its masks and widths."""

import pytest
import torch

from fusequant.kernels.cuda import attention_steps
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.steps import Span, Varlen
from tests.kernels.test_layer_kernels import ONE_PRODUCT, assert_rows_close
from tests.support import poisoned


@pytest.mark.gpu
@pytest.mark.parametrize("multiprocessors", [1, 7, 132])
@pytest.mark.parametrize(
    ("lengths", "heads", "key_heads"),
    [((640,), 4, 2), ((513,), 20, 20), ((1, 700, 128, 257), 12, 6), ((90, 5, 128), 11, 11)],
    ids=str,
)
def test_every_tile_is_dealt(gpu, monkeypatch, lengths, heads, key_heads, multiprocessors):
    """Singly and in pairs, with odd counts of tiles, requests of unlike lengths, and a last section cut short."""
    monkeypatch.setattr("fusequant.kernels.settings.usable_multiprocessors", lambda device: multiprocessors)
    spans = tuple(Span(sum(lengths[:i]), count, sum(lengths[:i]), count, 0) for i, count in enumerate(lengths))
    shapes = (heads, 192), (key_heads, 128), (1, 64), (key_heads, 128)
    tensors = [torch.randn(sum(lengths), *shape).to(gpu, torch.bfloat16) for shape in shapes]
    arguments = *tensors, Varlen(spans, torch.tensor(spans).to(gpu, torch.int32)), 0.2
    with poisoned():
        actual, log_sums = attention_steps.prefill_attention(*arguments)
    expected, expected_log_sums = reference.prefill_attention(*arguments)
    assert_rows_close(actual.flatten(1).cpu(), expected.flatten(1).double().cpu(), 2 * ONE_PRODUCT)
    torch.testing.assert_close(log_sums, expected_log_sums, rtol=0, atol=1e-3)
