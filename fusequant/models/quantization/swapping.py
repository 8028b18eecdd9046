"""Puts modules in a live model: all of them, or none."""

import contextlib
import copy
from collections.abc import Iterator, Mapping

from torch import nn

from fusequant.models.placement.offload import placed_like, release

_EDITED_IN_PLACE = ("_modules", "_parameters", "_forward_hooks")


@contextlib.contextmanager
def swapped_in(model: nn.Module, modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """An error or an interruption undoes the swaps, and whatever the block has set on any module."""
    replaced = {name: model.get_submodule(name) for name in modules}
    placed = {name: placed_like(name, module, replaced[name]) for name, module in modules.items()}
    before = [
        (part, type(part), dict(vars(part)), {name: copy.copy(vars(part)[name]) for name in _EDITED_IN_PLACE})
        for part in model.modules()
    ]
    try:
        for name, module in placed.items():
            model.set_submodule(name, module)
        yield
    except BaseException:
        for part, kind, state, contents in before:
            part.__class__ = kind
            for held, earlier in ((vars(part), state), *((state[name], contents[name]) for name in contents)):
                held.clear()
                held.update(earlier)
        raise
    release(model, replaced.values())
