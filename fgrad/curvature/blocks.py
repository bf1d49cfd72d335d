"""K-FAC and EK-FAC: for each leaf, a diagonal in a Kronecker basis."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad._core.arguments import check_count
from fgrad._factors import memory
from fgrad.curvature import solvers
from fgrad.curvature.errors import not_positive
from fgrad.curvature.kronecker import Basis, Factors, needed_bytes, second_moments
from fgrad.curvature.matrix import Matrix
from fgrad.curvature.solvers import Multiply, Solution, Solver
from fgrad.curvature.squares import SumOfSquares
from fgrad.tree.display import Table

# For EK-FAC in all, where each stands for a whole batch of examples that interact.
_LEAST_COLUMNS = 64


class Blocks(Matrix):
    """An approximation of `source`. `values` is its diagonal in the bases, `(P,)`."""

    def __init__(self, source: Matrix, name: str, bases: Sequence[Basis], values: Tensor) -> None:
        self.training, self.space = source.training, source.space
        self.source, self._name, self.bases, self.values = source, name, bases, values

    def state(self) -> dict[str, Any]:
        return {"values": self.values, "bases": [[basis.left, basis.right] for basis in self.bases]}

    @classmethod
    def of_state(cls, source: Matrix, state: Mapping[str, Any]) -> Blocks:
        pairs = zip(source.space.specs, state["bases"], strict=True)
        return cls(source, "EK-FAC", [Basis(spec, *sides) for spec, sides in pairs], state["values"])

    def title(self) -> str:
        return self._name

    def table(self, title: str) -> Table:
        pairs = zip(self.space.names, self.bases, strict=True)
        rows = [(name or "(root)", str(basis.spec.shape), basis.describe()) for name, basis in pairs]
        return Table(
            title, ("name", "shape", "block"), [rows[n] for n in self.training.params.stored_order()]
        )

    def enter(self, vectors: Tensor) -> Tensor:
        return self.space.join(list(map(Basis.enter, self.bases, self.space.split(vectors))))

    def leave(self, vectors: Tensor) -> Tensor:
        return self.space.join(list(map(Basis.leave, self.bases, self.space.split(vectors))))

    def multiply(self, vectors: Tensor) -> Tensor:
        return self._scaled(self.values, vectors)

    def inverse_values(self, damping: float) -> Tensor:
        damped = self.values + damping
        if not damped.min() > 10 * torch.finfo(damped.dtype).eps * self.values.max() * (damping == 0):
            raise not_positive()
        return 1 / damped

    def preconditioner(self, damping: float) -> Multiply:
        """It need not be exact, but a block of zeros must not make it singular."""
        share = 1e-6 if damping == 0 else 1e4 * torch.finfo(self.values.dtype).eps ** 2
        floor = share * float(self.values.max()) or 1.0
        return functools.partial(self._scaled, self.inverse_values(max(damping, floor)))

    def solve(self, vectors: Tensor, damping: float, solver: Solver) -> Solution:
        damped = functools.partial(self._scaled, self.values + damping)
        invert = functools.partial(self._scaled, self.inverse_values(damping))
        return solvers.directly(damped, vectors, invert, self.tolerance(solver.tolerance))

    def _scaled(self, diagonal: Tensor, vectors: Tensor) -> Tensor:
        return self.leave(self.enter(vectors) * diagonal)


def fit_blocks(matrix: SumOfSquares, samples: int | None = 1, is_corrected: bool = True) -> Blocks:
    """EK-FAC, or without `is_corrected` K-FAC. Each example gives so many random columns, or all."""
    check_count("samples", samples)
    if samples is not None and matrix.is_by_batch:
        samples = max(samples, math.ceil(_LEAST_COLUMNS / matrix.size))
    training, space, name = matrix.training, matrix.space, "EK-FAC" if is_corrected else "K-FAC"
    remedy = 'Select fewer parameters, or use "datainf" or "trak".'
    memory.require(needed_bytes(space.specs), space.device, name, remedy)
    factors = list(map(Factors, space.specs))
    for columns in matrix.columns(samples, keeps_factors=True):
        for own, leaf in zip(factors, columns.leaves, strict=True):
            own.add(leaf)
    for own in factors:
        own.pool(training.group)
    bases = [own.basis().shared(training.group) for own in factors]
    if is_corrected:  # with fresh columns, since the bases fit the noise of the first
        fresh = matrix.columns(samples, seed=1)
        sums = training.total((second_moments(bases, columns) for columns in fresh), space.size)
    else:
        sums = space.join([own.values(basis)[None] for own, basis in zip(factors, bases, strict=True)])[0]
    blocks = Blocks(matrix, name, bases, sums / matrix.size)
    blocks.values += matrix.penalty.diagonal(blocks.enter, blocks.leave).clamp(min=0)
    for basis, values in zip(bases, blocks.values.split(space.counts), strict=True):
        basis.level_(values)
    return blocks
