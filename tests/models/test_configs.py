"""A config gives the model that it describes, or an error that names the field."""

import functools
import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import fusequant as fq
from tests.models.published import edit_config, read_tensors, write_tensors
from tests.models.tiny import FAMILIES, IDS, logits, tiny_model
from tests.support import relative_error, run
from tests.test_plan import NVIDIA_S_V4, RELEASES, plan

SMALL = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "initializer_range": 0.1}
EXACT = {"dtype": torch.float32, "experts_implementation": "eager"}  # the default takes no odd widths
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
ODD_VALUES = [None, True, False, -1, 0, 1, 2, 3, 5, 64, 0.5, math.nan, math.inf, "auto", "bf16", [], {}, [0]]
ROPES = [
    {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4},
    {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    {"rope_type": "linear", "factor": 0, "rope_theta": 1e4},
    {"rope_type": "linear", "rope_theta": 1e4},
    {"rope_type": "spiral", "rope_theta": 1e4},
    {"rope_type": "default", "rope_theta": math.nan},
    {"rope_type": "default", "rope_theta": "high"},
]
# Keys that the releases have, and that transformers doesn't write.
RELEASE_KEYS = {
    "scoring_func": ["softmax", "sigmoid", "tanh"],
    "topk_method": ["greedy", "group_limited_greedy", "noaux_tc"],
    "norm_topk_prob": [True, False],
    "moe_layer_freq": [1, 2],
    "num_labels": [3, 10**9],
}


def small(family, **changes):
    sizes = {
        key: value for key, value in SMALL.items() if "moe_" not in key or "deepseek" in family or "_moe" in family
    }
    grouped = GROUPS if family in ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe") else {}
    torch.manual_seed(0)
    model = tiny_model(family, **sizes | grouped | changes)
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate.weight", "router.weight", "e_score_correction_bias")):
            tensor.normal_(0, 0.3)
    return model


def routed_as_released(config, gate, _, output):
    """DeepSeek's published routing, a token at a time."""
    all_logits, _, _ = output
    scoring = getattr(config, "scoring_func", "softmax" if config.model_type == "deepseek_v2" else "sigmoid")
    bias, weights, chosen = getattr(gate, "e_score_correction_bias", None), [], []
    for scores in all_logits.softmax(-1) if scoring == "softmax" else all_logits.sigmoid():
        merit = (scores if bias is None else scores + bias).tolist()
        experts = list(range(len(merit)))
        if getattr(config, "topk_method", None) != "greedy":
            size = len(merit) // config.n_group
            groups = [experts[first : first + size] for first in range(0, len(merit), size)]
            groups.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-1 if bias is None else -2 :]))
            experts = [expert for group in groups[: config.topk_group] for expert in group]
        chosen.append(sorted(experts, key=lambda expert: -merit[expert])[: config.num_experts_per_tok])
        own = scores[chosen[-1]]
        weights.append((own / own.sum() if config.norm_topk_prob else own) * config.routed_scaling_factor)
    return all_logits, torch.stack(weights), torch.tensor(chosen)


def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, **EXACT)
    for module in model.modules():
        if type(module).__name__.endswith("TopkRouter"):
            module.register_forward_hook(functools.partial(routed_as_released, model.config))
    return model


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    @functools.cache
    def saved(family):
        small(family).save_pretrained(folder := tmp_path_factory.mktemp(family))
        return folder, json.loads((folder / "config.json").read_text())

    return saved


def changes_of(config):
    for field in sorted({*config, *RELEASE_KEYS}):
        own = [*ROPES, None, 1, "auto"] if field == "rope_parameters" else RELEASE_KEYS.get(field, ODD_VALUES)
        yield from ((field, value) for value in own)


def assert_named_or_followed(folder, config, field, value):
    (folder / "config.json").write_text(json.dumps(config | {field: value}))
    try:
        model = fq.load(folder, **EXACT)
    except fq.FuseQuantError as error:
        assert field.replace("model_type", "model type") in str(error)
        return
    assert logits(model).isfinite().all()
    assert torch.allclose(logits(model), logits(reference(folder)), atol=1e-4)


@settings(max_examples=120)
@given(st.sampled_from(FAMILIES), st.randoms(use_true_random=False))
def test_one_changed_field_is_named_or_followed(valid, family, random):
    folder, config = valid(family)
    assert_named_or_followed(folder, config, *random.choice(list(changes_of(config))))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v2", {"scoring_func": "sigmoid", "topk_method": "group_limited_greedy"}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v32", {"scoring_func": "softmax", "norm_topk_prob": False}),
        ("glm4_moe", {"scoring_func": "softmax"}),
    ],
    ids=str,
)
def test_routing_that_transformers_ignores_is_followed(family, changes, tmp_path):
    small(family, **changes).save_pretrained(tmp_path / "a")
    expected, stock = logits(reference(tmp_path / "a")), AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    assert relative_error(logits(stock), expected) > 0.02
    assert relative_error(logits(fq.load(tmp_path / "a", dtype=torch.float32)), expected) < 1e-5
    fq.patch(stock, "fp8")
    fq.save(stock, tmp_path / "b")
    for model in (fq.load(tmp_path / "a", "fp8"), fq.load(tmp_path / "b")):
        assert torch.equal(logits(model), logits(stock))


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("llama", "dtype", "bf16"),
        ("llama", "dtype", "auto"),
        ("llama", "torch_dtype", "int8"),
        ("llama", "num_labels", 10**9),
        ("llama", "rms_norm_eps", math.nan),
        ("llama", "num_hidden_layers", 1),
        ("llama", "id2label", {"a": "b"}),
        ("granitemoe", "logits_scaling", {"__float__": "Infinity"}),
        ("granitemoe", "num_local_experts", 0),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v3", "n_routed_experts", 0),
        ("deepseek_v3", "n_group", 3),
        ("deepseek_v3", "topk_group", 5),
        ("deepseek_v3", "num_experts_per_tok", 5),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v32", "rope_interleave", False),
        ("deepseek_v4", "norm_topk_prob", False),
    ],
    ids=str,
)
def test_every_way_in_refuses_by_name(valid, capsys, tmp_path, family, field, value):
    folder, config = valid(family)
    (folder / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(fq.FuseQuantError, match=field):
        fq.load(folder, "fp8")
    commands = [("quantize", str(folder), str(tmp_path / "out")), ("plan", str(folder), "--memory", "1GB")]
    for command in commands[: 1 if field == "num_hidden_layers" else 2]:  # a plan reads no weights
        code, _, notes = run(capsys, *command)
        assert code == 1 and field in notes and not (tmp_path / "out").exists()


def test_boolean_ids_are_refused():
    fq.patch(model := small("llama"))
    with pytest.raises(fq.FuseQuantError, match="input_ids must be an integer tensor"):
        fq.generate(model, IDS > 9, max_new_tokens=1)


def test_a_live_config_is_checked_too():
    with pytest.raises(fq.FuseQuantError, match="norm_topk_prob"):
        fq.patch(small("deepseek_v2", norm_topk_prob=True, routed_scaling_factor=16.0))


def test_nvidia_s_v4_flash_is_planned_with_nvfp4_experts(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RELEASES["V4-Flash"] | {"quantization_config": NVIDIA_S_V4}))
    assert plan(capsys, tmp_path, memory="1000GB")["weight_bytes"] == pytest.approx(165e9, rel=0.01)


def test_only_the_caller_may_drop_layers(tmp_path):
    small("deepseek_v3", num_hidden_layers=3).save_pretrained(tmp_path)
    assert len(fq.load(tmp_path, "fp8", num_hidden_layers=2).model.layers) == 2
    write_tensors(tmp_path, read_tensors(tmp_path) | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)})
    with pytest.raises(fq.FuseQuantError, match="num_hidden_layers 3"):  # the last is now a prediction layer
        fq.load(tmp_path)


CORNERS = [
    ("deepseek_v2", {"n_shared_experts": 0}),
    ("deepseek_v2", {"first_k_dense_replace": 0, "mlp_bias": True, "attention_bias": True, "n_group": None}),
    ("deepseek_v3", {"first_k_dense_replace": 9, "n_routed_experts": 0, "q_lora_rank": None, "hidden_act": "gelu"}),
    ("deepseek_v3", {"hidden_size": 33, "moe_intermediate_size": 7, "v_head_dim": 5}),
    ("deepseek_v3", {"tie_word_embeddings": True, "rope_interleave": False, "num_experts_per_tok": 1}),
    ("deepseek_v4", {"layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2, "o_groups": 1}),
    ("glm4_moe", {"n_shared_experts": 0, "use_qk_norm": True, "num_key_value_heads": 1}),
    ("granitemoe", {"num_local_experts": 1, "num_experts_per_tok": 1, "tie_word_embeddings": False}),
    ("llama", {"kv_lora_rank": 0, "n_routed_experts": -1, "index_head_dim": 1, "first_k_dense_replace": None}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ("qwen3_moe", {"num_experts": 0}),
    ("qwen3_moe", {"mlp_only_layers": [0], "moe_intermediate_size": 9}),
]


@pytest.mark.parametrize(("family", "changes"), CORNERS, ids=str)
def test_legal_corners_open_run_and_save(capsys, tmp_path, family, changes):
    small(family, **changes).save_pretrained(tmp_path / "a")
    assert torch.allclose(logits(fq.load(tmp_path / "a", **EXACT)), logits(reference(tmp_path / "a")), atol=1e-4)
    fq.save(model := fq.load(tmp_path / "a", fq.Recipe("fp8", experts="nvfp4")), tmp_path / "b")
    assert run(capsys, "quantize", str(tmp_path / "a"), str(tmp_path / "c"), "--experts", "nvfp4")[0] == 0
    assert run(capsys, "plan", str(tmp_path / "a"), "--memory", "1GB")[0] == 0
    for name in "bc":
        assert torch.equal(logits(fq.load(tmp_path / name)), logits(model))


def test_empty_shared_experts_need_no_tensors(tmp_path):
    small("deepseek_v3", n_shared_experts=0).save_pretrained(tmp_path)
    expected = logits(fq.load(tmp_path, "fp8"))
    write_tensors(tmp_path, {name: value for name, value in read_tensors(tmp_path).items() if value.numel()})
    assert torch.equal(logits(fq.load(tmp_path, "fp8")), expected)


def test_corners_of_sharded_folders(tmp_path):
    """Shards in a subfolder, behind a link, empty, and in other dtypes; and tensors that are in two of them."""
    small("qwen3_moe").save_pretrained(folder := tmp_path / "a")
    expected, tensors, norm = logits(fq.load(folder, "fp8")), read_tensors(folder), "model.norm.weight"
    (folder / "model.safetensors").rename(tmp_path / "blob")
    (folder / "a.safetensors").symlink_to(tmp_path / "blob")
    copies = {name: value for name, value in tensors.items() if "experts.0." in name}
    shards = {
        "b": copies,
        "c": {"step": torch.ones(2, dtype=torch.uint16)},
        "d": {},
        "e": {norm: tensors[norm].float()},
    }
    for name, held in shards.items():
        (folder / name).mkdir()
        write_tensors(folder / name, held)
    files = dict.fromkeys(tensors, "a.safetensors") | {name: f"{name}/model.safetensors" for name in shards}

    def index(home):
        content = {"metadata": {}, "weight_map": files | {norm: home}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(content))

    index("e/model.safetensors")
    assert torch.equal(logits(fq.load(folder, "fp8")), expected)
    index("a.safetensors")  # transformers would take the other
    with pytest.raises(fq.FuseQuantError, match=f"{norm} is in both"):
        fq.load(folder, "fp8")


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("name", ["norm.weight", "embed_tokens.weight", "layers.1.mlp.gate.weight"])
def test_a_weight_that_is_not_finite_is_named_on_every_path(capsys, tmp_path, name, value):
    model, later = small("deepseek_v3"), small("deepseek_v3")
    fq.patch(later)
    for each in (model, later):
        each.model.get_parameter(name).data.view(-1)[-1] = value
    model.save_pretrained(tmp_path / "a")
    loads = (functools.partial(fq.load, tmp_path / "a", recipe) for recipe in (None, "fp8"))
    for call in (*loads, lambda: fq.patch(model), lambda: fq.save(later, tmp_path / "b")):
        with pytest.raises(fq.FuseQuantError, match=f"{name} holds NaN or infinity"):
            call()
    code, _, notes = run(capsys, "quantize", str(tmp_path / "a"), str(tmp_path / "b"))
    assert code == 1 and name in notes and not (tmp_path / "b").exists()


def test_so_is_one_that_overflows_or_names_no_expert(tmp_path):
    model = small("deepseek_v4")
    model.model.embed_tokens.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path)
    with pytest.raises(fq.FuseQuantError, match=r"too large for torch\.float16"):
        fq.load(tmp_path, dtype=torch.float16)
    model.model.layers[0].mlp.gate.tid2eid[7] = 4
    model.save_pretrained(tmp_path)
    with pytest.raises(fq.FuseQuantError, match="tid2eid names experts"):
        fq.load(tmp_path)


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_type": "yarn", "factor": 4.0}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"rope_type": "dynamic", "factor": 2.0}, 128),
        ({"rope_type": "default"}, 64),
    ],
    ids=str,
)
def test_the_window_counts_the_rope_s_stretch(rope, length):
    model = small("llama", max_position_embeddings=64, rope_parameters=rope | {"rope_theta": 1e4})
    with pytest.raises(fq.FuseQuantError, match=f"window is {length}"):
        fq.calibrate(model, "fp8", torch.zeros(length + 1, dtype=torch.long))


@pytest.mark.parametrize("kind", ["indexed_attention", "deepseek_sparse_attention"])
def test_v32_opens_whichever_release_named_its_layers(tmp_path, kind):
    small("deepseek_v32").save_pretrained(tmp_path / "a")
    edit_config(tmp_path / "a", layer_types=[kind] * 2)
    fq.save(fq.load(tmp_path / "a", "fp8"), tmp_path / "b")
    assert "layer_types" not in json.loads((tmp_path / "b" / "config.json").read_text())


@torch.no_grad()
def test_padding_does_not_change_v4_s_results():
    rates = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}
    fq.patch(model := small("deepseek_v4", compress_rates=rates, index_n_heads=16).float(), fq.Recipe(weight_only=True))
    mask = torch.ones_like(IDS)
    mask[1, :3] = 0
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    together = torch.stack(model.generate(IDS, attention_mask=mask, pad_token_id=0, **options).logits)
    whole = model(IDS, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), use_cache=False).logits
    for row, ids in enumerate((IDS[:1], IDS[1:, 3:])):
        assert relative_error(together[:, row], torch.cat(model.generate(ids, **options).logits)) < 1e-4
        assert relative_error(whole[row, -ids.shape[1] :], model(ids).logits[0]) < 1e-4
