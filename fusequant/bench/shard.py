"""One rank's shard of a full-size model, with random weights and no collectives, in tokens a second at batch 1."""

import gc
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

import fusequant as fq
from fusequant.bench.compare import check_close
from fusequant.bench.full_size import RandomWeights, bandwidth, fill_routing_tables
from fusequant.bench.model import prompt_of
from fusequant.bench.timing import decode_rate
from fusequant.models.families.layers import Stock
from fusequant.models.generation.eligibility import describe
from fusequant.models.placement.expert_parallel import keep_in_step
from fusequant.models.placement.forecast import sizer_of
from fusequant.models.placement.sizes import Sizer
from fusequant.models.quantization.packer import Packer
from fusequant.models.quantization.patched_model import mark
from fusequant.models.quantization.repairs import repair
from fusequant.models.reports import tensor_bytes
from fusequant.runtime.distributed.ranks import LoneRank
from fusequant.runtime.modules.experts import QuantExperts
from fusequant.runtime.recipes import Recipe

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# transformers' defaults are the dimensions of these two.
V3: dict[str, object] = {"model_type": "deepseek_v3", "quantization_config": _FP8}
V4_FLASH: dict[str, object] = {
    "model_type": "deepseek_v4",
    "expert_dtype": "fp4",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "quantization_config": _FP8 | {"scale_fmt": "ue8m0"},
}
# The config, the recipe or the release's own formats, the ranks, and the share of the limit that is our target.
_CASES = {"V3": (V3, Recipe("nvfp4"), 8, 0.35), "V4-Flash": (V4_FLASH, None, 4, 0.30)}
_PROMPT, _NEW_TOKENS, _PLANNED_TOKENS = 128, 64, 8192


def sizer_for(config: Mapping[str, object], tokens: int) -> Sizer:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
        return sizer_of(folder, tokens)


def random_shard(sizer: Sizer, recipe: Recipe | None, count: int, device: torch.device) -> Stock:
    """The first rank's. No more than one matrix is ever unpacked."""
    ranks, share = LoneRank(0, count, device), sizer.share(recipe, 0, count)
    model, plan = sizer.shard(recipe, share, ranks)
    for name in plan.targets:
        model.set_submodule(name, nn.Module())
    model.to_empty(device=device).apply(model._init_weights)
    packer = Packer(plan, RandomWeights(device, model.config.dtype))
    for name, target in plan.targets.items():
        model.set_submodule(name, packer.filled(target, device, model.config.dtype))
    fill_routing_tables(model)
    repair(model.eval().requires_grad_(False))
    keep_in_step(model, ranks, str(share))
    mark(model, plan)
    return model


def _routed(model: Stock) -> list[QuantExperts]:
    return [module for module in model.modules() if isinstance(module, QuantExperts)]


def bytes_a_token(model: Stock, ids: Tensor, new_tokens: int) -> float:
    """The weights that a step reads, on average over the last `new_tokens`: of the experts, this rank's chosen ones."""
    stacks, read = _routed(model), []

    def count(experts: QuantExperts, arguments: tuple[Tensor, ...]) -> None:
        own = arguments[1].view(ids.shape[1], -1)[-new_tokens:] < experts.num_experts
        read.append(int(own.sum()) / new_tokens * tensor_bytes(experts) / experts.num_experts)

    hooks = [experts.register_forward_pre_hook(count, prepend=True) for experts in stacks]
    with fq.set_decoder("modules"):
        model(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return tensor_bytes(model) - sum(map(tensor_bytes, (model.get_input_embeddings(), *stacks))) + sum(read)


def sums_a_token(model: Stock) -> int:
    layers = describe(model.base_model).layers
    return sum(bool(layer.heads_split) + bool(layer.feed_forward.ranks) for layer in layers)


def _check(model: Stock) -> None:
    hidden = torch.randn(1, 9, model.config.hidden_size, device="cuda", dtype=model.config.dtype)
    experts = _routed(model)[0]
    routes = torch.randint(2 * experts.num_experts, (9, 4), device="cuda"), torch.rand(9, 4, device="cuda")
    with fq.set_backend("reference"):
        expected = experts(hidden[0], *routes)
    check_close("QuantExperts", experts(hidden[0], *routes), expected, 0.01)


def _row(config: Mapping[str, object], recipe: Recipe | None, count: int, ceiling: float) -> dict[str, object]:
    sizer, before = sizer_for(config, _PLANNED_TOKENS), torch.cuda.memory_allocated()
    model, prompt = random_shard(sizer, recipe, count, torch.device("cuda", 0)), prompt_of(1, _PROMPT)
    _check(model)
    torch.cuda.reset_peak_memory_stats()
    with fq.set_decoder("fused"):
        fq.generate(model, prompt_of(1, _PLANNED_TOKENS - 2), max_new_tokens=2, eos_token_id=None)
        peak = torch.cuda.max_memory_allocated() - before
        ids = fq.generate(model, prompt, max_new_tokens=_NEW_TOKENS, eos_token_id=None)
        rate = decode_rate(model, prompt, _NEW_TOKENS)
    limit = ceiling / bytes_a_token(model, ids, _NEW_TOKENS)
    return {
        "recipe": fq.report(model).recipe,
        "ranks": count,
        "GB planned": sum(sizer.layout(recipe, "tensors", count, 0).loads[0]) / 1e9,
        "GB at the peak": peak / 1e9,
        "sums a token": sums_a_token(model),
        "bytes a sum": model.config.hidden_size * model.config.dtype.itemsize,
        "tokens/s": rate,
        "limit": limit,
        "share": rate / limit,
    }


def measure() -> Iterator[dict[str, object]]:
    ceiling = bandwidth(torch.device("cuda", 0))
    for name, (config, recipe, count, target) in _CASES.items():
        yield {"model": name, **_row(config, recipe, count, ceiling), "target": target}
        gc.collect()
        torch.cuda.empty_cache()
