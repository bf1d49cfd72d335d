"""A traced step, and how a loop repeats it."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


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

    @functools.cached_property
    def bytes(self) -> int:
        """That change with each step."""
        changing = (*self.inputs[self.schedule.constants :], *self.outputs)
        return sum(math.prod(like.shape) * like.dtype.itemsize for like in changing)

    def blanks(self) -> list[Tensor]:
        count, length = self.schedule.carries, self.schedule.length or 0
        return [like.zeros(*[length] * (n >= count)) for n, like in enumerate(self.outputs)]
