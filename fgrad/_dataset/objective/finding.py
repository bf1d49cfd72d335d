"""Giving a `Training` its objective, and refusing losses that have none to score."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from fgrad._core.results import split_loss
from fgrad._dataset import identity
from fgrad._dataset.entry import numerical
from fgrad._dataset.objective import slope
from fgrad._dataset.objective.coupled import CoupledObjective
from fgrad._dataset.objective.gates import Gates
from fgrad._dataset.objective.search import Search
from fgrad._dataset.objective.structure import Coupled, Weighted
from fgrad._dataset.objective.weighted import WeightedObjective
from fgrad._dataset.passes import Batch
from fgrad._dataset.sizing import LEAST_SAMPLE
from fgrad._dataset.training import Objective, Training
from fgrad.per_example.values import keeping_example_axis, per_example_values

# Examples that interact, if no batch size is given. Each reruns the loss on the others.
_MOST_IN_ONE_BATCH = 8192


@numerical
def find_objective(training: Training) -> None:
    """All ranks call this together."""
    data, params = training.data, training.params
    spread = data.spread(LEAST_SAMPLE)
    training.start_watching(training.moved(0, spread.part(range(min(spread.size, 2)))).examples)
    few = spread.part(list(range(0, spread.size, max(spread.size // (4 * LEAST_SAMPLE), 1))))
    few = training.thinned(few, is_check=True).examples
    cut = functools.partial(training.cut, is_check=True)

    pieces = (training.pieces(start, examples, data, cut(examples, data)) for start, examples in data)
    first = itertools.chain([few], (piece.examples for piece in itertools.chain.from_iterable(pieces)))
    search = Search(training.loss, params, first, training.is_low_precision)
    _check_one_large_batch(training, search)
    # Ranks share the look for news. In the rare case that there is any, each needs all of it.
    own = training.batches("checking the loss", cut=cut)
    if training.group.size == 1:
        search.extend(own)
    elif any(training.group.gather(next(search.news(own), None) is not None)):
        search.extend(training.batches("checking the loss", data, cut))
    structure = search.structure
    if len(set(training.group.gather(type(structure).__name__))) > 1:
        raise ValueError("The ranks disagree on how the loss combines examples. Give all the same loss.")
    training.loss = keeping_example_axis(training.loss, params, few)
    if isinstance(structure, Weighted):
        training.objective = WeightedObjective(training, structure)
    elif isinstance(structure, Coupled):
        _settle_batches(training, structure)
        assert training.sizing is not None
        training.sizing.require_whole(few, min(training.data.batch_size, data.size or sys.maxsize))
        training.objective = CoupledObjective(training, structure)
    _note_one_call(training, search)
    if training.group.size > 1:
        identity.check_ranks_have_one_loss(training)


def _check_one_large_batch(training: Training, search: Search) -> None:
    """Pieces that are sized for gradients may be too small to interact, as when the 16 worst losses count."""
    data, sizing = training.data, training.sizing
    if sizing is None or search.is_inside_a_model:
        return
    examples = next(iter(data))[1]
    if training.cut(examples, data, True).most >= examples.size:
        return
    cut = sizing.for_values(examples, data.has_own_batches, lambda few: search.glance(Batch(0, few)))
    most = min(cut.most, examples.size)
    training.room.hold("batch", most, cut.bytes_each, cut.least)
    search.extend([training.moved(0, examples.part(range(most)))])


def _note_one_call(training: Training, search: Search) -> None:
    """Each rank has seen either its share of the batches, or all."""
    objective, structure = training.objective, search.structure
    sizes, divisors = zip(*training.group.gather(search.seen), strict=True)
    if isinstance(structure, Coupled) or not sum(sizes) or not math.isfinite(sum(divisors)):
        return
    objective.is_one_call = True
    if isinstance(structure, Weighted) and structure.is_one_mean and not training.data.is_weighted:
        assert isinstance(objective, WeightedObjective)
        objective.know_divisor(sum(divisors) / sum(sizes))


def _settle_batches(training: Training, structure: Coupled) -> None:
    """Where examples interact, the batches are part of the objective."""
    if training.data.is_weighted:
        raise ValueError(
            "The examples of a batch interact in this loss, and the sampler draws some more often than "
            "others, so the batches of the objective are not known. Pass a loader without the weights."
        )
    if not training.data.has_own_batches:
        if training.size > _MOST_IN_ONE_BATCH:
            raise ValueError(
                f"The examples of a batch interact in this loss, so without batch_size all {training.size:,} "
                f"would be one batch, and the limit is {_MOST_IN_ONE_BATCH:,}. Pass the batch_size of the "
                "training."
            )
        training.batch_size = training.size
        training.data = training.read(training.source, "data")
    training.data = training.data.settled(isinstance(training.source, DataLoader))
    if structure.is_constant and max(training.data.batch_sizes()) == 1:
        raise ValueError(
            "The loss compares the examples of a batch, but each batch has just one. Pass the batch_size "
            "of the training."
        )


@numerical
def check_slope(training: Training) -> None:
    """For results that rest on second derivatives."""
    spread, params = training.spread(), training.params
    few = spread.part(range(min(LEAST_SAMPLE, spread.examples.size))).examples

    def value(leaves: list[Tensor], gates: Gates) -> Tensor:
        def loss(*args: Any) -> Tensor:
            return split_loss(gates.around(training.loss, *args), False)[0]

        if type(training.objective) is Objective:  # the loss may take one example only
            losses: Tensor = per_example_values(loss, params, leaves, few)
            return losses.mean()
        rows = range(few.size)
        return loss(params.like_marked(leaves), *few.batch([t.clone() for t in few.subset(rows)], rows))

    remedy = (
        'Use fgrad.influence.unrolled, which follows what is detached, or method="dot" or '
        'curvature="empirical_fisher". If the target is meant to stay fixed, put it into the data.'
    )
    slope.check_slope(value, params.marked, not training.is_low_precision, False, remedy)
