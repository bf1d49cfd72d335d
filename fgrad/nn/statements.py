"""The statements of a function, read from its bytecode, since a notebook or a prompt may keep no source."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_IDLE = ("RESUME", "NOP", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "MAKE_CELL", "NOT_TAKEN")
_ENDS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_", "RAISE_")


class Name(NamedTuple):
    """A variable and the attributes that are read from it, as in `self.head.weight`."""

    root: str
    is_local: bool
    attributes: tuple[str, ...] = ()


class Constant(NamedTuple):
    value: Any


@dataclass
class Statement:
    operands: list[Name | Constant] = field(default_factory=list)  # in the order of loading
    words: set[str] = field(default_factory=set)  # all attributes and variables, also of nested functions
    operations: list[str] = field(default_factory=list)  # whatever it does besides loading
    keywords: tuple[str, ...] = ()
    stored: str | None = None  # the attribute of the last operand that it assigns to
    is_certain: bool = True  # it runs exactly once

    @property
    def is_plain_call(self) -> bool:
        """As in `f(self.weight, std=0.1)`."""
        return self.operations == ["CALL", "POP_TOP"] and self.stored is None


@functools.lru_cache(maxsize=1024)
def statements(code: types.CodeType) -> list[Statement]:
    instructions = list(dis.get_instructions(code))
    spans = [sorted((i.offset, i.argval)) for i in instructions if i.opcode in dis.hasjrel]
    spans += [[i.offset, len(code.co_code)] for i in instructions if i.opname.startswith("RETURN_")]
    found, current, is_open = [], Statement(), False
    for instruction in instructions:
        kind, value = instruction.opname, instruction.argval
        if kind in _IDLE:
            continue
        if kind in ("LOAD_ATTR", "LOAD_METHOD") and is_open:
            name = current.operands[-1]
            assert isinstance(name, Name)
            current.operands[-1] = name._replace(attributes=(*name.attributes, value))
            current.words.add(value)
            continue
        is_open = kind.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))
        if is_open:
            for root in value if isinstance(value, tuple) else [value]:
                is_local = kind != "LOAD_GLOBAL" and root not in code.co_freevars
                current.operands.append(Name(root, is_local))
                current.words.update([] if is_local else [root])
        elif kind in ("LOAD_CONST", "LOAD_SMALL_INT"):
            current.operands.append(Constant(value))
            current.words.update(words_of(value) if isinstance(value, types.CodeType) else ())
        elif kind == "KW_NAMES":
            current.keywords = code.co_consts[instruction.arg or 0]
        elif kind == "CALL_KW":
            current.keywords = tuple(current.operands.pop()[0])
            current.operations.append("CALL")
        elif kind == "STORE_ATTR":
            current.stored = value
        else:
            current.operations.append(kind)
            current.words.update([value] if instruction.opcode in dis.hasname else [])
        if kind.startswith(_ENDS):
            current.is_certain = not any(start < instruction.offset < end for start, end in spans)
            found.append(current)
            current = Statement()
    return found


def words_of(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from code.co_freevars
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from words_of(constant)
