"""Passes over a data set: this rank's batches, on the parameters' device."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._core.arguments import check_count
from fgrad._dataset.batches import Data
from fgrad._dataset.chunking import least_to_stand
from fgrad._dataset.gradients import Gradients, Noun
from fgrad._dataset.group import Group
from fgrad._dataset.progress import Progress
from fgrad._dataset.space import Space
from fgrad._dataset.watch import DataWatch
from fgrad._staging.replay import Replayer
from fgrad.per_example.examples import Examples
from fgrad.tree.display import counted


class Batch(NamedTuple):
    start: int
    examples: Examples
    whole: Batch | None = None  # that it was cut from
    weights: Tensor | None = None  # how much a sampler makes each example count, if not all alike
    replayer: Replayer | None = None  # of the loop that it comes from

    def weighed(self, values: Tensor) -> Tensor:
        """`values` has a row for each example."""
        if self.weights is None:
            return values
        return (values.movedim(0, -1) * self.weights.to(values)).movedim(-1, 0)

    def scaled(self, gradients: Gradients, power: float = 1) -> Gradients:
        return gradients if self.weights is None else gradients.scaled(self.weights**power)

    def part(self, rows: range) -> Batch:
        weights = None if self.weights is None else self.weights[rows.start : rows.stop]
        examples = self.examples.part(rows)
        return Batch(self.start + rows.start, examples, self.whole or self, weights, self.replayer)


class Passes:
    """`source` is the data as the user gave it. It knows nothing of a loss."""

    def __init__(
        self,
        space: Space,
        source: Any,
        batch_size: int | None,
        in_axes: Axes,
        progress: bool,
        group: Group,
        role: str,
    ) -> None:
        check_count("batch_size", batch_size)
        self.space, self.group, self.batch_size, self.in_axes = space, group, batch_size, in_axes
        self.shows_progress = progress and group.rank == 0
        self.source, self.data = source, self.read(source, role)
        self.data_watch = DataWatch(self.data.tensors_at_hand() if role == "data" else [])
        self._has_one_device = len({spec.device for spec in space.specs}) == 1

    def read(self, source: Any, role: str) -> Data:
        return Data(source, role, self.in_axes, self.batch_size, self.space.dtype.to_real())

    def reads(self, source: Any) -> bool:
        """Whether `source` holds the very objects that this reads."""
        ours, theirs = tree.leaves(self.source), tree.leaves(source)
        return self.source is source or (len(ours) == len(theirs) and all(map(operator.is_, ours, theirs)))

    def on(self, source: Any) -> Self:
        other, completed = copy.copy(self), self.data.completed(source, "data")
        if not self.data.is_settled:
            other.data = self.read(completed, "data")
        elif not self.reads(source):  # else the training may have had these very batches
            other.data = self._in_like_batches(completed)
        other.source, other.data_watch = source, DataWatch(other.data.tensors_at_hand())
        return other

    def _in_like_batches(self, source: Any) -> Data:
        """A score is that of leaving a batch, so it grows as the batch shrinks."""
        size = self.data.batch_size
        data = Data(source, "data", self.in_axes, size, self.space.dtype.to_real()).settled(False)
        least = least_to_stand(size)
        if (shortest := min(data.batch_sizes())) < least:
            raise ValueError(
                "The examples of a batch interact in this loss, so a score depends on the whole batch. The "
                f"fit has batches of {size:,}, but these would form one of {shortest:,}. Pass at least "
                f"{least:,} examples together, and best {size:,}: fill up with training examples."
            )
        return data

    def beside(self, first: Passes) -> Self:
        """Reads the same batches as `first`."""
        other = copy.copy(self)
        other.source, other.data, other.batch_size = first.source, first.data, first.batch_size
        other.group, other.shows_progress, other.data_watch = (
            first.group,
            first.shows_progress,
            first.data_watch,
        )
        return other

    @property
    def size(self) -> int:
        """N. A stream is read to find it."""
        return self.data.size or sum(self.data.batch_sizes())

    @property
    def noun(self) -> Noun:
        return Noun("training example", self.data.sampling.order)

    def describe(self) -> str:
        size = self.data.size
        return "a stream of training examples" if size is None else counted(size, "training example")

    def batches(self, title: str, data: Data | None = None) -> Iterator[Batch]:
        """This rank's share of the training data, or all of `data`."""
        rank, ranks = (self.group.rank, self.group.size) if data is None else (0, 1)
        data, replayer = data or self.data, Replayer()
        if data is self.data:
            self.data_watch.check()
        with Progress(title, size := data.size, self.shows_progress) as progress:
            for replayer.done, (start, examples) in enumerate(data.shard(rank, ranks)):
                stop = start + examples.size
                # A stream is likely to go on for as long as it has lasted.
                replayer.left = replayer.done if size is None else (size - stop) // examples.size // ranks
                yield self.placed(start, examples, data)._replace(replayer=replayer)
                progress.reach(stop)

    def moved(self, start: int, examples: Examples) -> Batch:
        return Batch(start, examples.to(self.space.device) if self._has_one_device else examples)

    def placed(self, start: int, examples: Examples, data: Data | None = None) -> Batch:
        """On the device, and with its weights."""
        weights = (data or self.data).weights(start, examples.size)
        moved = None if weights is None else weights.to(self.space.device, self.space.dtype.to_real())
        return self.moved(start, examples)._replace(weights=moved)

    def first(self) -> Batch:
        """The first example alone, with no weight."""
        return self.moved(*next(iter(self.data))).part(range(1))

    def spread(self) -> Batch:
        return self.moved(0, self.data.spread())

    def samples(self, count: int) -> list[Batch]:
        """A few unlike examples."""
        return [self.moved(0, self.data.spread(count))]

    def total(self, parts: Iterable[Tensor], *shape: int) -> Tensor:
        """The sum of every rank's parts."""
        total = torch.zeros(shape, dtype=self.space.dtype.to_real(), device=self.space.device)
        for part in parts:
            total += part
        return self.group.sum(total)
