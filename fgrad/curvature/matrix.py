"""A curvature as fgrad itself uses it: a symmetric P by P matrix on flat vectors, and the Hessian."""

from __future__ import annotations

import copy
import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fgrad._core.arguments import require_counts
from fgrad._core.results import split_loss
from fgrad._dataset.passes import Batch
from fgrad._dataset.subset import sampled
from fgrad._dataset.training import Training
from fgrad.curvature import solvers
from fgrad.curvature.eigen import top_eigenpairs
from fgrad.curvature.products import hessian_of, probed_diagonal
from fgrad.curvature.solvers import Multiply, Solution, Solver
from fgrad.tree.core import Tree
from fgrad.tree.display import quoted


def check_amount(name: str, value: Any) -> float:
    value = value.item() if isinstance(value, Tensor) and value.ndim == 0 else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number, zero or more, but is {value!r}.")
    return float(value)


class Matrix:
    """The mean of a matrix for each example of `training`. Where examples interact, a batch is one example.

    A new kind of curvature gives `NAME` and `of_batch`.
    """

    NAME: ClassVar[str]

    def __init__(self, training: Training) -> None:
        pairs = zip(training.space.names, training.space.specs, strict=True)
        if names := [name for name, spec in pairs if spec.dtype.is_complex]:
            raise TypeError(
                f"Curvature needs real parameters, but {quoted(names)} is complex. Pass "
                "torch.view_as_real of it, and call torch.view_as_complex in the loss."
            )
        self.training, self.space = self._examples_of(training), training.space

    @classmethod
    def checked(cls, training: Training) -> Self:
        """Raises if the loss has no such curvature."""
        return cls(training)

    def _examples_of(self, training: Training) -> Training:
        return training.objective.curved(training)

    @property
    def size(self) -> int:
        """How many matrices it is the mean of."""
        return self.training.size

    @property
    def is_by_batch(self) -> bool:
        origin = self.training.origin
        return origin.objective.depends_on_batches and self.size < origin.size

    def of_sample(self, draws: range) -> Self:
        """The mean over those of a random order of the examples."""
        self.check_loss()
        other = copy.copy(self)
        other.training = sampled(self.training, draws)
        return other

    def title(self) -> str:
        return f'"{self.NAME}"'

    def check_loss(self) -> None:
        """As `checked` does. A stored fit leaves it to its first pass."""

    def of_batch(self, batch: Batch) -> Multiply:
        """The product with the sum of the examples' matrices."""
        raise NotImplementedError

    def multiply(self, vectors: Tensor) -> Tensor:
        """(Q, P) -> (Q, P)"""
        self.check_loss()
        batches = self.training.batches("curvature") if len(vectors) else ()
        total = self.training.total((self.of_batch(batch)(vectors) for batch in batches), *vectors.shape)
        return total.div_(self.size)

    def dense(self) -> Tensor:
        return self.multiply(torch.eye(self.space.size, dtype=self.space.dtype, device=self.space.device))

    def diagonal(self, samples: int | None) -> Tensor:
        return probed_diagonal(self.multiply, self.space, samples)

    @functools.cached_property
    def largest(self) -> float:
        """About the largest eigenvalue."""
        return float(top_eigenpairs(self._multiply_roughly, self.space, 1, 0.1, 200).values[0])

    def _multiply_roughly(self, vectors: Tensor) -> Tensor:
        return self.multiply(vectors)

    def tolerance(self, given: float | None) -> float:
        default = 1e-8 if self.space.dtype == torch.float64 else 1e-3
        return default if given is None else check_amount("tolerance", given)

    def solve(self, vectors: Tensor, damping: float, solver: Solver) -> Solution:
        require_counts(iterations=solver.iterations)
        limits = self.tolerance(solver.tolerance), solver.iterations

        def damped(multiply: Multiply, count: int) -> Multiply:
            return lambda v: torch.add(multiply(v) / count if count > 1 else multiply(v), v, alpha=damping)

        def batches() -> Iterator[tuple[int, Multiply]]:
            for batch in self.training.batches("curvature"):
                yield batch.examples.size, damped(self.of_batch(batch), batch.examples.size)

        whole = damped(self.multiply, 1)
        if solver.method == "cg":
            return solvers.conjugate_gradients(whole, vectors, solver.precondition, *limits)
        scale = self.largest + damping
        return solvers.lissa(whole, batches, self.training.group.sum, vectors, scale, *limits)


class Hessian(Matrix):
    NAME = "hessian"

    def of_batch(self, batch: Batch) -> Multiply:
        return hessian_of(self._value, self.training, batch)

    def _value(self, params: Tree, *batch: Any) -> Tensor:
        return split_loss(self.training.loss(params, *batch), False)[0]
