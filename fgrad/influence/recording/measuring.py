"""The measurements of queries at the end of a run, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgrad._core.trees import map_tensor_leaves, tensor_leaves
from fgrad._dataset.objective.gates import Gates
from fgrad._factors.terms import wide
from fgrad._torch.training import without_hooks
from fgrad.influence.recording.adjoint import Adjoint, add_into
from fgrad.influence.recording.gradients import are_finite
from fgrad.influence.recording.loop import Loss
from fgrad.influence.recording.replica import Replica, scalar
from fgrad.influence.recording.unrolling import Unrolling
from fgrad.influence.recording.weighting import Weighting
from fgrad.transforms.reverse import gradients


def measurement(replica: Replica, model: nn.Module, query: Any, measure: Loss | None, end: int) -> Tensor:
    """Of one query alone, in eval mode. What it draws is the same in every call."""
    last = replica.journal.step(end - 1).micro_batches[-1]
    query = replica.moved(map_tensor_leaves(torch.clone, query))
    if replica.device.type != "cpu" and any(
        t.device.type != "cpu" for t in tensor_leaves(last.batch.value())
    ):
        query = map_tensor_leaves(lambda tensor: tensor.to(replica.device), query)
    replica.set_variables(last)
    replica.generators.seed(0)
    return wide(scalar(replica.loop.measure(model.eval(), query, measure)))


def adjoint_of(
    unrolling: Unrolling, queries: Sequence[tuple[int, Any]], measure: Loss | None, end: int
) -> Adjoint:
    """Of the sum over these numbered queries. The replica is at the end of the run."""
    replica = unrolling.replica
    total: Adjoint = {}
    gates = Gates()
    gates.is_open = True  # what a measure detaches is part of its value all the same
    inputs: Adjoint = {number: replica.parameters[number].requires_grad_() for number in replica.trained}
    for number, query in queries:
        statistics = unrolling.statistics()
        inputs |= {name: leaf for name, (_, leaf) in statistics.items()}
        weighting = Weighting(torch.ones(1), {}, statistics=dict(statistics.values()))
        measured = functools.partial(measurement, replica, replica.model, query, measure, end)
        value = gates.around(weighting.around, measured)
        with without_hooks(replica.parameters):
            found = gradients(value, list(inputs.values()), None, False, False) if value.requires_grad else []
        own = {key: wide(g) for key, g in zip(inputs, found, strict=False) if g is not None}
        if not (value.isfinite() and are_finite(own)):
            raise FloatingPointError(
                f"The measurement of query {number}, or its gradient, is not finite. Look for NaN or inf in "
                "that query, and for labels that are all ignored."
            )
        if not own:
            raise ValueError(
                "The measure reaches none of the trained parameters. It must run the model that it gets as "
                "its first argument, and stay in torch."
            )
        removal = unrolling.removal
        if (
            measure is None
            and (removal.structure.mixes_examples or removal.structure.is_coupled)
            and not any(g.any() for g in own.values())
        ):
            raise ValueError(
                "The loss compares the examples of a batch, so it says nothing of a query that stands alone. "
                "Pass measure=, such as the similarity of the query's pair."
            )
        add_into(total, own, list(own.values()), 1.0)
    return total
