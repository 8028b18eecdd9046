"""The decoder's arithmetic against the modules', layer by layer, with sparse routing."""

import pytest
import torch

import fusequant as fq
from fusequant.kernels.dispatch import CPU
from fusequant.runtime.decoder.kv_cache import BlockTables
from tests.models.generation.support import assert_same, in_pieces, layer_errors, on_modules, patched, tokens
from tests.models.tiny import FAMILIES
from tests.support import RECIPES

pytestmark = pytest.mark.usefixtures("small_limits")
# A prefill in two chunks, steps over the end of a page, drafted tokens, and a second turn.
PIECES = 61, 1, 1, 1, 1, 1, 5, 66, 1


def assert_exact(model):
    ids = tokens(model.device, 2, sum(PIECES) + 1)
    expected = on_modules(model.base_model, ids, output_hidden_states=True).hidden_states
    for ours, theirs in zip(in_pieces(model, ids, PIECES), expected, strict=True):
        assert_same(ours, theirs)


def assert_layers_agree(model, tolerance, batch=2):
    """Nine tokens in ten, of the prefills and of the steps alike. The others may have met a tie."""
    errors = layer_errors(model, tokens(model.device, batch, 100), [70] + [1] * 29).cpu()
    for part in errors.split([70, 30], 2):
        assert part.flatten(1).quantile(0.9, 1).max() < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_is_the_modules_in_fp32(device, family):
    """On a GPU these are the reference's steps and layers, replayed from graphs."""
    assert_exact(patched(device, family))


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "qwen3_moe"])
def test_every_layer_is_the_modules_on_the_reference_s_steps(family):
    with fq.set_backend("reference"):
        assert_exact(patched("cpu", family))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v2", {"scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 1.0}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
    ],
)
def test_routers_that_follow_the_config(device, family, settings):
    assert_layers_agree(patched(device, family, dtype=torch.bfloat16, **settings), 0.02)


@pytest.mark.parametrize("recipe", [*RECIPES, fq.Recipe("fp8", experts="mxfp4", skip=["kv_b_proj"])], ids=str)
def test_every_recipe_casts_where_the_modules_do(recipe):
    assert_layers_agree(patched("cpu", recipe=recipe), 1e-4, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_is_the_modules_on_the_kernels(family):
    assert_layers_agree(patched("cuda", family, "nvfp4", torch.bfloat16, index_topk=128), 0.02)
    for batch in (1, 3):
        assert_layers_agree(patched("cuda", family, "fp8", torch.bfloat16, index_topk=128), 0.08, batch)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_the_indexers_choose_the_modules_keys_on_the_kernels(family):
    """BF16 swaps keys that nearly tie."""
    errors = layer_errors(patched("cuda", family, "nvfp4", torch.bfloat16), tokens("cuda", 2, 100), [70] + [1] * 29)
    assert max(part.flatten(1).quantile(0.7, 1).max() for part in errors.split([70, 30], 2)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "recipe", "sizes"),
    [
        ("deepseek_v2", "nvfp4", {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}),
        ("qwen3", "nvfp4", {"head_dim": 64}),
        ("qwen3", "nvfp4", {"head_dim": 256}),
        ("qwen3", "nvfp4", {"head_dim": 20}),
        ("deepseek_v3", "nvfp4", {"qk_rope_head_dim": 12}),
    ],
    ids=str,
)
def test_heads_of_other_widths(family, recipe, sizes):
    assert_layers_agree(patched("cuda", family, recipe, torch.bfloat16, **sizes), 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 9])
def test_latents_of_deepseek_s_width(batch):
    """A few tokens' attention is then one launch."""
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
    assert_layers_agree(patched("cuda", "deepseek_v3", "nvfp4", torch.bfloat16, **sizes), 0.02, batch)


def test_in_bf16(device):
    assert_layers_agree(patched(device, dtype=torch.bfloat16), 0.02)


ROPES = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "yarn": {"factor": 3.0, "original_max_position_embeddings": 32},
    "longrope": {"short_factor": [1.0] * 20, "long_factor": [3.0] * 20, "original_max_position_embeddings": 64},
    "llama3": {"factor": 3.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "proportional": {"partial_rotary_factor": 0.5},
}


@pytest.mark.parametrize("kind", ROPES)
def test_every_rope_type(device, kind):
    """Both get the same pieces, since two of the types depend on how far a call reaches."""
    model = patched(device, "llama", rope_parameters={"rope_type": kind, "rope_theta": 1e3} | ROPES[kind])
    ids = tokens(device, 2, sum(PIECES) + 1)
    expected = on_modules(in_pieces, model, ids, PIECES)[-1]
    for _ in range(2):  # the first call's length must not reach the second
        assert_same(in_pieces(model, ids, PIECES)[-1], expected)


def route_without_bias(monkeypatch, route=CPU.route):
    monkeypatch.setattr(CPU, "route", lambda logits, _, *rest: route(logits, None, *rest))


def rotate_single_steps_one_too_little(monkeypatch, rope=CPU.rope_and_store):
    monkeypatch.setattr(CPU, "rope_and_store", lambda *a: rope(*a[:5], a[5] - int(len(a[5]) == 2), *a[6:]))


def give_two_sequences_one_page(monkeypatch, make_room=BlockTables.make_room):
    def faulty(self, counts):
        make_room(self, counts)
        self.tables[None][1:, 1:2] = self.tables[None][0, 1:2]

    monkeypatch.setattr(BlockTables, "make_room", faulty)


@pytest.mark.parametrize("plant", [route_without_bias, rotate_single_steps_one_too_little, give_two_sequences_one_page])
def test_a_planted_fault_is_caught(plant, monkeypatch):
    models = patched(), patched(dtype=torch.bfloat16)
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        assert_exact(models[0])
    with pytest.raises(AssertionError):
        assert_layers_agree(models[1], 0.02)


def test_a_step_never_expands_the_cache_and_a_prefill_only_a_segment(monkeypatch):
    model, rows, forward = patched(), [], fq.nn.QuantLinear.forward
    expansion = model.model.layers[0].self_attn.kv_b_proj
    spy = lambda self, x: (rows.extend([len(x)] * (self is expansion)), forward(self, x))[1]  # noqa: E731
    monkeypatch.setattr(fq.nn.QuantLinear, "forward", spy)
    in_pieces(model, tokens("cpu", 1, 133), [130, 1, 1])
    assert rows == [50, 50, 50, 50, 30]
