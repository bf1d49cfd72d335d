"""The Python state that a function names, as a list of checks.

Containers, functions and plain objects are compared by their parts, so an equal one may take their place.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fgrad._objects import accesses, comparisons, parts
from fgrad._objects.accesses import MEMBERS, Access, Definitions, is_plumbing, is_used_up
from fgrad._objects.comparisons import BUFFERS, EVERY, MAPPINGS, SEQUENCES, Test, has_type, is_same
from fgrad._objects.parts import Sealed, Step
from fgrad._objects.uses import TALLIED, WHOLE, End, Uses, named

# What one call may spend on comparisons, in checks of about 0.1 µs. Beyond that, compiling gains nothing.
MOST_CHECKS = 100_000
ENTRIES_PER_CHECK, BYTES_PER_CHECK = 20, 500  # of what is compared in bulk
_LONG = 100  # entries; a longer container is visited last, and compared in bulk if it can be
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

# (parent, step, test, twin). The parent is the place of an earlier check; 0 is the roots.
# Without a test, the value must be the object at the place `twin`. Plain tuples unpack fastest.
Check = tuple[int, Step, Test | None, int]


class _Part(NamedTuple):
    parent: int
    step: Step
    label: str
    is_internal: bool = False  # an object of fgrad or of the standard library holds it
    uses: Uses = WHOLE


class Dependencies:
    """Follows only the attributes and entries that some code on the way uses: a data set stays out.

    With `ran`, the ids of the code that a trace ran, it passes over the other functions.
    """

    def __init__(self, roots: Sequence[Any], ran: Collection[int] | None = None) -> None:
        self.checks: list[Check] = []
        self.objects: list[Any] = [roots]  # by place
        self.labels = [""]  # likewise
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
            parent, step, _, twin = self.checks[place - 1]
            test = comparisons.GainsNoneOf(self.read, frozenset(self.objects[place]))
            self.checks[place - 1] = parent, step, test, twin

    def _add(self, part: _Part, item: Any, test: Test | None, twin: int = 0) -> int:
        self.checks.append((part.parent, part.step, test, twin))
        self.labels.append(part.label)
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
        is_sized = isinstance(item, (*SEQUENCES, *MAPPINGS, set, *BUFFERS)) or comparisons.is_table(item)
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
                self._attributes(part._replace(parent=place), item)
            elif isinstance(item, (set, frozenset)) and not all(map(comparisons.as_a_whole, item)):
                self._pending.append(_Part(place, tuple, part.label, part.is_internal))
        else:
            self._visit_parts(part, item)

    def _visit_in_part(self, part: _Part, item: Any) -> bool:
        """Whether less than all of it needs comparing."""
        if part.uses == TALLIED and item is None:
            return True
        if type(item) is Definitions:
            found = [access._replace(uses=part.uses) for access in accesses.contents(item, part.label)]
            self._follow(self._add(part, item, comparisons.has_size_of(item)), found, part.is_internal)
            return True
        try:
            entries = accesses.entries(item, part.label, part.uses)
        except GONE:
            return False
        if entries is not None:
            is_measured = (End.SIZE,) in part.uses
            place = self._add(
                part, item, comparisons.has_size_of(item) if is_measured else has_type(type(item))
            )
            self._follow(place, entries, part.is_internal)
            self.logs += [place] if part.uses >= TALLIED else []
        return entries is not None

    def _follow(self, place: int, found: Iterable[Access], is_internal: bool) -> None:
        self._pending += (_Part(place, step, label, is_internal, uses) for step, label, uses in found)

    def _visit_in_bulk(self, part: _Part, item: Any) -> bool:
        """Whether nothing is left to do for this long container."""
        if isinstance(item, BUFFERS):
            return not self._affords(
                _size(item) * getattr(item, "itemsize", 1) // BYTES_PER_CHECK, part.label
            )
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
        if is_used_up(item):
            self.iterator = self.iterator or label
        is_opaque = is_internal and is_plumbing(type(item)) and not dataclasses.is_dataclass(item)
        test = is_same(item) if is_opaque else comparisons.is_like(item)
        self._places[key] = place = self._add(part, item, test)
        if is_opaque:
            for shared in accesses.run_by_models(item):
                if is_used_up(shared):
                    self.iterator = self.iterator or f"{type(shared).__name__} in the model"
                else:
                    target = functools.partial(_target, weakref.ref(shared))
                    self._pending.append(_Part(place, target, label, is_internal))
            return
        is_internal = is_plumbing(type(item)) or (is_internal and isinstance(item, (*SEQUENCES, *MAPPINGS)))
        contents = self._contents(item, label)
        self._attributes(_Part(place, step, label, is_internal), item, is_built)
        self._follow(place, contents, is_internal)

    def _contents(self, item: Any, label: str) -> Iterable[Access]:
        if parts.is_users_cache(item) and (results := accesses.changeable_results(item)):
            return [Access(self._reader_of(results), f"{label}()")]
        is_function = isinstance(item, types.FunctionType)
        if is_function and not parts.is_of_library(item):
            if not self._may_run(item):
                return ()
            self.unimported += named(item.__code__).modules - sys.modules.keys()
        self._read(accesses.attributes_read_by(item))
        return accesses.variables(item, label) if is_function else accesses.contents(item, label)

    def _may_run(self, function: types.FunctionType) -> bool:
        return self._ran is None or id(function.__code__) in self._ran

    def _reader_of(self, results: dict[int, Any]) -> Step:
        """Of a cache, which may gain others."""
        return functools.partial(_cached, list(results))

    def _attributes(self, at: _Part, item: Any, is_built: bool = False) -> None:
        """The item is at `at.parent`. `is_built`: a class is itself named, so that it may get instances."""
        kind, read, wildcard = type(item), frozenset[str](), None
        if isinstance(item, parts.WRAPPERS) or kind is Definitions:
            return
        members = {name: (at.parent, step) for name, step in accesses.members(item).items()}
        if isinstance(item, type):
            read, wildcard = accesses.read_by_libraries(item) - {"__init__"} if members else read, MEMBERS
            read |= {"__init__", "__post_init__"} if is_built else set()
        elif isinstance(item, types.ModuleType):
            wildcard = MEMBERS if parts.is_users_module(item) else None
        elif not isinstance(item, (types.FunctionType, Tensor)):
            if not parts.is_library(kind.__module__):
                self._pending.append(_Part(at.parent, type, at.label))
            members |= self._namespace(at, item) if parts.has_dict(kind) else {}
            is_record = is_plumbing(kind) and kind.__module__.startswith("fgrad")
            is_record |= isinstance(item, MAPPINGS)  # it may be its own `__dict__`
            read = frozenset(members) if is_record else accesses.read_by_libraries(kind) | {"__wrapped__"}
            wildcard = None if is_plumbing(kind) else EVERY
        for name, (parent, step) in members.items():
            part = _Part(parent, step, f"{at.label}.{name}", at.is_internal)
            names = [name] if not wildcard or (wildcard == MEMBERS and name[:2] == "__") else [name, wildcard]
            if name in read or WHOLE in map(self.names.get, names):
                self._pending.append(part)
                continue
            if name in self.names:
                self._pending.append(part._replace(uses=self.names[name]))
            for waiting in names:
                self._members[waiting].append(part)

    def _namespace(self, at: _Part, item: Any) -> dict[str, tuple[int, Step]]:
        """The entries of its `__dict__` that still need checks."""
        self._namespaces.append(place := self._add(_Part(at.parent, vars, at.label), vars(item), None))
        empty = (
            [name for name in _TABLES if not vars(item).get(name, True)]
            if isinstance(item, nn.Module)
            else []
        )
        if len(empty) > 1:  # most of a model, so one check for all
            self._add(_Part(place, operator.itemgetter(*empty), at.label), None, comparisons.are_empty)
        names = [name for name in list(vars(item)) if len(empty) < 2 or name not in empty]
        return {name: (place, operator.itemgetter(name)) for name in names}

    def _read(self, attributes: Mapping[str, Uses]) -> None:
        for name, uses in attributes.items():
            before = self.names.get(name, frozenset())
            if before != WHOLE and (new := uses - before):
                self.names[name] = WHOLE if () in new else before | new
                self._pending += (part._replace(uses=new) for part in self._members.get(name, ()))


def _size(item: Any) -> int:
    return item.size if isinstance(item, np.ndarray) or comparisons.is_table(item) else len(item)


def _cached(keys: list[int], cache: Any) -> Definitions:
    return Definitions(map(parts.cached(cache).__getitem__, keys))


def _target(reference: Callable[[], Any], _: object) -> Any:
    return reference()
