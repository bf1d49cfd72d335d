"""K-FAC and EK-FAC: for each leaf, a diagonal in a Kronecker basis."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fgrad._core.arguments import check_count
from fgrad._dataset.subset import can_sample
from fgrad._factors import memory
from fgrad.curvature import solvers
from fgrad.curvature.basis import Basis, full_ranks, lean_ranks
from fgrad.curvature.errors import not_positive
from fgrad.curvature.kronecker import Factors, needed_bytes, second_moments
from fgrad.curvature.matrix import Matrix
from fgrad.curvature.solvers import Multiply, Solution, Solver
from fgrad.curvature.squares import SumOfSquares
from fgrad.tree.display import Table

# For EK-FAC in all, where each stands for a whole batch of examples that interact.
_LEAST_COLUMNS = 64
# Lean bases come from a sample: of at least so many examples, and so many positions for each eigenvector.
_LEAST_EXAMPLES, _POSITIONS_EACH = 64, 16


class Blocks(Matrix):
    """An approximation of `source`. `values` is its diagonal in the bases, `(P,)`."""

    def __init__(self, source: Matrix, name: str, bases: Sequence[Basis], values: Tensor) -> None:
        self.training, self.space = source.training, source.space
        self.source, self._name, self.bases, self.values = source, name, bases, values

    def state(self) -> dict[str, Any]:
        return {"values": self.values, "bases": [basis.stored() for basis in self.bases]}

    @classmethod
    def of_state(cls, source: Matrix, state: Mapping[str, Any]) -> Blocks:
        bases = list(map(Basis.of_stored, source.space.specs, state["bases"]))
        return cls(source, "EK-FAC", bases, state["values"])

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
        return damped.reciprocal_()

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
    ranks = (lean_ranks if is_corrected else full_ranks)(space.specs)
    remedy = 'Select fewer parameters, or use "datainf" or "trak".'
    memory.require(needed_bytes(space.specs, ranks), space.device, name, remedy)
    factors = list(map(Factors, space.specs, ranks))
    for part in [matrix] if ranks == full_ranks(space.specs) else _until_covered(matrix, factors):
        for columns in part.columns(samples, keeps_factors=True):
            for own, leaf in zip(factors, columns.leaves, strict=True):
                own.add(leaf)
    bases, parts = [], []
    for own in factors:
        own.pool(training.group)
        bases.append(own.basis().shared(training.group))
        if not is_corrected:
            parts.append(own.values(bases[-1])[None])
        own.sums.clear()
    if is_corrected:  # with fresh columns, since the bases fit the noise of the first
        sums = training.group.sum(second_moments(bases, matrix.columns(samples, seed=1), space))
    else:
        sums = space.join(parts)[0]
    blocks = Blocks(matrix, name, bases, sums.div_(matrix.size))
    matrix.penalty.add_to_diagonal(blocks.values, blocks.enter, blocks.leave, least=0)
    for basis, values in zip(bases, blocks.values.split(space.counts), strict=True):
        basis.level_(values)
    return blocks


def _until_covered(matrix: SumOfSquares, factors: Sequence[Factors]) -> Iterator[SumOfSquares]:
    """Samples that double, for as long as the factors need more. Any basis is valid, as all the data then
    gives the diagonal in it."""
    if not can_sample(matrix.training):
        yield matrix
        return
    done, group = 0, matrix.training.group
    while done < matrix.size and not (
        done and min(own.coverage(group) for own in factors) >= _POSITIONS_EACH
    ):
        draws = range(done, max(2 * done, _LEAST_EXAMPLES))
        yield matrix.of_sample(draws)
        done = draws.stop
