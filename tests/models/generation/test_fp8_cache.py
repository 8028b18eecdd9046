"""The FP8 cache and DeepSeek's indexer, against modules that round the same values in code of the tests' own."""

import copy
import itertools
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

import fusequant as fq
from fusequant.kernels import forcing
from fusequant.kernels.steps import PAGE_SIZE
from fusequant.models.attention_options import options_of
from fusequant.models.generation import engine
from fusequant.models.placement.forecast import forecast
from tests.models.generation.support import assert_same, in_pieces, on_modules, patched, token_errors, tokens
from tests.models.tiny import WHOLE_RUNS, byte_tokenizer, tiny_model
from tests.support import run

pytestmark = pytest.mark.usefixtures("small_limits")
PIECES = 61, 1, 1, 1, 1, 5, 40
FP8 = fq.Recipe("nvfp4", kv_cache="fp8")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def through_fp8(values, scale=None):
    scale = scale or values.abs().amax(-1, keepdim=True) / 448
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def with_powers_of_two(values, largest):
    scale = (values.abs().amax(-1, keepdim=True).clamp(min=1e-4) / largest).log2().ceil().exp2()
    if largest == 448:
        return (values / scale).to(torch.float8_e4m3fn).float() * scale
    return E2M1[((values / scale).abs()[..., None] - E2M1).abs().argmin(-1)] * values.sign() * scale


def rounding_cache(monkeypatch, round_both):
    update = DynamicCache.update
    monkeypatch.setattr(
        DynamicCache, "update", lambda self, k, v, layer, *a, **named: update(self, *round_both(k, v, layer), layer)
    )


def assert_nearer(model, ids, expected, other):
    """A code that flips to its neighbour moves a token a little, and a choice that flips moves it a lot."""
    ours = in_pieces(model, ids, PIECES)[-1]
    assert token_errors(ours, expected).quantile(0.8) < token_errors(ours, other).quantile(0.8) / 10


def last_state(model, ids):
    return on_modules(model.base_model, ids, use_cache=True).last_hidden_state


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "deepseek_v3"])
def test_attention_reads_keys_and_values_that_went_through_fp8(family, monkeypatch):
    model, ids = patched("cpu", family, FP8), tokens("cpu", 2, 112)
    unrounded, is_latent = last_state(model, ids), family == "deepseek_v3"
    rounding_cache(monkeypatch, lambda k, v, _: (through_fp8(k), v if is_latent else through_fp8(v)))
    assert_nearer(model, ids, last_state(model, ids), unrounded)


def test_v4_keeps_all_but_the_rotated_values_in_fp8():
    plain, ids = patched("cpu", "deepseek_v4"), tokens("cpu", 1, 70)
    torch.manual_seed(0)
    pools = []
    for model in (plain, patched("cpu", "deepseek_v4", FP8)):
        pools.append(model(ids).past_key_values.paged.tables.pool)
    for index, slots in ((0, slice(64, 134)), (2, [7, 8, 9, 10, 11, 12, 14])):  # the window, and the entries
        values, rows = (pool.layers[0][index][slots, 0] for pool in pools)
        decoded = rows[:, 64:80].view(torch.float8_e4m3fn).float() * 2.0 ** (rows[:, 80:81].float() - 127)
        assert torch.equal(decoded, with_powers_of_two(values[:, :16], 448))
        assert torch.equal(rows[:, :64].contiguous().view(torch.float32), values[:, 16:])


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "fp8-channel"])
def test_a_latent_that_the_recipe_rounds_to_fp8_loses_nothing_more(recipe):
    ids, states = tokens("cpu", 2, 112), []
    for kv_cache in (None, "fp8"):
        torch.manual_seed(0)
        states.append(in_pieces(patched(recipe=fq.Recipe(recipe, kv_cache=kv_cache)), ids, PIECES)[-1])
    assert token_errors(*states).quantile(0.8) < 1e-4


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4", "glm_moe_dsa"])
@pytest.mark.parametrize("recipe", ["nvfp4", fq.Recipe("nvfp4", kv_cache="fp8", indexer="deepseek")], ids=["", "fp8"])
def test_padding_chunks_and_a_kept_cache_change_nothing(family, recipe):
    """Every prompt is longer than the window, the top-k and the compression ratios."""
    model, ids, mask = patched("cpu", family, recipe), tokens("cpu", 3, 100), torch.ones(3, 100, dtype=torch.long)
    mask[1, :13], mask[2, :38] = 0, 0
    cache, pieces, positions = None, [], (mask.cumsum(1) - 1).clamp(min=0)
    for part in map(slice, (0, 70, 71, 74), (70, 71, 74, 100)):
        given = {"attention_mask": mask[:, : part.stop], "position_ids": positions[:, part], "past_key_values": cache}
        out = model.base_model(ids[:, part], **given)
        cache, pieces = out.past_key_values, [*pieces, out.last_hidden_state]
    for ours, own_ids, is_token in zip(torch.cat(pieces, 1), ids, mask.bool(), strict=True):
        if recipe == "nvfp4":
            assert_same(ours[None, is_token], last_state(model, own_ids[None, is_token]))
        else:
            alone = model.base_model(own_ids[None, is_token]).last_hidden_state
            assert token_errors(ours[None, is_token], alone).quantile(0.8) < 2e-3


class ReleasedScores(TorchFunctionMode):
    """Rotates and casts both sides of the indexer's product, which alone has as many heads as it."""

    def __init__(self, width, largest):
        super().__init__()
        self.hadamard, self.largest = torch.ones(1, 1), largest
        while len(self.hadamard) < width:
            self.hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), self.hadamard) / 2**0.5

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.matmul and args[0].shape[-2:] == (32, len(self.hadamard)) and args[1].shape[1] == 1:
            queries, keys = (with_powers_of_two(rows @ self.hadamard, self.largest) for rows in (args[0], args[1].mT))
            return queries @ keys.mT
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("family", "width", "largest"), [("deepseek_v32", 16, 448), ("deepseek_v4", 32, 6)])
def test_the_indexer_rounds_as_deepseek_s_code_does(family, width, largest):
    model, ids = patched("cpu", family, fq.Recipe("nvfp4", indexer="deepseek")), tokens("cpu", 2, 112)
    unrounded = last_state(model, ids)
    with ReleasedScores(width, largest):
        expected = last_state(model, ids)
    assert_nearer(model, ids, expected, unrounded)


REAL_WIDTHS = {
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "deepseek_v32": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
    "deepseek_v4": {"head_dim": 512, "index_head_dim": 128, "sliding_window": 128},
    "qwen3": {"head_dim": 64, "kv_lora_rank": None},
}


@pytest.mark.parametrize("family", REAL_WIDTHS)
@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", pytest.param("nvfp4", marks=pytest.mark.matrix)])
def test_the_cache_takes_at_most_three_fifths_and_plan_counts_it(family, recipe, tmp_path):
    """`plan` also counts a spare page, and those of a window while it moves on."""
    stock, length, kept = tiny_model(family, **WHOLE_RUNS | REAL_WIDTHS[family]), 1 << 17, []
    stock.config.save_pretrained(tmp_path)
    for chosen in (fq.Recipe(recipe), fq.Recipe(recipe, kv_cache="fp8")):
        fq.patch(model := copy.deepcopy(stock), chosen)
        pool = engine.runner_for(model.base_model).pool
        rows = zip(itertools.chain(*pool.specs), itertools.chain(*pool.layers), strict=True)
        sizes = [(cache[0].nbytes, spec.window or length // PAGE_SIZE * spec.page_rows, spec) for spec, cache in rows]
        kept.append(sum(size * count for size, count, _ in sizes))
        spare = sum(size * (5 * PAGE_SIZE if spec.window else spec.page_rows) for size, _, spec in sizes)
        (load,) = forecast(str(tmp_path), chosen, 1, 1 << 40, tokens=length).layout.loads
        assert kept[-1] <= load.cache <= kept[-1] + spare
    assert kept[1] <= 0.6 * kept[0]


def with_scales(folder, family, names):
    tiny_model(family, **WHOLE_RUNS).float().save_pretrained(folder)
    scales = {f"model.layers.{layer}.self_attn.{name}": torch.tensor(value) for (layer, name), value in names.items()}
    save_file(load_file(folder / "model.safetensors") | scales, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("family", "key", "value"), [("qwen3", "k_scale", "v_scale"), ("deepseek_v3", "kv_b_proj.k_scale", "")]
)
def test_a_checkpoint_s_scales_are_used_and_saved(family, key, value, tmp_path, monkeypatch):
    """They are small enough that some values saturate."""
    names = {(0, key): 0.003, (1, key): 0.004} | ({(0, value): 0.0005, (1, value): 0.0007} if value else {})
    model, ids = fq.load(with_scales(tmp_path / "source", family, names), FP8), tokens("cpu", 2, 112)
    fq.save(model, tmp_path / "saved")
    again = fq.load(tmp_path / "saved")
    assert torch.equal(again(ids).logits, model(ids).logits) and "with an FP8 cache" in str(fq.report(again))
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    assert not options_of(fq.load(tmp_path / "saved", fq.Recipe(None, kv_cache="unquantized")).model).settings

    def round_both(k, v, layer):
        return through_fp8(k, names[layer, key]), through_fp8(v, names[layer, value]) if value else v

    unrounded = last_state(model, ids)
    rounding_cache(monkeypatch, round_both)
    assert_nearer(model, ids, last_state(model, ids), unrounded)


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan"), float("inf")])
def test_a_bad_scale_is_named_only_where_it_is_needed(scale, tmp_path):
    with_scales(tmp_path, "qwen3", {(1, "k_scale"): scale})
    fq.load(tmp_path, "nvfp4")
    with pytest.raises(fq.FuseQuantError, match=r"layers\.1\.self_attn\.k_scale must hold positive"):
        fq.load(tmp_path, FP8)


def test_a_release_gets_deepseek_s_indexer_and_its_saves_keep_it(tmp_path):
    tiny_model("deepseek_v32", **WHOLE_RUNS).save_pretrained(tmp_path / "source")
    assert options_of(fq.load(tmp_path / "source", "fp8").model).indexer == "transformers"
    config = tmp_path / "source/config.json"
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": declared}))
    for indexer, expected in ((None, "deepseek"), ("transformers", "transformers")):
        fq.save(fq.load(tmp_path / "source", fq.Recipe("fp8", indexer=indexer)), tmp_path / expected)
        assert options_of(fq.load(tmp_path / expected).model).indexer == expected


def test_wrong_options_are_refused_and_the_modules_say_what_they_leave_out(caplog):
    with pytest.raises(fq.FuseQuantError, match="kv_cache must be 'unquantized' or 'fp8', not 'fp4'"):
        fq.Recipe(kv_cache="fp4")
    with pytest.raises(fq.FuseQuantError, match="an FP8 cache needs the fused decoder, and mistral has none"):
        fq.patch(tiny_model("mistral"), FP8)
    forcing.say_once.cache_clear()
    model = patched("cpu", "qwen3", FP8)
    last_state(model, tokens("cpu", 1, 3))
    assert "keeps this call's cache unquantized" in caplog.text
    fq.dequantize(model)
    assert not options_of(model.model).settings


def test_the_commands_take_the_option(tmp_path, capsys):
    source, saved, text = (tmp_path / name for name in ("source", "saved", "text.txt"))
    tiny_model("qwen3", head_dim=64).save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    text.write_text("A line of text. " * 9)

    def printed(*arguments):
        code, out, notes = run(capsys, *map(str, arguments))
        assert code == 0, notes
        return out + notes

    printed("quantize", source, saved, "--recipe", "nvfp4", "--kv-cache", "fp8")
    for model, flag, is_fp8 in (
        (source, ["--kv-cache", "fp8"], True),
        (saved, [], True),
        (saved, ["--kv-cache", "unquantized"], False),
    ):
        assert ("with an FP8 cache" in printed("plan", model, *flag)) == is_fp8
        assert (
            "with an FP8 cache" in printed("generate", model, "--prompt", "Hi", "--max-new-tokens", 2, *flag)
        ) == is_fp8
        scored = printed("eval", model, "--text", text, "--seq-len", 64, "--json", *flag)
        assert ("with an FP8 cache" in re.search(r'"recipe": (.*)', scored)[1]) == is_fp8
