"""Saving a patched model, and converting a checkpoint without loading it."""

import copy
import functools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.serialization._base import parse_size_to_int
from torch import Tensor

from fusequant.errors import FuseQuantError
from fusequant.kernels.forcing import say_once
from fusequant.kernels.formats import Quantized
from fusequant.models.checkpoints.contents import Contents, stock_matrices
from fusequant.models.checkpoints.files import CONFIG, Origin
from fusequant.models.checkpoints.reader import meta_model, open_checkpoint, stock_config
from fusequant.models.checkpoints.shards import DTYPES
from fusequant.models.checkpoints.staging import staged
from fusequant.models.checkpoints.writer import Item, quantization_config, write_weights
from fusequant.models.quantization.packer import Packer, decoded
from fusequant.models.quantization.plan import Plan, make_plan, plan_of, quantized_module
from fusequant.models.quantization.targets import Matrix, Target
from fusequant.runtime.packed_weight import PackedWeight
from fusequant.runtime.recipes import Recipe

_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = (
    "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "tokenizer.model", "tiktoken.model", "tokenization_kimi.py", "chat_template.jinja",
    "chat_template.json", "LICENSE",
)  # fmt: skip


def shard_bytes(size: int | str) -> int:
    try:
        count = parse_size_to_int(size) if isinstance(size, str) else int(size)
    except (ValueError, TypeError, OverflowError):
        count = 0
    if count <= 0:
        raise FuseQuantError(f"max_shard_size must be a number of bytes, or a size such as '5GB'; not {size!r}")
    return count


def _copy_files(origin: Origin | None, names: Sequence[str], folder: Path) -> None:
    try:
        for name in names:
            if origin is not None and (path := origin.find(name)):
                shutil.copyfile(path, folder / name)
    except FuseQuantError as error:
        say_once(f"saved no tokenizer, so pass one or copy its files: {error}")


def _write_config(model: Any, plan: Plan, items: Iterable[Item], folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if plan.head:
        config.tie_word_embeddings = False
    settings = json.loads(config.to_json_string())
    for key in ("auto_map", "transformers_weights", "expert_dtype"):
        settings.pop(key, None)
    # Prediction layers are not saved, so nothing should look for them.
    settings |= {key: 0 for key in ("num_nextn_predict_layers", "num_mtp_layers") if key in settings}
    settings["quantization_config"] = quantization_config(items)
    (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _plain(key: str, tensor: Tensor) -> Item:
    if tensor.is_meta:
        raise FuseQuantError(
            f"{key} has no data: it is offloaded or on the meta device; load the model whole, or use fusequant quantize"
        )
    return Item(key, tensor, lambda: tensor)


def _live_items(model: Any, plan: Plan) -> Iterator[Item]:
    state = model.state_dict()
    for target in plan.targets.values():
        module = quantized_module(model, target)
        for key in module.state_dict(prefix=f"{target.name}."):
            _plain(key, state.pop(key))
        for matrix in target.matrices():
            part = functools.partial(getattr(module, matrix.attribute).part, matrix.at)
            yield Item(matrix.name, part(), part, module.scheme)
        yield from (_plain(key, bias) for key, bias in target.biases(module).items())
    for key, other in model.all_tied_weights_keys.items():
        if key in state and other in state and state[key].is_set_to(state[other]):
            del state[key]
    stacked = [matrix for matrix in stock_matrices(model) if matrix.where]
    yield from (_plain(f"{matrix.name}.weight", state[matrix.key][matrix.where]) for matrix in stacked)
    stacks = {matrix.key for matrix in stacked}
    yield from (_plain(key, tensor) for key, tensor in state.items() if key not in stacks)


def save(
    model: Any, directory: str | os.PathLike[str], *, tokenizer: Any = None, max_shard_size: int | str = "5GB"
) -> None:
    """Write a model from `patch` or `load`, packed. Without a `tokenizer`, its source's files are copied."""
    plan, most_bytes = plan_of(model), shard_bytes(max_shard_size)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise FuseQuantError(f"tokenizer must be a transformers tokenizer, not {type(tokenizer).__name__}")
    items = list(_live_items(model, plan))
    with staged(directory, plan.origin.folder if plan.origin else None) as folder:
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        elif not Path(directory, _TOKENIZER_FILES[0]).exists() or Path(directory, CONFIG).exists():
            _copy_files(plan.origin, _TOKENIZER_FILES, folder)
        if getattr(model, "generation_config", None) is not None:
            # Its save_pretrained refuses sampling settings that published models have.
            model.generation_config.to_json_file(folder / _GENERATION_CONFIG)
        write_weights(folder, items, most_bytes)
        _write_config(model, plan, items, folder)


class _Converted:
    """A checkpoint's items, made anew for each pass over them: a large model has a hundred thousand."""

    def __init__(self, model: Any, plan: Plan, contents: Contents, device: torch.device) -> None:
        self.model, self.plan, self.contents, self.device = model, plan, contents, device
        self.packer = Packer(plan, contents)

    def _packed(self, target: Target, matrix: Matrix, with_input_scale: bool) -> Quantized:
        weight = PackedWeight(matrix.shape, target.scheme, self.device)
        if with_input_scale:
            weight.hold_input_scales()
        self.packer.pack(matrix, weight, ())
        return weight.part()

    def _unpacked(self, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        return decoded(self.contents.matrices[matrix.name].read(), matrix).to(dtype)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __iter__(self) -> Iterator[Item]:
        model, contents, done = self.model, self.contents, set()
        for target in self.plan.targets.values():
            module = self.packer.empty(target, torch.device("meta"), model.dtype)
            for matrix in target.matrices():
                weight = getattr(module, matrix.attribute)
                read = functools.partial(self._packed, target, matrix, weight.input_scale is not None)
                yield Item(matrix.name, weight.part(matrix.at), read, target.scheme)
                done.add(matrix.key)
        for matrix in stock_matrices(model):
            if matrix.key not in done and (matrix.key not in contents.tied or self.plan.head):
                stored = contents.matrices[matrix.name]
                dtype = model.dtype if stored.format else DTYPES[stored.weight.kind]
                like = torch.empty(matrix.shape, dtype=dtype, device="meta")
                yield Item(f"{matrix.name}.weight", like, functools.partial(self._unpacked, matrix, dtype))
        for key, entry in contents.tensors.items():
            like = torch.empty(entry.shape, dtype=DTYPES[entry.kind], device="meta")
            yield Item(key, like, functools.partial(self.packer.bias, key) if key.endswith(".bias") else entry.read)


def convert(name_or_dir: str, directory: Path, recipe: Recipe, device: torch.device, max_shard_size: int | str) -> Plan:
    """What `load` and then `save` would write, a matrix at a time."""
    most_bytes, origin = shard_bytes(max_shard_size), Origin.checked(name_or_dir)
    with staged(directory, origin.folder) as folder:
        checkpoint = open_checkpoint(origin)
        config, _ = stock_config(origin, checkpoint.settings)
        checkpoint.check_depth(config)
        model = meta_model(origin, config, config.dtype or checkpoint.dtype)
        contents = Contents(model, checkpoint.entries, checkpoint.declared, origin)
        plan = make_plan(model, recipe, contents.scheme_of)
        if contents.unexpected:
            say_once(f"leaves out {len(contents.unexpected)} tensors that the model lacks, as {contents.unexpected[0]}")
        items = _Converted(model, plan, contents, device)
        _copy_files(origin, (*_TOKENIZER_FILES, _GENERATION_CONFIG), folder)
        write_weights(folder, items, most_bytes)
        _write_config(model, plan, items, folder)
    return plan
