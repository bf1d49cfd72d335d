"""Curvatures that are sums of squares, and the simplest one: the empirical Fisher."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

from fgrad._dataset.gradients import Gradients
from fgrad._dataset.passes import Batch
from fgrad._dataset.training import Training
from fgrad.curvature.basis import Basis
from fgrad.curvature.kronecker import second_moments
from fgrad.curvature.matrix import Matrix
from fgrad.curvature.penalty import Penalty
from fgrad.curvature.solvers import Multiply

# How each example's curvature is written as `Σ u uᵀ`: exactly (None), by so many random columns u, or by
# the one column along its residual.
Columns = int | Literal["residual"] | None


class SumOfSquares(Matrix):
    """The mean over the examples of `Σ u uᵀ`, plus a penalty's Hessian. The columns u come as gradients."""

    @property
    def width(self) -> int:
        """The most columns that an example has."""
        return 1

    @property
    def least_width(self) -> int:
        """A bound that takes no further pass."""
        return self.width

    @functools.cached_property
    def penalty(self) -> Penalty:
        return Penalty(self.space, None)

    def columns_of(
        self, batch: Batch, columns: Columns, seed: int = 0, keeps_factors: bool = False
    ) -> Iterator[Gradients]:
        raise NotImplementedError

    def columns(self, columns: Columns, seed: int = 0, keeps_factors: bool = False) -> Iterator[Gradients]:
        """Of this rank's examples."""
        self.check_loss()  # also on a rank that has no batch
        for batch in self.training.batches("curvature"):
            yield from self.columns_of(batch, columns, seed, keeps_factors)

    def all_columns(self, columns: Columns) -> Gradients:
        """Of every example, on every rank, in an order that the batch size does not change."""
        batches = self.training.batches("curvature", self.training.data)
        each = [list(self.columns_of(batch, columns)) for batch in batches]
        return Gradients.join([part for column in zip(*each, strict=True) for part in column])

    def _through(self, columns: Iterable[Gradients], vectors: Tensor) -> Iterator[Tensor]:
        return (u.weighted_sums(u.dot(vectors).T) for u in columns)

    def _multiply_roughly(self, vectors: Tensor) -> Tensor:
        """From one sampled column for each example, which needs no second derivatives."""
        total = self.training.total(self._through(self.columns(1), vectors), *vectors.shape)
        return total / self.size + self.penalty.multiply(vectors)

    def dense(self) -> Tensor:
        if self.width > 32:  # a product takes all outputs at once
            return super().dense()
        size = self.space.size
        total = torch.zeros(size, size, dtype=self.space.dtype, device=self.space.device)
        for gradients in self.columns(None):
            rows = gradients.dense()
            for start in range(0, size, 512):  # the upper triangle alone is half the work
                total[start : start + 512, start:].addmm_(rows[:, start : start + 512].T, rows[:, start:])
        total = self.training.group.sum(total).triu_().div_(self.size)
        total += total.triu(1).T
        self.penalty.add_to(total)
        return total

    def diagonal(self, samples: int | None) -> Tensor:
        plain = list(map(Basis, self.space.specs))
        sums = self.training.group.sum(second_moments(plain, self.columns(samples), self.space))
        return self.penalty.add_to_diagonal(sums.div_(self.size), lambda v: v, lambda v: v)


class EmpiricalFisher(SumOfSquares):
    NAME = "empirical_fisher"

    def _examples_of(self, training: Training) -> Training:
        training.objective.prepare()
        return training  # it is made of the examples' own shares

    def columns_of(
        self, batch: Batch, columns: Columns, seed: int = 0, keeps_factors: bool = False
    ) -> Iterator[Gradients]:
        yield batch.scaled(self.training.objective.fisher_columns(self.training, batch, keeps_factors), 0.5)

    def of_batch(self, batch: Batch) -> Multiply:
        columns = list(self.columns_of(batch, None))
        return lambda vectors: next(self._through(columns, vectors))
