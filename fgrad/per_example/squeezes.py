"""Keeping the example axis through a `squeeze` that would drop it only because there is one example."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from fgrad._kernels.stand_ins import STAND_INS
from fgrad._torch.calls import Func, registers_each, spellings
from fgrad.errors import is_out_of_memory, is_own_bug, tolerating, users_place

T = TypeVar("T")


class Squeezes:
    """The shapes that each line squeezes in a batch of two. Empty unless the loss fails on one example."""

    def __init__(self) -> None:
        self.shapes: dict[Hashable, set[tuple[int, ...]]] = collections.defaultdict(set)
        self.is_learning = False

    def run(self, on_examples: Callable[[], T], on_a_pair: Callable[[], object]) -> T:
        try:
            with self.applied():
                return on_examples()
        except Exception as error:
            if self.shapes or is_out_of_memory(error) or is_own_bug(error) or not self._learn(on_a_pair):
                raise
        with self.applied():
            return on_examples()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before, _current.squeezes = _current.squeezes, self if self.shapes or self.is_learning else None
        try:
            yield
        finally:
            _current.squeezes = before

    def _learn(self, on_a_pair: Callable[[], object]) -> bool:
        self.is_learning, has_run = True, False
        with self.applied(), tolerating():
            on_a_pair()
            has_run = True
        self.is_learning = False
        if not has_run:
            self.shapes.clear()
        return bool(self.shapes)


class _Current(threading.local):
    squeezes: Squeezes | None = None


_current = _Current()


@registers_each(STAND_INS, *spellings("squeeze", "squeeze_"))
def _squeeze(func: Func, input: Tensor, *dims: Any, dim: Any = None) -> Any:
    if (squeezes := _current.squeezes) is None or not input.ndim:
        return NotImplemented
    shape, site = tuple(input.shape), (users_place(), input.ndim)
    if squeezes.is_learning:
        squeezes.shapes[site].add(shape)
    if squeezes.is_learning or site not in squeezes.shapes:
        return NotImplemented
    # One line may squeeze several tensors.
    of_two = max(
        squeezes.shapes[site], key=lambda s: sum(a in (b, 2 * b) for a, b in zip(s, shape, strict=True))
    )
    asked = np.ravel(dims or (range(input.ndim) if dim is None else dim)).tolist()
    dropped = [axis for axis in asked if shape[axis] == 1]
    wanted = [axis for axis in dropped if of_two[axis] == 1]
    return NotImplemented if wanted == dropped else func(input, wanted)
