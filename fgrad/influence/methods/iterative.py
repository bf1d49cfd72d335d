"""Methods that need only products with the curvature: `cg`, `lissa` and `arnoldi`."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from fgrad.curvature.eigen import basis_size, top_eigenpairs
from fgrad.curvature.gauss_newton import GaussNewton
from fgrad.curvature.kronecker import Kronecker, needed_bytes
from fgrad.curvature.losses import CurvatureError
from fgrad.curvature.operators import EmpiricalFisher, SumOfSquares
from fgrad.curvature.solvers import NotPositiveError
from fgrad.data.gradients import Gradients
from fgrad.influence.methods.base import Embed, Inverse, Plain, Probe, Project, State, in_pieces
from fgrad.transforms.axes import require_counts
from fgrad.tree.display import Table


class _Solving(Inverse):
    """Solves for each group of queries."""

    OPTIONS: ClassVar[dict[str, Any]] = {"tolerance": None, "iterations": 200}
    COPIES = 10
    MAKES_PASSES = True

    _last = ""

    def prepare(self) -> State:
        require_counts(iterations=self.options["iterations"])
        self.matrix._tolerance(self.options["tolerance"])
        return {}

    def probe(self, queries: Gradients) -> Probe:
        found = self.matrix._solve(
            queries.dense(), self.damping, self.NAME, self._preconditioner(), **self.options
        )
        residual = float(found.residual.max())
        self._last = f"\nThe last solve took {found.iterations} iterations, to a residual of {residual:.2g}"
        return Plain(queries.like(found.value))

    def details(self, title: str) -> Table:
        return Table(title + self._last)

    def _preconditioner(self) -> Kronecker | None:
        return None


class Lissa(_Solving):
    NAME = "lissa"


class ConjugateGradients(_Solving):
    NAME = "cg"
    RESOLVES_FLAT = True

    def needed_bytes(self) -> int:
        return needed_bytes(self.space.outlines) + super().needed_bytes()

    def least_damping(self) -> float:
        return 30 * super().least_damping()  # every product adds its rounding to the residual

    def prepare(self) -> State:
        super().prepare()
        if isinstance(self.matrix, SumOfSquares):
            return self.blocks._state()
        try:
            return GaussNewton(self.training).ekfac()._state()
        except CurvatureError:  # a preconditioner changes only how soon the solver ends
            return EmpiricalFisher(self.training).ekfac()._state()

    def _preconditioner(self) -> Kronecker:
        return Kronecker._of_state(self.training, self.state)


class Arnoldi(Inverse):
    """The top eigenpairs are inverted. In all other directions the curvature is weight decay alone."""

    NAME = "arnoldi"
    OPTIONS: ClassVar[dict[str, Any]] = {"rank": 100, "tolerance": None, "iterations": 200}

    @property
    def _rank(self) -> int:
        require_counts(rank=self.options["rank"])
        return min(int(self.options["rank"]), self.space.size)

    def needed_bytes(self) -> int:
        return 2 * basis_size(self._rank) * self.query_bytes()

    def prepare(self) -> State:
        space, matrix = self.space, self.matrix
        shifts = space.spread([multiple + self.damping for multiple in self._decay()])
        if self._rank == space.size:
            shifts = torch.ones_like(shifts)  # no direction is left over
        if not shifts.min() > 0:
            raise NotPositiveError
        # Scaled so that damping and decay are the identity, which is then what the other directions get.
        scales = shifts.rsqrt()

        def scaled(vectors: Tensor) -> Tensor:
            return (matrix._multiply(vectors * scales) + self.damping * vectors * scales) * scales

        require_counts(iterations=self.options["iterations"])
        tolerance = matrix._tolerance(self.options["tolerance"])
        found = top_eigenpairs(scaled, space, self._rank, tolerance, self.options["iterations"], each=True)
        if not found.values.min() > torch.finfo(space.dtype).eps * found.values.max():
            raise NotPositiveError
        return {"vectors": found.vectors * scales, "corrections": 1 / found.values - 1, "rest": 1 / shifts}

    def _decay(self) -> list[float]:
        """For each leaf, or zeros where it cannot be told from the rest of the loss."""
        try:
            squares = self.matrix if isinstance(self.matrix, SumOfSquares) else GaussNewton(self.training)
            multiples = squares._penalty.multiples
        except CurvatureError:
            multiples = None
        return multiples or [0.0] * len(self.space.counts)

    def probe(self, queries: Gradients) -> Probe:
        vectors, corrections, rest = (self.state[name] for name in ("vectors", "corrections", "rest"))
        return Plain(queries.like(rest * queries.dense() + (queries.dot(vectors) * corrections) @ vectors))

    def embedding(self, project: Project) -> Embed:
        vectors, scales = self.state["vectors"], self.state["rest"].sqrt()
        roots = (self.state["corrections"] + 1).sqrt() - 1

        def whiten(batch: Gradients) -> Gradients:
            return batch.like(scales * batch.dense() + (batch.dot(vectors) * roots) @ vectors / scales)

        return in_pieces(lambda batch: project(whiten(batch)))
