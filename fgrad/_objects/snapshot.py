"""A function as it is now, for results that call it again later.

Its variables are kept, so rebinding them has no effect. What they refer to is compared, as `jit` does it.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from torch import Tensor

from fgrad._objects import parts
from fgrad._objects.binding import Binding, variables
from fgrad._objects.checksums import Checksum
from fgrad._objects.comparisons import BUFFERS, MAPPINGS
from fgrad._objects.dependencies import GONE, Dependencies
from fgrad._objects.generators import Closed
from fgrad._objects.guards import Guard
from fgrad._objects.parts import Step, reachable
from fgrad._objects.uses import named

_BULKY = (Tensor, *BUFFERS)
_NEAR = 500  # objects among which to look for code, besides all that is named
_FILLS = ("setdefault", "add", "update")
# A dataclass has these, and they name all its fields.
_NO_PART_OF_A_LOSS = ("__eq__", "__lt__", "__le__", "__gt__", "__ge__", "__setattr__")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


class _WithArrays(Dependencies):
    """Arrays of any size count, since they are compared by checksums and not with copies."""

    def _visit_in_bulk(self, part: Any, item: Any) -> bool:
        if not isinstance(item, _BULKY):
            return super()._visit_in_bulk(part, item)
        self._add(part, item, None)
        return True

    def _may_run(self, function: types.FunctionType) -> bool:
        return not (function.__code__.co_filename == "<string>" and function.__name__ in _NO_PART_OF_A_LOSS)

    def _reader_of(self, results: dict[int, Any]) -> Step:
        return lambda _: list(results.values())  # a cache that drops one changes no value


def _functions(root: Any) -> list[types.FunctionType]:
    """That calling it may run, also as a model's hook."""
    found = (*_WithArrays([root]).objects, *reachable([root], _NEAR))
    return list(dict.fromkeys(item for item in found if type(item) is types.FunctionType))


class State:
    """The values that some code names. Those that it changes itself, as in a log or a cache, do not count."""

    def __init__(self, root: Any) -> None:
        dependencies = _WithArrays([root])
        self._objects, self._labels = (
            dependencies.objects,
            [_MEMBER.sub(r".\1", x) for x in dependencies.labels],
        )
        self._parents = [0, *(parent for parent, *_ in dependencies.checks)]
        self.is_complete = not (dependencies.too_large or dependencies.iterator)
        arrays = {place: item for place, item in enumerate(self._objects) if isinstance(item, _BULKY)}
        self._checksums = {key: Checksum(item) for key, item in {id(a): a for a in arrays.values()}.items()}
        self._guard = Guard(dependencies, dict.fromkeys(arrays, lambda _: False), {})  # left to the checksums
        self._ignored: set[int] = set()  # places, with all that lies behind them
        filled = {name for f in self.functions() for name in _filled(f.__code__)}
        self._growing = {  # the places of mappings whose keys may come and go
            place
            for place, label in enumerate(self._labels)
            if isinstance(self._objects[place], (*MAPPINGS, set)) and label.rpartition(".")[2] in filled
        }

    def functions(self) -> list[types.FunctionType]:
        """The user's own."""
        found = (item for item in self._objects if type(item) is types.FunctionType)
        return [f for f in found if not parts.is_of_library(f)]

    def values(self) -> Iterator[tuple[str, Any, bool]]:
        """Each with its name, and whether it counts."""
        counted = {0}
        for place, label in enumerate(self._labels[1:], 1):
            if self._parents[place] in counted and place not in self._ignored:
                counted.add(place)
            yield label, self._objects[place], place in counted and place not in self._growing

    def ignore(self, test: Callable[[str, Any], bool]) -> None:
        """The values that pass this test of their names and themselves."""
        self._ignored.update(n for n, label in enumerate(self._labels) if test(label, self._objects[n]))

    def change(self) -> str | None:
        """The name of something that has changed."""
        return next((self._labels[place] for place, _ in self._changes(True)), None)

    def settle(self) -> None:
        """After the code has run: what has changed since the last look is its own."""
        for place, value in self._changes(False):
            is_mapping = value is self._objects[place] and isinstance(value, MAPPINGS)
            (self._growing if is_mapping else self._ignored).add(place)
            parent, label = self._parents[place], self._labels[place]
            if label.endswith("]") and isinstance(self._objects[parent], MAPPINGS):
                # Beside a named entry there may be settings; beside a numbered one, only more of its kind.
                (self._growing if label.endswith("']") else self._ignored).add(parent)

    def _changes(self, is_thorough: bool) -> Iterator[tuple[int, Any]]:
        def enters(place: int) -> bool:
            return place in self._growing or id(self._objects[place]) in self._checksums

        same = set()
        for place, value in self._guard.changes(self._objects[0], self._ignored, enters):
            old = self._objects[place]
            if value is None and self._parents[place] in self._growing and self._labels[place].endswith("]"):
                continue  # as when a cache is cleared
            if place in self._growing and type(value) is type(old):
                continue
            if (checksum := self._checksums.get(id(old))) and isinstance(value, _BULKY):
                is_known = (id(old), id(value)) in same or not (is_thorough or checksum.may_differ(value))
                with contextlib.suppress(*GONE):
                    if is_known or checksum.matches(value):
                        same.add((id(old), id(value)))
                        continue
            yield place, value


class Snapshot(State, Closed):
    """Call `function` in place of `original`."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._binding = Binding(original, _functions(original))
        self.original = original
        self.function: Callable[..., Any] = self._binding.function
        super().__init__(self.function)

    def leads(self) -> Iterable[Any]:
        return [self.function]

    def rebound_in(self, other: Callable[..., Any]) -> str | None:
        """The name of a variable that `other` shares with the function, and that has another value now."""
        for function in _functions(other):
            free = function.__code__.co_freevars
            for key, name in variables(function):
                if key not in self._binding.values or name not in named(function.__code__).variables:
                    continue
                with contextlib.suppress(*GONE):
                    now = (
                        parts.cell(free.index(name), function)
                        if name in free
                        else parts.global_of(name, function)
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
    steps = (op for inner in parts.code_in(code) for op in dis.get_instructions(inner))
    ops, found = [op for op in steps if op.opname != "EXTENDED_ARG"], set()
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
    return frozenset(found)
