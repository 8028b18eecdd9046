"""Methods that one model has in place of its class's."""

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class WeaklyBound:
    """A bound method would keep the model alive in a cycle.

    Its twin shares its modules, and serves a model that nothing else holds, as in `load(...).generate(...)`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._twin = weakref.ref(model), copy.copy(model)

    @property
    def model(self) -> Any:
        model = self._model()
        return self._twin if model is None else model

    def __getstate__(self) -> tuple[object, ...]:
        return self.model, self._twin

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._model, self._twin = weakref.ref(state[0]), state[1]


class Method(WeaklyBound):
    """Calls `function(model, ...)`. Libraries that read its signature get that of the class's method."""

    def __init__(self, model: nn.Module, name: str, function: Callable[..., Any]) -> None:
        super().__init__(model)
        self.__name__, self._function = name, function

    def __getstate__(self) -> tuple[object, ...]:
        return *super().__getstate__(), self.__name__, self._function

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state)
        self.__name__, self._function = state[2:]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.model), self.__name__).__get__(self.model))

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._function(self.model, *arguments, **named)
