"""A function's value on each example, by the definition that per-example gradients use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fgrad import _torch
from fgrad.calls.watcher import Copy, Outcome, Plan, guarded
from fgrad.errors import tolerating
from fgrad.per_example.engine import Problem
from fgrad.per_example.examples import Examples
from fgrad.per_example.squeezes import Squeezes
from fgrad.transforms.axes import Indices, join_trees
from fgrad.transforms.batching import MapWatcher
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.groups import cover
from fgrad.transforms.reverse import map_tensor_leaves
from fgrad.tree.core import Tree

_RESULT = "The output of the loss"


def per_example_values(
    function: Callable[..., Tree], params: MarkedCall, leaves: Sequence[Tensor], examples: Examples
) -> Tree:
    """`function(params, *batch[i:i+1])` for each `i`, stacked, with `leaves` as the selected tensors."""
    count = len(leaves)

    def together(group: Indices, plan: Plan) -> Tree | Outcome:
        stacks, axes = examples.stacks(group)
        tensors = [*leaves, *stacks]
        with _torch.VmapLevel(len(group)) as level:
            watcher = MapWatcher(level, tensors, plan)

            def enter(index: int, tensor: Tensor, axis: int | None) -> Tensor:
                if axis is None:
                    return watcher.spread(tensor) if Copy(index) in plan else tensor
                return level.wrap(tensor.clone().unsqueeze(axis + 1))

            given = list(map(enter, range(len(tensors)), tensors, [*[None] * count, *axes]))
            batch = examples.mapped(given[count:], group, watcher)
            result = watcher.run(lambda: function(params.like_marked(given[:count]), *batch))
        return result if isinstance(result, Outcome) else map_tensor_leaves(level.unwrap, result)

    def ordinary(indices: Indices) -> Tree:
        return batch_value(function, params, leaves, examples, indices)

    def in_loop(indices: Indices) -> Tree:
        results = [map_tensor_leaves(lambda tensor: tensor[None], ordinary([index])) for index in indices]
        return join_trees(results, [range(len(indices))], _RESULT)

    done = Squeezes().run(
        function,
        lambda: cover(function, examples, range(examples.size), together, in_loop),
        lambda: ordinary([0, 0]),
    )
    return join_trees(done.results, done.groups, _RESULT)


def batch_value(
    function: Callable[..., Tree],
    params: MarkedCall,
    leaves: Sequence[Tensor],
    examples: Examples,
    rows: Indices,
) -> Tree:
    """Of these examples as one ordinary batch."""
    count = len(leaves)

    def run(given: list[Tensor]) -> Tree:
        return function(params.like_marked(given[:count]), *examples.batch(given[count:], rows))

    return guarded(run, [*leaves, *examples.subset(rows)], set(), refuse_draws=True)


def keeping_example_axis(
    loss: Callable[..., Tensor], params: MarkedCall, examples: Examples, *more: Any
) -> Callable[..., Tensor]:
    """The loss, for callers that run it on batches of any size. It takes `more` after the batch."""
    squeezes, is_needed = Squeezes(), False
    problem = Problem(lambda *args: loss(*args, *more), False, params, examples)
    with tolerating():  # an error comes up again in the first pass
        squeezes.run(loss, lambda: problem.gradient([0]), lambda: problem.gradient([0, 0]))
        is_needed = bool(squeezes.shapes)

    def kept(*args: Any) -> Tensor:
        with squeezes.applied():
            return loss(*args)

    return kept if is_needed else loss
