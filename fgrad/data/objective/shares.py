"""For each structure of a loss: the examples' shares of its gradient, and what its curvature is a mean over.

A share is `N (∇L(all) - ∇L(all but i))`. For a mean, weighted or not, `∇L` is added, which is zero at a
minimum and makes the share of a plain mean the example's own gradient. A sum is divided by N, so that
damping means the same for all.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fgrad.data.gradients import Gradients, Noun
from fgrad.data.objective.removal import Removal
from fgrad.data.space import Picks, Space
from fgrad.per_example.coupling import is_total
from fgrad.per_example.leaf import LeafGrads
from fgrad.per_example.terms import Dense
from fgrad.transforms.closures import Sealed

if TYPE_CHECKING:
    from fgrad.data.training import Batch, Training

# The shares of a loss that couples examples are built in pieces of this size.
_DENSE_BYTES = 2**28


class Objective(Sealed):
    """A mean or a sum of the examples' own losses. The losses that it makes hold it, and all the data."""

    depends_on_batches = False
    is_constant = False  # whether the loss of one example alone says nothing of it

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


class Removals(Gradients):
    """`scale (∇L(batch) - ∇L(batch without i))` for some rows of a batch, built only if need be."""

    has_factors = False

    def __init__(
        self, space: Space, removal: Removal, rows: range, start: int, scale: float, noun: Noun
    ) -> None:
        self.space, self.start, self.noun = space, start, noun
        self.size, self.stop = len(rows), start + len(rows)
        self._removal, self._rows, self._scale = removal, rows, scale

    @functools.cached_property
    def leaves(self) -> list[LeafGrads]:  # type: ignore[override]
        stacks = self.space.split(self.space.extract(self._removal.dense(self._rows)).mul_(self._scale))
        return [
            LeafGrads(o, self.size, [Dense.of(s)]) for o, s in zip(self.space.outlines, stacks, strict=True)
        ]

    def __getitem__(self, examples: slice) -> Gradients:
        if self._is_built:
            return super().__getitem__(examples)
        return Removals(
            self.space,
            self._removal,
            self._rows[examples],
            self.start + examples.start,
            self._scale,
            self.noun,
        )

    def pieces(self) -> list[Removals]:
        return self.split(_DENSE_BYTES // (self.space.size * self.space.dtype.itemsize))  # type: ignore[return-value]

    @functools.cached_property
    def square_norms(self) -> Tensor:
        parts = [self] if self._is_built else self.pieces()
        return torch.cat([part.with_leaves(part.leaves).square_norms for part in parts])

    def dot(self, vectors: Tensor) -> Tensor:
        if self._is_built:
            return super().dot(vectors)
        if len(vectors) >= self.size:  # a pass through the model for each example is then the cheaper
            return torch.cat([part.with_leaves(part.leaves).dot(vectors) for part in self.pieces()])
        return self._removal.dot(self.space.embed(vectors), self._rows).to(vectors) * self._scale

    def cross(self, other: Gradients, picks: Picks | None = None) -> Tensor:
        if self._is_built:
            return super().cross(other, picks)
        stacks = [leaf.dense() for leaf in other.leaves]
        for n, stack in enumerate(stacks) if picks is not None else ():
            entries = picks.get(n)  # type: ignore[union-attr]
            stacks[n] = entries.embed(entries.extract(stack)) if entries else stack * (n in picks)  # type: ignore[operator]
        return self.dot(self.space.join(stacks))

    def added_to_the_others(self) -> Gradients:
        """The gradient of what each example adds to the batch's total. For a plain mean, its own."""
        size = self._removal.size
        if is_total(self._removal.gradient, size):
            return self.like(self.dense() / self._scale)
        whole = self.space.extract([g[None] for g in self._removal.gradient(range(size))])
        return self.like(whole + self.dense() * ((size - 1) / self._scale))

    @property
    def _is_built(self) -> bool:
        return "leaves" in vars(self)
