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

from fgrad.transforms import closures
from fgrad.transforms.closures import Closures
from fgrad.transforms.generators import Generators
from fgrad.transforms.jit import comparisons
from fgrad.transforms.jit.guards import (
    BYTES_PER_CHECK,
    ENTRIES_PER_CHECK,
    GONE,
    MOST_CHECKS,
    Survey,
    changeable_results,
)
from fgrad.transforms.jit.observer import Observer
from fgrad.transforms.jit.uses import named

_ABSENT = object()


class Change(NamedTuple):
    reason: str  # to run uncompiled, and what to do about it
    is_filling: bool = False  # there was nothing before, as in a cache


class Effects:
    """Made before a trace, from a survey of that moment and all the objects that the function can reach."""

    def __init__(self, survey: Survey, reachable: Sequence[Any]) -> None:
        self._survey = survey
        self.generators = Generators([*reachable, *survey.objects])
        logs = [survey.objects[place] for place in survey.logs]
        self._logs = {id(log): (log, len(log)) for log in logs}
        self.observer = Observer(logs)
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._scopes: list[_Scope] = []
        self._caches: list[tuple[Any, str, dict[int, Any]]] = []
        seen = set()
        for (_, step, _, _, label), item in zip(survey.checks, survey.objects[1:], strict=True):
            if id(item) not in seen and step is not vars:
                seen.add(id(item))
                self._scopes += _scopes(item, label, survey)
                if closures.is_users_cache(item):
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
            if changeable_results(cache).keys() - results.keys():  # no survey has seen their state
                found.append(
                    Change(f"it keeps filling the cache `{label}`. Call that outside", is_filling=True)
                )
        for name in self._survey.unimported:  # no survey has seen its state
            if name in sys.modules and closures.is_users_module(sys.modules[name]):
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
        for key in self._logs.keys() - self._survey.read_lists:
            self.unlog(key)
        for scope in self._scopes:
            scope.restore()
        for container, saved in self._containers.values():
            _restore(container, saved)

    def _changed_values(self) -> Iterator[Change]:
        before = self._survey.objects
        now = {0: before[0]}
        for place, (parent, step, test, twin, label) in enumerate(self._survey.checks, 1):
            if parent not in now or twin not in now:
                continue
            old = before[place]
            with contextlib.suppress(*GONE):
                value = step(now[parent])
                if test is comparisons.is_tensor:
                    is_same = value is old
                else:
                    is_same = test(value) if test else value is now[twin]
                if is_same:
                    now[place] = value
                    continue
            if not isinstance(test, comparisons.GainsNoneOf):  # its scope names the attribute
                yield _change(label, old is None or self._has_only_grown(old))
            else:
                now[place] = old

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
        found = dict(vars(owner)) if closures.has_dict(type(owner)) else {}
        for slot in closures.slots(type(owner)):
            with contextlib.suppress(AttributeError):
                found[slot.__name__] = slot.__get__(owner)
        return found

    def _put(self, name: str, value: Any) -> None:
        owner = self._owner
        if isinstance(owner, type):
            delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
        elif slot := next((s for s in closures.slots(type(owner)) if s.__name__ == name), None):
            slot.__delete__(owner) if value is _ABSENT else slot.__set__(owner, value)
        else:
            _put(vars(owner), name, value)

    def _changed(self) -> Iterator[tuple[str, Any, Any]]:
        now = self._values()
        for name in {**self._saved, **now}:
            if (old := self._saved.get(name, _ABSENT)) is not (new := now.get(name, _ABSENT)):
                yield name, old, new

    def gains(self) -> Iterator[Change]:
        """What no check of the survey covers: new names, and tensors under names that no code spells out."""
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
                found[name] = closures.cell(n, function)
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


def _scopes(item: Any, label: str, survey: Survey) -> Iterator[_Scope]:
    if isinstance(item, types.FunctionType):
        if closures.is_library(item.__globals__.get("__name__")):
            return
        variables = named(item.__code__).variables
        yield _Variables(item, "", variables, frozenset(variables))
    owners = [item]
    if isinstance(item, type):
        owners = [cls for cls in item.__mro__ if not closures.is_library(cls.__module__)]
    elif isinstance(item, types.ModuleType):
        owners = [item] if closures.is_users_module(item) else []
    elif (
        type(item).__module__.startswith("fgrad")
        or comparisons.is_table(item)
        or (isinstance(item, Tensor) and not vars(item))
    ):
        owners = []
    for owner in owners:
        if closures.has_dict(type(owner)) or closures.slots(type(owner)):
            yield _Scope(owner, f"{label}.", survey.names, survey.read)


def _holds_tensors(value: Any) -> bool:
    return not isinstance(value, types.ModuleType) and bool(Closures([value], 1000).tensors)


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
