"""What a function's bytecode does with each variable and attribute that it names.

A pattern that is not recognized counts as a use of the whole value, which is always safe.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import itertools
import types
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


class End(enum.Enum):
    SIZE = "only its length, shape or dtype is read"
    TALLY = "it is appended to, and nothing is read"


@dataclass(frozen=True)
class Span:
    """A slice that can be hashed."""

    bounds: tuple[Any, ...]


# Constant subscripts, then perhaps an `End`: `len(data["train"])` is `("train", End.SIZE)`.
Use = tuple[Hashable, ...]
Uses = frozenset[Use]
WHOLE: Uses = frozenset([()])
TALLIED: Uses = frozenset([(End.TALLY,)])

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_WRITES = [f"{verb}_{what}" for verb in ("STORE", "DELETE") for what in ("GLOBAL", "DEREF", "ATTR")]
_LOOK_UPS = ("getattr", "setattr", "hasattr", "delattr")
_GETTERS = ("attrgetter", "methodcaller", "__getattribute__")
_NOISE = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP")
_SPELLINGS = {"LOAD_SMALL_INT": "LOAD_CONST", "LOAD_METHOD": "LOAD_ATTR"}  # of other Python releases

_Op = tuple[str, Any]


@dataclass(frozen=True)
class Named:
    """A write counts as a use: it has no effect only if the value is there already."""

    variables: dict[str, Uses]
    attributes: dict[str, Uses]
    modules: frozenset[str]  # that it imports
    # What it reads attributes of, by names that it computes: a global, or else None.
    looks_into: frozenset[str | None]

    @property
    def reads_unnamed(self) -> bool:
        """Whether it may read attributes that it does not name, as by `**vars(config)`."""
        return not {"vars", "asdict", "astuple", "__dict__"}.isdisjoint((*self.variables, *self.attributes))


@functools.lru_cache(maxsize=4096)
def named(code: types.CodeType) -> Named:
    variables: dict[str, Uses] = collections.defaultdict(frozenset)
    attributes: dict[str, Uses] = collections.defaultdict(frozenset)
    ops = [_plain(step) for step in dis.get_instructions(code) if step.opname not in _NOISE]
    for n, (op, name) in enumerate(ops):
        if op in _VARIABLES or op in _ATTRIBUTES:
            (variables if op in _VARIABLES else attributes)[name] |= {_use(ops, n)}
        elif op in _WRITES:
            (attributes if op.endswith("_ATTR") else variables)[name] |= WHOLE
        elif op == "IMPORT_FROM":
            attributes[name] |= WHOLE
    modules = {name for op, name in ops if op == "IMPORT_NAME"}
    looks_into = {owner for n in range(len(ops)) for owner in _looked_into(ops, n)}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = named(constant)
            modules |= inner.modules
            looks_into |= inner.looks_into
            for own, theirs in ((variables, inner.variables), (attributes, inner.attributes)):
                for name, uses in theirs.items():
                    own[name] |= uses
        else:  # a string may reach `getattr`
            for string in constant if isinstance(constant, (tuple, frozenset)) else [constant]:
                for name in string.split(".") if isinstance(string, str) else ():
                    attributes[name] |= WHOLE
    return Named(dict(variables), dict(attributes), frozenset(modules), frozenset(looks_into))


def _looked_into(ops: Sequence[_Op], n: int) -> Iterator[str | None]:
    """Nothing, unless this operation loads a function like `getattr` for a name that is not written out."""
    op, name = ops[n]
    if op not in (*_VARIABLES, *_ATTRIBUTES) or name not in (*_LOOK_UPS, *_GETTERS):
        return
    if name in _GETTERS:
        if not (ops[n + 1][0] == "LOAD_CONST" and ops[n + 2] == ("CALL", 1)):
            yield None
        return
    ends = [n + 1]  # of the arguments, as long as each is a constant, or a variable and its attributes
    while ops[ends[-1]][0] in (*_VARIABLES, "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_CONST"):
        ends.append(next(m for m in itertools.count(ends[-1] + 1) if ops[m][0] != "LOAD_ATTR"))
    if len(ends) < 3 or ops[ends[-1]] != ("CALL", len(ends) - 1):
        yield None
    elif ops[ends[1]][0] != "LOAD_CONST":
        yield ops[n + 1][1] if ops[n + 1][0] == "LOAD_GLOBAL" else None


def _plain(step: dis.Instruction) -> _Op:
    if step.opname == "BINARY_OP" and step.argrepr == "[]":
        return "BINARY_SUBSCR", None
    return _SPELLINGS.get(step.opname, step.opname), step.argval


def _follows(ops: Sequence[_Op], start: int, *names: str) -> bool:
    return tuple(op for op, _ in ops[start : start + len(names)]) == names


def _use(ops: Sequence[_Op], load: int) -> Use:
    keys: list[Hashable] = []
    n = load + 1
    while subscript := _subscript(ops, n):
        keys.append(subscript[0])
        n += subscript[1]
    if ops[n] == ("LOAD_ATTR", "append"):
        return *keys, End.TALLY
    if ops[n] == ("LOAD_ATTR", "get") and any(
        _follows(ops, n + 1, *["LOAD_CONST"] * count, "CALL") and ops[n + 1 + count][1] == count
        for count in (1, 2)
    ):
        return *keys, ops[n + 1][1]
    while ops[load][0] == "LOAD_ATTR":
        load -= 1
    is_measured = ops[load - 1] == ("LOAD_GLOBAL", "len") and ops[n] == ("CALL", 1)
    if is_measured or (ops[n][0] == "LOAD_ATTR" and ops[n][1] in ("shape", "ndim", "size", "dtype")):
        return *keys, End.SIZE
    return tuple(keys)


def _subscript(ops: Sequence[_Op], n: int) -> tuple[Hashable, int] | None:
    """A constant key or slice, and how many operations apply it."""
    if _follows(ops, n, "LOAD_CONST", "BINARY_SUBSCR"):
        return ops[n][1], 2
    for ending in (("BUILD_SLICE", "BINARY_SUBSCR"), ("BINARY_SLICE",)):
        if _follows(ops, n, "LOAD_CONST", "LOAD_CONST", *ending) and ops[n + 2][1] != 3:
            return Span((ops[n][1], ops[n + 1][1])), 2 + len(ending)
    return None
