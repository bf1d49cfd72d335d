"""A loss at a snapshot of its parameters, and the gradients of the data that it was trained on."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad import _torch, tree
from fgrad._batching.batch import Axes
from fgrad._core.arguments import check_callable
from fgrad._core.results import Loss
from fgrad._core.trees import map_tensor_leaves
from fgrad._dataset import rounding
from fgrad._dataset.batches import Data
from fgrad._dataset.gradients import Gradients
from fgrad._dataset.group import Group
from fgrad._dataset.passes import Batch, Cutter, Passes
from fgrad._dataset.replay import replayed, replayed_block
from fgrad._dataset.room import SMALLER_EXAMPLES, advise
from fgrad._dataset.sizing import Sizing
from fgrad._dataset.space import Space
from fgrad._dataset.watch import LossWatch
from fgrad._objects.parts import Sealed
from fgrad._objects.snapshot import Snapshot
from fgrad._torch.devices import autocast_settings, under_autocast
from fgrad.per_example.blocks import Notices
from fgrad.per_example.engine import GradientPass
from fgrad.per_example.examples import Examples
from fgrad.transforms.grad import MarkedCall
from fgrad.tree.core import Tree


class _UnderAutocast:
    def __init__(self, loss: Loss, settings: dict[str, torch.dtype]) -> None:
        self._loss, self._settings = loss, settings

    def __call__(self, *args: Any) -> Tensor:
        with under_autocast(self._settings):
            return self._loss(*args)


class Training(Passes):
    """Each warning is given once. Losses keep the autocast of this moment."""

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
        super().__init__(Space(self.params), data, batch_size, in_axes, progress, group, role)
        self.notices = Notices()
        self.objective = Objective()  # a plain mean, until `find_objective`
        self.derived_from: Training | None = None

    @property
    def origin(self) -> Training:
        """What a copy for the curvature was made from."""
        return self.derived_from or self

    def start_watching(self, sample: Examples) -> None:
        """Of the loss, and of the memory that it takes. All ranks call this together."""
        assert self._snapshot is not None
        advise(f"That was on the first examples alone. {SMALLER_EXAMPLES}")
        self.space.room.agree(self.group)
        self.sizing = self.sizing or Sizing(
            GradientPass(self.loss, self.params), self.space.room, self.device
        )
        self.sizing.start(sample, self.group)
        self.watch = self.watch or LossWatch(
            self._snapshot, self.loss, self.params, self._given, sample, self.is_low_precision
        )

    def check_unchanged(self) -> None:
        """Of the loss. Each pass checks its data too."""
        if self.watch:
            self.watch.check()

    def with_plain_loss(self, loss: Loss) -> Training:
        other = copy.copy(self)
        other.loss, other.objective, other.derived_from = loss, Objective(), self
        return other

    def narrow(self, within: Mapping[Any, Any] | None) -> None:
        self.space = Space(self.params, within)

    @property
    def is_low_precision(self) -> bool:
        return bool(self._autocast) or any(o.dtype != o.wide_dtype for o in self.space.specs)

    @property
    def tolerance(self) -> float:
        return rounding.tolerance(self.params.marked, self.is_low_precision)

    def adopt(self, loss: Loss) -> Loss:
        check_callable(loss)
        return _UnderAutocast(loss, self._autocast) if self._autocast else loss

    def batches(self, title: str, data: Data | None = None, cut: Cutter | None = None) -> Iterator[Batch]:
        self.check_unchanged()
        return super().batches(title, data, cut)

    def gradients(self, title: str = "training data") -> Iterator[Gradients]:
        for batch in self.batches(title):
            yield self.of_loss(batch)
        self.finish_pass()

    def finish_pass(self) -> None:
        if not self.objective.depends_on_batches:  # else the shares do not tell what the loss reaches
            self.notices.reached.update(*self.group.gather(self.notices.reached))
            self.notices.finish(self.params)

    def of_loss(self, batch: Batch, keeps_factors: bool = False) -> Gradients:
        """Each example's share of the objective's gradient, times N."""
        self.check_unchanged()
        return batch.scaled(self.objective.shares(self, batch, keeps_factors))

    def as_queries(self, batch: Batch) -> Iterator[tuple[Gradients, Gradients]]:
        """Pieces of the batch: their gradients as queries, and their shares. With weights, it is one."""
        return ((queries, batch.scaled(shares)) for queries, shares in self.objective.as_queries(self, batch))

    def alone(self, batch: Batch, keeps_factors: bool = False) -> Gradients:
        """The gradient of the loss on each example alone."""
        return self._differentiate(self.loss, batch, self.notices, False, keeps_factors)[0]

    def with_aux(self, loss: Callable[..., Any], batch: Batch, keeps_factors: bool) -> tuple[Gradients, Tree]:
        return self._differentiate(loss, batch, self.notices, True, keeps_factors)

    def of_surrogate(self, surrogate: Loss, batch: Batch, keeps_factors: bool = False) -> Gradients:
        """Of `surrogate(params, indices, *batch)`, which need not reach every leaf. These get squared."""
        indices = torch.arange(batch.start, batch.start + batch.examples.size, device=self.space.device)
        led, notices = (
            batch._replace(examples=batch.examples.led_by(indices)),
            self.notices.for_another_loss(),
        )
        return batch.scaled(self._differentiate(surrogate, led, notices, False, keeps_factors)[0], 0.5)

    def _differentiate(
        self, loss: Loss, batch: Batch, notices: Notices, has_aux: bool, keeps_factors: bool
    ) -> tuple[Gradients, Tree]:
        self.check_unchanged()
        run = GradientPass(loss, self.params, has_aux, keeps_factors)
        notices.add(block := replayed_block(run, batch, self.origin.loss))
        return Gradients(
            self.space, self.space.take(block.leaves), batch.start, self.noun
        ).checked(), block.aux

    def replayed(
        self, function: Callable[[Batch], Tensor], batch: Batch, others: Sequence[Training] = ()
    ) -> Tensor:
        """`function(batch)`, which takes gradients of this loss and of those of `others`, as one program.

        It must be all that the loop does with its batches, and use `batch.start` only in errors.
        """
        trainings = self, *others
        if any(training.objective.depends_on_batches for training in trainings):
            return function(batch)
        if batch.replayer is not None:
            batch.replayer.is_alone = self.data.in_memory is not None
        tallies = [tally for training in trainings if (tally := training.objective.tally) is not None]

        def with_tallies(batch: Batch) -> list[Tensor]:
            return [function(batch), *(tally[batch.start] for tally in tallies)]

        losses = [training.origin.loss for training in trainings]
        outputs: list[Tensor] = replayed(function, with_tallies, batch, map_tensor_leaves, losses)
        for tally, count in zip(tallies, outputs[1:], strict=True):
            tally[batch.start] = count
        return outputs[0]


class Objective(Sealed):
    """A mean or a sum of the examples' own losses. Other structures of a loss are subclasses.

    It gives each example's share of the gradient, `N (∇L(all) - ∇L(all but i))`. For a mean, weighted or not,
    `∇L` is added, which is zero at a minimum and makes the share of a plain mean the example's own gradient.
    A sum is divided by N, so that damping means the same for all.
    It is sealed, since the losses that it makes hold it, and it holds all the data.
    """

    kind = "plain"  # as stored
    depends_on_batches = False
    is_constant = False  # whether the loss of one example alone says nothing of it
    is_one_call = False  # whether on every batch, the loss is the very result of one cross-entropy
    tally: dict[int, Tensor] | None = None  # inside `estimated`, what each batch adds to the missing factor

    def describe(self) -> list[str]:
        return []

    def shares(self, training: Training, batch: Batch, keeps_factors: bool = False) -> Gradients:
        return training.alone(batch, keeps_factors)

    def fisher_columns(self, training: Training, batch: Batch, keeps_factors: bool) -> Gradients:
        return self.shares(training, batch, keeps_factors)

    def as_queries(self, training: Training, batch: Batch) -> Iterator[tuple[Gradients, Gradients]]:
        """Pieces of the batch: their gradients as queries, and their shares."""
        shares = self.shares(training, batch)
        yield shares, shares

    def curved(self, training: Training) -> Training:
        """Data and a loss whose plain mean is the objective."""
        return training

    def with_divisors(self, curved_loss: Loss, *args: Any) -> tuple[Tensor, Tensor | None]:
        """What `curved` has as its loss, on one example, and what that adds to the `tally`."""
        return curved_loss(*args), None

    def prepare(self) -> None:
        """Make the passes that all ranks can share."""

    def can_wait(self, training: Training) -> bool:
        """Whether all that is missing is one factor of all shares, which a whole pass of `training` finds."""
        return False

    def estimated(self, training: Training) -> contextlib.AbstractContextManager[Scale]:
        """Inside, the shares lack that factor."""
        raise NotImplementedError


class Scale:
    """What shares have to be multiplied by. It is known once its context has ended."""

    value = 1.0
