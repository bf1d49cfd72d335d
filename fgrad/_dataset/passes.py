"""Passes over a data set: this rank's batches, on the parameters' device."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fgrad import tree
from fgrad._batching.batch import Axes
from fgrad._core.arguments import check_count
from fgrad._dataset.batches import Data, evenly
from fgrad._dataset.chunking import least_to_stand
from fgrad._dataset.gradients import Gradients, Noun
from fgrad._dataset.group import Group
from fgrad._dataset.progress import Progress
from fgrad._dataset.room import SMALLER_BATCHES, SMALLER_EXAMPLES, Room, advise
from fgrad._dataset.sizing import WORKING_BYTES, Cut, Sizing
from fgrad._dataset.space import Space
from fgrad._dataset.watch import DataWatch
from fgrad._staging.replay import Replayer
from fgrad.per_example.examples import Examples
from fgrad.tree.display import counted

Cutter = Callable[[Examples, Data], Cut]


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
        self.sizing: Sizing | None = None  # without one, batches stay as they are read
        # Where examples go. With parameters on several devices, that is left to the loss.
        self.device = space.device if len({spec.device for spec in space.specs}) == 1 else None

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
        other.sizing = first.sizing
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
    def room(self) -> Room:
        """For batches. The members of an ensemble have one."""
        return (self.sizing or self.space).room

    @property
    def noun(self) -> Noun:
        return Noun("training example", self.data.sampling.order)

    def describe(self) -> str:
        size = self.data.size
        return "a stream of training examples" if size is None else counted(size, "training example")

    def cut(self, examples: Examples, data: Data, is_check: bool = False) -> Cut:
        """For a batch of `data`. With `is_check`, for a look at how its examples combine."""
        if self.data.is_settled:
            advise(f"{SMALLER_BATCHES} Pass a smaller batch_size, or select fewer parameters.")
        elif self.sizing:
            taken = f"The gradient of one example takes {self.sizing.bytes_each(examples) / 1e6:,.1f} MB"
            advise(f"{taken}, and smaller batches would not help. {SMALLER_EXAMPLES}")
            return self.sizing.cut(examples, data.has_own_batches, is_check)
        return Cut.none(examples)

    def pieces(self, start: int, examples: Examples, data: Data, cut: Cut) -> Iterator[Batch]:
        """Of a batch that was read, on the device and with their weights."""
        whole = Batch(start, examples) if cut.most < examples.size else None
        for rows in cut.pieces(examples.size):
            self.room.hold("batch", len(rows), cut.bytes_each, cut.least)
            yield self.placed(start + rows.start, examples.part(rows), data)._replace(whole=whole)

    def batches(self, title: str, data: Data | None = None, cut: Cutter | None = None) -> Iterator[Batch]:
        """This rank's share of the training data, or all of `data`, in pieces that fit in memory."""
        rank, ranks = (self.group.rank, self.group.size) if data is None else (0, 1)
        data, replayer = data or self.data, Replayer()
        if data is self.data:
            self.data_watch.check()
        if cut is None:
            self.room.look_again()
        pieces = (
            piece
            for start, examples in data.shard(rank, ranks)
            for piece in self.pieces(start, examples, data, (cut or self.cut)(examples, data))
        )
        with Progress(title, size := data.size, self.shows_progress) as progress:
            for replayer.done, batch in enumerate(pieces):
                stop = batch.start + (count := batch.examples.size)
                # A stream is likely to go on for as long as it has lasted.
                replayer.left = replayer.done if size is None else (size - stop) // count // ranks
                yield batch if self._is_heavy(batch) else batch._replace(replayer=replayer)
                progress.reach(stop)
        self.room.hold("batch", 0, 0)

    def _is_heavy(self, batch: Batch) -> bool:
        """Whether kernels take all of a CPU's time. Recording them would only fragment the heap."""
        if self.sizing is None or self.space.device.type != "cpu":
            return False
        return batch.examples.size * self.sizing.bytes_each(batch.examples) >= WORKING_BYTES / 2

    def moved(self, start: int, examples: Examples) -> Batch:
        return Batch(start, examples if self.device is None else examples.to(self.device))

    def placed(self, start: int, examples: Examples, data: Data | None = None) -> Batch:
        """On the device, and with its weights."""
        weights = (data or self.data).weights(start, examples.size)
        moved = None if weights is None else weights.to(self.space.device, self.space.dtype.to_real())
        return self.moved(start, examples)._replace(weights=moved)

    def first(self) -> Batch:
        """The first example alone, with no weight."""
        return self.moved(*next(iter(self.data))).part(range(1))

    def spread(self) -> Batch:
        """As many examples as run at once, from all over the data."""
        return self.thinned(self.data.spread())

    def thinned(self, examples: Examples, is_check: bool = False) -> Batch:
        """As many of these as run at once, evenly spaced."""
        cut = self.cut(examples, self.data, is_check)
        if cut.most < examples.size:
            examples = examples.part(evenly(examples.size, cut.most))
        self.room.hold("batch", examples.size, cut.bytes_each, cut.least)
        return self.moved(0, examples)

    def samples(self, count: int) -> list[Batch]:
        """A few unlike examples."""
        examples = self.data.spread(count)
        cut = self.cut(examples, self.data)
        rows = evenly(examples.size, max(cut.most, count))
        self.room.hold("batch", min(len(rows), cut.most), cut.bytes_each, cut.least)
        return [self.moved(0, examples.part(rows[part.start : part.stop])) for part in cut.pieces(len(rows))]

    def total(self, parts: Iterable[Tensor], *shape: int) -> Tensor:
        """The sum of every rank's parts."""
        total = torch.zeros(shape, dtype=self.space.dtype.to_real(), device=self.space.device)
        for part in parts:
            total += part
        return self.group.sum(total)
