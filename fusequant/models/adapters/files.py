"""Reads a LoRA adapter that PEFT saved, and matches its tensors to a model's matrices."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import regex
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.contents import stock_matrices
from fusequant.models.checkpoints.files import Origin
from fusequant.models.checkpoints.names import Names
from fusequant.models.checkpoints.shards import FLOATS, Entry, read_entries
from fusequant.models.checkpoints.stored import check_finite
from fusequant.models.quantization.plan import Plan
from fusequant.models.quantization.targets import BlockDiagonalTarget, Matrix, skeleton

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")
# Variants compute something else. Each is switched on by a field such as `use_dora` or `arrow_config`.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!eva_|loftq_|runtime_|megatron_).*_config|lora_bias|fan_in_fan_out|layer_replication"
    r"|alora_invocation_tokens|trainable_token_indices|ensure_weight_tying"
)
_LEAVE_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change its weights


class LowRank(NamedTuple):
    """Adds `b @ a` to a matrix. Both are FP32, and `b` includes the scaling."""

    a: Tensor
    b: Tensor


@dataclass
class Adapter:
    """On the CPU. `tensors` replace unquantized ones whole, by key."""

    factors: list[tuple[Matrix, LowRank]] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)


def _checked_settings(origin: Origin) -> dict[str, Any]:
    if (settings := origin.json(_CONFIG)) is None:
        raise FuseQuantError(f"{origin} has no {_CONFIG}")
    where = f"the {_CONFIG} of {origin}"
    if (kind := settings.get("peft_type")) != "LORA":
        raise FuseQuantError(f"{where} has the peft_type {kind!r}; fusequant takes only LORA")
    for name, value in settings.items():
        if value not in _LEAVE_THE_BASE if name == "init_lora_weights" else value and _VARIANT.fullmatch(name):
            raise FuseQuantError(
                f"{where} has {name} {value!r:.80}, and fusequant takes only plain LoRA. Merge it into the unquantized "
                "model with PEFT, and then quantize"
            )
    for name, overrides in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        if not isinstance(patterns := settings.get(overrides) or {}, dict):
            raise FuseQuantError(f"{where} must map patterns to numbers in {overrides}")
        for label, value in ((name, settings.get(name)), *((overrides, value) for value in patterns.values())):
            if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
                raise FuseQuantError(f"{where} has {label} {value!r:.80}; it must be a finite number")
    if not isinstance(settings.get("use_rslora", False), bool):
        raise FuseQuantError(f"{where} must have true or false in use_rslora")
    return settings


def _read(entry: Entry) -> Tensor:
    if entry.kind not in FLOATS:
        raise FuseQuantError(f"{entry.name} is stored as {entry.kind}; an adapter holds floats")
    return check_finite(entry.name, entry.read())


class _Reader:
    def __init__(self, model: PreTrainedModel, plan: Plan, origin: Origin) -> None:
        self.origin, self.settings, self.plan = origin, _checked_settings(origin), plan
        self.stock = cast(PreTrainedModel, skeleton(model))
        for name, target in plan.targets.items():
            self.stock.set_submodule(name, target.skeleton)
        self.state: dict[str, Tensor] = self.stock.state_dict()
        self.names, self.own_keys = Names(self.stock, self.state, None, None, True), set(model.state_dict())
        self.by_name = {f"{matrix.name}.weight": matrix for matrix in stock_matrices(self.stock)}
        self.stacks: dict[str, list[Matrix]] = defaultdict(list)
        for matrix in (matrix for matrix in self.by_name.values() if matrix.where):
            self.stacks[matrix.key].append(matrix)

    def _setting(self, name: str, overrides: str, module: str) -> float:
        for pattern, value in (self.settings.get(overrides) or {}).items():
            try:
                if regex.match(rf"(.*\.)?({pattern})$", module, timeout=1):
                    return value
            except (regex.error, TimeoutError) as error:
                raise FuseQuantError(f"{pattern!r} in {overrides} is no usable pattern: {error}") from error
        return self.settings[name]

    def _scaling(self, module: str, rank: int) -> float:
        if (stated := self._setting("r", "rank_pattern", module)) != rank or not rank:
            raise FuseQuantError(f"{self.origin} has the rank {rank} for {module}, but its config has r {stated}")
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _has_b_for_rows(self, experts: nn.Module) -> bool:
        """Which of a stack's two sides `lora_B` spans changed twice among PEFT's releases."""
        version = tuple(map(int, re.findall(r"\d{1,9}", str(self.settings.get("peft_version")))[:3]))
        is_flagged = bool(getattr(experts, "is_transposed", False))
        return not is_flagged if version >= (0, 19, 1) else is_flagged and version >= (0, 19)

    def _of_stack(self, module: str, name: str, a: Tensor, b: Tensor) -> Iterator[tuple[Matrix, LowRank]]:
        """PEFT names no parameter, so the shapes say which of the two it is."""
        for_rows = self._has_b_for_rows(self.stock.get_submodule(name))
        shape = (len(b), a.shape[1]) if for_rows else (a.shape[1], len(b))
        parameter = next((p for p in ("gate_up_proj", "down_proj") if self.state[f"{name}.{p}"].shape[1:] == shape), "")
        if not parameter or len(a) % (count := len(self.state[f"{name}.down_proj"])):
            raise FuseQuantError(f"{module} of {self.origin} fits neither stack of its experts; is it for this model?")
        scaling = self._scaling(f"{module}.{parameter}", len(a) // count)
        a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1) * scaling
        for matrix in self.stacks[f"{name}.{parameter}"]:
            expert, *rows = matrix.where
            right, left = (a[expert], b[expert]) if for_rows != matrix.transposed else (b[expert].T, a[expert].T)
            yield matrix, LowRank(right, left[tuple(rows)])

    def factors(self, module: str, is_embedding: bool, a: Tensor, b: Tensor) -> Iterator[tuple[Matrix, LowRank]]:
        if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
            raise FuseQuantError(f"the lora_A and lora_B of {module} are no two factors of a matrix")
        if (down := self.names.key(f"{module}.down_proj")) in self.stacks:
            yield from self._of_stack(module, down.removesuffix(".down_proj"), a, b)
            return
        matrix = self.by_name.get(self.names.key(f"{module}.weight") or "")
        if matrix is None or isinstance(self.plan.targets.get(matrix.name), BlockDiagonalTarget):
            raise FuseQuantError(
                f"{self.origin} adapts {module}, which is no linear, embedding or expert of this model"
            )
        b = b * self._scaling(module, len(a))
        a, b = (b.T, a.T) if is_embedding else (a, b)
        if (shape := (len(b), a.shape[1])) != matrix.shape:
            raise FuseQuantError(f"{self.origin} adapts {module} as {shape}, but the model's is {matrix.shape}")
        yield matrix, LowRank(a, b)

    def key_of_whole(self, name: str, entry: Entry) -> str:
        if (key := self.names.key(name)) is None:
            raise FuseQuantError(f"{self.origin} has {entry.name}, which this model lacks")
        if key not in self.own_keys:
            raise FuseQuantError(
                f"{self.origin} replaces {key}, which is quantized; add its layer to the recipe's skip"
            )
        if entry.shape != (shape := tuple(self.state[key].shape)):
            raise FuseQuantError(f"{entry.name} has shape {entry.shape}, but the model's is {shape}; resize that first")
        return key


def read_adapter(
    model: PreTrainedModel, plan: Plan, name_or_dir: str | os.PathLike[str], options: Mapping[str, object]
) -> Adapter:
    """Changes nothing."""
    origin = Origin.checked(name_or_dir, options, _CONFIG)
    reader, adapter = _Reader(model, plan, origin), Adapter()
    if (path := origin.find(_WEIGHTS)) is None:
        raise FuseQuantError(f"{origin} has no {_WEIGHTS}; fusequant never unpickles, so convert any other")
    pairs: dict[tuple[str, bool], dict[str, Tensor]] = defaultdict(dict)
    for entry in read_entries([path], {}).values():
        if found := _FACTOR.fullmatch(name := entry.name.removeprefix("base_model.model.")):
            pairs[found[1], bool(found[2])][found[3]] = _read(entry).to(torch.float32)
        else:
            adapter.tensors[reader.key_of_whole(name.replace(".base_layer.", "."), entry)] = _read(entry)
    for (module, is_embedding), pair in pairs.items():
        if len(pair) != 2:
            raise FuseQuantError(f"{origin} has only one of lora_A and lora_B for {module}")
        adapter.factors += reader.factors(module.replace(".base_layer", ""), is_embedding, pair["A"], pair["B"])
    if not adapter.factors:
        raise FuseQuantError(f"{path} holds no LoRA weights")
    if len({matrix.name for matrix, _ in adapter.factors}) < len(adapter.factors):
        raise FuseQuantError(f"{path} adapts one matrix under two names")
    return adapter
