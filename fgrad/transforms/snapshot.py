"""A function as it is now, for results that call it again later.

Its variables are kept, so rebinding them has no effect. What they refer to is compared, as `jit` does it.
"""

from __future__ import annotations

import array
import contextlib
import dis
import functools
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from fgrad.transforms import closures
from fgrad.transforms.checksums import Checksum
from fgrad.transforms.closures import Binding, Closures, Step
from fgrad.transforms.jit.comparisons import MAPPINGS
from fgrad.transforms.jit.guards import GONE, Survey
from fgrad.transforms.jit.uses import Uses, named

_BULKY = (Tensor, np.ndarray, bytearray, array.array)
_NEAR = 500  # objects among which to look for code, besides all that is named
_FILLS = ("setdefault", "add", "update")
# A dataclass has these, and they name all its fields.
_NO_PART_OF_A_LOSS = ("__eq__", "__lt__", "__le__", "__gt__", "__ge__", "__setattr__")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")

# The user's code that each `apply` runs. Finding it takes longer than a small pass.
_in_models: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


class ChangedError(RuntimeError, ValueError):
    """What a result was computed from is no longer what it was."""


class _Survey(Survey):
    """Arrays of any size count, since they are compared by checksums and not with copies."""

    def _visit_in_bulk(self, part: Any, item: Any) -> bool:
        if not isinstance(item, _BULKY):
            return super()._visit_in_bulk(part, item)
        self._add(part, item, None)
        return True

    def _variables(self, function: types.FunctionType, label: str) -> Iterator[tuple[Step, str, Uses]]:
        is_generated = function.__code__.co_filename == "<string>" and function.__name__ in _NO_PART_OF_A_LOSS
        return iter(()) if is_generated else super()._variables(function, label)

    def _reader_of(self, results: dict[int, Any]) -> Step:
        return lambda _: list(results.values())  # a cache that drops one changes no value

    def _shared(self, item: Any) -> Iterable[Any]:
        if not type(item).__module__.startswith("fgrad"):
            return ()
        with contextlib.suppress(TypeError):  # no hash, or no weak references
            if item not in _in_models:
                _in_models[item] = list(map(weakref.ref, super()._shared(item)))
            return [found for reference in _in_models[item] if (found := reference()) is not None]
        return super()._shared(item)


def _functions(root: Any) -> list[types.FunctionType]:
    """That calling it may run, also as a model's hook."""
    found = (*_Survey([root]).objects, *Closures([root], _NEAR).objects)
    return list(dict.fromkeys(item for item in found if type(item) is types.FunctionType))


class State:
    """The values that some code names. Those that it changes itself, as in a log or a cache, do not count."""

    def __init__(self, root: Any) -> None:
        survey = _Survey([root])
        self._checks = [(*check[:4], _MEMBER.sub(r".\1", check[4])) for check in survey.checks]
        self._objects = survey.objects
        self.is_complete = not (survey.too_large or survey.iterator)
        self._checksums: dict[int, Checksum] = {}  # by id
        for item in self._objects:
            if isinstance(item, _BULKY) and id(item) not in self._checksums:
                self._checksums[id(item)] = Checksum(item)
        self._ignored: set[int] = set()  # places, with all that lies behind them
        self._growing: set[int] = set()  # the places of mappings whose keys may come and go
        filled = {name for f in self.functions() for name in _filled(f.__code__)}
        for place, (*_, label) in enumerate(self._checks, 1):
            if isinstance(self._objects[place], (*MAPPINGS, set)) and label.rpartition(".")[2] in filled:
                self._growing.add(place)

    def functions(self) -> list[types.FunctionType]:
        """The user's own."""
        found = (item for item in self._objects if type(item) is types.FunctionType)
        return [f for f in found if not closures.is_library(f.__globals__.get("__name__"))]

    def values(self) -> Iterator[tuple[str, Any, bool]]:
        """Each with its name, and whether it counts."""
        counted = {0}
        for place, (parent, *_, label) in enumerate(self._checks, 1):
            if parent in counted and place not in self._ignored:
                counted.add(place)
            yield label, self._objects[place], place in counted and place not in self._growing

    def ignore(self, test: Callable[[str, Any], bool]) -> None:
        """The values that pass this test of their names and themselves."""
        places = enumerate(self._checks, 1)
        self._ignored.update(place for place, (*_, label) in places if test(label, self._objects[place]))

    def change(self) -> str | None:
        """The name of something that has changed."""
        return next((self._checks[place - 1][4] for place, _ in self._changes(True)), None)

    def settle(self) -> None:
        """After the code has run: what has changed since the last look is its own."""
        for place, value in self._changes(False):
            is_mapping = value is self._objects[place] and isinstance(value, MAPPINGS)
            (self._growing if is_mapping else self._ignored).add(place)
            parent, *_, label = self._checks[place - 1]
            if label.endswith("]") and isinstance(self._objects[parent], MAPPINGS):
                # Beside a named entry there may be settings; beside a numbered one, only more of its kind.
                (self._growing if label.endswith("']") else self._ignored).add(parent)

    def _changes(self, is_thorough: bool) -> Iterator[tuple[int, Any]]:
        found, same = {0: self._objects[0]}, set()
        for place, (parent, step, test, twin, label) in enumerate(self._checks, 1):
            if parent not in found or twin not in found or place in self._ignored:
                continue
            old, value, is_same = self._objects[place], None, False
            with contextlib.suppress(*GONE):
                value = step(found[parent])
                if (checksum := self._checksums.get(id(old))) is None:
                    is_same = test(value) if test else value is found[twin]
                elif isinstance(value, _BULKY):
                    is_known = (id(old), id(value)) in same or not (is_thorough or checksum.may_differ(value))
                    if is_same := is_known or checksum.matches(value):
                        same.add((id(old), id(value)))
            if not is_same and value is None and parent in self._growing and label.endswith("]"):
                continue  # as when a cache is cleared
            if not (is_same or (place in self._growing and type(value) is type(old))):
                yield place, value
            if is_same or place in self._growing:
                found[place] = value


class Snapshot(State):
    """Call `function` in place of `original`."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._binding = Binding(original, _functions(original))
        self.original = original
        self.function: Callable[..., Any] = self._binding.function
        super().__init__(self.function)

    def rebound_in(self, other: Callable[..., Any]) -> str | None:
        """The name of a variable that `other` shares with the function, and that has another value now."""
        for function in _functions(other):
            free = function.__code__.co_freevars
            for key, name in closures.variables(function):
                if key not in self._binding.values or name not in named(function.__code__).variables:
                    continue
                with contextlib.suppress(*GONE):
                    now = (
                        closures.cell(free.index(name), function)
                        if name in free
                        else closures.global_of(name, function)
                    )
                    if not _are_alike(self._binding.values[key], now):
                        return name
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Snapshot:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "This result holds a function's variables, so it cannot be pickled. A fit has save()."
        )


def _are_alike(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is type(new) is types.FunctionType and old.__globals__ is new.__globals__:
        # As when a cell is run again. Its globals are compared under their own names.
        if list(constants(old.__code__)) != list(constants(new.__code__)):
            return False
        old, new = (
            [f.__defaults__, f.__kwdefaults__, *(c.cell_contents for c in f.__closure__ or ())]
            for f in (old, new)
        )
    holder = [old]
    state = State(holder)
    holder[0] = new
    return state.change() is None


def constants(code: types.CodeType) -> Iterator[Any]:
    """All that it does, but not where it is written."""
    yield from (code.co_code, code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from constants(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


@functools.lru_cache(maxsize=4096)
def _filled(code: types.CodeType) -> frozenset[str]:
    """The variables and attributes that get entries, as by `cache[key] = value`."""
    ops, found = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"], set()
    for n, op in enumerate(ops[:-1]):
        if op.opname not in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
            continue
        if ops[n + 1].opname in ("LOAD_ATTR", "LOAD_METHOD") and ops[n + 1].argval in _FILLS:
            found.add(op.argval)
        depth = 0  # of the stack above the value
        for later in ops[n + 1 :]:
            if later.opname == "STORE_SUBSCR" and depth == 1:
                found.add(op.argval)
            depth += dis.stack_effect(later.opcode, later.arg, jump=False)
            if depth < 1:
                break
    inner = (_filled(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(found).union(*inner)
