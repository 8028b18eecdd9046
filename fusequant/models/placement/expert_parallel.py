"""Expert parallelism for a transformers model: each rank keeps its shard of the experts, and all of the rest.

transformers' own plans shard parameters by name, as DTensors. They can't take packed weights, whose codes and scales
are buffers.
"""

import functools
import math
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import LogitsProcessor, StoppingCriteriaList

from fusequant.errors import FuseQuantError
from fusequant.kernels.capture import is_capturing
from fusequant.models.families.layers import Unsupported, text_model
from fusequant.models.methods import Method
from fusequant.models.quantization.targets import are_stacked_experts
from fusequant.runtime.distributed.expert_shard import MODEL_ATTRIBUTE, ExpertShard, ModelShard, hold_shard, shard_of
from fusequant.runtime.distributed.ranks import Ranks


def routed_experts(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if are_stacked_experts(module)}


def rank_counts(model: nn.Module) -> list[int]:
    """Those over which a stock model's experts can be shared out evenly."""
    common = math.gcd(*(len(experts.down_proj) for experts in routed_experts(model).values()))
    low = [count for count in range(1, math.isqrt(common) + 1) if common % count == 0]
    return sorted({*low, *(common // count for count in low)})


def check_split(model: nn.Module, count: int) -> None:
    if not (counts := rank_counts(model)):
        raise FuseQuantError(
            f"this {type(model).__name__} has no routed experts to share out; "
            "split its layers instead, in one process with the device map 'auto'"
        )
    if count not in counts:
        raise FuseQuantError(
            f"{counts[-1]} experts don't divide over {count} ranks; these would: {', '.join(map(str, counts))}"
        )


def shrink(stock: Any, ranks: Ranks, with_tensors: bool = False) -> None:
    """Leave a stock module on the meta device with this rank's experts alone."""
    shard = ExpertShard(ranks, len(stock.down_proj), with_tensors)
    for name, stack in list(stock.named_parameters()):
        setattr(stock, name, nn.Parameter(stack.new_empty(shard.count, *stack.shape[1:]), stack.requires_grad))
    stock.num_experts, stock._is_expert_parallel = shard.count, True
    hold_shard(stock, shard)


class SameTokens(NamedTuple):
    """The embedding's hook. The decoder, which doesn't call the embedding, makes the same check."""

    ranks: Ranks

    def __call__(self, embedding: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and not torch.compiler.is_compiling() and not is_capturing(inputs[0]):
            self.ranks.check_same_tokens(inputs[0], len(inputs[0]))


class _TellingFailures(NamedTuple):
    """The model's hook, which PyTorch also calls while an error leaves `forward`, with no output."""

    ranks: Ranks

    def __call__(self, model: nn.Module, inputs: object, output: object) -> None:
        if output is None and (error := sys.exc_info()[1]) and not isinstance(error, Unsupported):
            self.ranks.tell(error)


class _FirstRanksScores(LogitsProcessor):
    """Unlike hardware, or a processor of the user's, could otherwise tip a choice on one rank."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return self.ranks.broadcast(scores)


class _StoppingTogether(StoppingCriteriaList):
    ranks: Ranks

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.ranks.reduce(super().__call__(*arguments, **named).int(), dist.ReduceOp.MAX).bool()


def _take_first_ranks_generator(ranks: Ranks) -> None:
    if ranks.device.type == "cpu":
        torch.set_rng_state(ranks.broadcast(torch.get_rng_state()))
    else:
        devices = torch.get_device_module(ranks.device)
        devices.set_rng_state(ranks.broadcast(devices.get_rng_state(ranks.device)), ranks.device)


def _logits_processors(ranks: Ranks, model: Any, generation_config: Any, *arguments: Any, **named: Any) -> Any:
    processors = type(model)._get_logits_processor(model, generation_config, *arguments, **named)
    if generation_config.do_sample:
        _take_first_ranks_generator(ranks)
    return type(processors)([*processors, _FirstRanksScores(ranks)])


def _stopping_criteria(ranks: Ranks, model: Any, *arguments: Any, **named: Any) -> StoppingCriteriaList:
    criteria = _StoppingTogether(type(model)._get_stopping_criteria(model, *arguments, **named))
    criteria.ranks = ranks
    return criteria


def refuse_saving(*arguments: Any, **named: Any) -> None:
    raise FuseQuantError(
        "this model holds one rank's share of the weights, so it can't be saved; "
        "`fusequant quantize` writes a whole checkpoint in one process, without loading it"
    )


def keep_in_step(model: Any, ranks: Ranks, slices: str = "") -> None:
    """Make every rank choose the same tokens and stop together, by whichever way `generate` is reached.

    `slices` says what it holds of the other layers.
    """
    experts = next(filter(None, map(shard_of, model.modules())), "")
    shard = ModelShard(ranks, ", and ".join(filter(None, (str(experts), slices))))
    for holder in (model, model.base_model, text_model(model)):
        setattr(holder, MODEL_ATTRIBUTE, shard)
    model.register_forward_hook(_TellingFailures(ranks), always_call=True)
    for name, function in (
        ("_get_logits_processor", _logits_processors),
        ("_get_stopping_criteria", _stopping_criteria),
    ):
        setattr(model, name, Method(model, name, functools.partial(function, ranks)))
    model.get_input_embeddings().register_forward_pre_hook(SameTokens(ranks))
    model.save_pretrained = refuse_saving
    ranks.meet()  # no rank is still loading, so any that failed has said so
    ranks.connect()
