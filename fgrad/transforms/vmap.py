"""`vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad.calls.operands import Args, Func, Kwargs
from fgrad.calls.watcher import Outcome, Plan, Watcher, copies, guarded, running
from fgrad.errors import warn
from fgrad.transforms.axes import Axes, Batch, Indices, check_count, chunks, join_trees
from fgrad.transforms.batching import MapWatcher
from fgrad.transforms.batching.watcher import Unsupported
from fgrad.transforms.grad import check_callable, transformed
from fgrad.transforms.groups import cover
from fgrad.transforms.reverse import map_tensor_leaves
from fgrad.tree.core import Tree, broadcast_prefix
from fgrad.tree.display import place

P = ParamSpec("P")
_RESULT = "The result of the mapped function"


def vmap(
    f: Callable[P, Any], in_axes: Axes = 0, out_axes: Axes = 0, *, chunk_size: int | None = None
) -> Callable[P, Any]:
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


class Collector(Watcher):
    """Keeps tensors of some calls. They cannot leave a map, so a map with such a call runs as a loop."""

    def collects(self, func: Func, args: Args, kwargs: Kwargs) -> bool:
        raise NotImplementedError

    def leave_maps(self) -> None:
        for watcher in running.watchers[running.watchers.index(self) :]:
            if isinstance(watcher, _Collected):
                watcher.abandon(Unsupported(""))  # no warning: the user's code is not at fault


class _Collected(MapWatcher):
    """Asks the collectors first, since they would not recognise a call once it is rewritten."""

    def handle(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        for watcher in running.watchers:
            if isinstance(watcher, Collector) and watcher.collects(func, args, kwargs):
                watcher.leave_maps()
        return super().handle(func, args, kwargs)


def map_over(
    f: Callable[..., Any], batch: Batch, chunk_size: int | None = None, *, may_share_draws: bool = False
) -> tuple[Tree, str | None]:
    """The results stacked on axis 0, and why the loop had to run, if it did."""
    if not batch.size:
        return map_tensor_leaves(lambda tensor: tensor[:0], _alone(f, batch.made_up(), 0)), None
    is_collected = any(isinstance(watcher, Collector) for watcher in running.watchers)
    if is_collected and batch.size == 1:
        return _alone(f, batch, 0), None
    at_once = functools.partial(together, f, batch, kind=_Collected if is_collected else MapWatcher)
    groups: list[Indices] = []
    results: list[Tree] = []
    loop_reason = None
    for chunk in chunks(batch.size, chunk_size):
        done = cover(
            f, batch, chunk, at_once, functools.partial(_in_loop, f, batch), may_share_draws=may_share_draws
        )
        groups += done.groups
        results += done.results
        loop_reason = loop_reason or done.loop_reason
    return join_trees(results, groups, _RESULT), loop_reason


def together(
    f: Callable[..., Any],
    batch: Batch,
    group: Indices,
    plan: Plan,
    kind: Callable[..., MapWatcher] = MapWatcher,
) -> Tree | Outcome:
    """One vectorised pass."""
    tensors = batch.pick(group)
    given = copies(tensors, plan)
    with _torch.VmapLevel(len(group)) as level:
        watcher = kind(level, tensors, plan)
        args, kwargs = batch.arguments(
            [
                level.wrap(_own_object(copy))
                if axis is not None
                else copy
                if copy is tensor
                else watcher.spread(copy)
                for tensor, copy, axis in zip(tensors, given, batch.axes, strict=True)
            ]
        )
        result = watcher.run(lambda: f(*args, **kwargs))
    return result if isinstance(result, Outcome) else map_tensor_leaves(level.unwrap, result)


def _own_object(tensor: Tensor) -> Tensor:
    """Hooks and `requires_grad_` must not reach the caller's tensor."""
    return tensor.view_as(tensor)


def _in_loop(f: Callable[..., Any], batch: Batch, indices: Indices) -> Tree:
    return join_trees([_alone(f, batch, index) for index in indices], [range(len(indices))], _RESULT)


def _alone(f: Callable[..., Any], batch: Batch, index: int) -> Tree:
    # Copies, since `as_strided` counts from the start of the storage.
    tensors = [
        t if axis is None else (t.unbind()[index] if t.is_nested else t.select(axis, index)).clone()
        for t, axis in zip(batch.tensors, batch.axes, strict=True)
    ]

    def run(given: list[Tensor]) -> Tree:
        args, kwargs = batch.arguments(given)
        return f(*args, **kwargs)

    return map_tensor_leaves(
        lambda tensor: tensor.unsqueeze(0), guarded(run, tensors, set(), refuse_draws=True)
    )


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
