"""`vmap`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching.batch import Axes, Batch
from fgrad._batching.driver import map_over
from fgrad._core.arguments import check_callable, check_count, transformed
from fgrad.errors import warn
from fgrad.tree.core import Tree, broadcast_prefix
from fgrad.tree.display import place

P = ParamSpec("P")
T = TypeVar("T")


def vmap(
    f: Callable[P, T], in_axes: Axes = 0, out_axes: Axes = 0, *, chunk_size: int | None = None
) -> Callable[P, T]:
    """The function that applies `f` to each slice of its arguments and stacks the results.

    `in_axes` and `out_axes` give the mapped axis: one int, or a tree of ints that is a prefix of the
    arguments or the result, with None for what is not mapped. Keyword arguments are mapped on axis 0.
    `chunk_size` bounds how many slices run at once.

    `f` may write in place and branch on values. What cannot be vectorised runs in a loop, with a warning.

    >>> fgrad.vmap(lambda x, y: x @ y, in_axes=(0, None))(torch.eye(2), torch.tensor([3.0, 4.0]))
    tensor([3., 4.])
    """
    check_callable(f)
    check_count("chunk_size", chunk_size)

    @transformed(f)
    def mapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        stacked, loop_reason = map_over(f, Batch(args, in_axes, kwargs, may_be_empty=True), chunk_size)
        warn_of_loop(loop_reason)
        return _place_axes(stacked, out_axes)

    return mapped


def warn_of_loop(reason: str | None) -> None:
    if reason:
        warn(f"vmap ran the plain loop, which is right but slow, because {reason}")


def _place_axes(stacked: Tree, out_axes: Axes) -> Tree:
    if out_axes == 0:
        return stacked
    axes = iter(broadcast_prefix(out_axes, stacked, "out_axes does not fit the result"))

    def move(path: str, leaf: Any) -> Any:
        axis = next(axes)
        if not isinstance(leaf, Tensor):
            return leaf
        if axis is None:
            if not len(leaf):
                raise ValueError(f"out_axes is None for the result at {place(path)}, but the batch is empty.")
            if leaf.stride(0) and not torch.allclose(leaf, leaf[0], rtol=0, atol=0, equal_nan=True):
                raise ValueError(
                    f"out_axes is None for the result at {place(path)}, but it differs between examples. "
                    "Give it an axis."
                )
            return leaf[0]
        if type(axis) is not int or not -leaf.ndim <= axis < leaf.ndim:
            raise ValueError(
                f"out_axes {axis!r} does not fit the result at {place(path)}, which has shape "
                f"{tuple(leaf.shape[1:])} for each example. Give an int from {-leaf.ndim} to {leaf.ndim - 1}."
            )
        return leaf.movedim(0, axis)

    return tree.map_with_path(move, stacked)
