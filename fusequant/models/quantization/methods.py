"""Methods that one model has in place of its class's.

A bound method would keep the model in a reference cycle, and its weights in memory until the collector ran.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class _Owner:
    """In `load(...).float()`, the model is gone before the call. Its attributes are kept, and make it again."""

    def __init__(self, model: nn.Module) -> None:
        self.functions: dict[str, Callable[..., object]] = {}
        self._watch(model)

    def _watch(self, model: nn.Module) -> None:
        self._kind, self._state = type(model), vars(model)
        self._model: weakref.ref[nn.Module] | None = weakref.ref(model, self._orphan)

    def _orphan(self, _: object) -> None:
        self._model, self._state = None, {k: v for k, v in self._state.items() if k not in self.functions}

    def model(self) -> nn.Module:
        if self._model is None or (model := self._model()) is None:
            model = object.__new__(self._kind)
            vars(model).update(self._state, **{name: _Method(self, name) for name in self.functions})
            self._watch(model)
        return model

    def __getstate__(self) -> tuple[nn.Module, dict[str, Callable[..., object]]]:
        return self.model(), self.functions

    def __setstate__(self, state: tuple[nn.Module, dict[str, Callable[..., object]]]) -> None:
        model, self.functions = state
        self._watch(model)


class _Method:
    def __init__(self, owner: _Owner, name: str) -> None:
        self.owner, self.name = owner, name

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.owner.functions[self.name](self.owner.model(), *arguments, **options)


def bind(model: nn.Module, **functions: Callable[..., object]) -> None:
    """Each function takes the model first. No copy of the model that it holds itself may have these methods."""
    owner = next((value.owner for value in vars(model).values() if isinstance(value, _Method)), None) or _Owner(model)
    owner.functions |= functions
    vars(model).update({name: _Method(owner, name) for name in functions})


def unbind(model: nn.Module, *names: str) -> None:
    for name in names:
        if isinstance(method := vars(model).get(name), _Method):
            del vars(model)[name], method.owner.functions[name]
