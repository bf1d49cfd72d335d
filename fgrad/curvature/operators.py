"""The curvature of the training objective, as an operator over the whole data set."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fgrad.curvature import kronecker, solvers
from fgrad.curvature.eigen import top_eigenpairs
from fgrad.curvature.kronecker import Basis, Factors, Kronecker
from fgrad.curvature.matrix import Matrix, check_amount
from fgrad.curvature.penalty import Penalty
from fgrad.curvature.products import hessian_of, probed_diagonal
from fgrad.curvature.solvers import Multiply, Solution
from fgrad.data.entry import joint
from fgrad.data.gradients import Gradients
from fgrad.data.training import Batch, Training
from fgrad.per_example import memory
from fgrad.transforms.axes import check_count, require_counts
from fgrad.transforms.reverse import split_loss
from fgrad.tree.core import Tree
from fgrad.tree.display import counted

# How each example's curvature is written as `Σ u uᵀ`: exactly (None), by so many random columns u, or by
# the one column along its residual.
Columns = int | Literal["residual"] | None

# For EK-FAC in all, where each stands for a whole batch of examples that interact.
_LEAST_COLUMNS = 64


class Curvature(Matrix):
    """The curvature of the training objective. Made by `ggn`, `hessian` and `empirical_fisher`.

    Call it on a tree like the parameters, or on a stack of them. Each call is one pass over the data.

    >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).square().sum(), torch.ones(2), torch.eye(2))
    >>> matrix
    Curvature("hessian", 2 training examples, 2 parameters)
    >>> matrix(torch.tensor([3.0, 4.0]))
    tensor([3., 4.])
    """

    _name: ClassVar[str]

    def __init__(self, training: Training) -> None:
        super().__init__(training.objective.curved(training))

    @joint
    def solve(
        self,
        v: Tree,
        damping: float = 0.0,
        *,
        method: Literal["cg", "lissa"] = "cg",
        preconditioner: Kronecker | None = None,
        tolerance: float | None = None,
        iterations: int = 200,
    ) -> Solution:
        """Solve `(self + damping * I) x = v` for a tree or a stack of them. It warns if it stops short.

        `tolerance` bounds the relative residual: by default 1e-3 in float32 and 1e-8 in float64.
        `preconditioner`, from `ekfac()`, makes "cg" need fewer passes.

        >>> matrix = fgrad.curvature.hessian(lambda w, x: (x @ w).square().sum(), torch.ones(2), torch.eye(2))
        >>> matrix.solve(torch.tensor([2.0, 4.0]), damping=1.0).value
        tensor([1., 2.])
        """
        if method not in ("cg", "lissa") or (preconditioner is not None and method != "cg"):
            raise ValueError(f'method must be "cg", or "lissa" with no preconditioner, but is {method!r}.')
        if preconditioner is not None and not (
            isinstance(preconditioner, Kronecker) and preconditioner._space.counts == self._space.counts
        ):
            raise TypeError("preconditioner must come from kfac() or ekfac(), for the same parameters.")
        vectors, like_v = self._flat(v)
        if not vectors.isfinite().all():
            raise FloatingPointError("The tree to solve for holds NaN or inf.")
        damping = check_amount("damping", damping)
        found = self._solve(vectors, damping, method, preconditioner, tolerance, iterations)
        return found._replace(value=like_v(found.value))

    @joint
    def diagonal(self, samples: int | None = None) -> Tree:
        """The diagonal as a tree. It is exact, or estimated with `samples` passes over the data.

        An exact one takes a pass for each output of an example, or for the Hessian P products.

        >>> x = 2 * torch.eye(2)
        >>> fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), torch.ones(2), x).diagonal()
        tensor([2., 2.])
        """
        check_count("samples", samples)
        return self._tree(self._diagonal(samples)[None], False)

    @joint
    def kfac(self, samples: int | None = 1) -> Kronecker:
        """K-FAC, with a block for each leaf. `samples` is as for `diagonal`.

        >>> w, x = torch.ones(2, 2), torch.eye(2)
        >>> matrix = fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), w, x)
        >>> matrix.kfac()(torch.ones(2, 2))
        tensor([[1.0000, 1.0000],
                [1.0000, 1.0000]])
        """
        return self._kronecker(samples, is_corrected=False)

    @joint
    def ekfac(self, samples: int | None = 1) -> Kronecker:
        """K-FAC's basis, with the curvature's own diagonal in it. That takes twice as many passes.

        >>> matrix = fgrad.curvature.empirical_fisher(lambda w, x: (x @ w).sum(), torch.ones(2), torch.eye(2))
        >>> matrix.ekfac()(torch.tensor([2.0, 4.0]))
        tensor([1., 2.])
        """
        return self._kronecker(samples, is_corrected=True)

    def __repr__(self) -> str:
        examples, parameters = self._training.origin.describe(), counted(self._space.size, "parameter")
        return f"Curvature({self._title()}, {examples}, {parameters})"

    # What a kind of curvature gives

    def _title(self) -> str:
        return f'"{self._name}"'

    def _check_loss(self) -> None:
        """Raise if the loss has no such curvature."""

    def _of_batch(self, batch: Batch) -> Multiply:
        """The product with the sum of the examples' matrices."""
        raise NotImplementedError

    def _diagonal(self, samples: int | None) -> Tensor:
        raise NotImplementedError

    def _kronecker(self, samples: int | None, is_corrected: bool) -> Kronecker:
        raise NotImplementedError

    # Built on that

    def _multiply(self, vectors: Tensor) -> Tensor:
        self._check_loss()
        batches = self._training.batches("curvature") if len(vectors) else ()
        total = self._training.total((self._of_batch(batch)(vectors) for batch in batches), *vectors.shape)
        return total.div_(self._training.size)

    def _solve(
        self,
        vectors: Tensor,
        damping: float,
        method: str,
        preconditioner: Kronecker | None,
        tolerance: float | None,
        iterations: int,
    ) -> Solution:
        require_counts(iterations=iterations)
        tolerance = self._tolerance(tolerance)

        def damped(multiply: Multiply, count: int) -> Multiply:
            return lambda v: torch.add(multiply(v) / count if count > 1 else multiply(v), v, alpha=damping)

        def batches() -> Iterator[tuple[int, Multiply]]:
            for batch in self._training.batches("curvature"):
                yield batch.examples.size, damped(self._of_batch(batch), batch.examples.size)

        whole = damped(self._multiply, 1)
        if method == "lissa":
            return solvers.lissa(
                whole, batches, self._group.sum, vectors, self._largest + damping, tolerance, iterations
            )
        precondition = None
        if preconditioner is not None:
            # It need not be exact, but a block of zeros must not make it singular.
            share = 1e-6 if damping == 0 else 1e4 * torch.finfo(vectors.dtype).eps ** 2
            floor = share * float(preconditioner._values.max()) or 1.0
            inverse = preconditioner._inverse(max(damping, floor))
            precondition = functools.partial(preconditioner._scaled, diagonal=inverse)
        return solvers.conjugate_gradients(whole, vectors, precondition, tolerance, iterations)

    @functools.cached_property
    def _largest(self) -> float:
        return float(top_eigenpairs(self._multiply, self._space, 1, 0.1, 200).values[0])


class Hessian(Curvature):
    _name = "hessian"

    def _value(self, params: Tree, *batch: Any) -> Tensor:
        return split_loss(self._training.loss(params, *batch), False)[0]

    def _of_batch(self, batch: Batch) -> Multiply:
        return hessian_of(self._value, self._training, batch)

    def _diagonal(self, samples: int | None) -> Tensor:
        return probed_diagonal(self._multiply, self._space, samples)

    def _kronecker(self, samples: int | None, is_corrected: bool) -> Kronecker:
        raise ValueError("The Hessian has no Kronecker factors. Use the ggn or the empirical_fisher.")


class SumOfSquares(Curvature):
    """The mean over the examples of `Σ u uᵀ`, plus a penalty's Hessian. The columns u come as gradients."""

    @property
    def _width(self) -> int:
        """The most columns that an example has."""
        raise NotImplementedError

    @property
    def _penalty(self) -> Penalty:
        raise NotImplementedError

    def _columns_of(
        self, batch: Batch, columns: Columns, seed: int, keeps_factors: bool
    ) -> Iterator[Gradients]:
        raise NotImplementedError

    def _columns(self, columns: Columns, seed: int = 0, keeps_factors: bool = False) -> Iterator[Gradients]:
        self._check_loss()  # also on a rank that has no batch
        for batch in self._training.batches("curvature"):
            yield from self._columns_of(batch, columns, seed, keeps_factors)

    def _all_columns(self, columns: Columns) -> Gradients:
        """Of every example, on every rank, in an order that the batch size does not change."""
        batches = self._training.batches("curvature", self._training.data)
        each = [list(self._columns_of(batch, columns, 0, False)) for batch in batches]
        return Gradients.join([part for column in zip(*each, strict=True) for part in column])

    @functools.cached_property
    def _largest(self) -> float:
        """From one sampled column for each example, which needs no second derivatives."""

        def multiply(vectors: Tensor) -> Tensor:
            total = self._training.total(
                (u.weighted_sums(u.dot(vectors).T) for u in self._columns(1)), *vectors.shape
            )
            return total / self._training.size + self._penalty.multiply(vectors)

        return float(top_eigenpairs(multiply, self._space, 1, 0.1, 200).values[0])

    def _dense(self) -> Tensor:
        if self._width > 32:  # a product takes all outputs at once
            return super()._dense()
        size = self._space.size
        total = torch.zeros(size, size, dtype=self._space.dtype, device=self._space.device)
        for gradients in self._columns(None):
            rows = gradients.dense()
            for start in range(0, size, 512):  # the upper triangle alone is half the work
                total[start : start + 512, start:].addmm_(rows[:, start : start + 512].T, rows[:, start:])
        total = self._group.sum(total).triu_().div_(self._training.size)
        total += total.triu(1).T
        self._penalty.add_to(total)
        return total

    def _diagonal(self, samples: int | None) -> Tensor:
        plain = list(map(Basis, self._space.outlines))
        sums = kronecker.second_moments(self._training, plain, self._columns(samples))
        return sums / self._training.size + self._penalty.diagonal(lambda v: v, lambda v: v)

    def _kronecker(self, samples: int | None, is_corrected: bool) -> Kronecker:
        check_count("samples", samples)
        if samples is not None and self._training.size < self._training.origin.size:
            samples = max(samples, math.ceil(_LEAST_COLUMNS / self._training.size))
        space, title = self._space, "EK-FAC" if is_corrected else "K-FAC"
        remedy = 'Select fewer parameters, or use "datainf" or "trak".'
        memory.require(kronecker.needed_bytes(space.outlines), space.device, title, remedy)
        factors = list(map(Factors, space.outlines))
        for gradients in self._columns(samples, keeps_factors=True):
            for moments, leaf in zip(factors, gradients.leaves, strict=True):
                moments.add(leaf)
        for moments in factors:
            moments.pool(self._group)
        bases = [moments.basis().shared(self._group) for moments in factors]
        if is_corrected:  # from fresh samples, since the basis is fitted to the noise of the first
            sums = kronecker.second_moments(self._training, bases, self._columns(samples, seed=1))
        else:
            sums = space.join([f.values(basis)[None] for f, basis in zip(factors, bases, strict=True)])[0]
        found = Kronecker(self._training, title, bases, sums / self._training.size)
        found._values += self._penalty.diagonal(found._enter, found._leave).clamp(min=0)
        for basis, values in zip(bases, found._values.split(self._space.counts), strict=True):
            basis.level_(values)
        return found


class EmpiricalFisher(SumOfSquares):
    _name = "empirical_fisher"
    _width = 1

    def __init__(self, training: Training) -> None:
        Matrix.__init__(self, training)  # it is made of the examples' own shares
        training.objective.prepare()

    @functools.cached_property
    def _penalty(self) -> Penalty:
        return Penalty(self._space, None)

    def _columns_of(
        self, batch: Batch, columns: Columns, seed: int, keeps_factors: bool
    ) -> Iterator[Gradients]:
        yield batch.scaled(self._training.objective.fisher_columns(self._training, batch, keeps_factors), 0.5)

    def _of_batch(self, batch: Batch) -> Multiply:
        [gradients] = self._columns_of(batch, None, 0, False)
        return lambda vectors: gradients.weighted_sums(gradients.dot(vectors).T)
