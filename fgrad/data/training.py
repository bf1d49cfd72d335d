"""A loss, a snapshot of its parameters, and the data that it was trained on."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad.data import fingerprint, rounding
from fgrad.data.batches import Data
from fgrad.data.cutting import least_to_stand
from fgrad.data.gradients import Gradients, Noun
from fgrad.data.group import Group
from fgrad.data.objective.removal import Removal
from fgrad.data.objective.shares import Objective, Removals
from fgrad.data.progress import Progress
from fgrad.data.space import Space
from fgrad.data.watch import DataWatch, LossWatch
from fgrad.errors import warn
from fgrad.per_example.blocks import Notices
from fgrad.per_example.coupling import only_compares_examples
from fgrad.per_example.engine import Block, Problem
from fgrad.per_example.examples import Examples
from fgrad.transforms.axes import Axes, check_count
from fgrad.transforms.grad import MarkedCall, check_callable
from fgrad.transforms.reverse import autocast_settings
from fgrad.transforms.snapshot import Snapshot
from fgrad.tree.core import Tree
from fgrad.tree.display import counted

Loss = Callable[..., Tensor]


class Batch(NamedTuple):
    start: int
    examples: Examples
    whole: Batch | None = None  # that it was cut from
    weights: Tensor | None = None  # how much a sampler makes each example count, if not all alike

    def weighed(self, values: Tensor) -> Tensor:
        """`values` has a row for each example."""
        return (
            values
            if self.weights is None
            else (values.movedim(0, -1) * self.weights.to(values)).movedim(-1, 0)
        )

    def scaled(self, gradients: Gradients, power: float = 1) -> Gradients:
        return gradients if self.weights is None else gradients.scaled(self.weights**power)


class _UnderAutocast:
    def __init__(self, loss: Loss, settings: Mapping[str, torch.dtype]) -> None:
        self._loss, self._settings = loss, settings

    def __call__(self, *args: Any) -> Tensor:
        with contextlib.ExitStack() as stack:
            for device, dtype in self._settings.items():
                stack.enter_context(torch.autocast(device, dtype))
            return self._loss(*args)


class Training:
    """Runs passes over the data. Each warning is given once. Losses keep the autocast of this moment."""

    def __init__(
        self,
        loss: Loss,
        params: Tree,
        data: Any,
        batch_size: int | None,
        in_axes: Axes,
        progress: bool,
        group: Group,
        role: str = "data",
    ) -> None:
        check_count("batch_size", batch_size)
        self._autocast = autocast_settings()
        check_callable(loss)
        self.watch: LossWatch | None = None  # from `find_objective` on
        self._snapshot = Snapshot(loss) if role == "data" else None
        self.loss = self.adopt(self._snapshot.function if self._snapshot else loss)
        self._given = {_torch.storage_key(leaf) for leaf in tree.leaves(params) if isinstance(leaf, Tensor)}
        with torch.inference_mode(False):
            snapshot = tree.map(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, params)
            self.params = MarkedCall((snapshot,), {})
        if not self.params.marked:
            raise ValueError("params is empty. Select at least one tensor, as with trainable=.")
        self.space = Space(self.params)
        self.group, self.batch_size, self.in_axes = group, batch_size, in_axes
        self.shows_progress = progress and group.rank == 0
        self.source, self.data = data, self.read(data, role)
        self._data_watch = DataWatch(self.data.tensors_at_hand() if role == "data" else [])
        self._has_one_device = len({tensor.device for tensor in self.params.marked}) == 1
        self._notices = Notices()
        self.objective = Objective()  # a plain mean, until `find_objective`
        self._origin: Training | None = None

    @property
    def origin(self) -> Training:
        """What a copy for the curvature was made from."""
        return self._origin or self

    def start_watching(self, sample: Examples) -> None:
        assert self._snapshot is not None
        self.watch = self.watch or LossWatch(
            self._snapshot, self.loss, self.params, self._given, sample, self.is_low_precision
        )

    def check_unchanged(self) -> None:
        """Of the loss. Each pass checks its data too."""
        if self.watch:
            self.watch.check()

    @property
    def plain(self) -> Training:
        """With the mean of the examples' own losses as the objective."""
        other = copy.copy(self)
        other.objective = Objective()
        return other

    def with_plain_loss(self, loss: Loss) -> Training:
        other = copy.copy(self)
        other.loss, other.objective, other._origin = loss, Objective(), self
        return other

    def narrow(self, within: Mapping[Any, Any] | None) -> None:
        self.space = Space(self.params, within)

    @property
    def is_low_precision(self) -> bool:
        return bool(self._autocast) or any(o.dtype != o.wide_dtype for o in self.space.outlines)

    @property
    def tolerance(self) -> float:
        return rounding.tolerance(self.params.marked, self.is_low_precision)

    def reads(self, data: Any) -> bool:
        """Whether `data` holds the very objects that this reads."""
        ours, theirs = tree.leaves(self.source), tree.leaves(data)
        return self.source is data or (len(ours) == len(theirs) and all(map(operator.is_, ours, theirs)))

    def adopt(self, loss: Loss) -> Loss:
        check_callable(loss)
        return _UnderAutocast(loss, self._autocast) if self._autocast else loss

    def read(self, source: Any, role: str) -> Data:
        return Data(source, role, self.in_axes, self.batch_size, self.space.dtype.to_real())

    @property
    def noun(self) -> Noun:
        return Noun("training example", self.data.sampling.order)

    def on(self, data: Any) -> Training:
        other = copy.copy(self)
        source = self.data.completed(data, "data")
        if not self.data.is_settled:
            other.data = self.read(source, "data")
        elif self.reads(data):  # whose batches the training may have had
            other.data = self.data
        else:
            other.data = self._in_like_batches(source)
        other.source = data
        other._data_watch = DataWatch(other.data.tensors_at_hand())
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

    def beside(self, first: Training) -> Training:
        """Reads the same batches as `first`, which shows the progress for both."""
        other = copy.copy(self)
        other.source, other.data, other.batch_size = first.source, first.data, first.batch_size
        other.group, other.shows_progress, other._data_watch = first.group, False, first._data_watch
        return other

    @property
    def size(self) -> int:
        """N. A stream is read to find it."""
        if self.data.size is None:
            for _ in self.data:
                pass
        assert self.data.size is not None
        return self.data.size

    def describe(self) -> str:
        size = self.data.size
        return "a stream of training examples" if size is None else counted(size, "training example")

    def batches(self, title: str, data: Data | None = None) -> Iterator[Batch]:
        """This rank's share of the training data, or all of `data`."""
        self.check_unchanged()
        if data is None or data is self.data:
            self._data_watch.check()
        share = self.data.shard(self.group.rank, self.group.size) if data is None else iter(data)
        with Progress(title, (data or self.data).size, self.shows_progress) as progress:
            for start, examples in share:
                batch = self.placed(start, examples, data)
                yield batch
                progress.reach(start + batch.examples.size)

    def placed(self, start: int, examples: Examples, data: Data | None = None) -> Batch:
        """On the device, and with its weights."""
        weights = (data or self.data).weights(start, examples.size)
        moved = None if weights is None else weights.to(self.space.device, self.space.dtype.to_real())
        return self.moved(start, examples)._replace(weights=moved)

    def first(self) -> Batch:
        """The first example alone, with no weight."""
        return self.part(self.moved(*next(iter(self.data))), range(1))

    def spread(self) -> Batch:
        return self.moved(0, self.data.spread())

    def samples(self, count: int) -> list[Batch]:
        """A few unlike examples."""
        return [self.moved(0, self.data.spread(count))]

    def part(self, batch: Batch, rows: range) -> Batch:
        part = self.moved(batch.start + rows.start, batch.examples.part(rows))
        weights = None if batch.weights is None else batch.weights[rows.start : rows.stop]
        return part._replace(whole=batch.whole or batch, weights=weights)

    def gradients(self, title: str = "training data") -> Iterator[Gradients]:
        for batch in self.batches(title):
            yield self.of_loss(batch)
        self.finish_pass()

    def finish_pass(self) -> None:
        if not self.objective.depends_on_batches:  # else the shares do not tell what the loss reaches
            self._notices.reached.update(*self.group.gather(self._notices.reached))
            self._notices.finish(self.params)

    def total(self, parts: Iterable[Tensor], *shape: int) -> Tensor:
        """The sum of every rank's parts."""
        total = torch.zeros(shape, dtype=self.space.dtype.to_real(), device=self.space.device)
        for part in parts:
            total += part
        return self.group.sum(total)

    def in_order(self, columns: Iterable[tuple[int, Tensor]], *shape: int) -> Tensor:
        """(*shape, N), from every rank's `(*shape, B)` parts and their first indices."""
        parts = list(columns)
        if self.group.size == 1:
            return torch.cat([part for _, part in parts], -1)
        whole = torch.zeros(*shape, self.size, dtype=self.space.dtype.to_real(), device=self.space.device)
        for start, part in parts:
            whole[..., start : start + part.shape[-1]] = part
        return self.group.sum(whole)

    def of_loss(self, batch: Batch, keeps_factors: bool = False) -> Gradients:
        """Each example's share of the objective's gradient, times N."""
        self.check_unchanged()
        return batch.scaled(self.objective.shares(self, batch, keeps_factors))

    def as_queries(self, batch: Batch) -> Iterator[tuple[Gradients, Gradients]]:
        """Pieces of the batch: their gradients as queries, and their shares. With weights, it is one."""
        return ((queries, batch.scaled(shares)) for queries, shares in self.objective.as_queries(self, batch))

    def alone(self, batch: Batch, keeps_factors: bool = False) -> Gradients:
        """The gradient of the loss on each example alone."""
        self.check_unchanged()
        return self._differentiate(self.loss, batch.start, batch.examples, self._notices, keeps_factors)

    def with_aux(self, loss: Callable[..., Any], batch: Batch, keeps_factors: bool) -> tuple[Gradients, Tree]:
        self.check_unchanged()
        block = Problem(loss, True, self.params, batch.examples, keeps_factors).block(
            range(batch.examples.size)
        )
        return self._of_block(block, batch.start, self._notices), block.aux

    def of_surrogate(self, surrogate: Loss, batch: Batch, keeps_factors: bool = False) -> Gradients:
        """Of `surrogate(params, indices, *batch)`, which need not reach every leaf. These get squared."""
        indices = torch.arange(batch.start, batch.start + batch.examples.size, device=self.space.device)
        examples = batch.examples.led_by(indices)
        notices = self._notices.for_another_loss()
        return batch.scaled(
            self._differentiate(surrogate, batch.start, examples, notices, keeps_factors), 0.5
        )

    def of_queries(self, queries: Any, measure: Loss | None) -> Iterator[Gradients]:
        queries = self.data.completed(queries, "queries", measure is not None)
        measure = self.watch.as_measure(measure) if self.watch else measure
        return self.measured(measure, queries, measure is None and self.objective.is_constant)

    def measured(self, measure: Loss | None, queries: Any, is_constant: bool) -> Iterator[Gradients]:
        """With `is_constant`, the measure is known to say nothing of one query alone."""
        function = self.loss if measure is None else self.adopt(measure)
        notices = self._notices if measure is None else self._notices.for_another_loss()
        data, noun = self.read(queries, "queries"), Noun("query")
        for batch in self.batches("queries", data):
            if (
                self.group.size > 1
                and len(set(self.group.gather(fingerprint.digest_of_batch(batch.examples)))) > 1
            ):
                raise ValueError("The ranks have different queries. Give every rank all of them.")
            problem = Problem(function, False, self.params, batch.examples)
            block = problem.block(range(batch.examples.size))
            gradients = self._of_block(block, batch.start, notices, noun)
            if batch.examples.size == 1 and is_constant:
                raise ValueError(
                    "The loss compares the examples of a batch, so it says nothing of a query that stands "
                    "alone. Pass several queries, or a measure of one, such as the similarity of its pair."
                )
            if only_compares_examples(problem, block):
                removal = Removal(function, self.params, batch.examples, ())
                gradients = Removals(self.space, removal, range(batch.examples.size), batch.start, 1, noun)
                gradients = gradients.added_to_the_others()
            if data.is_drawn is not None:
                is_drawn = data.is_drawn[gradients.start : gradients.stop]
                gradients = gradients.scaled(is_drawn.to(self.space.device))
                gradients.undrawn = int((~is_drawn).sum())
            yield gradients
        if measure is not None and not notices.reached:
            warn(
                "The measure reaches none of params, so every score is zero. Does it use its first argument?"
            )

    def moved(self, start: int, examples: Examples) -> Batch:
        return Batch(start, examples.to(self.space.device) if self._has_one_device else examples)

    def _differentiate(
        self,
        loss: Loss,
        start: int,
        examples: Examples,
        notices: Notices,
        keeps_factors: bool = False,
    ) -> Gradients:
        block = Problem(loss, False, self.params, examples, keeps_factors).block(range(examples.size))
        return self._of_block(block, start, notices)

    def _of_block(self, block: Block, start: int, notices: Notices, noun: Noun | None = None) -> Gradients:
        notices.add(block)
        return Gradients(self.space, self.space.take(block.leaves), start, noun or self.noun).checked()
