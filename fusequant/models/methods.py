"""Methods that one model has in place of its class's."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class WeaklyBound:
    """A bound method would keep the model alive in a cycle.

    In `load(...).generate(...)` the model is gone before the call. Its attributes are kept, and make it again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._watch(model)

    def _watch(self, model: nn.Module) -> None:
        self._kind, self._state = type(model), vars(model)
        self._model: weakref.ref[nn.Module] | None = weakref.ref(model, self._keep_attributes)

    def _own_state(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_kind", "_state", "_model")}

    def _unbound(self) -> "WeaklyBound":
        vars(twin := object.__new__(type(self))).update(self._own_state())
        return twin

    def _attributes(self) -> dict[str, object]:
        return {name: part._unbound() if isinstance(part, WeaklyBound) else part for name, part in self._state.items()}

    def _keep_attributes(self, _: object) -> None:
        """A copy, since the model's own hold this method, which would make a cycle."""
        self._model, self._state = None, self._attributes()

    @property
    def model(self) -> Any:
        if self._model is None or (model := self._model()) is None:
            vars(model := object.__new__(self._kind)).update(self._attributes())
            for method in (self, *(part for part in vars(model).values() if isinstance(part, WeaklyBound))):
                method._watch(model)
        return model

    def __getstate__(self) -> tuple[object, ...]:
        return self.model, self._own_state()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        model, own = state
        vars(self).update(own if isinstance(own, dict) else {})  # an earlier release kept a copy of the model there
        self._watch(model)


class Method(WeaklyBound):
    """Calls `function(model, ...)`. Libraries that read its signature get that of the class's method."""

    def __init__(self, model: nn.Module, name: str, function: Callable[..., Any]) -> None:
        super().__init__(model)
        self.__name__, self._function = name, function

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.model), self.__name__).__get__(self.model))

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._function(self.model, *arguments, **named)
