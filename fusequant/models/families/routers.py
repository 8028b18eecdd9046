"""Routers that follow `scoring_func` and `norm_topk_prob`, where transformers' own ignore them."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.deepseek_v2 import modeling_deepseek_v2
from transformers.models.deepseek_v3 import modeling_deepseek_v3
from transformers.models.deepseek_v32 import modeling_deepseek_v32
from transformers.models.glm4_moe import modeling_glm4_moe

from fusequant.models.hf_compat import change_class


class _Following(nn.Module):
    scoring_func: str
    norm_topk_prob: bool
    weight: nn.Parameter
    top_k: int
    num_group: int
    topk_group: int
    routed_scaling_factor: float

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = nn.functional.linear(hidden_states.reshape(-1, self.weight.shape[1]).float(), self.weight.float())
        scores = logits.softmax(-1) if self.scoring_func == "softmax" else logits.sigmoid()
        bias = getattr(self, "e_score_correction_bias", None)
        ranking = scores if bias is None else scores + bias
        if getattr(self, "topk_method", None) != "greedy":
            groups = ranking.unflatten(1, (self.num_group, -1))
            merit = groups.topk(1 if bias is None else 2).values.sum(-1)
            kept = torch.zeros_like(merit, dtype=torch.bool).scatter(1, merit.topk(self.topk_group).indices, True)
            ranking = groups.where(kept[..., None], -torch.inf).flatten(1)
        chosen = ranking.topk(self.top_k, sorted=False).indices
        weights = scores.gather(1, chosen)
        if self.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return logits, weights * self.routed_scaling_factor, chosen


# Families know modules by name, and transformers finds router logits by class, so these keep both.
class DeepseekV2TopkRouter(_Following, modeling_deepseek_v2.DeepseekV2TopkRouter): ...  # type: ignore[misc]


class DeepseekV3TopkRouter(_Following, modeling_deepseek_v3.DeepseekV3TopkRouter): ...  # type: ignore[misc]


class DeepseekV32TopkRouter(_Following, modeling_deepseek_v32.DeepseekV32TopkRouter): ...  # type: ignore[misc]


class Glm4MoeTopkRouter(_Following, modeling_glm4_moe.Glm4MoeTopkRouter): ...  # type: ignore[misc]


_BY_STOCK_CLASS = {kind.__bases__[1]: kind for kind in _Following.__subclasses__()}


def followed(router: nn.Module) -> tuple[str, bool] | None:
    """Its scoring function and whether it normalizes, unless it is transformers' own."""
    return (router.scoring_func, router.norm_topk_prob) if isinstance(router, _Following) else None


def follow_config(model: PreTrainedModel) -> None:
    """A stock router that computes what the config says stays as it is."""
    config = model.config.get_text_config()
    for router in model.modules():
        if (kind := _BY_STOCK_CLASS.get(type(router))) is None:
            continue
        normalized = bool(getattr(router, "norm_topk_prob", config.norm_topk_prob))
        stock = ("softmax", False) if kind is DeepseekV2TopkRouter else ("sigmoid", normalized)
        if (scoring := getattr(config, "scoring_func", None) or stock[0], normalized) != stock:
            vars(router).update(scoring_func=scoring, norm_topk_prob=normalized)
            change_class(router, kind)
