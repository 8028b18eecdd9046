"""Decode attention's own source, on a GPU and on emulated instructions: its splits, and the fused steps."""

from unittest.mock import Mock

import pytest
import torch

from fusequant.kernels.cuda import attention_steps
from fusequant.kernels.cuda.jit import compiler
from fusequant.kernels.dispatch import BACKENDS
from fusequant.kernels.reference import steps as reference
from fusequant.kernels.steps import PAGE_SIZE, Head, NewTokens, Pages, Rotary
from fusequant.runtime.recipes import SCHEMES
from tests.kernels.host_model import warps
from tests.kernels.test_layer_kernels import ONE_PRODUCT, assert_rows_close
from tests.kernels.test_step_kernels import BF16, FP16, latent, packed, scattered_pages
from tests.support import moved, poisoned, relative_error


def on_gpu_only(*values):
    return pytest.param("gpu", *values, marks=pytest.mark.gpu)


def everywhere(*values, marks=pytest.mark.matrix):
    return pytest.param("host_model", *values, marks=marks), on_gpu_only(*values)


def step_of(rotary, heads, key_heads, lengths, dtype=BF16, window=None, input_scale=None):
    """The new tokens' slots hold NaN, as does all else that must not be read."""
    cache, pages = scattered_pages(lengths, key_heads, rotary.key.width * (2 - rotary.latent), dtype, window)
    pages = Pages(pages.block_table[:, : -(-max(lengths) // PAGE_SIZE)], pages.seq_lens)
    last = pages.seq_lens - 1
    slots = pages.block_table[range(len(last)), last // PAGE_SIZE] * PAGE_SIZE + last % PAGE_SIZE
    cache[slots] = torch.nan
    sizes = [heads * rotary.query.width] + [key_heads * rotary.key.width] * (2 - rotary.latent)
    projected = torch.randn(len(lengths), sum(sizes)).to(dtype).split(sizes, 1)
    norms = [(1 + torch.randn(head.normed) / 4).to(dtype) if head.normed else None for head in rotary[:2]]
    angles = torch.rand(12, rotary.rotated // 2) * 7
    where = torch.randint(12, (len(lengths),)).int(), torch.cat([angles.cos(), angles.sin()], 1), slots
    return NewTokens(projected, norms, 1e-6, input_scale, rotary, *where), cache, pages


def assert_attends(device, tokens, cache, *rest):
    """The result is judged over the kernel's own rows, so that a code which flips in a cast counts only once."""
    given, expected_cache = moved((tokens, cache, *rest), device), cache.clone()
    with poisoned():
        actual = attention_steps.rope_and_attend(*given).cpu()
    queries, written = reference.rope_and_store(*tokens, expected_cache), given[1].cpu()
    slots, weight = tokens.slot_mapping, rest[-1]
    assert relative_error(written[slots], expected_cache[slots]) < 1e-3
    cache[slots] = written[slots]
    assert torch.equal(written.view(torch.int16), cache.view(torch.int16))
    if weight is not None:
        queries = reference.absorb_queries(queries, weight, tokens.rotary.query.rotated_from)
    assert_rows_close(actual, reference.decode_attention(queries, cache, *rest).double(), 2 * ONE_PRODUCT)


def grouped(width, normed, rotated):
    return Rotary(Head(width, normed, 0), Head(width, normed, 0), rotated, "halves")


@pytest.mark.parametrize(
    ("place", "rotary", "heads", "key_heads", "dtype", "lengths", "window"),
    [
        *everywhere(grouped(128, 128, 128), 16, 2, BF16, [1, 65, 600], None),
        *everywhere(grouped(64, 0, 32), 11, 1, FP16, [64, 700], 130, marks=()),
        on_gpu_only(grouped(128, 128, 128), 32, 4, BF16, [1024, 513, 129, 2], None),
        on_gpu_only(grouped(128, 128, 128), 32, 4, BF16, list(range(1, 1000, 40)), None),
        on_gpu_only(grouped(128, 128, 128), 32, 4, BF16, [2500, *range(1, 140, 2)], None),
        on_gpu_only(grouped(256, 256, 64), 16, 1, BF16, [33, 1000], None),
    ],
)
def test_a_grouped_step_in_one_launch(request, place, rotary, heads, key_heads, dtype, lengths, window):
    step = step_of(rotary, heads, key_heads, lengths, dtype, window)
    assert_attends(request.getfixturevalue(place), *step, 0.15, rotary.key.width, window, None)


@pytest.mark.parametrize(
    ("place", "recipe", "heads", "dtype", "pairing", "lengths"),
    [
        *everywhere("fp8", 2, BF16, "pairs", [545], marks=()),
        *everywhere("nvfp4-a4", 2, FP16, "pairs_to_halves", [1, 64]),
        *(on_gpu_only(recipe, 2, BF16, "pairs", [1024, 161]) for recipe in (*SCHEMES, None)),
        on_gpu_only("nvfp4", 16, BF16, "pairs", [225, 33]),
        on_gpu_only("fp8", 16, BF16, "pairs", [1, 256]),
    ],
)
def test_a_latent_step_in_one_launch(request, place, recipe, heads, dtype, pairing, lengths):
    step = step_of(latent(128, 512, 64, pairing, recipe and SCHEMES[recipe].activations), heads, 1, lengths, dtype)
    weight = packed(recipe, heads * 256, 512)
    assert_attends(request.getfixturevalue(place), *step, 0.07, 128, None, weight)


@pytest.mark.parametrize(
    ("place", "recipe", "heads", "own", "rank", "rotated", "pairing", "lengths"),
    [
        *everywhere("nvfp4-a4", 3, 16, 48, 8, "pairs_to_halves", list(range(40, 75))),
        *everywhere("fp8", 18, 16, 512, 64, "pairs", [1, 32, 300]),
        on_gpu_only("fp8", 16, 128, 512, 64, "pairs", [1024, *range(1, 300, 48)]),
        *(on_gpu_only(recipe, 2, 128, 512, 64, "pairs", [1025]) for recipe in SCHEMES),
        on_gpu_only("fp8", 20, 192, 512, 64, "halves", list(range(1, 200, 5))),
    ],
)
def test_other_latent_steps(request, place, recipe, heads, own, rank, rotated, pairing, lengths):
    step = step_of(latent(own, rank, rotated, pairing, SCHEMES[recipe].activations), heads, 1, lengths)
    assert_attends(request.getfixturevalue(place), *step, 0.07, own, None, packed(recipe, heads * 2 * own, rank))


@pytest.mark.parametrize(("heads", "keys", "launches"), [(16, 200, 1), (16, 1025, 4), (128, 200, 3), (256, 200, 4)])
def test_only_few_heads_and_keys_take_one_launch(host_model, monkeypatch, heads, keys, launches):
    step, weight = (
        step_of(latent(128, 512, 64, "pairs", None), heads, 1, [keys]),
        torch.empty(heads * 256, 512, dtype=BF16),
    )
    monkeypatch.setattr(attention_steps, "launch", launch := Mock())
    monkeypatch.setattr(attention_steps, "prepare", Mock())
    BACKENDS["hopper"].rope_and_attend(*step, 0.07, 128, None, weight)
    assert launch.call_count == launches


@pytest.mark.parametrize(
    ("place", "heads", "key_heads", "lengths", "window"),
    [
        *everywhere(20, 1, [700, 31], None),
        *everywhere(6, 2, [900, 64], 700),
        *everywhere(2, 2, [70] * 7, None, marks=()),
        on_gpu_only(16, 1, [90] * 140, None),
        on_gpu_only(16, 1, [131072], None),
        on_gpu_only(32, 4, [70000], None),
    ],
)
def test_splits_of_several_tiles(request, monkeypatch, place, heads, key_heads, lengths, window):
    device, is_latent = request.getfixturevalue(place), key_heads == 1
    if place == "host_model":
        monkeypatch.setattr(compiler, "_kernels", warps.Kernels())
        monkeypatch.setattr("fusequant.kernels.settings._multiprocessors", lambda index: 6)
    queries = torch.randn(len(lengths), heads, 576 if is_latent else 128).to(BF16)
    cached = scattered_pages(lengths, key_heads, 576 if is_latent else 256, BF16, window)
    arguments = (
        queries,
        *cached,
        0.15,
        32 if is_latent else 128,
        window,
        packed(None, heads * 64, 512) if is_latent else None,
    )
    with poisoned():
        actual = attention_steps.decode_attention(*moved(arguments, device))
    assert_rows_close(actual.cpu(), reference.decode_attention(*arguments).double(), 2 * ONE_PRODUCT)
