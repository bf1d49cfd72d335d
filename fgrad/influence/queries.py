"""The gradients of queries, gathered into groups that each take a pass over the data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from fgrad._core.results import Loss
from fgrad._dataset import fingerprint
from fgrad._dataset.gradients import Gradients, Noun
from fgrad._dataset.removal import Removal, Removals
from fgrad._dataset.training import Training
from fgrad.errors import warn
from fgrad.per_example.coupling import only_compares_examples
from fgrad.per_example.engine import GradientPass

Reduction = Literal["sum", "mean"] | None

# Queries are held until they take this much.
QUERY_BYTES = 2**30


def check_reduction(reduction: Any) -> None:
    if reduction not in (None, "sum", "mean"):
        raise ValueError(f'reduction must be None, "sum" or "mean", but is {reduction!r}.')


def gradients_of(
    trainings: Sequence[Training], queries: Any, measure: Loss | None, reduction: Reduction
) -> Iterator[Sequence[Gradients]]:
    """For each batch of queries, their gradients in each training's parameters. A reduction gives one."""
    check_reduction(reduction)

    def of(training: Training) -> Iterator[Gradients]:
        completed = training.data.completed(queries, "queries", measure is not None)
        own = training.watch.as_measure(measure) if training.watch else measure
        return measured(training, own, completed, own is None and training.objective.is_constant)

    batches = zip(*map(of, trainings), strict=True)
    return iter([as_one(batches, reduction)]) if reduction else batches


def measured(
    training: Training, measure: Loss | None, queries: Any, is_constant: bool
) -> Iterator[Gradients]:
    """With `is_constant`, the measure is known to say nothing of one query alone."""
    run = GradientPass(training.loss if measure is None else training.adopt(measure), training.params)
    notices = training.notices if measure is None else training.notices.for_another_loss()
    data, noun, space, group = (
        training.read(queries, "queries"),
        Noun("query"),
        training.space,
        training.group,
    )
    for start, examples, *_ in training.batches("queries", data):
        if group.size > 1 and len(set(group.gather(fingerprint.of_batches([examples])))) > 1:
            raise ValueError("The ranks have different queries. Give every rank all of them.")
        notices.add(block := run(examples))
        gradients = Gradients(space, space.take(block.leaves), start, noun).checked()
        if examples.size == 1 and is_constant:
            raise ValueError(
                "The loss compares the examples of a batch, so it says nothing of a query that stands "
                "alone. Pass several queries, or a measure of one, such as the similarity of its pair."
            )
        if only_compares_examples(run, examples, block):
            removal = Removal(run.loss, training.params, examples, ())
            gradients = Removals(space, removal, range(examples.size), start, 1, noun).added_to_the_others()
        if data.is_drawn is not None:
            is_drawn = data.is_drawn[start : gradients.stop]
            gradients = gradients.scaled(is_drawn.to(space.device))
            gradients.undrawn = int((~is_drawn).sum())
        yield gradients
    if measure is not None and not notices.reached:
        warn("The measure reaches none of params, so every score is zero. Does it use its first argument?")


def slices(batch: Gradients, bytes_each: int) -> list[Gradients]:
    return batch.split(QUERY_BYTES // max(bytes_each, 1))


def in_groups(streams: Iterator[Sequence[Gradients]], bytes_each: int) -> Iterator[list[Gradients]]:
    held: list[Sequence[Gradients]] = []
    size = 0
    for batches in streams:
        each = bytes_each + sum(batch.nbytes // batch.size for batch in batches)
        for parts in zip(*(slices(batch, each) for batch in batches), strict=True):
            if held and size + each * parts[0].size > QUERY_BYTES:
                yield list(map(Gradients.join, zip(*held, strict=True)))
                held, size = [], 0
            held.append(parts)
            size += each * parts[0].size
    yield list(map(Gradients.join, zip(*held, strict=True)))


def as_one(streams: Iterator[Sequence[Gradients]], reduction: str) -> list[Gradients]:
    totals: Any = itertools.repeat(0)
    drawn = 0
    for batches in streams:
        drawn += batches[0].size - batches[0].undrawn
        totals = [total + batch.sum() for total, batch in zip(totals, batches, strict=False)]
    count = drawn if reduction == "mean" else 1
    return [batch.like(total / count) for batch, total in zip(batches, totals, strict=True)]
