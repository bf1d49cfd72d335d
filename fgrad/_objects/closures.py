"""Closure conversion: a function, with other tensors in the places of those that it closes over."""

from __future__ import annotations

import collections
import copy
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgrad import _torch
from fgrad._objects import parts
from fgrad._objects.generators import Closed
from fgrad._torch import maps

_SEQUENCES = (list, collections.deque)


class Closure:
    """`tensors` are those in its variables, and in their containers and objects, but not in classes."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._holders: dict[int, list[Any]] = collections.defaultdict(list)
        found = parts.walk([function], self._noted)
        self.tensors: list[Tensor] = [item for item in found if type(item) in (Tensor, nn.Parameter)]

    def _noted(self, item: Any) -> Iterator[Any]:
        for part in _parts(item):
            self._holders[id(part)].append(item)
            yield part

    def over(self, tensors: Sequence[Tensor]) -> Any:
        """Only the objects on the way to another tensor are copied."""
        pairs = [(old, new) for old, new in zip(self.tensors, tensors, strict=True) if old is not new]
        for old, new in pairs:
            vars(new).update(vars(old))
        return self._copy(pairs)

    def kept(self) -> Any:
        """A function that keeps these tensors, even if its objects get others, as after `functional_call`."""
        return self._copy([(tensor, tensor) for tensor in self.tensors])

    def _copy(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Any:
        leading = parts.walk((old for old, _ in pairs), lambda item: self._holders.get(id(item), ()))
        return _Copier(set(map(id, leading)), {id(old): new for old, new in pairs})(self._function)

    def hollow(self) -> Closure:
        """One that holds none of the tensors, and does not see later changes to their containers."""
        with maps.outside(), _torch.untraced():
            marks = [torch.empty(0) for _ in self.tensors]
        twin = Closure(self.over(marks))
        twin.tensors = marks  # in the same order
        return twin


def _parts(item: Any) -> list[Any]:
    if isinstance(item, (Closure, Tensor, Closed, parts.Sealed, type, types.ModuleType)):
        return []
    if isinstance(item, types.FunctionType):
        named = _named_globals(item).values()
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item), *named]
    return parts.parts(item)


def _named_globals(function: types.FunctionType) -> dict[str, Any]:
    names = () if parts.is_of_library(function) else sorted(parts.names_in(function.__code__))
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


class _Copier:
    def __init__(self, copied: set[int], twins: dict[int, Any]) -> None:
        self._copied, self._twins = copied, twins

    def __call__(self, item: Any) -> Any:
        if id(item) not in self._copied:
            return item
        if id(item) not in self._twins:
            try:
                twin = self._started(item)
            except TypeError:  # an object of C code, which then keeps its tensors
                return item
            if self._twins.setdefault(id(item), twin) is twin:  # else a circle has come back to it
                self._fill(twin, item)
        return self._twins[id(item)]

    def _started(self, item: Any) -> Any:
        """With the parts that cannot be set later."""
        kind = type(item)
        if kind is types.FunctionType:
            cells = item.__closure__ and tuple(map(self, item.__closure__))
            is_shared = self._copied.isdisjoint(map(id, _named_globals(item).values()))
            names = item.__globals__ if is_shared else dict(item.__globals__)
            return types.FunctionType(item.__code__, names, item.__name__, None, cells)
        if kind is types.CellType:
            return types.CellType()
        if kind is types.MethodType:
            return types.MethodType(self(item.__func__), self(item.__self__))
        if parts.is_bound_in_c(item):
            return getattr(self(item.__self__), item.__name__)
        if kind is functools.partial:
            return functools.partial(self(item.func), *self(item.args), **self(item.keywords))
        if isinstance(item, tuple):
            return getattr(kind, "_make", kind)([self(part) for part in item])
        return (
            copy.copy(item)
            if isinstance(item, (dict, types.SimpleNamespace, *_SEQUENCES))
            else object.__new__(kind)
        )

    def _fill(self, twin: Any, item: Any) -> None:
        if isinstance(item, types.FunctionType):
            if twin.__globals__ is not item.__globals__:
                twin.__globals__.update({name: self(value) for name, value in _named_globals(item).items()})
            twin.__defaults__, twin.__kwdefaults__ = self(item.__defaults__), self(item.__kwdefaults__)
        elif isinstance(item, types.CellType):
            twin.cell_contents = self(item.cell_contents)
        elif isinstance(item, (dict, *_SEQUENCES)):
            for key, part in item.items() if isinstance(item, dict) else enumerate(item):
                if id(part) in self._copied:
                    twin[key] = self(part)
        for slot, value in parts.slot_values(item).items():
            slot.__set__(twin, self(value))
        if parts.has_dict(type(item)):
            vars(twin).update({name: self(value) for name, value in vars(item).items()})
