"""The gradients of queries, gathered into groups that each take a pass over the data."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fgrad._core.results import Loss, split_loss
from fgrad._dataset import fingerprint
from fgrad._dataset.batches import Data
from fgrad._dataset.gradients import Gradients, Noun
from fgrad._dataset.passes import Cutter
from fgrad._dataset.removal import Removal, Removals
from fgrad._dataset.room import Room
from fgrad._dataset.sizing import Cut
from fgrad._dataset.training import Training
from fgrad.errors import warn
from fgrad.per_example.coupling import are_alike, only_compares_examples
from fgrad.per_example.engine import GradientPass
from fgrad.per_example.examples import Examples
from fgrad.per_example.values import per_example_values

Reduction = Literal["sum", "mean"] | None

# A group of queries takes at most so many bytes, and this share of the free memory. The next group is
# gathered and joined while the last one is still held.
QUERY_BYTES, _SHARE = 2**34, 1 / 4
_SLICE_BYTES = 2**30  # where a slice costs no pass of its own


def check_reduction(reduction: Any) -> None:
    if reduction not in (None, "sum", "mean"):
        raise ValueError(f'reduction must be None, "sum" or "mean", but is {reduction!r}.')


def gradients_of(
    trainings: Sequence[Training], queries: Any, measure: Loss | None, reduction: Reduction
) -> Iterator[Sequence[Gradients]]:
    """For each batch of queries, their gradients in each training's parameters. A reduction gives one."""
    check_reduction(reduction)

    first = trainings[0]
    for room in dict.fromkeys([first.room, first.space.room]):
        room.agree(first.group)
    sized = copy.copy(first)
    if measure is not None and first.sizing:
        sized.sizing = first.sizing.of_another(GradientPass(first.adopt(measure), first.params))
    cut = functools.partial(_cut, sized, measure)  # one for all, so that their pieces are the same

    def of(training: Training) -> Iterator[Gradients]:
        completed = training.data.completed(queries, "queries", measure is not None)
        own = training.watch.as_measure(measure) if training.watch else measure
        return measured(training, own, completed, own is None and training.objective.is_constant, cut)

    batches = zip(*map(of, trainings), strict=True)
    return iter([as_one(batches, reduction)]) if reduction else batches


def measured(
    training: Training, measure: Loss | None, queries: Any, is_constant: bool, cut: Cutter | None = None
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
    for start, examples, whole, *_ in training.batches("queries", data, cut):
        if group.size > 1 and len(set(group.gather(fingerprint.of_batches([examples])))) > 1:
            raise ValueError("The ranks have different queries. Give every rank all of them.")
        notices.add(block := run(examples))
        gradients = Gradients(space, space.take(block.leaves), start, noun).checked()
        if examples.size == 1 and is_constant:
            raise ValueError(
                "The loss compares the examples of a batch, so it says nothing of a query that stands "
                "alone. Pass several queries, or a measure of one, such as the similarity of its pair."
            )
        if whole is None and only_compares_examples(run, examples, block):
            removal = Removal(run.loss, training.params, examples, ())
            gradients = Removals(space, removal, range(examples.size), start, 1, noun).added_to_the_others()
        if data.is_drawn is not None:
            is_drawn = data.is_drawn[start : gradients.stop]
            gradients = gradients.scaled(is_drawn.to(space.device))
            gradients.undrawn = int((~is_drawn).sum())
        yield gradients
    if measure is not None and not notices.reached:
        warn("The measure reaches none of params, so every score is zero. Does it use its first argument?")


def _cut(training: Training, measure: Loss | None, examples: Examples, data: Data) -> Cut:
    """Queries that a measure compares with each other stay together."""
    cut = training.cut(examples, data)
    if measure is None or cut.most >= examples.size:
        return cut
    run, values = GradientPass(training.adopt(measure), training.params), list[Tensor]()

    def value(*args: Any) -> Tensor:
        return split_loss(run.loss(*args), False)[0]

    for piece in training.pieces(0, examples, data, cut):
        with torch.enable_grad():  # the measure may differentiate by itself
            values.append(per_example_values(value, run.params, run.params.marked, piece.examples).detach())
        if not are_alike(torch.cat(values)):
            return cut
    whole = training.moved(0, examples).examples
    return Cut.none(examples) if only_compares_examples(run, whole, run(whole, range(1))) else cut


def _granted(room: Room, wanted: float) -> float:
    return room.granted("queries", min(wanted, QUERY_BYTES), _SHARE)


def slices(batch: Gradients, bytes_each: int) -> list[Gradients]:
    """For work that takes so many bytes for each example."""
    room, bytes_each = batch.space.room, max(bytes_each, 1)
    parts = batch.split(int(_granted(room, min(batch.size * bytes_each, _SLICE_BYTES)) // bytes_each))
    room.hold("queries", parts[0].size, bytes_each)
    return parts


def count_up_to(
    streams: Iterator[Sequence[Gradients]], most: int
) -> tuple[int, Iterator[Sequence[Gradients]]]:
    """The number of queries, or any that is above `most`, and all of them still."""
    seen: collections.deque[Sequence[Gradients]] = collections.deque()
    count = 0
    while count <= most and (batches := next(streams, None)) is not None:
        seen.append(batches)
        count += batches[0].size
    return count, itertools.chain((seen.popleft() for _ in range(len(seen))), streams)


def in_groups(streams: Iterator[Sequence[Gradients]], bytes_each: int) -> Iterator[list[Gradients]]:
    """As many queries as fit, each with `bytes_each` beside its factors."""
    held: list[Sequence[Gradients]] = []
    count = widest = 0  # joining pads all factors to the longest
    room: Room | None = None

    def joined(room: Room) -> list[Gradients]:
        nonlocal count, widest
        room.hold("queries", count, widest)
        spare = (_granted(room, 5 * count * widest) - count * widest) / len(held[0])
        columns = list(zip(*held, strict=True))
        held.clear()
        count = widest = 0
        return [Gradients.join(column, spare) for column in columns]

    for batches in streams:
        room = room or batches[0].space.room.as_it_is()
        each = max(bytes_each + sum(batch.nbytes // batch.size for batch in batches), 1)
        done, size = 0, batches[0].size
        while done < size:
            wider = max(widest, each)
            more = int(_granted(room, (count + size - done) * wider) // wider) - count
            if held and more < 1:
                yield joined(room)
                continue
            stop = done + max(more, 1)
            held.append([batch[done:stop] for batch in batches])
            count, widest, done = count + stop - done, wider, stop
            room.hold("queries", count, widest)
    assert room is not None
    del batches  # or their factors would last through the pass
    yield joined(room)


def as_one(streams: Iterator[Sequence[Gradients]], reduction: str) -> list[Gradients]:
    totals: list[Gradients] = []
    drawn = 0
    for batches in streams:
        drawn += batches[0].size - batches[0].undrawn
        sums = [batch.summed() for batch in batches]
        totals = list(map(Gradients.plus, totals, sums)) if totals else sums
    if reduction == "sum":
        return totals
    return [total.scaled(total.space.specs[0].zeros(1) + 1 / drawn) for total in totals]
