"""The Python state that a function names, and whether it is still what a graph was traced with.

Containers, functions and plain objects are compared by their parts, so an equal one may take their place.
"""

from __future__ import annotations

import array
import collections
import contextvars
import dataclasses
import functools
import io
import operator
import os
import queue
import re
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fgrad.transforms import closures
from fgrad.transforms.closures import Sealed, Step
from fgrad.transforms.jit import comparisons
from fgrad.transforms.jit.comparisons import EVERY, MAPPINGS, SEQUENCES, Test, has_type, is_same
from fgrad.transforms.jit.uses import TALLIED, WHOLE, End, Span, Uses, named

# What one call may spend on comparisons, in checks of about 0.1 µs. Beyond that, compiling gains nothing.
MOST_CHECKS = 100_000
ENTRIES_PER_CHECK, BYTES_PER_CHECK = 20, 500  # of what is compared in bulk
_MEMBERS = "**"  # among the names that are read: all that the user's classes and modules define
_LONG = 100  # entries; a longer container is visited last, and compared in bulk if it can be
_MOST_MODEL_OBJECTS = 20_000
_BUFFERS = (np.ndarray, bytearray, array.array)
# Their subscripts run no code of the user's.
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_SUBSCRIPTED = (list, tuple, np.ndarray, np.memmap, set, *_DICTS)
# A module's hooks, parameters, buffers and children.
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))]
GONE = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)  # the last from `==` on tensors
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or"
_PROTOCOLS = (
    "call getattr setattr getitem setitem missing iter reversed len contains enter exit get set "
    "bool int float index neg abs str format eq lt le gt ge array torch_function"
)
# Methods that run without being named.
_IMPLICIT = (
    ["forward", "backward", "setup_context", "jvp"]
    + [f"__{name}__" for name in _PROTOCOLS.split()]
    + [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")]
)

# (parent, step, test, twin, label). The parent is the place of an earlier check; 0 is the roots.
# Without a test, the value must be the object at the place `twin`. Plain tuples unpack fastest.
Check = tuple[int, Step, Test | None, int, str]


class Guard:
    """It keeps no function or model alive."""

    def __init__(
        self, survey: Survey, read_anew: Collection[int], environment: Mapping[str, str | None]
    ) -> None:
        """A tensor whose id is not among `read_anew` must stay the same object."""
        self._checks = [
            (parent, step, is_same(item), twin, label)
            if isinstance(item, Tensor) and id(item) not in read_anew
            else (parent, step, test, twin, label)
            for (parent, step, test, twin, label), item in zip(survey.checks, survey.objects[1:], strict=True)
        ]
        self._checks += [
            (0, functools.partial(_variable, name), functools.partial(operator.eq, value), 0, f"${name}")
            for name, value in environment.items()
        ]

    def change(self, roots: Sequence[Any]) -> str | None:
        """The name of something that has changed."""
        found = [roots]
        try:
            for parent, step, test, twin, label in self._checks:
                value = step(found[parent])
                if not (test(value) if test else value is found[twin]):
                    return label
                found.append(value)
        except GONE:
            return label
        return None

    def fetch(self, roots: Sequence[Any], place: int) -> Any:
        if not place:
            return roots
        parent, step, *_ = self._checks[place - 1]
        return step(self.fetch(roots, parent))


class _Part(NamedTuple):
    parent: int
    step: Step
    label: str
    is_internal: bool = False  # an object of fgrad or of the standard library holds it
    uses: Uses = WHOLE


class _Definitions(list[Any]):
    """What a name stands for: a cache's results, or what a class and, for `super()`, its bases define."""


class Survey:
    """Follows only the attributes and entries that some code on the way uses: a data set stays out.

    With `ran`, the ids of the code that a trace ran, it passes over the other functions.
    """

    def __init__(self, roots: Sequence[Any], ran: Collection[int] | None = None) -> None:
        self.checks: list[Check] = []
        self.objects: list[Any] = [roots]  # by place
        self.names: dict[str, Uses] = dict.fromkeys(_IMPLICIT, WHOLE)  # of attributes
        self.logs: list[int] = []  # the places of lists that are appended to
        self.read_lists: set[int] = set()  # the ids of those that are used in any other way
        self.iterator: str | None = None
        self.too_large: str | None = None
        self.unimported: list[str] = []  # modules that a function would import
        self._ran, self._budget = ran, MOST_CHECKS
        self._places: dict[tuple[int, bool], int] = {}
        self._pending = collections.deque(
            _Part(
                0,
                operator.itemgetter(n),
                (root if isinstance(root, type) else type(root)).__name__ if n else "f",
            )
            for n, root in enumerate(roots)
        )
        self._long: collections.deque[_Part] = collections.deque()
        self._members: dict[str, list[_Part]] = collections.defaultdict(list)
        self._namespaces: list[int] = []
        while self._pending or self._long:
            is_last = not self._pending
            self._visit((self._pending or self._long).popleft(), is_last)
        self.read = frozenset(name for name, uses in self.names.items() if uses != TALLIED)
        for place in self._namespaces:
            parent, step, _, twin, label = self.checks[place - 1]
            test = comparisons.GainsNoneOf(self.read, frozenset(self.objects[place]))
            self.checks[place - 1] = parent, step, test, twin, label

    def _add(self, part: _Part, item: Any, test: Test | None, twin: int = 0) -> int:
        self.checks.append((part.parent, part.step, test, twin, part.label))
        self.objects.append(item)
        return len(self.checks)

    def _affords(self, cost: int, label: str) -> bool:
        if cost > self._budget:
            self.too_large = self.too_large or label
            return False
        self._budget -= cost
        return True

    def _visit(self, part: _Part, is_last: bool) -> None:
        try:
            item = part.step(self.objects[part.parent])
        except GONE:  # an empty cell or slot
            return
        if isinstance(item, Sealed) or not self._affords(1, part.label):
            return
        if type(item) is list and part.uses != TALLIED:
            self.read_lists.add(id(item))
        if () not in part.uses and self._visit_in_part(part, item):
            return
        is_sized = isinstance(item, (*SEQUENCES, *MAPPINGS, set, *_BUFFERS)) or comparisons.is_table(item)
        if is_sized and _size(item) > _LONG:
            if not is_last:
                self._long.append(part)
                return
            if self._visit_in_bulk(part, item):
                return
        if (test := comparisons.as_a_whole(item)) is not None:
            place = self._add(part, item, test)
            if isinstance(item, str):  # it may reach `getattr`
                self._read({item: WHOLE})
            elif isinstance(item, Tensor) and vars(item):
                self._attributes(place, item, part.label, part.is_internal, is_built=False)
            elif isinstance(item, (set, frozenset)) and not all(map(comparisons.as_a_whole, item)):
                self._pending.append(_Part(place, tuple, part.label, part.is_internal))
        else:
            self._visit_parts(part, item)

    def _visit_in_part(self, part: _Part, item: Any) -> bool:
        """Whether less than all of it needs comparing."""
        kind = type(item)
        if part.uses == TALLIED and item is None:
            return True
        if kind is _Definitions:
            place = self._add(part, item, comparisons.has_size_of(item))
            self._pending += (part._replace(parent=place, step=step) for step in closures.steps(item))
            return True
        entries = collections.defaultdict(set)
        for first, *rest in part.uses:
            entries[first].add(tuple(rest))
        is_log, is_measured = entries.pop(End.TALLY, None), entries.pop(End.SIZE, None)
        is_plain = kind in _SUBSCRIPTED or (comparisons.is_table(item) and all(map(_is_label, entries)))
        if not is_plain or (is_log and kind is not list):
            return False
        parts = []
        for key, uses in entries.items():
            index = slice(*key.bounds) if isinstance(key, Span) else key
            # `get`, because a defaultdict would put a lost key back.
            step: Step = operator.methodcaller("get", index) if kind in _DICTS else operator.itemgetter(index)
            try:
                # Then it matters whether the key is there. A defaultdict makes a log on first use.
                if step(item) is None and (uses != TALLIED or kind is collections.defaultdict):
                    step = functools.partial(_entry_or_nothing, index) if kind in _DICTS else step
                    uses = {()}
            except GONE:
                return False
            label = f"{part.label}[{'...' if isinstance(key, Span) else repr(key)}]"
            parts.append(part._replace(step=step, label=label, uses=frozenset(uses)))
        place = self._add(part, item, comparisons.has_size_of(item) if is_measured else has_type(kind))
        self._pending += (entry._replace(parent=place) for entry in parts)
        self.logs += [place] if is_log else []
        return True

    def _visit_in_bulk(self, part: _Part, item: Any) -> bool:
        """Whether nothing is left to do for this long container."""
        if isinstance(item, _BUFFERS):
            return not self._affords(_size(item) * _item_size(item) // BYTES_PER_CHECK, part.label)
        if comparisons.is_table(item):  # its entries may be objects
            return not self._affords(item.size // ENTRIES_PER_CHECK, part.label)
        if bulk := comparisons.in_bulk(item, self._budget * ENTRIES_PER_CHECK):
            self._affords(bulk[1] // ENTRIES_PER_CHECK, part.label)
            self._add(part, item, bulk[0])
            return True
        return len(item) > self._budget and not self._affords(len(item), part.label)

    def _visit_parts(self, part: _Part, item: Any) -> None:
        _, step, label, is_internal, _ = part
        is_built = isinstance(item, type) and not (step is type or is_internal or label == "__class__")
        key = id(item), is_built
        if key in self._places and not isinstance(item, tuple):
            if not isinstance(item, (type, types.ModuleType)):
                self._add(part, item, None, self._places[key])
            elif step is not type:
                self._add(part, item, is_same(item))
            return
        if _is_used_up(item):
            self.iterator = self.iterator or label
        is_plumbing = _is_plumbing(type(item))
        is_opaque = is_internal and is_plumbing and not dataclasses.is_dataclass(item)
        test = is_same(item) if is_opaque else comparisons.is_like(item)
        self._places[key] = place = self._add(part, item, test)
        if is_opaque:
            for shared in self._shared(item):
                if _is_used_up(shared):
                    self.iterator = self.iterator or f"{type(shared).__name__} in the model"
                else:
                    target = functools.partial(_target, weakref.ref(shared))
                    self._pending.append(_Part(place, target, label, is_internal))
            return
        is_internal = is_plumbing or (is_internal and isinstance(item, (*SEQUENCES, *MAPPINGS)))
        parts = [_Part(place, get, name, is_internal, uses) for get, name, uses in self._parts(item, label)]
        self._attributes(place, item, label, is_internal, is_built=is_built)
        self._pending += parts

    def _shared(self, item: Any) -> Iterable[Any]:
        return _shared_by_models(item)

    def _parts(self, item: Any, label: str) -> Iterator[tuple[Step, str, Uses]]:
        if isinstance(item, SEQUENCES):
            for n in range(len(item)):
                yield operator.itemgetter(n), label if type(item) is _Definitions else f"{label}[{n}]", WHOLE
        elif isinstance(item, MAPPINGS):
            yield from ((operator.methodcaller("get", key), f"{label}[{key!r}]", WHOLE) for key in list(item))
        elif isinstance(item, types.FunctionType):
            yield from self._variables(item, label)
        elif isinstance(item, types.MethodType):
            yield operator.attrgetter("__func__"), label, WHOLE
            yield operator.attrgetter("__self__"), "self" if label == "f" else label, WHOLE
        elif isinstance(item, closures.WRAPPERS) or closures.is_bound_in_c(item):
            yield from ((step, label, WHOLE) for step in closures.steps(item))
        elif isinstance(item, (operator.attrgetter, operator.methodcaller)):  # only its text has its names
            self._read(dict.fromkeys(re.findall(r"\w+", repr(item)), WHOLE))
        elif isinstance(item, functools.cached_property):
            yield operator.attrgetter("func"), label, WHOLE
        elif isinstance(item, contextvars.ContextVar):
            yield operator.methodcaller("get", None), label, WHOLE
        elif closures.is_users_cache(item) and (results := changeable_results(item)):
            yield self._reader_of(results), f"{label}()", WHOLE

    def _reader_of(self, results: dict[int, Any]) -> Step:
        """Of a cache, which may gain others."""
        return functools.partial(_cached, list(results))

    def _variables(self, function: types.FunctionType, label: str) -> Iterator[tuple[Step, str, Uses]]:
        code, uses = function.__code__, dict[str, Uses]()
        if not closures.is_library(function.__globals__.get("__name__")):
            if self._ran is not None and id(code) not in self._ran:
                return
            uses = named(code).variables
            self._read(named(code).attributes)
            if _is_users(function):
                owners = (function.__globals__.get(name or "") for name in named(code).looks_into)
                if not all(
                    isinstance(owner, types.ModuleType) and not closures.is_users_module(owner)
                    for owner in owners
                ):
                    self._read({EVERY: WHOLE, _MEMBERS: WHOLE})
                elif named(code).reads_unnamed:
                    self._read({EVERY: WHOLE})
                if "globals" in uses:
                    uses = uses | {name: WHOLE for name in list(function.__globals__) if name[:1] != "_"}
            for name in named(code).modules:
                if name not in sys.modules:
                    self.unimported.append(name)
                elif closures.is_users_module(sys.modules[name]):
                    yield functools.partial(_imported, name), name, WHOLE
            for name in uses:
                if name in function.__globals__ and name not in (*code.co_freevars, *code.co_cellvars):
                    yield functools.partial(closures.global_of, name), name, uses[name]
        for n, name in enumerate(code.co_freevars):
            yield functools.partial(closures.cell, n), name, uses.get(name, WHOLE)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                yield operator.attrgetter(name), f"{label}.{name}", WHOLE

    def _attributes(self, place: int, item: Any, label: str, is_internal: bool, *, is_built: bool) -> None:
        """`is_built`: a class is itself named, so that the function may make instances."""
        kind, read, is_users = type(item), frozenset[str](), False
        members: dict[str, tuple[int, Step]] = {}
        if isinstance(item, type):
            own = [cls for cls in item.__mro__ if not closures.is_library(cls.__module__)]
            for cls in reversed(own):
                members |= {name: (place, functools.partial(_inherited, name)) for name in vars(cls)}
            read = _read_by_libraries(item) - {"__init__"} if own else read
            read |= {"__init__", "__post_init__"} if is_built else set()
        elif isinstance(item, types.ModuleType):
            is_users = closures.is_users_module(item)
            members = {
                name: (place, operator.attrgetter(name))
                for name, value in list(vars(item).items())
                if is_users or (type(value) in (bool, int, float, str) and not name.startswith("__"))
            }
        elif isinstance(item, (types.FunctionType, Tensor)):
            members = {name: (place, operator.attrgetter(name)) for name in vars(item)}
        elif not isinstance(item, closures.WRAPPERS) and kind is not _Definitions:
            if not closures.is_library(kind.__module__):
                self._pending.append(_Part(place, type, label))
            members = {slot.__name__: (place, slot.__get__) for slot in closures.slots(kind)}
            if closures.has_dict(kind):
                self._namespaces.append(own_place := self._add(_Part(place, vars, label), vars(item), None))
                members |= {name: (own_place, operator.itemgetter(name)) for name in list(vars(item))}
                tables = _TABLES if isinstance(item, nn.Module) else []
                empty = [name for name in tables if not vars(item).get(name, True)]
                if len(empty) > 1:  # most of a model, so one check for all
                    together = _Part(own_place, operator.itemgetter(*empty), label)
                    self._add(together, None, comparisons.are_empty)
                    members = {name: member for name, member in members.items() if name not in empty}
            is_record = _is_plumbing(kind) and kind.__module__.startswith("fgrad")
            is_record |= isinstance(item, MAPPINGS)  # it may be its own `__dict__`
            read = frozenset(members) if is_record else _read_by_libraries(kind) | {"__wrapped__"}
        is_data = not (
            isinstance(item, (type, types.ModuleType, types.FunctionType, Tensor)) or _is_plumbing(kind)
        )
        for name, (parent, step) in members.items():
            part = _Part(parent, step, f"{label}.{name}", is_internal)
            is_member = (isinstance(item, type) or is_users) and not name.startswith("__")
            wildcard = EVERY if is_data else _MEMBERS if is_member else None
            if name in read or self.names.get(name) == WHOLE or wildcard in self.names:
                self._pending.append(part)
                continue
            if name in self.names:
                self._pending.append(part._replace(uses=self.names[name]))
            for waiting in (name, wildcard) if wildcard else (name,):
                self._members[waiting].append(part)

    def _read(self, attributes: Mapping[str, Uses]) -> None:
        for name, uses in attributes.items():
            before = self.names.get(name, frozenset())
            if before != WHOLE and (new := uses - before):
                self.names[name] = WHOLE if () in new else before | new
                self._pending += (part._replace(uses=new) for part in self._members.get(name, ()))


def _size(item: Any) -> int:
    return item.size if isinstance(item, np.ndarray) or comparisons.is_table(item) else len(item)


def _is_label(key: Any) -> bool:
    return isinstance(key, str)


def _item_size(buffer: Any) -> int:
    return getattr(buffer, "itemsize", 1)


def _is_used_up(item: Any) -> bool:
    """Whether reading it moves it on, in a way that nothing can see or take back."""
    if isinstance(item, io.IOBase):
        return not item.closed and item.readable() and item not in (sys.stdout, sys.stderr)
    return hasattr(type(item), "__next__") or isinstance(item, (queue.Queue, queue.SimpleQueue))


def _is_plumbing(kind: type) -> bool:
    """Objects of fgrad and of the standard library, such as a logger, which lead to much that is not used."""
    is_open = issubclass(kind, (*SEQUENCES, *MAPPINGS, *closures.WRAPPERS, types.SimpleNamespace))
    if is_open or kind.__module__ in ("builtins", "abc", "argparse"):
        return False
    return closures.is_library(kind.__module__, also=("fgrad",))


def _shared_by_models(item: Any) -> Iterator[Any]:
    """The classes and functions of the user's that an `apply` runs, and its iterators."""
    pending, seen = [item] if type(item).__module__.startswith("fgrad") else [], {id(item)}
    for parent in pending:
        for _, child in closures.children(parent):
            if id(child) in seen or len(seen) > _MOST_MODEL_OBJECTS:
                continue
            if isinstance(child, _BUFFERS) or comparisons.is_table(child) or comparisons.as_a_whole(child):
                continue
            seen.add(id(child))
            if type(child) is dict and "__builtins__" in child:  # all the globals of a module
                continue
            if _is_used_up(child) or (
                isinstance(child, types.FunctionType) and not closures.is_library(child.__module__)
            ):
                yield child
            elif not isinstance(child, type):
                pending.append(child)
            elif not closures.is_library(child.__module__):
                yield child


def _is_users(function: types.FunctionType) -> bool:
    module = sys.modules.get(function.__module__)
    return module is None or closures.is_users_module(module)


def _read_by_libraries(kind: type) -> frozenset[str]:
    bases = (cls for cls in kind.__mro__ if closures.is_library(cls.__module__))
    return frozenset().union(*map(_read_by_methods, bases))


@functools.lru_cache(maxsize=256)
def _read_by_methods(cls: type) -> frozenset[str]:
    members = (member.fget if isinstance(member, property) else member for member in vars(cls).values())
    return frozenset().union(
        *(named(m.__code__).attributes for m in members if type(m) is types.FunctionType)
    )


def changeable_results(cache: Any) -> dict[int, Any]:
    results = closures.cached(cache).items()
    return {key: result for key, result in results if not comparisons.is_fixed(result)}


def _cached(keys: list[int], cache: Any) -> _Definitions:
    return _Definitions(map(closures.cached(cache).__getitem__, keys))


def _inherited(name: str, cls: type) -> _Definitions:
    return _Definitions([vars(base)[name] for base in cls.__mro__ if name in vars(base)])


def _entry_or_nothing(key: Any, mapping: Mapping[Any, Any]) -> tuple[Any, ...] | None:
    return (mapping[key],) if key in mapping else None


def _imported(name: str, _: object) -> types.ModuleType:
    return sys.modules[name]


def _variable(name: str, _: object) -> str | None:
    return os.environ.get(name)


def _target(reference: Callable[[], Any], _: object) -> Any:
    return reference()
