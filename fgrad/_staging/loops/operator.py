"""The operator that stands for a whole loop in a graph, and running it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad._torch import library

_LOOPS: weakref.WeakValueDictionary[str, CompiledLoop] = weakref.WeakValueDictionary()
_skips_steps = contextvars.ContextVar("skips_steps", default=False)


class Outline(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Outline:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros((*leading, *self.shape), dtype=self.dtype, device=self.device)


class TooManySteps(RuntimeError):
    def __init__(self, factor: float) -> None:
        super().__init__("A compiled loop has taken more steps than it has room for.")
        self.factor = factor


@dataclass(frozen=True)
class Schedule:
    """A step takes `[*constants, *carry, *x]`, and gives `[*carry, *y]`. The loop stacks x and y.

    With `is_counted`, a further input says how many of the `length` steps to take. The other y are zero.
    With no `length`, there is no x or y, and the loop also ends once the first carry is all false.
    """

    constants: int
    carries: int
    length: int | None
    reverse: bool = False
    is_counted: bool = False

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.constants + self.carries
        return list(inputs[: self.constants]), list(inputs[self.constants : end]), list(inputs[end:])


@dataclass(eq=False)
class CompiledLoop:
    """`graph` is one step. After its outputs, it gives a flag for each of `checks`."""

    graph: torch.fx.GraphModule
    schedule: Schedule
    inputs: list[Outline]
    outputs: list[Outline]
    checks: list[str]
    inner: Sequence[CompiledLoop]  # which must live as long
    step: Callable[..., Any] | None = None  # the graph, once it is compiled

    @functools.cached_property
    def key(self) -> str:
        """Of all that it computes, so that graphs with equal text are equal."""
        content = self.graph.code, self.schedule, self.inputs, self.outputs, self.checks
        return hashlib.sha256(repr((*content, torch.get_default_dtype())).encode()).hexdigest()[:32]

    def registered(self) -> CompiledLoop:
        """Itself or an equal one, which the operator finds for as long as somebody holds it."""
        return _LOOPS.setdefault(self.key, self)

    def blanks(self) -> list[Tensor]:
        count, length = self.schedule.carries, self.schedule.length or 0
        return [like.zeros(*[length] * (n >= count)) for n, like in enumerate(self.outputs)]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        schedule, step = self.schedule, self._checked if self.checks else self.step or self.graph.forward
        tensors = [tensor.resolve_conj().resolve_neg().contiguous() for tensor in tensors]
        steps = int(tensors.pop()) if schedule.is_counted else schedule.length or 0
        constants, carry, xs = schedule.split(tensors)
        count, rows = len(carry), []
        if schedule.length is None:
            while steps and (carry[0].any() if carry[0].ndim else carry[0]):
                carry = step(*constants, *carry)
            return _fresh(carry)
        if steps > schedule.length and (xs or len(self.outputs) > count):
            raise TooManySteps(steps / schedule.length)
        order = slice(None, None, -1 if schedule.reverse else 1)
        columns = [x[:steps].unbind()[order] for x in xs]
        for x in zip(*columns, strict=True) if xs else itertools.repeat((), steps):
            outputs = step(*constants, *carry, *x)
            carry = outputs[:count]
            if len(outputs) > count:
                rows.append(outputs[count:])
        if steps == schedule.length:
            return [*_fresh(carry), *map(torch.stack, zip(*rows[order], strict=True))]
        ys = [like.zeros(schedule.length) for like in self.outputs[count:]]
        for y, column in zip(ys, zip(*rows[order], strict=True), strict=False):
            torch.stack(column, out=y[:steps])
        return [*_fresh(carry), *ys]

    def _checked(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = (self.step or self.graph.forward)(*inputs)
        for line, holds in zip(self.checks, outputs[len(self.outputs) :], strict=True):
            if not holds:
                raise IndexError(f"An index or a divisor at {line} is out of range.")
        return outputs[: len(self.outputs)]


def _fresh(carry: Sequence[Tensor]) -> list[Tensor]:
    """The compiler takes an operator's results for memory of their own."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in carry]


@contextlib.contextmanager
def steps_skipped() -> Iterator[None]:
    """For a trace whose values mean nothing, on which a loop might never end."""
    token = _skips_steps.set(True)
    try:
        yield
    finally:
        _skips_steps.reset(token)


def loop_at(key: str) -> CompiledLoop:
    return _LOOPS[key]


def _run(key: str, tensors: Sequence[Tensor], template: str = "") -> list[Tensor]:
    return _LOOPS[key].blanks() if _skips_steps.get() else _LOOPS[key].run(tensors)


def _defined(name: str, more: str = "") -> Any:
    _library.define(f"{name}(str key, Tensor[] tensors{more}) -> Tensor[]")
    _library.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fgrad::{name}", lambda key, *_: _LOOPS[key].blanks(), lib=_library)
    return getattr(torch.ops.fgrad, name).default


_library = torch.library.Library("fgrad", "FRAGMENT")  # type: ignore[no-untyped-call]
LOOP, PRINTING_LOOP = _defined("loop"), _defined("printing_loop", ", str template")
library.mark_as_effect(PRINTING_LOOP)
