"""What code can read of each kind of object, and under which names."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import io
import operator
import queue
import re
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fgrad._objects import comparisons, parts
from fgrad._objects.comparisons import BUFFERS, EVERY, MAPPINGS, SEQUENCES
from fgrad._objects.parts import Step, is_library, is_users_module
from fgrad._objects.uses import TALLIED, WHOLE, End, Span, Uses, named

MEMBERS = "**"  # among the names that are read: all that the user's classes and modules define
_MOST_MODEL_OBJECTS = 20_000
# Their subscripts run no code of the user's.
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_SUBSCRIPTED = (list, tuple, np.ndarray, np.memmap, set, *_DICTS)

# Finding the user's code in an `apply` takes longer than a small pass.
_in_models: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


class Access(NamedTuple):
    step: Step
    label: str
    uses: Uses = WHOLE


class Definitions(list[Any]):
    """What a name stands for: a cache's results, or what a class and, for `super()`, its bases define."""


def contents(item: Any, label: str) -> Iterator[Access]:
    """All that it holds besides attributes, unless it is a function or a cache."""
    if isinstance(item, SEQUENCES):
        for n in range(len(item)):
            yield Access(operator.itemgetter(n), label if type(item) is Definitions else f"{label}[{n}]")
    elif isinstance(item, MAPPINGS):
        yield from (Access(operator.methodcaller("get", key), f"{label}[{key!r}]") for key in list(item))
    elif isinstance(item, types.MethodType):
        yield from map(Access, parts.steps(item), (label, "self" if label == "f" else label))
    elif isinstance(item, parts.WRAPPERS) or parts.is_bound_in_c(item):
        yield from (Access(step, label) for step in parts.steps(item))
    elif isinstance(item, functools.cached_property):
        yield Access(operator.attrgetter("func"), label)
    elif isinstance(item, contextvars.ContextVar):
        yield Access(operator.methodcaller("get", None), label)


def entries(item: Any, label: str, uses: Uses) -> list[Access] | None:
    """Those at the constant subscripts among `uses`. None if such a use may read more."""
    kind, by_key = type(item), collections.defaultdict(set)
    for key, *rest in uses:
        if not isinstance(key, End):
            by_key[key].add(tuple(rest))
    is_plain = kind in _SUBSCRIPTED or (
        comparisons.is_table(item) and all(isinstance(k, str) for k in by_key)
    )
    if not is_plain or (uses >= TALLIED and kind is not list):
        return None
    found = []
    for key, own in by_key.items():
        index = slice(*key.bounds) if isinstance(key, Span) else key
        # `get`, because a defaultdict would put a lost key back.
        step: Step = operator.methodcaller("get", index) if kind in _DICTS else operator.itemgetter(index)
        # Then it matters whether the key is there. A defaultdict makes a log on first use.
        if step(item) is None and (own != TALLIED or kind is collections.defaultdict):
            step, own = functools.partial(_entry_or_nothing, index) if kind in _DICTS else step, {()}
        found.append(
            Access(step, f"{label}[{'...' if isinstance(key, Span) else repr(key)}]", frozenset(own))
        )
    return found


def variables(function: types.FunctionType, label: str) -> Iterator[Access]:
    """With its defaults, and the user's modules that it imports. A library's globals do not count."""
    code, uses = function.__code__, dict[str, Uses]()
    if not parts.is_of_library(function):
        uses = named(code).variables
        if "globals" in uses and parts.is_users_function(function):
            uses = uses | {name: WHOLE for name in list(function.__globals__) if name[:1] != "_"}
        for name in named(code).modules:
            if name in sys.modules and is_users_module(sys.modules[name]):
                yield Access(functools.partial(_imported, name), name)
        for name in uses:
            if name in function.__globals__ and name not in (*code.co_freevars, *code.co_cellvars):
                yield Access(functools.partial(parts.global_of, name), name, uses[name])
    for n, name in enumerate(code.co_freevars):
        yield Access(functools.partial(parts.cell, n), name, uses.get(name, WHOLE))
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            yield Access(operator.attrgetter(name), f"{label}.{name}")


def attributes_read_by(item: Any) -> Mapping[str, Uses]:
    """Of any object, when this one is called."""
    if isinstance(item, (operator.attrgetter, operator.methodcaller)):  # only its text has its names
        return dict.fromkeys(re.findall(r"\w+", repr(item)), WHOLE)
    if not isinstance(item, types.FunctionType) or parts.is_of_library(item):
        return {}
    names = named(item.__code__)
    if not parts.is_users_function(item):
        return names.attributes
    owners = (item.__globals__.get(name or "") for name in names.looks_into)
    if not all(isinstance(owner, types.ModuleType) and not is_users_module(owner) for owner in owners):
        return names.attributes | {EVERY: WHOLE, MEMBERS: WHOLE}
    return names.attributes | {EVERY: WHOLE} if names.reads_unnamed else names.attributes


def members(item: Any) -> dict[str, Step]:
    """Its attributes, but for those in the `__dict__` of an instance."""
    if isinstance(item, type):
        names = (name for cls in reversed(parts.own_bases(item)) for name in vars(cls))
        return {name: functools.partial(_inherited, name) for name in names}
    if isinstance(item, types.ModuleType) and not is_users_module(item):  # only its settings
        return {
            name: operator.attrgetter(name)
            for name, value in list(vars(item).items())
            if type(value) in (bool, int, float, str) and not name.startswith("__")
        }
    if isinstance(item, (types.ModuleType, types.FunctionType, Tensor)):
        return {name: operator.attrgetter(name) for name in list(vars(item))}
    return {slot.__name__: slot.__get__ for slot in parts.slots(type(item))}


def read_by_libraries(kind: type) -> frozenset[str]:
    """The attributes that the methods which it inherits from libraries name."""
    return frozenset().union(*(_read_by_methods(cls) for cls in kind.__mro__ if is_library(cls.__module__)))


@functools.lru_cache(maxsize=256)
def _read_by_methods(cls: type) -> frozenset[str]:
    found = (member.fget if isinstance(member, property) else member for member in vars(cls).values())
    return frozenset().union(*(named(m.__code__).attributes for m in found if type(m) is types.FunctionType))


def is_used_up(item: Any) -> bool:
    """Whether reading it moves it on, in a way that nothing can see or take back."""
    if isinstance(item, io.IOBase):
        return not item.closed and item.readable() and item not in (sys.stdout, sys.stderr)
    return hasattr(type(item), "__next__") or isinstance(item, (queue.Queue, queue.SimpleQueue))


def is_plumbing(kind: type) -> bool:
    """Objects of fgrad and of the standard library, such as a logger, which lead to much that is not used."""
    is_open = issubclass(kind, (*SEQUENCES, *MAPPINGS, *parts.WRAPPERS, types.SimpleNamespace))
    if is_open or kind.__module__ in ("builtins", "abc", "argparse"):
        return False
    return is_library(kind.__module__, also=("fgrad",))


def run_by_models(item: Any) -> list[Any]:
    """The classes and functions of the user's that an `apply` runs, and its iterators."""
    if not type(item).__module__.startswith("fgrad"):
        return []
    with contextlib.suppress(KeyError, TypeError):
        return [found for reference in _in_models[item] if (found := reference()) is not None]

    def is_wanted(part: Any) -> bool:
        is_code = isinstance(part, (type, types.FunctionType))
        return not is_library(part.__module__) if is_code else is_used_up(part)

    def leads(part: Any) -> list[Any]:
        if is_wanted(part) or (type(part) is dict and "__builtins__" in part):  # all the globals of a module
            return []
        return [found for found in parts.parts(part) if not _is_data(found)]

    found = list(filter(is_wanted, parts.walk([item], leads, _MOST_MODEL_OBJECTS)))
    with contextlib.suppress(TypeError):  # no hash, or no weak references
        _in_models[item] = list(map(weakref.ref, found))
    return found


def _is_data(item: Any) -> bool:
    return isinstance(item, BUFFERS) or comparisons.is_table(item) or bool(comparisons.as_a_whole(item))


def changeable_results(cache: Any) -> dict[int, Any]:
    return {key: result for key, result in parts.cached(cache).items() if not comparisons.is_fixed(result)}


def _inherited(name: str, cls: type) -> Definitions:
    return Definitions([vars(base)[name] for base in cls.__mro__ if name in vars(base)])


def _entry_or_nothing(key: Any, mapping: Mapping[Any, Any]) -> tuple[Any, ...] | None:
    return (mapping[key],) if key in mapping else None


def _imported(name: str, _: object) -> types.ModuleType:
    return sys.modules[name]
