"""What a trace did to the Python state that the function names, and how to take that back."""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import operator
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fgrad._objects import comparisons, parts
from fgrad._objects.accesses import changeable_results
from fgrad._objects.dependencies import BYTES_PER_CHECK, ENTRIES_PER_CHECK, MOST_CHECKS, Dependencies
from fgrad._objects.generators import GeneratorStates
from fgrad._objects.guards import Guard
from fgrad._objects.parts import reachable_tensors
from fgrad._objects.uses import named
from fgrad._staging.observer import Observer

_ABSENT = object()


class Change(NamedTuple):
    reason: str  # to run uncompiled, and what to do about it
    is_filling: bool = False  # there was nothing before, as in a cache


class Effects:
    """Made before a trace, from the function's dependencies and all the objects that it can reach."""

    def __init__(self, dependencies: Dependencies, reachable: Sequence[Any]) -> None:
        self._dependencies = dependencies
        self.generators = GeneratorStates([*reachable, *dependencies.objects])
        logs = [dependencies.objects[place] for place in dependencies.logs]
        self._logs = {id(log): (log, len(log)) for log in logs}
        self.observer = Observer(logs)
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._scopes: list[_Scope] = []
        self._caches: list[tuple[Any, str, dict[int, Any]]] = []
        seen = set()
        for place, (_, step, _, _) in enumerate(dependencies.checks, 1):
            item, label = dependencies.objects[place], dependencies.labels[place]
            if id(item) not in seen and step is not vars:
                seen.add(id(item))
                self._scopes += _scopes(item, label, dependencies)
                if parts.is_users_cache(item):
                    self._caches.append((item, label, changeable_results(item)))
                if (saved := _saved(item)) is not None:
                    self._containers[id(item)] = item, saved

    def changes(self) -> list[Change]:
        """All but those to logs that the function never reads."""
        found = [*self._changed_values(), *(change for scope in self._scopes for change in scope.gains())]
        if generator := self.generators.drawn_from():
            found.append(Change(f"it draws from {generator}. Pass the values in, or a key for fgrad.random"))
        if self.observer.source:
            found.append(Change(f"{self.observer.source}. Read it outside, and pass the value in"))
        for cache, label, results in self._caches:
            if changeable_results(cache).keys() - results.keys():  # their state has no checks
                found.append(
                    Change(f"it keeps filling the cache `{label}`. Call that outside", is_filling=True)
                )
        for name in self._dependencies.unimported:  # its state has no checks
            if name in sys.modules and parts.is_users_module(sys.modules[name]):
                found.append(Change(f"it imports {name}. Import it beforehand", is_filling=True))
        return found

    def logged(self) -> dict[int, list[Any]]:
        """What each log has gained, by the log's id."""
        gains = {key: [log[n] for n in self._appended(key)] for key, (log, _) in self._logs.items()}
        return {key: entries for key, entries in gains.items() if entries}

    def unlog(self, key: int) -> None:
        for n in reversed(self._appended(key)):
            del self._logs[key][0][n]
        del self._logs[key]
        del self._containers[key]

    def _appended(self, key: int) -> list[int]:
        """Other threads may append to the same log."""
        log, length = self._logs[key]
        indices = range(length, len(log)) if self.observer.ran is None else self.observer.appended[key]
        return [n for n in indices if n < len(log)]

    def undo(self) -> None:
        self.generators.rewind()
        for key in self._logs.keys() - self._dependencies.read_lists:
            self.unlog(key)
        for scope in self._scopes:
            scope.restore()
        for container, saved in self._containers.values():
            _restore(container, saved)

    def _changed_values(self) -> Iterator[Change]:
        found = self._dependencies

        def is_namespace(place: int) -> bool:  # its scope names the attribute
            return isinstance(found.checks[place - 1][2], comparisons.GainsNoneOf)

        for place, _ in Guard.of_graph(found, (), {}).changes(found.objects[0], (), is_namespace):
            if not is_namespace(place):
                old = found.objects[place]
                yield _change(found.labels[place], old is None or self._has_only_grown(old))

    def _has_only_grown(self, item: Any) -> bool:
        saved = self._containers.get(id(item), (None, None))[1]
        return isinstance(saved, dict) and all(item.get(key, _ABSENT) is old for key, old in saved.items())


class _Scope:
    """The attributes of one object, or a function's variables, with the values that they had."""

    def __init__(self, owner: Any, prefix: str, used: Mapping[str, Any], read: frozenset[str]) -> None:
        self._owner, self._prefix, self._used, self._read = owner, prefix, used, read
        self._saved = self._values()

    def _values(self) -> dict[str, Any]:
        owner = self._owner
        found = dict(vars(owner)) if parts.has_dict(type(owner)) else {}
        return found | {slot.__name__: value for slot, value in parts.slot_values(owner).items()}

    def _put(self, name: str, value: Any) -> None:
        owner = self._owner
        if isinstance(owner, type):
            delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
        elif slot := next((s for s in parts.slots(type(owner)) if s.__name__ == name), None):
            slot.__delete__(owner) if value is _ABSENT else slot.__set__(owner, value)
        else:
            _put(vars(owner), name, value)

    def _changed(self) -> Iterator[tuple[str, Any, Any]]:
        now = self._values()
        for name in {**self._saved, **now}:
            if (old := self._saved.get(name, _ABSENT)) is not (new := now.get(name, _ABSENT)):
                yield name, old, new

    def gains(self) -> Iterator[Change]:
        """What no check covers: new names, and tensors under names that no code spells out."""
        for name, old, new in self._changed():
            is_new = old is _ABSENT
            if (is_new and name in self._read) or (name not in self._used and _holds_tensors(new)):
                yield _change(self._prefix + name, is_new)

    def restore(self) -> None:
        """Any other change is another thread's."""
        for name, old, new in self._changed():
            if name in self._used or comparisons.EVERY in self._used or _holds_tensors(new):
                self._put(name, old)


class _Variables(_Scope):
    def _values(self) -> dict[str, Any]:
        function = self._owner
        found = {name: function.__globals__[name] for name in self._used if name in function.__globals__}
        for n, name in enumerate(function.__code__.co_freevars):
            with contextlib.suppress(ValueError):  # not yet bound
                found[name] = parts.cell(n, function)
        return found

    def _put(self, name: str, value: Any) -> None:
        names = self._owner.__code__.co_freevars
        if name not in names:
            _put(self._owner.__globals__, name, value)
        elif value is _ABSENT:
            del self._owner.__closure__[names.index(name)].cell_contents
        else:
            self._owner.__closure__[names.index(name)].cell_contents = value


def _change(label: str, is_filling: bool) -> Change:
    return Change(f"it changes `{label}`. Pass that in as an argument, and return its new value", is_filling)


def _scopes(item: Any, label: str, dependencies: Dependencies) -> Iterator[_Scope]:
    if isinstance(item, types.FunctionType):
        if parts.is_of_library(item):
            return
        variables = named(item.__code__).variables
        yield _Variables(item, "", variables, frozenset(variables))
    owners = [item]
    if isinstance(item, type):
        owners = parts.own_bases(item)
    elif isinstance(item, types.ModuleType):
        owners = [item] if parts.is_users_module(item) else []
    elif (
        type(item).__module__.startswith("fgrad")
        or comparisons.is_table(item)
        or (isinstance(item, Tensor) and not vars(item))
    ):
        owners = []
    for owner in owners:
        if parts.has_dict(type(owner)) or parts.slots(type(owner)):
            yield _Scope(owner, f"{label}.", dependencies.names, dependencies.read)


def _holds_tensors(value: Any) -> bool:
    return not isinstance(value, types.ModuleType) and bool(reachable_tensors([value], 1000))


def _put(mapping: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        del mapping[name]
    else:
        mapping[name] = value


def _saved(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return item.copy() if item.flags.writeable and item.nbytes <= MOST_CHECKS * BYTES_PER_CHECK else None
    if comparisons.is_table(item):
        return item.copy() if item.size <= MOST_CHECKS * ENTRIES_PER_CHECK else None
    if isinstance(item, (dict, collections.UserDict)):
        return dict(item.items())
    if isinstance(item, (list, collections.deque)):
        return list(item)
    if isinstance(item, set):
        return set(item)
    return copy.copy(item) if isinstance(item, (bytearray, array.array)) else None


def _restore(container: Any, saved: Any) -> None:
    if isinstance(container, np.ndarray):
        if container.shape == saved.shape and container.tobytes() != saved.tobytes():
            container[...] = saved
    elif comparisons.is_table(saved):
        if not saved.equals(container):
            container.__setstate__(saved.__getstate__())
    elif isinstance(saved, dict):
        if not (_are_same(container, saved) and _are_same(container.values(), saved.values())):
            container.clear()
            for key, value in saved.items():  # a Counter's `update` adds
                container[key] = value
    elif isinstance(saved, list):
        if not _are_same(container, saved):
            container.clear()
            container.extend(saved)
    elif isinstance(saved, set):
        container &= saved
        container |= saved
    elif container != saved:
        container[:] = saved


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
