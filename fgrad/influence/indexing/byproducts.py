"""What an index keeps of the passes that build it, so that it needs no others."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fgrad._dataset.gradients import Gradients
from fgrad._dataset.objective.weighted import WeightedObjective
from fgrad._dataset.passes import Batch
from fgrad._dataset.training import Training
from fgrad.per_example.blocks import Notices
from fgrad.per_example.engine import Block


class _Noting(Notices):
    def __init__(self, notices: Notices, values: list[Tensor]) -> None:
        vars(self).update(vars(notices))  # so that each warning is still given once
        self._values = values

    def add(self, block: Block) -> None:
        super().add(block)
        self._values.append(block.loss)


def noting_values(training: Training, values: list[Tensor]) -> Training:
    """A copy that adds the examples' losses to `values` whenever it takes their gradients."""
    other = copy.copy(training)
    other.notices = _Noting(training.notices, values)
    return other


def beside_queries(training: Training, batch: Batch) -> Iterator[tuple[Gradients | Tensor, Gradients]]:
    """As `Training.as_queries`. Queries that are multiples of the shares come as their factors alone."""
    training.check_unchanged()
    if not isinstance(training.objective, WeightedObjective):
        for queries, shares in training.as_queries(batch):
            yield torch.ones(shares.size) if queries is shares else queries, shares
        return
    shares, weights, is_uncounted = training.objective._weighed(training, batch, False)
    if weights is None or is_uncounted.any():
        yield training.alone(batch), batch.scaled(shares)
    else:
        weights = batch.weighed(weights)
        yield torch.where(weights == 0, 0, 1 / weights), batch.scaled(shares)


def weighing(training: Training) -> dict[str, Tensor | None]:
    """What a loss that weighs its examples takes from all of them. All ranks call this."""
    objective = training.objective
    objective.prepare()
    if not isinstance(objective, WeightedObjective):
        return {"divisors": None}
    return {"divisors": objective._means, "directions": objective._directions}


def with_weighing(training: Training, stored: Mapping[str, Any]) -> Training:
    """Or scoring a few candidates would first take passes over the data."""
    if stored.get("divisors") is None or not isinstance(training.objective, WeightedObjective):
        return training
    other, objective, device = copy.copy(training), copy.copy(training.objective), training.space.device
    other.objective, objective._means = objective, stored["divisors"].to(device)
    if "directions" in stored:
        objective._directions = None if stored["directions"] is None else stored["directions"].to(device)
    return other
