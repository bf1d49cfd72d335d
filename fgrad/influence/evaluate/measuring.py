"""Measuring C retrained models on Q queries, as the scores measure them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fgrad import tree
from fgrad._core.results import Loss
from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad._dataset.batches import Data
from fgrad._dataset.collated import Collated
from fgrad.errors import tolerating
from fgrad.per_example.coupling import are_alike, is_total, only_compares_examples
from fgrad.per_example.engine import GradientPass
from fgrad.per_example.examples import Examples
from fgrad.per_example.values import batch_value, keeping_example_axis, per_example_values
from fgrad.transforms.grad import MarkedCall
from fgrad.transforms.vmap import vmap
from fgrad.tree.core import Tree, describe
from fgrad.tree.display import place


def measure_models(measure: Loss, models: Tree, queries: Data, device: torch.device) -> Tensor:
    """`(C, Q)`"""

    def checked(*args: Any) -> Tensor:
        value = measure(*args)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else describe(value)
            raise ValueError(f"The measure must give one number for a query, but gave {found}. Reduce it.")
        return value.reshape(())

    with torch.no_grad():
        found = torch.cat([_of_batch(checked, models, batch.to(device)) for _, batch in queries], 1)
    return found if queries.is_drawn is None else found * queries.is_drawn.to(found.device)


def _of_batch(measure: Loss, models: Tree, queries: Examples) -> Tensor:
    """A query is a batch of one, unless the measure only compares queries."""
    first = MarkedCall((map_tensor_leaves(lambda x: x[0], models),), {})
    measure = keeping_example_axis(measure, first, queries)

    def of_row(params: Tree, row: tuple[Any, ...]) -> Tensor:
        return measure(params, *map_tensor_leaves(lambda x: x[None], row))

    if isinstance(queries, Collated):
        calls = [MarkedCall((model,), {}) for model in tree.unstack(models)]
        values = torch.stack([per_example_values(measure, call, call.marked, queries) for call in calls])
    else:
        values = vmap(vmap(of_row, (None, 0)), (0, None))(models, only_tensors(queries.whole(), "queries"))
    gradient_pass, compares = GradientPass(measure, first), False
    if queries.size > 1 and are_alike(values[0]):
        with tolerating():  # it may have no gradient
            compares = only_compares_examples(gradient_pass, queries, gradient_pass(queries))
    if not compares:
        return values
    adds_up = is_total(lambda rows: gradient_pass.ordinary(queries, rows)[1], queries.size)
    weights = (1, 1) if adds_up else (queries.size, queries.size - 1)
    return torch.stack(
        [_added(measure, MarkedCall((m,), {}), queries, *weights) for m in tree.unstack(models)]
    )


def _added(measure: Loss, params: MarkedCall, queries: Examples, of_all: int, of_rest: int) -> Tensor:
    """What each query adds to the batch's total."""
    rows = range(queries.size)
    value = functools.partial(batch_value, measure, params, params.marked, queries)
    whole: Tensor = value(rows)
    return of_all * whole - of_rest * torch.stack([value([n for n in rows if n != row]) for row in rows])


def only_tensors(batch: tuple[Any, ...], role: str) -> tuple[Any, ...]:
    """Lists of strings or numbers have an entry for each example, but cannot be indexed by a tensor."""

    def is_column(node: Any) -> bool:
        return (
            isinstance(node, (list, tuple)) and node is not batch and bool(node) and not tensor_leaves(node)
        )

    for path, leaf in tree.leaves_with_path(batch, is_column):
        if is_column(leaf):
            raise TypeError(
                f"{role} has {describe(leaf)} at {place(path)}. Make it a tensor, or leave it out."
            )
    return batch
