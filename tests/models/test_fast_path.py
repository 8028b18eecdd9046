"""`fq.generate`'s fused decoder. On a CPU it runs on the reference's steps, with no graph."""

import copy
import itertools

import pytest
import torch
from transformers import StoppingCriteria

import fusequant as fq
from fusequant.kernels.reference import steps as reference
from fusequant.models.generation import fast_path
from fusequant.models.generation.eligibility import Undescribable, describe
from fusequant.runtime.decoder import sessions
from tests.models.tiny import FAMILIES, IDS, WHOLE_RUNS, tiny_model
from tests.support import RECIPES, relative_error

MASK = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
GREEDY = {"do_sample": False, "pad_token_id": 0, "attention_mask": MASK}
SIZES = WHOLE_RUNS | {"num_experts_per_tok": 4, "num_key_value_heads": 2}  # every expert, so that no route can flip

SPARSE = {
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "num_hidden_layers": 3,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention", "sliding_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"heavily_compressed_attention": 10, "compressed_sparse_attention": 4},
        "partial_rotary_factor": 0.5,
        "index_n_heads": 32,
    },
}


def patched(device, family="deepseek_v3", recipe="fp8", **sizes):
    own = {"num_key_value_heads": 4} if family.startswith("deepseek") else {}
    model = tiny_model(family, **SIZES | own | SPARSE.get(family, {}) | sizes)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
        elif name.endswith(("sinks", "position_bias", "base")):
            parameter.data.normal_()
        elif name.endswith("fn"):
            parameter.data *= 3
        elif "self_attn" in name and ".o_" not in name and parameter.ndim == 2:
            parameter.data *= 4  # so that attention looks somewhere, and a wrong angle shows
    fq.patch(model.to(device), recipe)
    return model


@pytest.fixture
def generate(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(fast_path, "steps_for", lambda *_: reference)

    def call(model, ids=IDS, **options):
        options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
        return fast_path.generate(model, ids.to(device), options)

    return call


@torch.no_grad()
def teacher_forced(model, sequences, mask, count):
    """Each row without its padding, which some releases of transformers let into DeepSeek-V4's groups."""
    rows = (row[None, int((own == 0).sum()) :] for row, own in zip(sequences, mask, strict=True))
    return torch.cat([model(row).logits[:, -count - 1 : -1] for row in rows])


def both_logits(generate, model, rows, count, ids=IDS, mask=MASK):
    options, seen = {"max_new_tokens": count, "do_sample": True, "attention_mask": mask[rows]}, []
    sequences = generate(model, ids[rows], logits_processor=[lambda _, s: seen.append(s.clone()) or s], **options)
    return torch.stack(seen, 1), teacher_forced(model, sequences, mask[rows], count)


def assert_agrees(generate, model, rows, tolerance, count=64):
    assert relative_error(*both_logits(generate, model, rows, count)) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_agree_with_the_plain_model_over_64_steps(device, generate, family):
    """Without activation casts only roundings differ. Each cast turns one into a step of 2^-3."""
    sizes = (
        {"residual_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 6.0} if "granite" in family else {}
    )
    assert_agrees(generate, patched(device, family, "nvfp4", **sizes), [0, 1], 0.02)
    if device.type == "cuda":
        for rows in ([0], [0, 1, 1]):
            assert_agrees(generate, patched(device, family, **sizes), rows, 0.08)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek_v2", {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}),
        ("qwen3", {"head_dim": 64}),
    ],
)
def test_heads_of_real_widths(device, generate, family, sizes):
    assert_agrees(generate, patched(device, family, "nvfp4", **sizes), [0, 1], 0.02, 3)


@pytest.mark.parametrize(("family", "top_k"), [("deepseek_v32", 16), ("deepseek_v4", 4)])
def test_the_indexer_chooses_the_plain_model_s_keys(device, generate, family, top_k, monkeypatch):
    """BF16 swaps keys that nearly tie. So the reference runs in FP32, and the kernels in a model of one layer, where
    a swap spoils only its own step. The caches grow meanwhile."""
    monkeypatch.setattr(sessions, "_LEAST_SLOTS", 16)
    monkeypatch.setattr("fusequant.models.generation.sampling._MOST_RESERVED", 1)
    monkeypatch.setattr("fusequant.runtime.decoder.indexer._MOST_SCORES", 4000)
    if device.type == "cpu":
        monkeypatch.setattr("fusequant.models.generation.eligibility._check_untouched", lambda *_: None)
        model = patched(device, family, "nvfp4", index_topk=top_k).float()
    else:
        kinds = {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]} if "4" in family else {}
        model = patched(device, family, "nvfp4", index_topk=top_k, num_hidden_layers=1, **kinds)
    ids, mask = torch.randint(259, (2, 31)), (torch.arange(31) >= torch.tensor([[0], [22]])).long()
    actual, expected = both_logits(generate, model, [0, 1], 40, ids, mask)
    errors = (actual - expected).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.max() < 1e-4 if device.type == "cpu" else errors.quantile(0.7, 1).max() < 0.02


@pytest.mark.parametrize(
    "recipe", [*RECIPES, fq.Recipe("fp8", experts="mxfp4", skip=["kv_b_proj"], head=True)], ids=str
)
def test_every_recipe(device, generate, recipe):
    for rows in ([1], [0, 1, 0]):
        assert_agrees(generate, patched(device, recipe=recipe), rows, 0.3 if recipe == "nvfp4-a4" else 0.08, 6)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0}),
        ("deepseek_v3", {}),
        ("deepseek_v4", {}),
        ("glm4_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("granitemoe", {"num_local_experts": 16}),
    ],
)
def test_routes_are_the_stock_router_s(family, sizes):
    model = patched(
        "cpu", family, **{"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3} | sizes
    )
    block = getattr(model.model.layers[1], "mlp", None) or model.model.layers[1].block_sparse_moe
    weight, bias, routing, _ = describe(model).layers[1].feed_forward.router
    if bias is not None:
        bias.normal_(0, 0.05)
    x = torch.randn(40, 160).bfloat16()
    indices, weights = reference.route(x.float() @ weight.float().T, bias, routing, x.dtype)
    block.experts.register_forward_pre_hook(lambda _, inputs: stock.extend(inputs[1:]))
    stock = []
    block(x[None])
    spread = [torch.zeros(40, 16).scatter(1, i, w.float()) for i, w in ((indices, weights), stock)]
    assert torch.isclose(*spread, rtol=2**-7).all(1).float().mean() > 0.9  # BF16 logits can tie


def test_the_cache_is_never_expanded(device, generate, monkeypatch):
    model, rows, forward = patched(device), [], fq.nn.QuantLinear.forward
    generate(model, max_new_tokens=2, **GREEDY)
    expansion = model.model.layers[0].self_attn.kv_b_proj
    spy = lambda self, x: (rows.extend([len(x)] * (self is expansion)), forward(self, x))[1]  # noqa: E731
    monkeypatch.setattr(fq.nn.QuantLinear, "forward", spy)
    generate(model, max_new_tokens=9, **GREEDY)
    assert rows == [IDS.numel()]


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


class Counting(StoppingCriteria):
    calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7, "min_new_tokens": 4},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_tokens_are_chosen_stopped_and_streamed_as_transformers_does(device, generate, options):
    """The stock loop is given the fast path's own logits, so every token must be the same."""
    model, options = patched(device, "llama"), GREEDY | {"max_new_tokens": 12} | options

    def run(call, **more):
        torch.manual_seed(1)
        extras = {"streamer": Streamer(), "stopping_criteria": [Counting()]}
        out = call(model, **options | more, **extras, return_dict_in_generate=True, output_logits=True)
        return out, (out.sequences.tolist(), extras["streamer"], extras["stopping_criteria"][0].calls)

    stops = (
        run(generate)[0]
        .sequences[:, 12:]
        .gather(1, torch.tensor([[5], [7]] * 2, device=device)[: 2 * options.get("num_return_sequences", 1)])
    )
    out, ours = run(generate, eos_token_id=stops.flatten().tolist())
    recorded = itertools.chain(out.logits, itertools.repeat(out.logits[-1]))
    model.lm_head.register_forward_hook(lambda *_: next(recorded)[:, None])
    options["attention_mask"] = MASK.to(device)
    stock = lambda model, **options: model.generate(IDS.to(device), **options)  # noqa: E731
    assert ours == run(stock, eos_token_id=stops.flatten().tolist())[1]
    assert out.sequences.shape[1] < 24


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "qwen3"])
def test_the_returned_cache_serves_the_plain_model(device, generate, family):
    model = patched(device, family, "nvfp4")
    out = generate(model, IDS[:1], max_new_tokens=5, do_sample=False, return_dict_in_generate=True)
    with torch.no_grad():
        continued = model(out.sequences[:, -1:], past_key_values=out.past_key_values).logits
        assert relative_error(continued, model(out.sequences).logits[:, -1:]) < 0.02


def test_caches_grow_and_are_reused_and_follow_the_model(device, generate, monkeypatch):
    model, options = patched(device), GREEDY | {"max_new_tokens": 30}
    expected = generate(model, **options)
    monkeypatch.setattr(sessions, "_LEAST_SLOTS", 16)
    monkeypatch.setattr("fusequant.models.generation.sampling._MOST_RESERVED", 1)
    fast_path.release(model)
    assert torch.equal(generate(model, **options), expected)
    session = fast_path._sessions[model].by_batch[2]
    graph = session._graph
    with torch.inference_mode():
        generate(model, IDS[:, :7], max_new_tokens=3)
    assert torch.equal(generate(model, **options), expected) and session._graph is graph
    other = copy.deepcopy(model)
    for each in (model, other):
        each.model.norm.weight = torch.nn.Parameter(-each.model.norm.weight)
    assert torch.equal(changed := generate(model, **options), generate(other, **options))
    assert not torch.equal(changed, expected)


@pytest.mark.parametrize(
    ("reason", "family", "options"),
    [
        ("beam_search", "llama", {"num_beams": 2}),
        ("output_hidden_states", "llama", {"output_hidden_states": True}),
        ("position_ids", "llama", {"position_ids": torch.arange(12)[None]}),
        ("indexer", "deepseek_v32", {"return_dict_in_generate": True}),
    ],
)
def test_what_it_cannot_do_is_declined_with_a_reason(device, generate, reason, family, options):
    model = tiny_model(family).to(device)
    fq.patch(model)
    with pytest.raises(Undescribable, match=reason):
        generate(model, **options)


def test_hooks_and_right_padding_go_to_transformers(device, generate, caplog):
    model, options = (
        patched(device),
        {"max_new_tokens": 3, "do_sample": False, "attention_mask": MASK.flip(1).to(device)},
    )
    assert torch.equal(generate(model, **options), model.generate(IDS.to(device), **options))
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    with pytest.raises(Undescribable, match=r"layers\.1\.mlp has a hook"):
        generate(model)


@pytest.mark.gpu
def test_it_says_so_once_and_memory_stays_flat(caplog):
    model = patched("cuda")
    for _ in range(2):
        fq.generate(model, IDS, max_new_tokens=2, num_beams=3)
    assert caplog.text.count("without its fast path") == 1
    sizes = []
    for call in range(200):
        fq.generate(model, torch.ones(1 + call % 3, 1 + call * 7 % 80, dtype=torch.long), max_new_tokens=1 + call % 7)
        sizes.append(torch.cuda.memory_allocated())
    assert max(sizes[20:]) == min(sizes[20:]) and caplog.text.count("without its fast path") == 1
