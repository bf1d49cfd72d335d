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
from fgrad.nn.generators import is_generator

ATOMS = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    type,
    types.ModuleType,
    torch.dtype,
    torch.device,
    torch.Size,
)
MUTABLE = (dict, list, set, collections.deque)
_WEAK: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes)
MEMOIZED = type(functools.cache(len))
REFERENCES: tuple[type, ...] = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinMethodType,
    functools.partial,
    MEMOIZED,
    *_WEAK,
)


def is_opaque(item: object) -> bool:
    """Stateful, with no references that matter."""
    return isinstance(item, (np.ndarray, bytearray)) or is_generator(item)


class Survey:
    """Every object that can be reached from the model, and which of them need copies."""

    def __init__(self, model: object) -> None:
        self.model = model
        self.objects: dict[int, Any] = {}
        self.children: dict[int, list[Any]] = {}
        self._hook_tables: set[int] = set()
        self._parents: dict[int, list[int]] = collections.defaultdict(list)
        self._explore(model)
        owned = self._owned_state(model)
        self.copied = self._leading_to(owned | self._views_of(owned))

    def _explore(self, model: object) -> None:
        pending: list[Any] = [model]
        while pending:
            item = pending.pop()
            if id(item) not in self.objects:
                self.objects[id(item)] = item
                self.children[id(item)] = children = self._children(item)
                for child in children:
                    if not issubclass(type(child), ATOMS):
                        self._parents[id(child)].append(id(item))
                        if type(item) not in _WEAK:  # nothing would hold a copy of what only this reaches
                            pending.append(child)

    def _children(self, item: Any) -> list[Any]:
        if type(item) in weakref.ProxyTypes:  # first, since a proxy claims the class of its target
            return [_target(item)]
        if isinstance(item, torch.jit.ScriptModule):
            return [tensor for _, tensor in named_tensors(item)]
        if isinstance(item, nn.Module):
            attributes = _torch.eager_attributes(item)
            self._hook_tables.update(id(v) for name, v in attributes.items() if name.endswith("_hooks"))
            return [attributes]
        if isinstance(item, (*MUTABLE, tuple, frozenset)):
            entries = [*dict.keys(item), *dict.values(item)] if isinstance(item, dict) else list(item)
            return [*entries, vars(item)] if has_attributes_too(item) else entries
        if isinstance(item, types.FunctionType):
            return [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
        if isinstance(item, types.MethodType):
            return [item.__func__, item.__self__]
        if isinstance(item, types.BuiltinMethodType):
            return [item.__self__]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords, vars(item)]
        if isinstance(item, MEMOIZED):
            return [item.__wrapped__]
        if type(item) is weakref.ref:
            return [item()]
        if isinstance(item, types.CellType):
            return [] if item == types.CellType() else [item.cell_contents]
        return [_attributes(item), *slots(item).values()] if _is_plain_object(item) else []

    def _owned_state(self, model: object) -> set[int]:
        owned, pending = set(), [id(model)]
        while pending:
            identity = pending.pop()
            if identity not in owned:
                owned.add(identity)
                if identity not in self._hook_tables and not issubclass(
                    type(self.objects[identity]), REFERENCES
                ):
                    pending += [id(c) for c in self.children[identity] if id(c) in self.objects]
        return {identity for identity in owned if self._has_state(identity)}

    def _views_of(self, owned: set[int]) -> set[int]:
        tensors = {
            identity: item for identity, item in self.objects.items() if issubclass(type(item), Tensor)
        }
        if tensors.keys() <= owned:
            return set()
        with _torch.functions_unwatched():
            storages = {identity: _torch.storage_key(tensor) for identity, tensor in tensors.items()}
        own = {storage for identity, storage in storages.items() if identity in owned}
        return {identity for identity, storage in storages.items() if storage in own}

    def _has_state(self, identity: int) -> bool:
        item = self.objects[identity]
        if issubclass(type(item), (tuple, frozenset, *REFERENCES)):
            return False
        if isinstance(item, (Tensor, nn.Module, *MUTABLE)) or is_opaque(item):
            return not isinstance(item, np.memmap)
        return bool(self.children[identity])

    def _leading_to(self, targets: set[int]) -> set[int]:
        found, pending = set(), list(targets)
        while pending:
            identity = pending.pop()
            if identity not in found:
                found.add(identity)
                pending += self._parents[identity]
        return found


def has_attributes_too(container: Any) -> bool:
    """Whether its class adds attributes, and nothing else, to a dict, list or set."""
    return (
        isinstance(container, (dict, list, set))
        and type(container) is not collections.OrderedDict
        and not isinstance(container, collections.defaultdict)
        and _attributes(container) is not None
        and not slots(container)
    )


def _is_plain_object(item: Any) -> bool:
    """An instance of a Python class that a copy can stand in for: no singleton, no owner of a resource."""
    if (
        isinstance(item, Tensor)
        or is_opaque(item)
        or hasattr(type(item), "__del__")
        or _torch.is_compiler_state(item)
        or _is_frozen_value(item)
    ):
        return False
    try:
        blank(type(item))
    except TypeError:
        return False
    if not (_attributes(item) or slots(item)) and _is_sentinel(item):
        return False
    try:
        return copy.copy(item) is not item
    except Exception:  # a `__getattr__` that recurses on a blank instance, or a refusal to be pickled
        return True


def _is_frozen_value(item: Any) -> bool:
    is_frozen = dataclasses.is_dataclass(type(item)) and item.__dataclass_params__.frozen
    return is_frozen and all(isinstance(getattr(item, f.name, None), ATOMS) for f in dataclasses.fields(item))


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


def slots(item: Any) -> dict[Any, Any]:
    members = [m for cls in type(item).__mro__ if "__slots__" in vars(cls) for m in vars(cls).values()]
    return {
        m: m.__get__(item)
        for m in members
        if isinstance(m, types.MemberDescriptorType) and hasattr(item, m.__name__)
    }


def named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
