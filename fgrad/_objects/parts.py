"""What the parts of a Python object are, and the one walk over them."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

Step = Callable[[Any], Any]  # from an object to one of its parts

MOST_OBJECTS = 100_000  # of a walk, so that a global data set cannot stall it
ATOMS = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device)
WRAPPERS = (types.MethodType, functools.partial, staticmethod, classmethod, property)
CACHE: Any = type(functools.cache(id))
CONTAINERS = frozenset([dict, collections.OrderedDict, types.MappingProxyType, list, tuple])
CODE = (type, types.FunctionType, types.ModuleType, torch.nn.Module, *WRAPPERS)  # what these hold is not data
_LIBRARIES = ("fgrad", "torch", "optree", "numpy", "transformers", "peft")


class Sealed:
    """Its instances hold no tensor that can change, and have no parts."""


def walk(
    roots: Iterable[Any],
    parts_of: Callable[[Any], Iterable[Any]],
    most: int = MOST_OBJECTS,
    depth: int = MOST_OBJECTS,
) -> list[Any]:
    """The roots and all that they lead to, but for atoms. Each comes once, and the nearest first."""
    found: dict[int, Any] = {}
    for _ in range(depth):
        level = []
        for item in roots:
            if id(item) not in found and not issubclass(type(item), ATOMS):
                if len(found) == most:
                    break
                found[id(item)] = item
                level.append(item)
        if not level:
            break
        roots = itertools.chain.from_iterable(map(parts_of, level))
    return list(found.values())


def reachable(roots: Iterable[Any], most: int = MOST_OBJECTS) -> list[Any]:
    """Through closures, named globals, containers and attributes."""
    return walk(roots, parts, most)


def reachable_tensors(roots: Iterable[Any], most: int = MOST_OBJECTS) -> list[Tensor]:
    return [item for item in reachable(roots, most) if issubclass(type(item), Tensor)]


def held_arrays(item: object) -> list[Any]:
    """In its attributes, and theirs. An object and its `__dict__` are a step each."""
    near = walk(parts(item, 100), lambda part: () if isinstance(part, CODE) else parts(part, 100), depth=6)
    return [part for part in near if isinstance(part, (Tensor, np.ndarray))]


def parts(item: Any, most: int = MOST_OBJECTS) -> list[Any]:
    """What its steps lead to."""
    if type(item) in CONTAINERS:  # most objects are, and this is much faster
        return list(itertools.islice(item if isinstance(item, (list, tuple)) else item.values(), most))
    return list(edges(item, most).values())


def edges(item: Any, most: int = MOST_OBJECTS) -> dict[Step, Any]:
    found = {}
    for step in steps(item, most):
        try:
            found[step] = step(item)
        except (AttributeError, LookupError, ValueError):  # an empty cell or slot
            continue
    return found


def steps(item: Any, most: int = MOST_OBJECTS) -> Iterable[Step]:
    """The ways to its parts, with at most `most` entries of a container. They do not refer to the item."""
    kind = type(item)
    if kind is types.FunctionType:
        return [*_variables(item), *_STEPS[kind]]
    for base in kind.__mro__:
        if base in _STEPS:
            return _STEPS[base]
    found: list[Step] = []
    if issubclass(kind, (list, tuple, collections.deque)):
        found += map(operator.itemgetter, range(min(len(item), most)))
    elif issubclass(kind, (dict, types.MappingProxyType)):
        found += map(operator.itemgetter, list(itertools.islice(item, most)))
    if kind not in CONTAINERS:
        found += type, *[slot.__get__ for slot in slots(kind)], *[vars] * has_dict(kind)
    return found


def _variables(function: types.FunctionType) -> list[Step]:
    names = function.__globals__
    used = () if is_of_library(function) else names_in(function.__code__)
    return [
        *[functools.partial(cell, index) for index in range(len(function.__closure__ or ()))],
        *[functools.partial(global_of, name) for name in used if name in names],
    ]


def _attributes(*names: str) -> list[Step]:
    return list(map(operator.attrgetter, names))


def _bases(cls: type) -> tuple[type, ...] | None:
    return None if is_library(cls.__module__) else cls.__bases__


def _namespace(owner: type | types.ModuleType) -> Any:
    is_users = not is_library(owner.__module__) if isinstance(owner, type) else is_users_module(owner)
    return vars(owner) if is_users else None


_STEPS: dict[type, list[Step]] = {
    Tensor: [],
    Sealed: [],
    types.FunctionType: _attributes("__defaults__", "__kwdefaults__", "__dict__"),
    types.CellType: _attributes("cell_contents"),
    types.MethodType: _attributes("__func__", "__self__"),
    types.BuiltinMethodType: _attributes("__self__"),
    types.MethodWrapperType: _attributes("__self__"),
    functools.partial: _attributes("func", "args", "keywords", "__dict__"),
    staticmethod: _attributes("__func__"),
    classmethod: _attributes("__func__"),
    property: _attributes("fget"),
    types.ModuleType: [_namespace],
    type: [_bases, _namespace],
}


def cell(index: int, function: Any) -> Any:
    return function.__closure__[index].cell_contents


def global_of(name: str, function: Any) -> Any:
    return function.__globals__[name]


def code_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Itself, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_in(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Of globals and attributes."""
    return frozenset(name for inner in code_in(code) for name in inner.co_names)


def has_dict(kind: type) -> bool:
    return bool(kind.__dictoffset__) or issubclass(kind, threading.local)


def slots(kind: type) -> list[types.MemberDescriptorType]:
    if not hasattr(kind, "__slots__"):
        return []
    slotted = (cls for cls in kind.__mro__ if "__slots__" in vars(cls))
    return [m for cls in slotted for m in vars(cls).values() if isinstance(m, types.MemberDescriptorType)]


def slot_values(item: Any) -> dict[types.MemberDescriptorType, Any]:
    """Of those that are filled."""
    found = {}
    for slot in slots(type(item)):
        with contextlib.suppress(AttributeError):
            found[slot] = slot.__get__(item)
    return found


def cached(function: Any) -> dict[int, Any]:
    """The results that a `functools.cache` holds, by the ids of their keys. Only the collector sees them."""
    _, *held = gc.get_referents(function)
    info = function.cache_info()
    if info.maxsize is None:
        return {id(key): result for key, result in list(held[0].items())}
    del held[3 * info.currsize :]  # each entry is a key, a result and a type
    return dict(zip(map(id, held[::3]), held[1::3], strict=False))


def is_bound_in_c(item: Any) -> bool:
    """Such as `rng.random`, but not `math.sin` or `torch.add`."""
    is_method = isinstance(item, (types.BuiltinMethodType, types.MethodWrapperType))
    return is_method and not isinstance(item.__self__, (type(None), types.ModuleType, type))


@functools.lru_cache(maxsize=4096)
def is_library(module_name: object, also: tuple[str, ...] = _LIBRARIES) -> bool:
    """Its globals and classes hold nothing of the user's. The standard library always counts."""
    package = str(module_name).partition(".")[0]
    return package in sys.stdlib_module_names or package in also


def is_users_module(module: types.ModuleType) -> bool:
    if is_library(module.__name__):
        return False
    path = str(vars(module).get("__file__"))
    return "site-packages" not in path and "dist-packages" not in path


def is_of_library(function: types.FunctionType) -> bool:
    return is_library(function.__globals__.get("__name__"))


def is_users_function(function: types.FunctionType) -> bool:
    """Not of any installed package."""
    module = sys.modules.get(function.__module__)
    return module is None or is_users_module(module)


def own_bases(cls: type) -> list[type]:
    """Those that are of no library, from itself on."""
    return [base for base in cls.__mro__ if not is_library(base.__module__)]


def is_users_cache(item: Any) -> bool:
    return type(item) is CACHE and ("random" in str(item.__module__) or not is_library(item.__module__))
