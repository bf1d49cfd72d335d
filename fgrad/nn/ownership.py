"""Which of the objects that a model can reach need copies.

Whatever the model *owns*, by attributes and containers, is copied. What it merely refers to, through
closures and hooks, is copied only if it leads back into the model: a hook that reads `model.fc.weight`
must see the call's weight, while a hook that appends to the user's list must reach that list. A tensor in
the memory of an owned one counts as owned.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import sys
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fgrad import _torch
from fgrad._objects import parts
from fgrad._objects.rng_states import is_generator
from fgrad._torch import modules

SHARED = (*parts.ATOMS, type, types.ModuleType, torch.Size)  # by a model and its copies
MUTABLE = (dict, list, set, collections.deque)
_WEAK: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes)
REFERENCES: tuple[type, ...] = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinMethodType,
    functools.partial,
    parts.CACHE,
    *_WEAK,
)


_walk = functools.partial(parts.walk, most=sys.maxsize, depth=sys.maxsize)


def is_opaque(item: object) -> bool:
    """Stateful, with no references that matter."""
    return isinstance(item, (np.ndarray, bytearray)) or is_generator(item)


class Ownership:
    """Every object that can be reached from the model, and which of them need copies."""

    def __init__(self, model: object) -> None:
        self.model = model
        self.children: dict[int, list[Any]] = {}
        self._hook_tables: set[int] = set()
        self._parents: dict[int, list[Any]] = collections.defaultdict(list)
        self.objects = _walk([model], self._explore)
        owned = {id(item): item for item in _walk([model], self._owned_by) if self._has_state(item)}
        leading = _walk([*owned.values(), *self._views_of(owned)], lambda item: self._parents[id(item)])
        self.copied = set(map(id, leading))

    def _explore(self, item: Any) -> list[Any]:
        self.children[id(item)] = self._children(item)
        children = [child for child in self.children[id(item)] if not issubclass(type(child), SHARED)]
        for child in children:
            self._parents[id(child)].append(item)
        return [] if type(item) in _WEAK else children  # nothing would hold a copy of what only that reaches

    def _children(self, item: Any) -> list[Any]:
        if type(item) in weakref.ProxyTypes:  # first, since a proxy claims the class of its target
            return [_target(item)]
        if isinstance(item, torch.jit.ScriptModule):
            return [tensor for _, tensor in named_tensors(item)]
        if isinstance(item, nn.Module):
            attributes = modules.eager_attributes(item)
            self._hook_tables.update(id(v) for name, v in attributes.items() if name.endswith("_hooks"))
            return [attributes]
        if isinstance(item, (*MUTABLE, tuple, frozenset)):
            entries = [*dict.keys(item), *dict.values(item)] if isinstance(item, dict) else list(item)
            return [*entries, vars(item)] if has_attributes_too(item) else entries
        if isinstance(item, types.FunctionType):
            return [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
        if isinstance(item, (types.MethodType, types.BuiltinMethodType, functools.partial, types.CellType)):
            return parts.parts(item)
        if isinstance(item, parts.CACHE):
            return [item.__wrapped__]
        if type(item) is weakref.ref:
            return [item()]
        return [_attributes(item), *parts.slot_values(item).values()] if _is_plain_object(item) else []

    def _owned_by(self, item: Any) -> list[Any]:
        if id(item) in self._hook_tables or issubclass(type(item), REFERENCES):
            return []
        return [child for child in self.children[id(item)] if id(child) in self.children]

    def _views_of(self, owned: dict[int, Any]) -> list[Tensor]:
        tensors = [item for item in self.objects if issubclass(type(item), Tensor)]
        if all(id(tensor) in owned for tensor in tensors):
            return []
        with _torch.functions_unwatched():
            own = {_torch.storage_key(tensor) for tensor in tensors if id(tensor) in owned}
            return [tensor for tensor in tensors if _torch.storage_key(tensor) in own]

    def _has_state(self, item: Any) -> bool:
        if issubclass(type(item), (tuple, frozenset, *REFERENCES)):
            return False
        if isinstance(item, (Tensor, nn.Module, *MUTABLE)) or is_opaque(item):
            return not isinstance(item, np.memmap)
        return bool(self.children[id(item)])


def has_attributes_too(container: Any) -> bool:
    """Whether its class adds attributes, and nothing else, to a dict, list or set."""
    return (
        isinstance(container, (dict, list, set))
        and type(container) is not collections.OrderedDict
        and not isinstance(container, collections.defaultdict)
        and _attributes(container) is not None
        and not parts.slot_values(container)
    )


def _is_plain_object(item: Any) -> bool:
    """An instance of a Python class that a copy can stand in for: no singleton, no owner of a resource."""
    if (
        isinstance(item, Tensor)
        or is_opaque(item)
        or hasattr(type(item), "__del__")
        or modules.is_compiler_state(item)
        or _is_frozen_value(item)
    ):
        return False
    try:
        blank(type(item))
    except TypeError:
        return False
    if not (_attributes(item) or parts.slot_values(item)) and _is_sentinel(item):
        return False
    try:
        return copy.copy(item) is not item
    except Exception:  # a `__getattr__` that recurses on a blank instance, or a refusal to be pickled
        return True


def _is_frozen_value(item: Any) -> bool:
    is_frozen = dataclasses.is_dataclass(type(item)) and item.__dataclass_params__.frozen
    return is_frozen and all(
        isinstance(getattr(item, f.name, None), SHARED) for f in dataclasses.fields(item)
    )


def _is_sentinel(empty: Any) -> bool:
    """An empty object is a marker if it can hold nothing or has a global name; else it awaits values."""
    home = getattr(sys.modules.get(type(empty).__module__), "__dict__", {})
    names = [*home.values(), *vars(type(empty)).values()]
    return _attributes(empty) is None or any(value is empty for value in names)


def _attributes(item: Any) -> dict[str, Any] | None:
    return vars(item) if type(item).__dictoffset__ else None


def _target(proxy: Any) -> Any:
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None


def blank(cls: Any) -> Any:
    return cls() if cls is types.SimpleNamespace else object.__new__(cls)


def named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
