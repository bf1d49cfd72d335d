"""The tensors that a function can reach without being passed them, and how to read them again."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import itertools
import operator
import sys
import threading
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Step = Callable[[Any], Any]

_MOST_OBJECTS = 100_000  # nearest first, so that a global data set cannot stall the search
_ENDS = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device)
_LIBRARIES = ("fgrad", "torch", "numpy", "transformers", "peft")
WRAPPERS = (types.MethodType, functools.partial, staticmethod, classmethod, property)
CACHE: type = type(functools.cache(id))
_C_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_DEFAULTS = [operator.attrgetter(name) for name in ("__defaults__", "__kwdefaults__")]
_MODULE_NAMES = ("__name__", "__builtins__", "__package__", "__spec__", "__loader__", "__file__")
_STORES = {dis.opmap[f"{verb}_{what}"] for verb in ("STORE", "DELETE") for what in ("GLOBAL", "DEREF")}


class Sealed:
    """Its instances hold no tensor that can change, and are not searched."""


class Closures:
    """A search from some roots through closures, named globals, containers and attributes."""

    def __init__(self, roots: Sequence[Any], most_objects: int = _MOST_OBJECTS) -> None:
        self.objects: list[Any] = [roots]
        self._links: list[tuple[int, Step, int]] = []  # (parent, step, child); a child's first link found it
        places = {id(roots): 0}
        for parent, item in enumerate(self.objects):
            if issubclass(type(item), Tensor):
                continue
            for step, child in itertools.islice(children(item), most_objects):
                if issubclass(type(child), _ENDS):
                    continue
                if id(child) not in places:
                    if len(self.objects) == most_objects:
                        break
                    places[id(child)] = len(self.objects)
                    self.objects.append(child)
                self._links.append((parent, step, places[id(child)]))

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [item for item in self.objects if issubclass(type(item), Tensor)]

    def reader(self, identities: Collection[int]) -> tuple[Reader, list[Tensor]]:
        """A reader of the tensors with these ids, and what it gives now."""
        wanted = [
            n for n, item in enumerate(self.objects) if isinstance(item, Tensor) and id(item) in identities
        ]
        parents = collections.defaultdict(list)
        for parent, _, child in self._links:
            parents[child].append(parent)
        needed, pending = {0}, list(wanted)
        while pending:
            if (place := pending.pop()) not in needed:
                needed.add(place)
                pending += parents[place]
        places = {old: new for new, old in enumerate(sorted(needed))}
        links = [
            (places[parent], step, places[child]) for parent, step, child in self._links if child in places
        ]
        sizes = [
            (new, len(self.objects[old]))
            for old, new in places.items()
            if isinstance(self.objects[old], (dict, collections.UserDict, list, tuple, collections.deque))
        ]
        return Reader(links, sizes, [places[n] for n in wanted]), [self.objects[n] for n in wanted]


class Reader:
    """Walks the same ways again. It holds none of the objects."""

    def __init__(
        self, links: list[tuple[int, Step, int]], sizes: list[tuple[int, int]], wanted: list[int]
    ) -> None:
        self._links, self._sizes, self._wanted = links, sizes, wanted

    def __call__(self, roots: Sequence[Any]) -> list[Any] | None:
        """None if a way is gone, a container has another size, or two ways to one object have parted."""
        if not self._wanted:
            return []
        found = [roots]
        try:
            for parent, step, child in self._links:
                value = step(found[parent])
                if child == len(found):
                    found.append(value)
                elif found[child] is not value:
                    return None
            if any(len(found[place]) != size for place, size in self._sizes):
                return None
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        return [found[place] for place in self._wanted]


def children(item: Any) -> Iterator[tuple[Step, Any]]:
    for step in steps(item):
        try:
            yield step, step(item)
        except (AttributeError, LookupError, ValueError):  # an empty cell or slot
            continue


def steps(item: Any) -> Iterable[Step]:
    if isinstance(item, types.FunctionType):
        cells = [functools.partial(cell, index) for index in range(len(item.__closure__ or ()))]
        names = () if is_library(item.__globals__.get("__name__")) else _names(item.__code__)
        named = [functools.partial(global_of, name) for name in names if name in item.__globals__]
        return [*cells, *named, *_DEFAULTS, *[vars] * bool(vars(item))]
    if isinstance(item, (Tensor, Sealed)):
        return ()
    if isinstance(item, (list, tuple, collections.deque)):
        return map(operator.itemgetter, range(len(item)))
    if isinstance(item, (dict, collections.UserDict, types.MappingProxyType)):
        return map(operator.itemgetter, list(itertools.islice(item, _MOST_OBJECTS)))
    if isinstance(item, _C_METHODS):
        return [operator.attrgetter("__self__")] if is_bound_in_c(item) else []
    if isinstance(item, types.MethodType):
        return map(operator.attrgetter, ("__func__", "__self__"))
    if isinstance(item, functools.partial):
        return map(operator.attrgetter, ("func", "args", "keywords"))
    if isinstance(item, (staticmethod, classmethod, property)):
        return [operator.attrgetter("fget" if isinstance(item, property) else "__func__")]
    if isinstance(item, types.ModuleType):
        return [vars] if is_users_module(item) else []
    if isinstance(item, type):
        if is_library(item.__module__):
            return ()
        return [operator.attrgetter("__bases__"), *(functools.partial(_member, name) for name in vars(item))]
    return [type, *(slot.__get__ for slot in slots(type(item))), *[vars] * has_dict(type(item))]


def is_bound_in_c(item: Any) -> bool:
    """Such as `rng.random`, but not `math.sin` or `torch.add`."""
    return isinstance(item, _C_METHODS) and not isinstance(
        item.__self__, (type(None), types.ModuleType, type)
    )


def is_users_cache(item: Any) -> bool:
    return type(item) is CACHE and ("random" in str(item.__module__) or not is_library(item.__module__))


def cached(function: Any) -> dict[int, Any]:
    """The results that a `functools.cache` holds, by the ids of their keys. Only the collector sees them."""
    _, *held = gc.get_referents(function)
    info = function.cache_info()
    if info.maxsize is None:
        return {id(key): result for key, result in list(held[0].items())}
    del held[3 * info.currsize :]  # each entry is a key, a result and a type
    return dict(zip(map(id, held[::3]), held[1::3], strict=False))


def has_dict(kind: type) -> bool:
    return bool(kind.__dictoffset__) or issubclass(kind, threading.local)


def slots(kind: type) -> list[types.MemberDescriptorType]:
    slotted = (cls for cls in kind.__mro__ if "__slots__" in vars(cls))
    return [m for cls in slotted for m in vars(cls).values() if isinstance(m, types.MemberDescriptorType)]


def is_library(module_name: object, also: Collection[str] = _LIBRARIES) -> bool:
    """Its globals and classes hold nothing of the user's. The standard library always counts."""
    package = str(module_name).partition(".")[0]
    return package in sys.stdlib_module_names or package in also


def is_users_module(module: types.ModuleType) -> bool:
    path = str(vars(module).get("__file__"))
    return not is_library(module.__name__) and "site-packages" not in path and "dist-packages" not in path


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def cell(index: int, function: Any) -> Any:
    return function.__closure__[index].cell_contents


def global_of(name: str, function: Any) -> Any:
    return function.__globals__[name]


def _member(name: str, cls: type) -> Any:
    return vars(cls)[name]


def bound_now(function: Any) -> Any:
    """A function whose variables keep the values that they have now, whatever a loop binds them to next."""
    return Binding(function).function


class Binding:
    """Makes `bound_now(function)`. Variables that `functions` assign to stay the user's own."""

    def __init__(self, function: Any, functions: Iterable[types.FunctionType] = ()) -> None:
        self.values: dict[Hashable, Any] = {}  # that were kept, by variable
        self._twins: dict[int, Any] = {}
        self._originals: list[Any] = []  # so that their ids stay theirs
        self._assigned = {key for f in functions for key, name in variables(f) if name in _stored(f.__code__)}
        self.function = self._bound(function)

    def _bound(self, function: Any) -> Any:
        if type(function) is functools.partial:
            return functools.partial(self._bound(function.func), *function.args, **function.keywords)
        if type(function) is types.MethodType:
            return types.MethodType(self._bound(function.__func__), function.__self__)
        if type(function) is not types.FunctionType:
            return function
        if id(function) in self._twins:
            return self._twins[id(function)]
        code, given = function.__code__, function.__globals__
        named = [name for name in _names(code) if name in given]
        keeps_globals = (
            is_library(given.get("__name__"))
            or not _names(code).isdisjoint(("globals", "eval", "exec"))
            or any((id(given), name) in self._assigned for name in _names(code))
        )
        # Only those that it names, or it would keep a whole notebook alive.
        names = given if keeps_globals else {n: given[n] for n in (*named, *_MODULE_NAMES) if n in given}
        theirs = function.__closure__ or ()
        cells = tuple(cell if id(cell) in self._assigned else types.CellType() for cell in theirs)
        self._twins[id(function)] = twin = types.FunctionType(code, names, None, function.__defaults__, cells)
        self._originals.append(function)
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        for own, original in zip(cells, theirs, strict=True):
            with contextlib.suppress(ValueError):  # not yet bound
                if own is not original:
                    self.values[id(original)] = original.cell_contents
                    own.cell_contents = self._bound(original.cell_contents)
        for name in () if keeps_globals else named:
            self.values[id(given), name] = value = given[name]
            if _is_users_function(value, given):
                names[name] = self._bound(value)
        return twin


def _is_users_function(value: Any, beside: dict[str, Any]) -> bool:
    if type(value) is not types.FunctionType:
        return type(value) in (functools.partial, types.MethodType)
    module = sys.modules.get(value.__module__)
    return value.__globals__ is beside or module is None or is_users_module(module)


def variables(function: types.FunctionType) -> Iterator[tuple[Hashable, str]]:
    """The names of its cells and possible globals, after keys that other functions with these share."""
    yield from zip(map(id, function.__closure__ or ()), function.__code__.co_freevars, strict=True)
    if not is_library(function.__globals__.get("__name__")):
        yield from (((id(function.__globals__), name), name) for name in _names(function.__code__))


@functools.lru_cache(maxsize=4096)
def _stored(code: types.CodeType) -> frozenset[str]:
    inner = (_stored(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    if _STORES.isdisjoint(code.co_code[::2]):
        return frozenset().union(*inner)
    return frozenset(op.argval for op in dis.get_instructions(code) if op.opcode in _STORES).union(*inner)
