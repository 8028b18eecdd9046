"""What a model gains besides its quantized modules: its plan, a `save_pretrained` that packs, and repairs."""

import copy
import os
import weakref
from typing import Any

from fusequant.errors import FuseQuantError
from fusequant.models import hf_compat
from fusequant.models.families import family_of
from fusequant.models.generation import fast_path
from fusequant.models.placement.expert_parallel import refuse_saving
from fusequant.models.quantization import stock_api
from fusequant.models.quantization.plan import PLAN_ATTRIBUTE, Plan
from fusequant.models.save import save
from fusequant.runtime.distributed.expert_shard import any_shard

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


def repair_norms(model: Any) -> None:
    hf_compat.repair_norms(model, family_of(model.config.model_type).fp32_norm)


def mark(model: Any, plan: Plan) -> None:
    setattr(model, PLAN_ATTRIBUTE, plan)
    model.save_pretrained = refuse_saving if any_shard(model) else _SavePretrained(model)
    stock_api.attach(model)  # last, so that no twin holds its methods


def unmark(model: Any) -> None:
    delattr(model, PLAN_ATTRIBUTE)
    stock_api.detach(model)
    fast_path.release(model)
    if not any_shard(model):
        del model.save_pretrained
