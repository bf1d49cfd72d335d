"""A copy of a function whose variables keep their present values."""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from fgrad._objects.parts import code_in, is_of_library, is_users_function, names_in

_MODULE_NAMES = ("__name__", "__builtins__", "__package__", "__spec__", "__loader__", "__file__")
_STORES = {dis.opmap[f"{verb}_{what}"] for verb in ("STORE", "DELETE") for what in ("GLOBAL", "DEREF")}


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
        named = [name for name in names_in(code) if name in given]
        keeps_globals = (
            is_of_library(function)
            or not names_in(code).isdisjoint(("globals", "eval", "exec"))
            or any((id(given), name) in self._assigned for name in names_in(code))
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
            if _is_bound_too(value, given):
                names[name] = self._bound(value)
        return twin


def _is_bound_too(value: Any, beside: dict[str, Any]) -> bool:
    if type(value) is not types.FunctionType:
        return type(value) in (functools.partial, types.MethodType)
    return value.__globals__ is beside or is_users_function(value)


def variables(function: types.FunctionType) -> Iterator[tuple[Hashable, str]]:
    """The names of its cells and possible globals, after keys that other functions with these share."""
    yield from zip(map(id, function.__closure__ or ()), function.__code__.co_freevars, strict=True)
    if not is_of_library(function):
        yield from (((id(function.__globals__), name), name) for name in names_in(function.__code__))


@functools.lru_cache(maxsize=4096)
def _stored(code: types.CodeType) -> frozenset[str]:
    storing = (inner for inner in code_in(code) if not _STORES.isdisjoint(inner.co_code[::2]))
    return frozenset(
        op.argval for inner in storing for op in dis.get_instructions(inner) if op.opcode in _STORES
    )
