"""A loss in which the examples of a batch interact."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fgrad._core.results import Loss
from fgrad._dataset.batches import Data
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.objective.structure import Coupled
from fgrad._dataset.passes import Batch, Cutter
from fgrad._dataset.removal import Removal, Removals
from fgrad._dataset.training import Objective, Training
from fgrad.per_example.blocks import Notices
from fgrad.per_example.examples import Examples
from fgrad.tree.core import Tree

_ADVICE = (
    "The examples of a batch interact, so look for NaN or inf in all of its batch. If the loss can be 0/0, "
    "as on a batch with no event, clamp its divisor."
)


class CoupledObjective(Objective):
    """The mean over the M batches of their losses."""

    kind, depends_on_batches = "coupled", True

    def __init__(self, origin: Training, structure: Coupled) -> None:
        self._origin, self.structure, self.is_constant = origin, structure, structure.is_constant

    def describe(self) -> list[str]:
        what = "what follows the model" if self.structure.reused else "the loss"
        return [f"The examples of a batch interact, so {what} is run again without each"]

    @functools.cached_property
    def batch_count(self) -> int:
        return len(self._origin.data.batch_sizes())

    def shares(self, training: Training, batch: Batch, keeps_factors: bool = False) -> Gradients:
        whole = batch.whole or batch
        removal = Removal(training.loss, training.params, whole.examples, self.structure.reused)
        first = batch.start - whole.start
        rows, scale = range(first, first + batch.examples.size), self._origin.size / self.batch_count
        return Removals(
            training.space, removal, rows, batch.start, scale, training.noun._replace(advice=_ADVICE)
        )

    def as_queries(self, training: Training, batch: Batch) -> Iterator[tuple[Gradients, Gradients]]:
        shares = self.shares(training, batch)
        assert isinstance(shares, Removals)
        for part in shares.pieces():
            if self.is_constant:
                yield part.added_to_the_others(), part
            else:
                first = part.start - batch.start
                yield training.alone(batch.part(range(first, first + part.size))), part

    def curved(self, training: Training) -> Training:
        return _WholeBatches(training, self.batch_count)


class _WholeBatches(Training):
    """Each batch as one example, of a loss whose examples interact. The mean over these is the objective."""

    def __init__(self, training: Training, count: int) -> None:
        vars(self).update(vars(training))
        self.loss, self.objective = functools.partial(_on_whole_batch, training.loss), Objective()
        self.in_axes, self.count, self.derived_from = 0, count, training
        self.notices = Notices(quiet=("batch norm", "loop"))

    @property
    def size(self) -> int:
        return self.count

    def batches(self, title: str, data: Data | None = None, cut: Cutter | None = None) -> Iterator[Batch]:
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
        return [_as_one_example(0, whole.part(range(int(size > 2), size)))]


class _Arguments:
    """Puts the tensors of a whole batch back into the loss's arguments."""

    def __init__(self, examples: Examples) -> None:
        self.of = functools.partial(examples.batch, indices=range(examples.size))


def _as_one_example(number: int, batch: Batch) -> Batch:
    tensors = [tensor[None] for tensor in batch.examples.subset(range(batch.examples.size))]
    # The batch may have no tensor to give it a size.
    args = tensors, _Arguments(batch.examples), torch.zeros(1)
    return Batch(number, Examples(args, 0))


def _on_whole_batch(
    loss: Loss, params: Tree, tensors: list[Tensor], arguments: _Arguments, _: Tensor
) -> Tensor:
    return loss(params, *arguments.of([tensor[0] for tensor in tensors]))
