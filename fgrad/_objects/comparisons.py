"""Tests of whether a value is still what it was. They keep no function or model alive."""

from __future__ import annotations

import array
import collections
import copy
import dataclasses
import functools
import numbers
import operator
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fgrad._objects import parts

Test = Callable[[Any], bool]

SEQUENCES = (list, tuple, collections.deque)
MAPPINGS = (dict, collections.UserDict, types.MappingProxyType)
BUFFERS = (np.ndarray, bytearray, array.array)
EVERY = "*"  # among the names that are read
_VALUES = (numbers.Number, np.bool_, str, bytes, range, frozenset, torch.Size, torch.dtype, torch.device)
_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, np.float64, np.float32, np.int64])
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # of `type.__flags__`


def as_a_whole(item: Any) -> Test | None:
    """The test for what has no parts to follow."""
    kind = type(item)
    if item is None:
        return is_none
    if isinstance(item, Tensor):
        return is_tensor
    if kind is slice:
        return lambda value: type(value) is slice and repr(value) == repr(item)
    if _is_value(kind) and not parts.is_bound_in_c(item):
        return lambda value: value is item or (type(value) is kind and value == item)
    if isinstance(item, (set, bytearray, array.array)):
        twin = copy.copy(item)
        return lambda value: type(value) is kind and value == twin
    if isinstance(item, np.ndarray):
        has_size, contents = has_size_of(item), item.tobytes()
        return lambda value: has_size(value) and value.tobytes() == contents
    if is_table(item):
        table = item.copy()
        return lambda value: type(value) is kind and table.equals(value)
    return None


def is_table(item: Any) -> bool:
    """Of pandas, which keeps the values where only its C code finds them."""
    pandas = sys.modules.get("pandas")
    return isinstance(item, (getattr(pandas, "Series", ()), getattr(pandas, "DataFrame", ())))


def is_fixed(item: Any) -> bool:
    """Whether no change to it can make a graph stale. A graph holds the very tensors that it uses."""
    if isinstance(item, tuple):
        return all(map(is_fixed, item))
    return (
        item is None or isinstance(item, Tensor) or (_is_value(type(item)) and not parts.is_bound_in_c(item))
    )


def in_bulk(item: Any, most: int) -> tuple[Test, int] | None:
    """One quick test for nested lists, tuples and dicts of numbers and strings, and how many there are."""
    count = 0

    def copied(value: Any) -> Any:
        nonlocal count
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind not in (list, tuple, dict) or (count := count + len(value)) > most:
            raise TypeError
        entries = value.values() if kind is dict else value
        if _ATOMS.issuperset(map(type, entries)):
            return copy.copy(value)
        return (
            dict(zip(value, map(copied, entries), strict=True)) if kind is dict else kind(map(copied, value))
        )

    try:
        twin = copied(item)
    except (TypeError, RecursionError):
        return None
    is_alike = is_like(item)
    return lambda value: is_alike(value) and value == twin, count


def has_size_of(item: Any) -> Test:
    kind = type(item)
    if isinstance(item, np.ndarray):
        outline = item.shape, item.dtype
        return lambda value: type(value) is kind and (value.shape, value.dtype) == outline
    if is_table(item):
        shape, dtype = item.shape, getattr(item, "dtype", None)
        return lambda value: (
            type(value) is kind and (value.shape, getattr(value, "dtype", None)) == (shape, dtype)
        )
    size = len(item)
    return lambda value: type(value) is kind and len(value) == size


def is_like(item: Any) -> Test:
    """The test for all but its parts."""
    if isinstance(item, types.FunctionType):
        code = item.__code__
        return lambda value: value.__code__ is code
    same_type = has_type(type(item))
    if isinstance(item, MAPPINGS):
        keys = list(item)
        return lambda value: same_type(value) and list(value) == keys
    if isinstance(item, SEQUENCES):
        size = len(item)
        return lambda value: same_type(value) and len(value) == size
    if _is_plain(type(item)) or isinstance(item, (nn.Module, types.SimpleNamespace, *parts.WRAPPERS)):
        return same_type
    return is_same(item)


def _is_plain(kind: type) -> bool:
    """All its state is in attributes: no part of it is written in C."""
    flags = {cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) for cls in kind.__mro__[:-1]}
    return flags == {_HEAP_TYPE} and cast(object, kind.__new__) is object.__new__


def _is_value(kind: type) -> bool:
    """Such as a number, a path or a builtin function."""
    if issubclass(kind, _VALUES):
        return True
    if issubclass(kind, (tuple, *MAPPINGS, *parts.WRAPPERS)) or dataclasses.is_dataclass(kind):
        return False
    has_equality = any("__eq__" in vars(cls) for cls in kind.__mro__[:-1])
    return has_equality and issubclass(kind, Hashable) and parts.is_library(kind.__module__, also=())


@dataclasses.dataclass(frozen=True, slots=True)
class GainsNoneOf:
    """The test for an object's `__dict__`."""

    names: frozenset[str]
    present: frozenset[str]

    def __call__(self, now: dict[str, Any]) -> bool:
        if self.present.issuperset(now):
            return True
        return EVERY not in self.names and self.names.isdisjoint(now.keys() - self.present)


def has_type(kind: type) -> Test:
    reference = weakref.ref(kind)
    return lambda value: type(value) is reference()


def is_same(item: Any) -> Test:
    try:
        reference = weakref.ref(item)
    except TypeError:
        return functools.partial(operator.is_, item)
    return lambda value: value is reference() is not None


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def are_empty(containers: tuple[Any, ...]) -> bool:
    return not any(containers)


def is_none(value: object) -> bool:
    return value is None
