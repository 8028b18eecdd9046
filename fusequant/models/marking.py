"""What a model gains besides its stand-ins: its plan, a `save_pretrained` that packs, and repairs to stock code."""

import copy
import os
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fusequant.errors import FuseQuantError
from fusequant.models.families import family_of
from fusequant.models.parallel import refuse_saving
from fusequant.models.planning import PLAN_ATTRIBUTE, Plan
from fusequant.models.saving import save
from fusequant.runtime.shares import any_share

_WITHOUT_EFFECT = ("safe_serialization", "save_original_format", "save_peft_format")


class _SavePretrained:
    """A bound method would keep the model alive in a cycle.

    Its twin shares its modules, and serves a model that nothing else holds, as in `load(...).save_pretrained(...)`.
    """

    def __init__(self, model: Any) -> None:
        self.__setstate__((model, copy.copy(model)))

    def __getstate__(self) -> tuple[Any, Any]:
        return self._model() or self._twin, self._twin

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        self._model, self._twin = weakref.ref(state[0]), state[1]

    def __call__(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        *,
        max_shard_size: int | str = "5GB",
        **options: Any,
    ) -> None:
        for name, value in options.items():
            if name not in _WITHOUT_EFFECT and value not in (None, False):
                raise FuseQuantError(f"save_pretrained can't take {name} for a quantized model; see fusequant.save")
        if is_main_process:
            save(self.__getstate__()[0], save_directory, max_shard_size=max_shard_size)


def _as_input_dtype(norm: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.to(inputs[0].dtype)


def repair_norms(model: Any) -> None:
    """In transformers 5.17, DeepSeek-V4's FP32 norms hand FP32 to BF16 layers, which crashes."""
    kind = family_of(model.config.model_type).fp32_norm
    norms = [module for module in model.modules() if type(module).__name__ == kind]
    with torch.device("cpu"):
        if not norms or type(norms[0])(2).float()(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.bfloat16:
            return
    for norm in norms:
        if _as_input_dtype not in norm._forward_hooks.values():
            norm.register_forward_hook(_as_input_dtype)


def mark(model: Any, plan: Plan) -> None:
    setattr(model, PLAN_ATTRIBUTE, plan)
    model.save_pretrained = refuse_saving if any_share(model) else _SavePretrained(model)


def unmark(model: Any) -> None:
    delattr(model, PLAN_ATTRIBUTE)
    if not any_share(model):
        del model.save_pretrained
