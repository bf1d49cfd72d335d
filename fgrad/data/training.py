"""A loss, a snapshot of its parameters, and the data that it was trained on."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad.data import fingerprint, identity, rounding
from fgrad.data.batches import Data
from fgrad.data.gradients import Gradients, Noun
from fgrad.data.group import Group
from fgrad.data.objective.gates import Gates
from fgrad.data.objective.removal import Removal
from fgrad.data.objective.shares import CoupledObjective, Objective, Removals, WeightedObjective
from fgrad.data.objective.slope import check_slope
from fgrad.data.objective.structure import Coupled, Weighted, find_structure
from fgrad.data.progress import Progress
from fgrad.data.space import Space
from fgrad.data.watch import DataWatch, LossWatch, one_call
from fgrad.errors import warn
from fgrad.per_example.blocks import Notices
from fgrad.per_example.coupling import only_compares_examples
from fgrad.per_example.engine import Block, Problem
from fgrad.per_example.examples import Examples
from fgrad.per_example.values import per_example_values
from fgrad.transforms.axes import Axes, check_count
from fgrad.transforms.grad import MarkedCall, check_callable
from fgrad.transforms.reverse import autocast_settings, split_loss, without_autocast
from fgrad.transforms.snapshot import Snapshot
from fgrad.tree.core import Tree
from fgrad.tree.display import counted

Loss = Callable[..., Tensor]
P = ParamSpec("P")
T = TypeVar("T")

MOST_IN_ONE_BATCH = (
    8192  # examples that interact, if no batch size is given. Each reruns the loss on the others
)
_LEAST_SAMPLE = 8  # examples on which a loss is checked


def numerical(function: Callable[P, T]) -> Callable[P, T]:
    """For public functions whose results are plain numbers, in full precision and with no graph."""

    @functools.wraps(function)
    def plain(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.inference_mode(False), torch.no_grad(), without_autocast(), one_call():
            return function(*args, **kwargs)

    return _torch.entry_point(plain)


class _Shared(Protocol):
    @property
    def _group(self) -> Group: ...


S = TypeVar("S", bound=_Shared)


def joint(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """`numerical`, for a method that all ranks call together."""

    @functools.wraps(method)
    def on_all_ranks(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._group.jointly():
            return method(self, *args, **kwargs)

    return numerical(on_all_ranks)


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


def _digest(batch: Batch) -> bytes:
    return b"".join(fingerprint.of_batch(batch.examples))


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

    @numerical
    def find_objective(self) -> None:
        """All ranks call this together."""
        spread = self._batch(0, self.data.spread(_LEAST_SAMPLE)).examples
        self.start_watching(spread)
        few = spread.part(list(range(0, spread.size, max(spread.size // (4 * _LEAST_SAMPLE), 1))))
        batches = itertools.chain([few], (self._batch(*batch).examples for batch in self.data))
        structure = find_structure(
            self.loss,
            self.params,
            batches,
            self.data.tensors_at_hand() or spread.tensors,
            self.is_low_precision,
        )
        if len(set(self.group.gather(type(structure).__name__))) > 1:
            raise ValueError("The ranks disagree on how the loss combines examples. Give all the same loss.")
        if isinstance(structure, Weighted):
            self.objective = WeightedObjective(self, structure)
        elif isinstance(structure, Coupled):
            self._settle_batches(structure)
            self.objective = CoupledObjective(self, structure)
        if self.group.size > 1:
            identity.check_ranks_agree(self)

    def start_watching(self, sample: Examples) -> None:
        assert self._snapshot is not None
        self.watch = self.watch or LossWatch(
            self._snapshot, self.loss, self.params, self._given, sample, self.is_low_precision
        )

    def check_unchanged(self) -> None:
        """Of the loss. Each pass checks its data too."""
        if self.watch:
            self.watch.check()

    def _settle_batches(self, structure: Coupled) -> None:
        """Where examples interact, the batches are part of the objective."""
        if self.data.is_weighted:
            raise ValueError(
                "The examples of a batch interact in this loss, and the sampler draws some more often than "
                "others, so the batches of the objective are not known. Pass a loader without the weights."
            )
        if not self.data.has_own_batches:
            if self.size > MOST_IN_ONE_BATCH:
                raise ValueError(
                    f"The examples of a batch interact in this loss, so without batch_size all {self.size:,} "
                    f"would be one batch, and the limit is {MOST_IN_ONE_BATCH:,}. Pass the batch_size of the "
                    "training."
                )
            self.batch_size = self.size
            self.data = self.read(self.source, "data")
        if structure.is_constant and self.data.batch_count() == self.size:
            raise ValueError(
                "The loss compares the examples of a batch, but each batch has just one. Pass the batch_size "
                "of the training."
            )

    @numerical
    def check_slope(self) -> None:
        """For results that rest on second derivatives."""
        examples = self.spread().examples
        rows = range(min(_LEAST_SAMPLE, examples.size))

        def value(leaves: list[Tensor], gates: Gates) -> Tensor:
            def loss(*args: Any) -> Tensor:
                return split_loss(gates.around(self.loss, *args), False)[0]

            if type(self.objective) is not Objective:
                args = examples.batch([tensor.clone() for tensor in examples.subset(rows)], rows)
                return loss(self.params.like_marked(leaves), *args)
            few = self.part(Batch(0, examples), rows).examples  # the loss may take one example only
            losses: Tensor = per_example_values(loss, self.params, leaves, few)
            return losses.mean()

        remedy = (
            'Use fgrad.influence.unrolled, which follows what is detached, or method="dot" or '
            'curvature="empirical_fisher". If the target is meant to stay fixed, put it into the data.'
        )
        check_slope(value, self.params.marked, not self.is_low_precision, False, remedy)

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

    def of_whole_batches(self, count: int) -> Training:
        other = _WholeBatches.__new__(_WholeBatches)
        vars(other).update(
            vars(self), loss=functools.partial(_on_whole_batch, self.loss), objective=Objective()
        )
        other.in_axes, other.count, other._origin = 0, count, self
        other._notices = Notices(quiet=("batch norm", "loop"))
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
        other.source, other.data = data, self.read(self.data.completed(data, "data"), "data")
        other._data_watch = DataWatch(other.data.tensors_at_hand())
        return other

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
        return self._batch(start, examples)._replace(weights=moved)

    def first(self) -> Batch:
        """The first example alone, with no weight."""
        return self.part(self._batch(*next(iter(self.data))), range(1))

    def spread(self) -> Batch:
        return self._batch(0, self.data.spread())

    def samples(self, count: int) -> list[Batch]:
        """A few unlike examples."""
        return [self._batch(0, self.data.spread(count))]

    def part(self, batch: Batch, rows: range) -> Batch:
        part = self._batch(batch.start + rows.start, batch.examples.part(rows))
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
            if self.group.size > 1 and len(set(self.group.gather(_digest(batch)))) > 1:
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

    @numerical
    def check_ranks_agree(self, **settings: Any) -> None:
        if self.group.size == 1:
            return
        first = {
            "the number of examples": self.data.size,
            "the first batch": _digest(self._batch(*next(iter(self.data)))),
            "later examples": fingerprint.of_batches(self.data.sample()),
        }
        given = self.group.gather(
            first | settings | {"within": fingerprint.of_selection(self)} | fingerprint.of_params(self)
        )
        for rank, theirs in enumerate(given):
            if change := fingerprint.differences(f"Ranks 0 and {rank}", given[0], theirs):
                raise ValueError(
                    f"{change}. Give every rank the same params and settings, and all of the data: "
                    "fgrad deals out the batches."
                )

    def _batch(self, start: int, examples: Examples) -> Batch:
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


class _WholeBatches(Training):
    """Each batch as one example, of a loss whose examples interact. The mean over these is the objective."""

    count: int

    @property
    def size(self) -> int:
        return self.count

    def batches(self, title: str, data: Data | None = None) -> Iterator[Batch]:
        numbers = itertools.count(self.group.rank, self.group.size) if data is None else itertools.count()
        return map(_as_one_example, numbers, self.origin.batches(title, data))

    def first(self) -> Batch:
        first = self.origin.first()
        return _as_one_example(0, first.whole or first)

    def spread(self) -> Batch:
        return self.first()

    def samples(self, count: int) -> list[Batch]:
        """There may be just one batch, so the other is a part of it."""
        first = self.origin.first()
        whole = first.whole or first
        size = whole.examples.size
        return [_as_one_example(0, self.origin.part(whole, range(int(size > 2), size)))]


class _Arguments:
    """Puts the tensors of a whole batch back into the loss's arguments."""

    def __init__(self, examples: Examples) -> None:
        self.of = functools.partial(examples.batch, indices=range(examples.size))


def _as_one_example(number: int, batch: Batch) -> Batch:
    tensors = [tensor[None] for tensor in batch.examples.subset(range(batch.examples.size))]
    args = (
        tensors,
        _Arguments(batch.examples),
        torch.zeros(1),
    )  # the batch may have no tensor to give it a size
    return Batch(number, Examples(args, 0))


def _on_whole_batch(
    loss: Loss, params: Tree, tensors: list[Tensor], arguments: _Arguments, _: Tensor
) -> Tensor:
    return loss(params, *arguments.of([tensor[0] for tensor in tensors]))
