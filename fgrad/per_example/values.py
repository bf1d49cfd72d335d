"""A function's value on each example, by the definition that per-example gradients use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fgrad._batching.driver import map_over
from fgrad._core.driver import guarded
from fgrad._core.indices import Indices
from fgrad.errors import tolerating
from fgrad.per_example.engine import GradientPass
from fgrad.per_example.examples import Examples
from fgrad.per_example.squeezes import Squeezes
from fgrad.transforms.grad import MarkedCall
from fgrad.tree.core import Tree


def per_example_values(
    function: Callable[..., Tree], params: MarkedCall, leaves: Sequence[Tensor], examples: Examples
) -> Tree:
    """`function(params, *batch[i:i+1])` for each `i`, stacked, with `leaves` as the selected tensors."""

    @functools.wraps(function, assigned=(), updated=())  # so that they have one plan
    def evaluate(own: list[Tensor], *batch: Any) -> Tree:
        return function(params.like_marked(own), *batch)

    return Squeezes().run(
        lambda: map_over(evaluate, examples, shared=leaves)[0],
        lambda: batch_value(function, params, leaves, examples, [0, 0]),
    )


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

    return guarded(run, [*leaves, *examples.subset(rows)], refuse_draws=True)


def keeping_example_axis(
    loss: Callable[..., Tensor], params: MarkedCall, examples: Examples, *more: Any
) -> Callable[..., Tensor]:
    """The loss, for callers that run it on batches of any size. It takes `more` after the batch."""
    squeezes, is_needed = Squeezes(), False
    plain = GradientPass(lambda *args: loss(*args, *more), params)
    with tolerating():  # an error comes up again in the first pass
        squeezes.run(lambda: plain.gradient(examples, [0]), lambda: plain.gradient(examples, [0, 0]))
        is_needed = bool(squeezes.shapes)

    def kept(*args: Any) -> Tensor:
        with squeezes.applied():
            return loss(*args)

    return kept if is_needed else loss
