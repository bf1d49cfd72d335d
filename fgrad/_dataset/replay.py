"""Gradient passes and their products, replayed over the batches of one loop."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from fgrad import tree
from fgrad._core.trees import map_tensor_leaves
from fgrad._dataset.passes import Batch
from fgrad._factors.leaf import LeafGrads
from fgrad._staging.replay import MapResult
from fgrad.per_example.engine import Block, GradientPass
from fgrad.per_example.examples import Examples

T = TypeVar("T")

_PLAIN = (str, bytes, int, float, bool, type(None))


def replayed_block(run: GradientPass, batch: Batch, loss: object) -> Block:
    """`run(batch.examples)`. Of the user's code it may run only what `loss` leads to."""
    key = _name(run.loss), run.params, run.has_aux, run.keeps_factors
    return replayed(key, lambda batch: run(batch.examples), batch, _map_block, [loss])


def replayed(
    key: Hashable,
    function: Callable[[Batch], T],
    batch: Batch,
    map_result: MapResult[T],
    roots: Sequence[object],
) -> T:
    """`function(batch)`, as for `Replayer.call`."""
    replayer, examples = batch.replayer, batch.examples
    if replayer is None or replayer.is_idle or type(examples) is not Examples:
        return function(batch)
    leaves, structure = tree.flatten(examples.whole())
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    key = key, structure, repr(others), *examples.axes
    if not (all(type(leaf) in _PLAIN for leaf in others) and _is_hashable(key)):
        return function(batch)
    weights = [] if batch.weights is None else [batch.weights]

    def on(tensors: Sequence[Tensor]) -> T:
        twin = copy.copy(examples)
        twin.tensors = list(tensors[len(weights) :])
        return function(Batch(batch.start, twin, weights=tensors[0] if weights else None))

    return replayer.call(key, on, [*weights, *examples.tensors], map_result, roots)


def _name(function: object) -> Hashable:
    """Partials are made anew for each batch. Tensors among their arguments count by identity."""
    if type(function) is functools.partial and not function.keywords and _is_hashable(function.args):
        return function.func, *map(_name, function.args)
    return type(function), id(function) if isinstance(function, Tensor) else None, function


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _map_block(change: Callable[[Tensor], Any], block: Block) -> Block | None:
    if block.passes > 1 or block.loop_reason:  # the next batch will fall into other groups
        return None
    leaves = [LeafGrads(leaf.spec, leaf.size, [t.map(change) for t in leaf.terms]) for leaf in block.leaves]
    return dataclasses.replace(
        block, loss=change(block.loss), aux=map_tensor_leaves(change, block.aux), leaves=leaves
    )
