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
    """Make a function that applies `f` to each slice of its arguments at once, and stacks the results.

    `f` may write in place and branch on values. What cannot be vectorised runs in a loop, with a warning.

    >>> fgrad.vmap(lambda x, y: x @ y, in_axes=(0, None))(torch.eye(2), torch.tensor([3.0, 4.0]))
    tensor([3., 4.])

    Args:
        f: The function of one slice.
        in_axes: The axis to map, or None for what all slices share. Give one int, or a tuple with an entry
            for each argument, which may be nested like that argument. Keyword arguments are mapped on axis 0.
        out_axes: Where the mapped axis goes in the results, in the same form.
        chunk_size: The most slices to run at once, to save memory.

    Returns:
        A function of the stacked arguments that returns the stacked results.

    Notes:
        `f` may be started more than once, so its side effects may repeat. For an empty batch it runs on one
        example of zeros. Tensors that it stores elsewhere, such as in a hook's list, are not usable
        afterwards, so return them. This is what code costs, here and in :func:`per_example_grad`:

        - A write into a new tensor, an argument or a parameter costs one more start, with a copy for each
          example.
        - If `f` reads a value in Python, or has shapes that depend on values, the examples that agree run
          together. Groups of under four may take the loop, unless the selected tensors are large.
        - With `.numpy()`, each example runs alone. So does a single operation that torch cannot map.
        - Hooks and an `autograd.Function` see each example's own gradient.
        - Activation checkpoints run their region again in backward.

        All of `f` runs in the loop if it:

        - gets a nested tensor, or reads `.grad` or `.grad_fn`;
        - draws from a `torch.Generator`, NumPy or `random`, or uses a rejection sampler such as
          `torch.poisson`;
        - has a module backward hook that branches, or several tensor hooks of which one does;
        - uses an `autograd.Function` that keeps tensors inside an object or a closure, or that has no
          `setup_context` and is called through a name bound earlier, as in `relu = MyReLU.apply`.

        Draws from NumPy and `random` are noticed in the global generators, in those that `f` seeds from the
        system, and in those among the nearest 2,000 objects that it can reach. Another thread that draws from
        one of them can make the call slower. An error in your code is raised as itself, from the loop. If
        memory runs out, the loop is not tried.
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
