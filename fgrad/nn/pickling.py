"""A blueprint is made of closures, so it travels as the model that it builds, with empty tensors."""

from __future__ import annotations

import dis
import pickle
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fgrad._objects.parts import code_in, is_library, reachable
from fgrad.nn.ownership import Ownership
from fgrad.nn.watcher import Originals


def check_self_contained(roots: list[Any], originals: Originals) -> None:
    """The original's tensors are swapped by identity, which a pickle does not keep."""
    shared = [
        value
        for item in reachable(roots)
        for value in _shared_values(item)
        if not isinstance(value, (type, types.FunctionType, types.ModuleType))
    ]
    for item in Ownership([roots, shared]).objects:
        if issubclass(type(item), Tensor) and (
            originals.inventory.name_of(item) or item in originals.derived
        ):
            raise pickle.PicklingError(
                "This apply cannot be pickled: its code reaches the original model through a global, a class "
                "attribute or the closure of method=, and a copy would not see the state there. Reach the "
                "model through self, or call make_functional in the other process."
            )


def _shared_values(item: Any) -> Iterator[Any]:
    if isinstance(item, types.FunctionType) and not is_library(item.__module__):
        yield from (item.__globals__[n] for n in _globals_read(item.__code__) if n in item.__globals__)
    elif isinstance(item, type) and not is_library(item.__module__):
        yield from vars(item).values()


def _globals_read(code: types.CodeType) -> Iterator[str]:
    """Not all of `co_names`, where `self.model` looks like the global `model`."""
    steps = (step for inner in code_in(code) for step in dis.get_instructions(inner))
    return (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
