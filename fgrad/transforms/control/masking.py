"""Running a function for only some of the examples of a map."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._core.driver import guarded
from fgrad._core.interceptor import interceptors
from fgrad._core.output import output
from fgrad._core.trees import Layout, tensor_leaves
from fgrad._core.watcher import running, substituted
from fgrad._objects.closures import Closure
from fgrad._objects.dependencies import Dependencies
from fgrad._objects.guards import Guard
from fgrad._torch import maps
from fgrad.errors import WriteToClosureError
from fgrad.tree.core import Tree, describe, leaves_like
from fgrad.tree.display import place


def across_examples(reduce: Callable[[Tensor], Tensor], scalar: Tensor) -> Tensor:
    """One constant for all the examples of every map."""
    with maps.outside():
        values = maps.opened(scalar)[0]
        return reduce(values) if values.numel() else values.new_zeros(())


def holds_for_any(flag: Tensor) -> bool:
    for watcher in running.watchers:
        watcher.has_shown_examples |= watcher.is_mapped(flag)
    found = across_examples(torch.any, flag)
    with _torch.Suspension(1):
        return bool(found)


def call_pure(function: Callable[..., Tree], operands: Tree) -> Tree:
    """It gets copies of the operands that it writes to."""
    layout = Layout(operands)
    return guarded(lambda given: function(*layout.filled(given)), tensor_leaves(operands))


def call_where(is_active: Tensor, function: Callable[..., Tree], operands: Tree) -> Tree:
    """The result, right for the active examples, of which there must be one.

    The others compute on the values of an active one, so that they meet no NaN, no bad index and no endless
    loop. Where that would show, as by a write, a draw or a print, the map runs the two groups apart instead.
    """
    if not _torch.is_mapped(is_active):
        return call_pure(function, operands)
    if not interceptors():
        closure, layout, borrow = Closure(function), Layout(operands), _Borrowing(is_active)
        constants = list(map(borrow, substituted(closure.tensors)))
        own = list(map(borrow, substituted(tensor_leaves(operands))))
        twin, before = closure.over(constants), _effects()
        state = Guard.of_graph(Dependencies(roots := [twin]), (), {})
        with contextlib.suppress(WriteToClosureError):
            result = guarded(lambda given: twin(*layout.filled(given[: len(own)])), own + constants)
            if before == _effects() and not state.change(roots):
                return result
    bool(is_active)  # ends the pass, unless they all agree
    return call_pure(function, operands)


def _effects() -> list[int]:
    return [output.prints, *(watcher.keys.drawn for watcher in running.watchers if watcher.keys)]


class _Borrowing:
    def __init__(self, is_active: Tensor) -> None:
        self._is_active, self._donor = is_active, dict[int, Tensor]()  # its index at each level
        with maps.outside():
            flags, levels = maps.opened(is_active)
            first = flags.flatten().byte().argmax(0, keepdim=True)
            for level, size in zip(reversed(levels), reversed(flags.shape), strict=True):
                first, self._donor[level] = first // size, first % size

    def __call__(self, tensor: Tensor) -> Tensor:
        if not _torch.is_mapped(tensor):
            return tensor
        with maps.outside():
            values, levels = maps.opened(tensor)
            axes = [axis for axis, level in enumerate(levels) if level in self._donor]
            if not any(map(values.stride, axes)):  # as a weight under `per_example_grad`, which stays shared
                return tensor
            for axis in reversed(axes):
                values = values.index_select(axis, self._donor[levels[axis]].to(values.device)).squeeze(axis)
            borrowed = maps.mapped(values, [level for level in levels if level not in self._donor])
        return torch.where(self._is_active.to(tensor.device), tensor, borrowed)


def select(flag: Tensor, chosen: Tree, other: Tree, what: str) -> Tree:
    """`torch.where` for trees that must be alike. A Python number takes the dtype of its counterpart."""

    def one(path: str, a: Any, b: Any) -> Any:
        if not (isinstance(a, Tensor) or isinstance(b, Tensor)) and type(a) is type(b) and a == b:
            return a
        if not all(isinstance(side, (Tensor, int, float, complex)) for side in (a, b)) or not _fit(a, b):
            raise ValueError(f"{what}: at {place(path)}, one is {outlined(a)} and one is {outlined(b)}.")
        return torch.where(flag.to(a.device if isinstance(a, Tensor) else getattr(b, "device", None)), a, b)

    others = iter(leaves_like(chosen, other, what))
    return tree.map_with_path(lambda path, leaf: one(path, leaf, next(others)), chosen)


def _fit(a: Any, b: Any) -> bool:
    is_same_dtype = not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.dtype == b.dtype
    return is_same_dtype and getattr(a, "shape", ()) == getattr(b, "shape", ())


def outlined(value: Any) -> str:
    return f"{describe(value)}{f' and {value.dtype}' if isinstance(value, Tensor) else ''}"
