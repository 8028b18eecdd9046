"""accelerate's hooks, for modules that take the place of others.

accelerate hooks the module that owns a tensor. A packed weight is never called, so the layer above it takes its hook.
"""

import contextlib
import copy
import os
import shutil
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from accelerate.hooks import AlignDevicesHook, SequentialHook, add_hook_to_module  # type: ignore[import-untyped]
from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset, named_module_tensors  # type: ignore[import-untyped]
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import offload_weight

from fusequant.errors import FuseQuantError
from fusequant.kernels.forcing import say_once
from fusequant.runtime.packed_weight import PackedWeight

_Module = TypeVar("_Module", bound=nn.Module)


def _remove_own(path: str, process: int) -> None:
    if os.getpid() == process:
        shutil.rmtree(path, ignore_errors=True)


class OwnFolder(os.PathLike[str]):
    """A name inside an offload folder, so that no two models share a file. It is deleted with its last hook."""

    def __init__(self, parent: str | os.PathLike[str]) -> None:
        self.parent: str = (
            parent.parent if isinstance(parent, OwnFolder) else os.path.abspath(os.path.expanduser(parent))
        )
        self.path = os.path.join(self.parent, f"fusequant-{uuid.uuid4().hex}")
        weakref.finalize(self, _remove_own, self.path, os.getpid())

    def __fspath__(self) -> str:
        return self.path

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _packed_weights(module: nn.Module) -> list[PackedWeight]:
    return [part for part in module.modules() if isinstance(part, PackedWeight)]


class _Offload(AlignDevicesHook):
    """Brings in all of a layer's tensors for each call."""

    def __init__(self, device: Any, weights: Mapping[str, Tensor]) -> None:
        super().__init__(device, offload=True, weights_map=weights, offload_buffers=True, place_submodules=True)

    def init_hook(self, module: nn.Module) -> nn.Module:
        super().init_hook(module)
        self.as_stored = [dict(weight._buffers) for weight in _packed_weights(module)]
        return module

    def _forget_layouts(self, module: nn.Module) -> None:
        """A back end may have laid the last copy out in other shapes, and must do so again for the next."""
        if not self.offload:  # see `resident`
            return
        for weight, buffers in zip(_packed_weights(module), self.as_stored, strict=True):
            weight._buffers.update(buffers)
            weight._may_need_layout = True

    def pre_forward(self, module: nn.Module, *arguments: Any, **named: Any) -> Any:
        self._forget_layouts(module)
        return super().pre_forward(module, *arguments, **named)

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        self._forget_layouts(module)
        return super().post_forward(module, output)


def _flattened(hook: Any) -> Iterator[Any]:
    if isinstance(hook, SequentialHook):
        for inner in hook.hooks:
            yield from _flattened(inner)
    elif isinstance(hook, AlignDevicesHook):
        yield hook


def _hooks(module: nn.Module) -> list[tuple[nn.Module, Any]]:
    """Those of the module and of its parts, each with its owner."""
    return [(part, hook) for part in module.modules() for hook in _flattened(vars(part).get("_hf_hook"))]


def _unhook(module: nn.Module) -> None:
    """accelerate's own removal would bring offloaded weights back, and leave the module in a cycle."""
    for part in module.modules():
        if "_hf_hook" in vars(part):
            for name in ("_hf_hook", "_old_forward", "forward"):
                vars(part).pop(name, None)


def _stored(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """The store and the key of each offloaded tensor."""
    for part, hook in _hooks(module):
        weights = hook.weights_map
        store, prefix = (weights.dataset, weights.prefix) if isinstance(weights, PrefixedDataset) else (weights, "")
        if hook.offload:
            for name, _ in named_module_tensors(part, hook.offload_buffers, hook.place_submodules, True):
                yield store, prefix + name


def is_offloaded(module: nn.Module) -> bool:
    return any(hook.offload for _, hook in _hooks(module))


def execution_devices(module: nn.Module) -> list[torch.device]:
    return [torch.device(hook.execution_device) for _, hook in _hooks(module) if hook.execution_device is not None]


def execution_device(module: nn.Module) -> torch.device | None:
    """Where accelerate runs this module, if it does."""
    return next(iter(execution_devices(module)), None)


def input_device(model: PreTrainedModel) -> torch.device:
    """`model.device` is the meta device if the embedding is offloaded."""
    return (model.device.type == "meta" and execution_device(model)) or model.device


@contextlib.contextmanager
def brought_in(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Offloaded tensors are on their execution device meanwhile."""
    with contextlib.ExitStack() as stack:
        for part, hook in (pair for module in modules for pair in _hooks(module) if pair[1].offload):
            stack.callback(hook.post_forward, part, None)
            hook.pre_forward(part)
        yield


@contextlib.contextmanager
def resident(modules: Sequence[nn.Module]) -> Iterator[None]:
    """As `brought_in`, and a call meanwhile neither copies the tensors again nor sends them back."""
    hooks = [hook for module in modules for _, hook in _hooks(module) if hook.offload]
    with brought_in(modules):
        try:
            for hook in hooks:
                hook.offload = False
            yield
        finally:
            for hook in hooks:
                hook.offload = True


def forward_name(module: nn.Module) -> str:
    """Under which a module's own `forward` is kept. accelerate's hook takes the usual one."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def is_only_placed(module: nn.Module) -> bool:
    """Whether its `forward` is accelerate's, and does nothing but move tensors around the class's own."""
    state = vars(module)
    if "_hf_hook" not in state or getattr(state["_old_forward"], "__func__", None) is not type(module).forward:
        return False
    hooks = getattr(state["_hf_hook"], "hooks", [state["_hf_hook"]])
    is_accelerate_s = getattr(getattr(state.get("forward"), "func", None), "__module__", "") == "accelerate.hooks"
    return is_accelerate_s and all(type(hook) in (AlignDevicesHook, _Offload) for hook in hooks)


def _disk_folder(old: nn.Module) -> OwnFolder | None:
    for store, key in _stored(old):
        if isinstance(store, OffloadedWeightsLoader) and key not in store.state_dict:
            if store.save_folder is not None:
                return OwnFolder(store.save_folder)
            say_once("keeps new weights in CPU memory in place of the disk: the model has no offload_folder")
    return None


def _written(name: str, state: Mapping[str, Tensor], folder: OwnFolder) -> Mapping[str, Tensor]:
    index: dict[str, Any] = {}
    try:
        os.makedirs(folder)
        for key, tensor in state.items():
            offload_weight(tensor, key, folder.path, index)
    except (OSError, SafetensorError) as error:
        raise FuseQuantError(f"can't offload {name} to {folder.parent}: {error}") from error
    return OffloadedWeightsLoader(save_folder=folder, index=index)


def placed_like(name: str, new: _Module, old: nn.Module) -> _Module:
    """Give `new` the device of `old`, and offload it to where that is. `old` doesn't change."""
    if "_hf_hook" in vars(new) or (device := execution_device(old)) is None:
        return new
    if len(set(execution_devices(old))) > 1:
        raise FuseQuantError(f"the device map spreads {name} over several devices, but it runs as one layer")
    if not is_offloaded(old):
        return add_hook_to_module(new, AlignDevicesHook(device, place_submodules=True))
    state = {key: tensor.cpu() for key, tensor in new.state_dict().items()}
    folder = _disk_folder(old)
    new.to("meta" if folder else "cpu")
    return add_hook_to_module(new, _Offload(device, _written(name, state, folder) if folder else state))


def _without(store: Any, keys: set[str]) -> Any:
    """A copy, since another model may share the store."""
    if isinstance(store, dict):
        return {key: value for key, value in store.items() if key not in keys}
    if isinstance(store, OffloadedWeightsLoader):
        store = copy.copy(store)
        store.state_dict = _without(store.state_dict, keys)
        store.all_keys = [key for key in store.all_keys if key not in keys]
    return store


def release(model: nn.Module, replaced: Iterable[nn.Module]) -> None:
    """Free what accelerate holds for modules that have left the model."""
    stale: dict[int, tuple[Any, set[str]]] = {}
    for module in replaced:
        for store, key in _stored(module):
            stale.setdefault(id(store), (store, set()))[1].add(key)
        _unhook(module)
    pruned = {identity: _without(store, keys) for identity, (store, keys) in stale.items()}
    for _, hook in _hooks(model) if pruned else ():
        if isinstance(weights := hook.weights_map, PrefixedDataset):
            weights.dataset = pruned.get(id(weights.dataset), weights.dataset)


class _AsParameters(nn.Module):
    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        vars(self)["packed"] = weight  # not as a submodule
        for name, buffer in weight.named_buffers():
            self.register_parameter(name, nn.Parameter(buffer, requires_grad=False))


def expose_as_parameters(layer: nn.Module) -> None:
    """For loading: transformers and accelerate offload parameters, but would keep every buffer on the accelerator."""
    for name, child in list(layer.named_children()):
        if isinstance(child, PackedWeight):
            setattr(layer, name, _AsParameters(child))


def adopt(name: str, layer: nn.Module) -> None:
    """After loading: undo `expose_as_parameters`, and give the layer one hook in place of those on its parts."""
    device, store = execution_device(layer), next(_stored(layer), (None,))[0]
    _unhook(layer)
    for attribute, child in list(layer.named_children()):
        weight = vars(child)["packed"]
        weight._buffers.update((key, tensor.detach()) for key, tensor in child.named_parameters())
        setattr(layer, attribute, weight.train(layer.training))
    if store is not None:
        add_hook_to_module(layer, _Offload(device, PrefixedDataset(store, f"{name}.")))
    elif device is not None:
        add_hook_to_module(layer, AlignDevicesHook(device, place_submodules=True))
